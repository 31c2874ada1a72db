//! A leader's side: where an offset stands in its log, and the time of the first record from there.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchHeader, Codec, batches, first_record_at_or_after};
use millrace_log::Log;
use millrace_rpc::proto::locate_response::Location;
use millrace_rpc::proto::{LocateRequest, LocateResponse};
use tonic::Status;

use super::MAX_MEASURED_OFFSETS;
use crate::disk::Reader;
use crate::hosted::Hosted;
use crate::node::Node;

/// For all the reads of one request. What is left is read for the next.
pub(super) const READ_TIME: Duration = Duration::from_millis(1500);
/// Consumers share the threads that read.
const MAX_READS_TOGETHER: usize = 2;
/// Mostly the first batch has the record. A run of aborted ones is passed in growing steps.
const FIRST_READ_BYTES: usize = 4 << 10;
const MAX_DOUBLINGS: usize = 8;
const MAX_STEPS: usize = 40;

struct Search {
    hosted: Arc<Hosted>,
    epoch: LeaderEpoch,
    from: Offset,
    below: Offset,
}

pub(crate) async fn serve_locate(
    node: &Arc<Node>,
    request: LocateRequest,
) -> Result<LocateResponse, Status> {
    node.admit_peer(request.cluster_id)?;
    if request.offsets.len() > MAX_MEASURED_OFFSETS {
        return Err(Status::invalid_argument("too many places"));
    }
    let (mut locations, mut searches) = (Vec::new(), Vec::new());
    for (at, place) in request.offsets.into_iter().enumerate() {
        let location = place.partition.and_then(|id| {
            let hosted = node.replica(id.into())?;
            let (epoch, start, below) = hosted.with(node, |replica| {
                let serving = replica.serving(None).ok()?;
                Some((
                    serving.leader_epoch,
                    serving.log_start_offset(),
                    serving.latest_offset().ok()?,
                ))
            })?;
            let from = Offset(place.offset).max(start);
            let is_at_end = from >= below;
            if place.wants_record && !is_at_end {
                searches.push((at, Search { hosted, epoch, from, below }));
            }
            let (log_start, high_watermark) = (start.0, below.0);
            Some(Location {
                is_leader: true,
                log_start_offset: log_start,
                high_watermark,
                is_at_end,
                timestamp: None,
            })
        });
        locations.push(location.unwrap_or_default());
        tokio::task::consume_budget().await;
    }
    let mut outcomes = stream::iter(searches)
        .map(|(at, search): (usize, Search)| async move { (at, search.run(node).await) })
        .buffer_unordered(MAX_READS_TOGETHER);
    let gather = async {
        while let Some((at, outcome)) = outcomes.next().await {
            locations[at].is_at_end = outcome == Some(None);
            locations[at].timestamp = outcome.flatten().map(|it| it.0);
            tokio::task::consume_budget().await;
        }
    };
    _ = tokio::time::timeout(READ_TIME, gather).await;
    Ok(LocateResponse { locations })
}

impl Search {
    /// The timestamp of the first record that a consumer would be given, if there is one. `None` if
    /// that could not be found out.
    async fn run(self, node: &Arc<Node>) -> Option<Option<Timestamp>> {
        let (Search { hosted, epoch, from, below }, mut next) = (&self, self.from);
        for step in 0..MAX_STEPS {
            let max_bytes = FIRST_READ_BYTES << step.min(MAX_DOUBLINGS);
            let read = hosted.with(node, |it| it.read(next, *below, max_bytes, true))?;
            let read = hosted.finish_read(node, Reader::Other, read).await.ok()?;
            let candidates = hosted.with(node, |replica| {
                Some(data_batches(replica.serving(Some(*epoch)).ok()?.log, &read.chunks))
            })?;
            for (header, batch) in candidates {
                let from = *from;
                let first = move || first_record_at_or_after(&batch, Timestamp(i64::MIN), from);
                let first = match header.codec {
                    Codec::None => first(),
                    _ => node.disk.read(Reader::Other, first).await,
                };
                if let Some((_, timestamp)) = first.ok()? {
                    return Some(Some(timestamp));
                }
            }
            if read.end >= *below {
                return Some(None);
            }
            next = Some(read.end).filter(|&end| end > next)?;
        }
        None
    }
}

fn data_batches(log: &Log, chunks: &[Bytes]) -> Vec<(BatchHeader, Bytes)> {
    let is_aborted = |header: &BatchHeader| {
        let overlapping =
            || log.aborted_between(header.base_offset, header.end_offset()).unwrap_or_default();
        header.is_transactional()
            && overlapping().iter().any(|it| it.producer_id == header.producer_id)
    };
    let all = chunks.iter().flat_map(|chunk| {
        batches(chunk).map_while(Result::ok).map(move |(header, batch)| (header, chunk, batch))
    });
    let data = all.filter(|(header, ..)| !header.is_control() && !is_aborted(header));
    data.map(|(header, chunk, batch)| (header, chunk.slice_ref(batch))).collect()
}
