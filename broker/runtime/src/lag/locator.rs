//! The partition leader's side of measuring lag: where a committed offset is in its log, and the
//! timestamp of the first record from that offset on.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchHeader, Codec, batches, first_record_at_or_after};
use millrace_log::Log;
use millrace_rpc::proto::locate_request::GroupOffset;
use millrace_rpc::proto::locate_response::Location;
use millrace_rpc::proto::{LocateRequest, LocateResponse};
use millrace_runtime::Runtime;
use tonic::Status;

use crate::metadata_cache::MetadataCache;
use crate::replica::{LocalReplica, Replicas};
use crate::storage::{DiskIo, ReadPriority};

/// The most offsets that one scrape measures, over all groups together.
pub(super) const MAX_MEASURED_OFFSETS: usize = 50_000;
/// The time for all the reads of one request. What is left over is read for the next scrape.
pub(super) const READ_TIME: Duration = Duration::from_millis(1500);
/// Consumers share the threads that read.
const MAX_CONCURRENT_READS: usize = 2;
/// The first batch mostly has the record. A run of aborted batches is passed in reads of growing size.
const FIRST_READ_BYTES: usize = 4 << 10;
const MAX_DOUBLINGS: usize = 8;
const MAX_READS: usize = 40;

#[derive(Debug)]
pub(crate) struct OffsetLocator {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) disk: Arc<DiskIo>,
}

/// A search for the first record that a consumer would get in the range `from..below`.
struct Search {
    replica: Arc<LocalReplica>,
    epoch: LeaderEpoch,
    from: Offset,
    below: Offset,
}

enum FirstRecord {
    At(Timestamp),
    /// The range holds only transaction markers and aborted records.
    None,
}

impl OffsetLocator {
    pub(crate) async fn serve(&self, request: LocateRequest) -> Result<LocateResponse, Status> {
        self.metadata.check_cluster_id(request.cluster_id)?;
        if request.offsets.len() > MAX_MEASURED_OFFSETS {
            return Err(Status::invalid_argument("the request has too many offsets"));
        }
        let (mut locations, mut searches) = (Vec::new(), Vec::new());
        for (index, committed) in request.offsets.into_iter().enumerate() {
            let (location, search) = self.locate(committed).unwrap_or_default();
            locations.push(location);
            searches.extend(search.map(|search| (index, search)));
            tokio::task::consume_budget().await;
        }
        let mut outcomes = stream::iter(searches)
            .map(|(index, search): (usize, Search)| async move {
                (index, self.find_first_record(search).await)
            })
            .buffer_unordered(MAX_CONCURRENT_READS);
        let collect = async {
            while let Some((index, outcome)) = outcomes.next().await {
                match outcome {
                    Some(FirstRecord::At(timestamp)) => {
                        locations[index].timestamp = Some(timestamp.0)
                    }
                    Some(FirstRecord::None) => locations[index].is_at_end = true,
                    None => {}
                }
                tokio::task::consume_budget().await;
            }
        };
        _ = self.runtime.timeout(READ_TIME, collect).await;
        Ok(LocateResponse { locations })
    }

    /// Returns `None` unless this broker leads the partition.
    fn locate(&self, committed: GroupOffset) -> Option<(Location, Option<Search>)> {
        let replica = self.replicas.get(committed.partition?.into())?;
        let (epoch, log_start_offset, high_watermark) = replica.with(|replica| {
            let serving = replica.serving(None).ok()?;
            Some((serving.leader_epoch, serving.log_start_offset(), serving.latest_offset().ok()?))
        })?;
        let from = Offset(committed.offset).max(log_start_offset);
        let is_at_end = from >= high_watermark;
        let location = Location {
            is_leader: true,
            log_start_offset: log_start_offset.0,
            high_watermark: high_watermark.0,
            is_at_end,
            timestamp: None,
        };
        let search = Search { replica, epoch, from, below: high_watermark };
        Some((location, (committed.wants_record && !is_at_end).then_some(search)))
    }

    /// Returns `None` if the search fails.
    async fn find_first_record(
        &self,
        Search { replica, epoch, from, below }: Search,
    ) -> Option<FirstRecord> {
        let mut next = from;
        for count in 0..MAX_READS {
            let max_bytes = FIRST_READ_BYTES << count.min(MAX_DOUBLINGS);
            let read = replica.with(|replica| replica.read(next, below, max_bytes, true))?;
            let read = replica.finish_read(ReadPriority::Normal, read).await.ok()?;
            let candidates = replica.with(|replica| {
                Some(data_batches(replica.serving(Some(epoch)).ok()?.log, &read.chunks))
            })?;
            for (header, batch) in candidates {
                let find = move || first_record_at_or_after(&batch, Timestamp(i64::MIN), from);
                let found = match header.codec {
                    Codec::None => find(),
                    _ => self.disk.read(ReadPriority::Normal, find).await,
                };
                if let Some((_, timestamp)) = found.ok()? {
                    return Some(FirstRecord::At(timestamp));
                }
            }
            if read.end_offset >= below {
                return Some(FirstRecord::None);
            } else if read.end_offset <= next {
                return None;
            }
            next = read.end_offset;
        }
        None
    }
}

/// Returns the batches that are neither transaction markers nor aborted.
fn data_batches(log: &Log, chunks: &[Bytes]) -> Vec<(BatchHeader, Bytes)> {
    let is_aborted = |header: &BatchHeader| {
        let overlapping =
            || log.aborted_between(header.base_offset, header.end_offset()).unwrap_or_default();
        header.is_transactional()
            && overlapping().iter().any(|aborted| aborted.producer_id == header.producer_id)
    };
    let mut data = Vec::new();
    for chunk in chunks {
        for (header, batch) in batches(chunk).map_while(Result::ok) {
            if !header.is_control() && !is_aborted(&header) {
                data.push((header, chunk.slice_ref(batch)));
            }
        }
    }
    data
}
