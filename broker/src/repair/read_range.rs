//! Both ends of `ReadRange`, by which a replica asks the others for their copies of a range.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use millrace_ids::{BrokerId, LeaderEpoch, Offset, PartitionId};
use millrace_log::{Log, LogError, RangeCopy, RepairRange};
use millrace_metadata::BrokerStatus;
use millrace_rpc::MAX_MESSAGE_BYTES;
use millrace_rpc::proto::read_range_response::Outcome;
use millrace_rpc::proto::{ReadRangeRequest, ReadRangeResponse};
use tonic::Status;

use crate::disk::Reader;
use crate::node::Node;

/// A failed replica has no index to go by, and may have to read a whole segment.
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Collects the answers of `sources`, until one has a sound copy.
pub(super) async fn ask_sources(
    node: &Node,
    partition: PartitionId,
    sources: Vec<BrokerId>,
    wanted: RepairRange,
) -> Vec<(BrokerId, RangeCopy)> {
    let ask = |source| async move { Some((source, ask(node, partition, source, wanted).await?)) };
    let mut calls: FuturesUnordered<_> = sources.into_iter().map(ask).collect();
    let mut answers = Vec::new();
    while let Some(answer) = calls.next().await {
        answers.extend(answer);
        if matches!(answers.last(), Some((_, RangeCopy::Intact { .. }))) {
            break;
        }
    }
    answers
}

async fn ask(
    node: &Node,
    partition: PartitionId,
    source: BrokerId,
    wanted: RepairRange,
) -> Option<RangeCopy> {
    let state = node.state();
    let broker = state.broker(source).filter(|broker| broker.status != BrokerStatus::Dead)?;
    let request = ReadRangeRequest {
        cluster_id: state.id().map(Into::into),
        partition: Some(partition.into()),
        start_offset: wanted.start.0,
        end_offset: wanted.end.0,
        leader_epoch: wanted.epoch.0,
        broker: source.0,
    };
    let mut client = node.peers.client(node, broker).max_decoding_message_size(MAX_MESSAGE_BYTES);
    let response = match tokio::time::timeout(CALL_TIMEOUT, client.read_range(request))
        .await
        .ok()?
    {
        Ok(response) => response.into_inner(),
        Err(status) => {
            tracing::debug!(%partition, %source, %status, "a replica did not describe its copy");
            return None;
        }
    };
    let end = Some(Offset(response.end_offset)).filter(|&end| end > wanted.start)?.min(wanted.end);
    match response.outcome() {
        Outcome::Intact => Some(RangeCopy::Intact { batches: response.batches, end }),
        Outcome::Missing => Some(RangeCopy::Missing { end }),
        Outcome::Unreplicated => Some(RangeCopy::Unreplicated { end }),
        Outcome::Deleted => Some(RangeCopy::Deleted { end }),
        Outcome::Unspecified => None,
    }
}

pub(crate) async fn serve_read_range(
    node: &Arc<Node>,
    request: ReadRangeRequest,
) -> Result<ReadRangeResponse, Status> {
    node.admit_peer(request.cluster_id)?;
    let (start, end) = (Offset(request.start_offset), Offset(request.end_offset));
    if start < Offset(0) || end <= start {
        return Err(Status::invalid_argument("the range of offsets is empty or negative"));
    }
    let wanted = RepairRange { start, end, epoch: LeaderEpoch(request.leader_epoch) };
    let partition = request.partition.filter(|_| request.broker == node.id.0);
    let hosted = partition.and_then(|partition| node.replica(partition.into()));
    let hosted = hosted.ok_or_else(|| Status::unavailable("the replica is not open here"))?;
    let (job, has_salvage, has_failed) = hosted.with(node, |replica| {
        let job = replica.log().map(|log| log.plan_copy(wanted));
        (job, replica.log().is_some_and(Log::has_salvage), replica.has_failed())
    });
    let unavailable = |error: LogError| Status::unavailable(error.to_string());
    let mut copy = match job {
        Some(job) => {
            hosted.run_read(node, Reader::Other, || job.run()).await.map_err(unavailable)?
        }
        None if has_failed => RangeCopy::Missing { end },
        None => return Err(Status::unavailable("the log is being opened or truncated")),
    };
    if (has_salvage || has_failed) && !matches!(copy, RangeCopy::Intact { .. }) {
        let (files, path) = (node.disk.files.clone(), node.volume.path_of(hosted.folder));
        let salvage = move || Log::salvage_range(files, path, has_failed, wanted);
        copy = copy.or_salvaged(node.disk.read(Reader::Other, salvage).await.map_err(unavailable)?);
        // A file that was renamed during the search would have passed for missing.
        if hosted.with(node, |replica| replica.has_failed()) != has_failed {
            return Err(Status::unavailable("the log is being rebuilt"));
        }
    }
    let end_offset = copy.end().0;
    let (outcome, batches) = match copy {
        RangeCopy::Intact { batches, .. } => (Outcome::Intact, batches),
        RangeCopy::Missing { .. } => (Outcome::Missing, Bytes::new()),
        RangeCopy::Unreplicated { .. } => (Outcome::Unreplicated, Bytes::new()),
        RangeCopy::Deleted { .. } => (Outcome::Deleted, Bytes::new()),
    };
    Ok(ReadRangeResponse { batches, end_offset, outcome: outcome.into() })
}
