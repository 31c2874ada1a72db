//! Answering a standby's checks. This runs on the listener's check thread, and waits for nothing.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_coordinator_core::CoordinatorStatus;
use millrace_ids::{Incarnation, Term};
use millrace_metadata::{FIRST_RELEASE, FormatLevel, MetadataPosition};
use millrace_rpc::proto::coordinator_health_server::CoordinatorHealth;
use millrace_rpc::proto::{CoordinatorCheckRequest, CoordinatorCheckResponse};
use millrace_rpc::{PeerRole, authorize};
use parking_lot::Mutex;
use tonic::{Request, Response, Status};

#[derive(Clone, Debug, Default)]
pub(crate) struct Health(Arc<Mutex<Board>>);

#[derive(Debug, Default)]
struct Board {
    /// The term held or being claimed, and whether the store can be reached.
    term: Option<(MetadataPosition, bool)>,
    /// Absent while no broker is checked, as in a recovery. A standby cannot outdo that.
    reachable_brokers: Option<usize>,
    /// The releases of the standbys that have checked lately, each with its highest format level.
    standbys: BTreeMap<String, FormatLevel>,
}

impl Health {
    pub(crate) fn set_term(&self, term: Option<(MetadataPosition, bool)>) {
        self.0.lock().term = term;
    }

    pub(crate) fn set_reachable_brokers(&self, count: Option<usize>) {
        self.0.lock().reachable_brokers = count;
    }

    pub(crate) fn is_store_reachable(&self) -> bool {
        self.0.lock().term.is_some_and(|(_, is_reachable)| is_reachable)
    }

    /// The releases of the standbys that have checked since this was last asked.
    pub(crate) fn take_standbys(&self) -> BTreeMap<String, FormatLevel> {
        std::mem::take(&mut self.0.lock().standbys)
    }
}

#[tonic::async_trait]
impl CoordinatorHealth for Health {
    async fn check(
        &self,
        request: Request<CoordinatorCheckRequest>,
    ) -> Result<Response<CoordinatorCheckResponse>, Status> {
        authorize(&request, &[PeerRole::Coordinator])?;
        let mut board = self.0.lock();
        if board.term.is_some() {
            let standby = request.into_inner();
            match standby.max_format_level {
                0 => board.standbys.insert(FIRST_RELEASE.to_owned(), FormatLevel::V1),
                level => board.standbys.insert(standby.version, FormatLevel(level)),
            };
        }
        let (position, store_reachable) = board.term.unwrap_or_default();
        Ok(Response::new(CoordinatorCheckResponse {
            term: position.term.0,
            holder: position.holder.0,
            active: board.term.is_some(),
            reachable_brokers: board.reachable_brokers.map_or(u32::MAX, |count| count as u32),
            store_reachable,
        }))
    }
}

pub(crate) fn standing(response: CoordinatorCheckResponse) -> CoordinatorStatus {
    CoordinatorStatus {
        term: Term(response.term),
        holder: Incarnation(response.holder),
        is_active: response.active,
        reachable_brokers: response.reachable_brokers as usize,
        store_reachable: response.store_reachable,
    }
}
