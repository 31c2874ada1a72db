//! Responds to the coordinator's questions about this broker's volume and logs.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::MetadataSequence;
use millrace_rpc::proto::describe_logs_response::{self, EpochEnd};
use millrace_rpc::proto::{
    self, CoordinatorHeader, DescribeLogsRequest, DescribeLogsResponse, DiskUsage, InspectRequest,
    InspectResponse, disk_usage,
};
use millrace_runtime::Runtime;
use tonic::Status;

use super::contact::CoordinatorContact;
use crate::metadata_cache::MetadataCache;
use crate::replica::{LockedReplica, Replicas};
use crate::storage::{FreeSpace, Volume};

const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(10);
const DESCRIBE_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_DESCRIBED_EPOCHS: usize = 1024;

#[derive(Debug)]
pub(crate) struct LogQueries {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) contact: Arc<CoordinatorContact>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) volume: Arc<Volume>,
    pub(crate) free_space: Arc<FreeSpace>,
}

impl LogQueries {
    /// Describes this process and its metadata image. Any coordinator may ask, because it needs the
    /// response to learn whether it may take charge of this broker.
    pub(crate) fn inspect(&self, request: InspectRequest) -> InspectResponse {
        let (image, now) = (self.metadata.image(), self.runtime.now());
        let has_image = image.id().is_some();
        InspectResponse {
            broker: self.metadata.broker_id().0,
            incarnation: self.metadata.incarnation().0,
            cluster_id: image.id().map(Into::into),
            image_position: has_image.then(|| image.position().into()),
            snapshot: (has_image && request.with_snapshot).then(|| image.encode()),
            coordinator_lost: self.contact.is_lost(now),
            silence_ms: self.contact.silence(now).as_millis() as u64,
            volume: Some(self.volume.id().into()),
            has_lost_image: self.volume.has_lost_image() && !has_image,
        }
    }

    /// Returns where logs end, for an election among replicas that may have lost records.
    pub(crate) async fn describe_logs(
        &self,
        request: DescribeLogsRequest,
    ) -> Result<DescribeLogsResponse, Status> {
        self.metadata.check_coordinator(request.header.as_ref())?;
        let describe_all = async {
            self.metadata.wait_for_sequence(MetadataSequence(request.sequence)).await;
            let mut logs = Vec::new();
            for &partition in &request.partitions {
                logs.extend(self.describe_when_open(partition).await);
            }
            DescribeLogsResponse { logs }
        };
        let described = self.runtime.timeout(DESCRIBE_TIMEOUT, describe_all).await;
        described.map_err(|_| Status::unavailable("the logs are still being opened or truncated"))
    }

    /// Returns the size of each log and the free space, for the placement of reassigned replicas.
    pub(crate) async fn measure(&self, header: CoordinatorHeader) -> Result<DiskUsage, Status> {
        self.metadata.check_coordinator(Some(&header))?;
        self.metadata.wait_until_registered().await;
        let mut logs = Vec::new();
        for replica in self.replicas.all() {
            if let Some(size_bytes @ 1..) =
                replica.with(|replica| Some(replica.log()?.size_bytes()))
            {
                logs.push(disk_usage::Log { partition: Some(replica.id().into()), size_bytes });
            }
            tokio::task::consume_budget().await;
        }
        Ok(DiskUsage {
            available_bytes: self.free_space.available_for_reassignments_bytes().await,
            logs,
        })
    }

    async fn describe_when_open(
        &self,
        partition: proto::PartitionId,
    ) -> Option<describe_logs_response::Log> {
        let replica = self.replicas.get(partition.into())?;
        loop {
            if let Some(log) = replica.with(|replica| describe(partition, replica)) {
                return Some(log);
            }
            self.runtime.sleep(DESCRIBE_POLL_INTERVAL).await;
        }
    }
}

/// Returns `None` while the log is being opened, truncated or rebuilt.
fn describe(
    partition: proto::PartitionId,
    replica: &LockedReplica,
) -> Option<describe_logs_response::Log> {
    let partition = Some(partition);
    let Some(log) = replica.log() else {
        return replica.has_failed().then(|| describe_logs_response::Log {
            partition,
            failed: true,
            ..Default::default()
        });
    };
    let epoch_ends = log.epoch_ends().take(MAX_DESCRIBED_EPOCHS);
    Some(describe_logs_response::Log {
        partition,
        last_epoch: log.last_epoch().map(|epoch| epoch.0),
        end_offset: log.end_offset().0,
        failed: false,
        epoch_ends: epoch_ends
            .map(|(epoch, end)| EpochEnd { epoch: epoch.0, end_offset: end.0 })
            .collect(),
    })
}
