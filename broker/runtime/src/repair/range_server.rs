//! Serves `ReadRange`: gives another replica this broker's copy of a range that it has lost.

use std::sync::Arc;

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset};
use millrace_log::{Log, LogError, RangeCopy, RepairRange};
use millrace_rpc::proto::read_range_response::Outcome;
use millrace_rpc::proto::{ReadRangeRequest, ReadRangeResponse};
use tonic::Status;

use super::salvage_reader::SalvageReader;
use crate::metadata_cache::MetadataCache;
use crate::replica::{LocalReplica, Replicas};
use crate::storage::ReadPriority;

#[derive(Debug)]
pub(crate) struct RangeServer {
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) salvage: SalvageReader,
}

impl RangeServer {
    pub(crate) async fn serve(
        &self,
        request: ReadRangeRequest,
    ) -> Result<ReadRangeResponse, Status> {
        self.metadata.check_cluster_id(request.cluster_id)?;
        let (start, end) = (Offset(request.start_offset), Offset(request.end_offset));
        if start < Offset(0) || end <= start {
            return Err(Status::invalid_argument("the range of offsets is empty or negative"));
        }
        let partition = request.partition.filter(|_| request.broker == self.metadata.broker_id().0);
        let replica = partition.and_then(|partition| self.replicas.get(partition.into()));
        let replica = replica.ok_or_else(|| Status::unavailable("the replica is not open here"))?;
        let (copy, applied_tombstones_offset) = self
            .read(&replica, RepairRange { start, end, epoch: LeaderEpoch(request.leader_epoch) })
            .await?;
        let end_offset = copy.end().0;
        let (outcome, batches) = match copy {
            RangeCopy::Intact { batches, .. } | RangeCopy::Uncompacted { batches, .. } => {
                (Outcome::Intact, batches)
            }
            RangeCopy::Missing { .. } => (Outcome::Missing, Bytes::new()),
            RangeCopy::Unreplicated { .. } => (Outcome::Unreplicated, Bytes::new()),
            RangeCopy::Deleted { .. } => (Outcome::Deleted, Bytes::new()),
        };
        Ok(ReadRangeResponse {
            batches,
            end_offset,
            outcome: outcome.into(),
            applied_tombstones_offset: applied_tombstones_offset.0,
        })
    }

    /// Reads the log, and then the segments of a failed log if the log has no intact copy. Also
    /// returns the offset below which tombstones have been applied to the copy.
    async fn read(
        &self,
        replica: &Arc<LocalReplica>,
        range: RepairRange,
    ) -> Result<(RangeCopy, Offset), Status> {
        let (job, has_salvage, has_failed) = replica.with(|replica| {
            let job =
                replica.log().map(|log| (log.plan_copy(range), log.applied_tombstones_offset()));
            (job, replica.log().is_some_and(Log::has_salvage), replica.has_failed())
        });
        let unavailable = |error: LogError| Status::unavailable(error.to_string());
        let (copy, applied_offset) = match job {
            Some((job, applied_offset)) => {
                let copy = replica.run_read(ReadPriority::Normal, || job.run()).await;
                (copy.map_err(unavailable)?, applied_offset)
            }
            None if has_failed => (RangeCopy::Missing { end: range.end }, Offset(0)),
            None => return Err(Status::unavailable("the log is being opened or truncated")),
        };
        if matches!(copy, RangeCopy::Intact { .. }) || !(has_salvage || has_failed) {
            return Ok((copy, applied_offset));
        }
        let salvaged = self.salvage.read(replica, has_failed, range).await.map_err(unavailable)?;
        // A file that was renamed during the search would have passed for missing.
        if replica.with(|replica| replica.has_failed()) != has_failed {
            return Err(Status::unavailable("the log is being rebuilt"));
        }
        Ok((copy.or_salvaged(salvaged), Offset(0)))
    }
}
