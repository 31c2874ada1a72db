//! The partition leader's side of measuring lag: where a committed offset is in its log, and the
//! timestamp of the first record from that offset on.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, stream};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{BatchHeader, Codec, batches, first_record_at_or_after};
use millrace_rpc::proto::locate_request::GroupOffset;
use millrace_rpc::proto::locate_response::Location;
use millrace_rpc::proto::{LocateRequest, LocateResponse};
use millrace_runtime::Runtime;
use tonic::Status;

use crate::metadata_cache::MetadataCache;
use crate::replica::{LocalReplica, Replicas};
use crate::storage::{DiskIo, ReadPriority};
use crate::tier::{RemoteLog, RemoteRead, RemoteReader};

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
    pub(crate) remote_reader: Arc<RemoteReader>,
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
            let (candidates, end_offset) =
                self.read_data_batches(&replica, epoch, next..below, max_bytes).await?;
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
            if end_offset >= below {
                return Some(FirstRecord::None);
            } else if end_offset <= next {
                return None;
            }
            next = end_offset;
        }
        None
    }

    /// Reads from the log or the bucket. Returns the batches that are neither transaction markers nor
    /// aborted, and the offset at which the read ended.
    async fn read_data_batches(
        &self,
        replica: &Arc<LocalReplica>,
        epoch: LeaderEpoch,
        Range { start, end }: Range<Offset>,
        max_bytes: usize,
    ) -> Option<(Vec<(BatchHeader, Bytes)>, Offset)> {
        let remote = replica.with(|locked| {
            RemoteLog::holding(replica.id(), &locked.serving(Some(epoch)).ok()?, start)
        });
        if let Some(log) = remote {
            // A batch at a time, so that the listed transactions are exactly those that overlap it.
            let read = RemoteRead {
                log,
                offsets: start..log.end_offset,
                max_bytes: 0,
                is_sequential: false,
            };
            let read = self.remote_reader.read(&read).await.ok()?;
            let is_aborted = |header: &BatchHeader| {
                read.aborted.iter().any(|aborted| aborted.producer_id == header.producer_id)
            };
            return Some((
                data_batches(std::slice::from_ref(&read.batches), is_aborted),
                read.end_offset,
            ));
        }
        let read = replica.with(|replica| replica.read(start, end, max_bytes, true))?;
        let read = replica.finish_read(ReadPriority::Normal, read).await.ok()?;
        replica.with(|replica| {
            let log = replica.serving(Some(epoch)).ok()?.log;
            let is_aborted = |header: &BatchHeader| {
                let overlapping = log
                    .aborted_between(header.base_offset, header.end_offset())
                    .unwrap_or_default();
                overlapping.iter().any(|aborted| aborted.producer_id == header.producer_id)
            };
            Some((data_batches(&read.chunks, is_aborted), read.end_offset))
        })
    }
}

fn data_batches(
    chunks: &[Bytes],
    is_aborted: impl Fn(&BatchHeader) -> bool,
) -> Vec<(BatchHeader, Bytes)> {
    let mut data = Vec::new();
    for chunk in chunks {
        for (header, batch) in batches(chunk).map_while(Result::ok) {
            let is_skipped =
                header.is_control() || (header.is_transactional() && is_aborted(&header));
            if !is_skipped {
                data.push((header, chunk.slice_ref(batch)));
            }
        }
    }
    data
}
