//! Asks other replicas for their copies of a corrupt range, with `ReadRange`.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use millrace_ids::{BrokerId, Offset, PartitionId};
use millrace_log::{RangeCopy, RepairRange};
use millrace_metadata::BrokerStatus;
use millrace_rpc::proto::ReadRangeRequest;
use millrace_rpc::proto::read_range_response::Outcome;
use millrace_runtime::Runtime;

use crate::metadata_cache::MetadataCache;
use crate::peers::Peers;

/// A failed replica has no usable index, and may have to read a whole segment.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct RangeClient {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) peers: Arc<Peers>,
}

impl RangeClient {
    /// Collects the responses of `sources`, until one of them has an intact copy. `purged_offset`
    /// is that of the log under repair.
    pub(super) async fn read_from_any(
        &self,
        partition: PartitionId,
        sources: Vec<BrokerId>,
        range: RepairRange,
        purged_offset: Offset,
    ) -> Vec<(BrokerId, RangeCopy)> {
        let read = |source| async move {
            Some((source, self.read(partition, source, range, purged_offset).await?))
        };
        let mut calls: FuturesUnordered<_> = sources.into_iter().map(read).collect();
        let mut copies = Vec::new();
        while let Some(copy) = calls.next().await {
            copies.extend(copy);
            if matches!(copies.last(), Some((_, RangeCopy::Intact { .. }))) {
                break;
            }
        }
        copies
    }

    async fn read(
        &self,
        partition: PartitionId,
        source: BrokerId,
        range: RepairRange,
        purged_offset: Offset,
    ) -> Option<RangeCopy> {
        let image = self.metadata.image();
        let broker = image.broker(source).filter(|broker| broker.status != BrokerStatus::Dead)?;
        let request = ReadRangeRequest {
            cluster_id: image.id().map(Into::into),
            partition: Some(partition.into()),
            start_offset: range.start.0,
            end_offset: range.end.0,
            leader_epoch: range.epoch.0,
            broker: source.0,
        };
        let mut client = self.peers.client(broker);
        let response = match self
            .runtime
            .timeout(CALL_TIMEOUT, client.read_range(request))
            .await
            .ok()?
        {
            Ok(response) => response.into_inner(),
            Err(status) => {
                tracing::debug!(%partition, %source, %status, "a replica did not describe its copy");
                return None;
            }
        };
        let end = Offset(response.end_offset).min(range.end);
        if end <= range.start {
            return None;
        }
        match response.outcome() {
            Outcome::Intact => {
                let copy = RangeCopy::Intact { batches: response.batches, end };
                Some(copy.check_compacted(
                    range,
                    purged_offset,
                    Offset(response.applied_tombstones_offset),
                ))
            }
            Outcome::Missing => Some(RangeCopy::Missing { end }),
            Outcome::Unreplicated => Some(RangeCopy::Unreplicated { end }),
            Outcome::Deleted => Some(RangeCopy::Deleted { end }),
            Outcome::Unspecified => None,
        }
    }
}
