//! The gRPC service that responds to a standby's health checks.
//!
//! It runs on the listener's health check thread, and never waits for the main loop. The main loop
//! and the thread that checks brokers publish their status here instead.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_metadata::{FIRST_RELEASE, FormatLevel, MetadataPosition};
use millrace_rpc::proto::coordinator_health_server::CoordinatorHealth;
use millrace_rpc::proto::{CoordinatorCheckRequest, CoordinatorCheckResponse};
use millrace_rpc::{PeerRole, authorize};
use parking_lot::Mutex;
use tonic::{Request, Response, Status};

/// Clones share one status.
#[derive(Clone, Debug, Default)]
pub(crate) struct HealthService(Arc<Mutex<HealthStatus>>);

#[derive(Debug, Default)]
struct HealthStatus {
    /// The position of the term that this coordinator holds or is claiming. A standby has none.
    term: Option<MetadataPosition>,
    is_store_reachable: bool,
    /// `None` while no broker is being checked, as during a recovery. The response then gives the
    /// highest possible number, so that no standby takes over for reaching more brokers.
    reachable_brokers: Option<usize>,
    /// The releases of the standbys that have checked recently, each with its highest format level.
    standbys: BTreeMap<String, FormatLevel>,
}

impl HealthService {
    pub(crate) fn set_term(&self, position: MetadataPosition, is_store_reachable: bool) {
        let mut status = self.0.lock();
        status.term = Some(position);
        status.is_store_reachable = is_store_reachable;
    }

    pub(crate) fn end_term(&self) {
        let mut status = self.0.lock();
        status.term = None;
        status.is_store_reachable = false;
    }

    pub(crate) fn set_reachable_brokers(&self, count: Option<usize>) {
        self.0.lock().reachable_brokers = count;
    }

    pub(crate) fn is_store_reachable(&self) -> bool {
        self.0.lock().is_store_reachable
    }

    /// Returns the releases of the standbys that have checked since the last call.
    pub(crate) fn take_standbys(&self) -> BTreeMap<String, FormatLevel> {
        std::mem::take(&mut self.0.lock().standbys)
    }
}

#[tonic::async_trait]
impl CoordinatorHealth for HealthService {
    async fn check(
        &self,
        request: Request<CoordinatorCheckRequest>,
    ) -> Result<Response<CoordinatorCheckResponse>, Status> {
        authorize(&request, &[PeerRole::Coordinator])?;
        let mut status = self.0.lock();
        if status.term.is_some() {
            let standby = request.into_inner();
            match standby.max_format_level {
                // A standby of release 0.1 sends neither its version nor its level.
                0 => status.standbys.insert(FIRST_RELEASE.to_owned(), FormatLevel::V1),
                level => status.standbys.insert(standby.version, FormatLevel(level)),
            };
        }
        let position = status.term.unwrap_or_default();
        Ok(Response::new(CoordinatorCheckResponse {
            term: position.term.0,
            holder: position.holder.0,
            active: status.term.is_some(),
            reachable_brokers: status.reachable_brokers.map_or(u32::MAX, |count| count as u32),
            store_reachable: status.is_store_reachable,
        }))
    }
}
