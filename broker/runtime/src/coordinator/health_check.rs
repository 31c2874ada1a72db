//! Responds to the coordinator's health checks.
//!
//! This runs on a thread of its own, takes no replica's lock and does no I/O. So a broker under load
//! does not look dead.

use std::sync::Arc;
use std::time::Duration;

use millrace_metadata::RELEASE;
use millrace_metadata::settings::ClusterSettings;
use millrace_rpc::proto::broker_health_server::BrokerHealth;
use millrace_rpc::proto::{BrokerReport, CheckRequest, CheckResponse};
use millrace_rpc::{PeerRole, authorize};
use tonic::{Request, Response, Status};

use super::contact::CoordinatorContact;
use super::deleted_topics::DeletedTopics;
use crate::certificates::CertificateExpiries;
use crate::clock::BrokerClock;
use crate::corruption_counts::CorruptionCounts;
use crate::metadata_cache::MetadataCache;
use crate::replica::{HighWatermarks, Replicas};
use crate::storage::{DiskHealth, DiskIo};
use crate::tier_status::TierStatus;

#[derive(Debug)]
pub(crate) struct HealthCheckService {
    pub(crate) clock: Arc<BrokerClock>,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) contact: Arc<CoordinatorContact>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) high_watermarks: Arc<HighWatermarks>,
    pub(crate) disk: Arc<DiskIo>,
    pub(crate) disk_health: Arc<DiskHealth>,
    pub(crate) corruption: Arc<CorruptionCounts>,
    pub(crate) certificates: Arc<CertificateExpiries>,
    pub(crate) deleted_topics: Arc<DeletedTopics>,
    pub(crate) tier_status: Arc<TierStatus>,
}

#[tonic::async_trait]
impl BrokerHealth for HealthCheckService {
    async fn check(
        &self,
        request: Request<CheckRequest>,
    ) -> Result<Response<CheckResponse>, Status> {
        authorize(&request, &[PeerRole::Coordinator])?;
        let check = request.into_inner();
        self.metadata.check_coordinator(check.header.as_ref())?;
        let now = self.clock.now();
        self.contact.record_check(
            now,
            Duration::from_millis(check.interval_ms.into()),
            &check.high_watermarks,
        );
        let settings = ClusterSettings::resolve(self.metadata.image().spec());
        self.clock.handle_agreed_time(check.time.map(Into::into), &settings);
        self.disk_health.handle_peers(check.peer_disks);
        if self.disk.is_stuck(now) {
            return Err(Status::unavailable("the disk makes no progress"));
        }
        if self.disk.has_metadata_write_failed() {
            return Err(Status::unavailable("the broker cannot store the cluster state"));
        }
        let mut high_watermarks = self.high_watermarks.take_advanced();
        if check.report_all {
            high_watermarks = self
                .replicas
                .all()
                .iter()
                .filter_map(|replica| replica.report_high_watermark())
                .collect();
        }
        Ok(Response::new(CheckResponse { high_watermarks, report: Some(self.report()) }))
    }
}

impl HealthCheckService {
    fn report(&self) -> BrokerReport {
        BrokerReport {
            version: RELEASE.to_owned(),
            clock_ms: self.clock.local_time().0,
            machine_id: self.clock.machine_id(),
            doubts_agreed_time: self.clock.doubts_agreed_time(),
            disk: Some(self.disk_health.assess()),
            corrupt_ranges: self.corruption.corrupt_ranges(),
            expired_listeners: self.certificates.expired_listeners(self.clock.timestamp()),
            purged_sequence: self.deleted_topics.purged_sequence().0,
            object_storage: self.tier_status.report(),
        }
    }
}
