//! Copies some partitions from one broker of the source.
//!
//! The log end offset is the mirror's only position, so a new leader continues at exactly the right
//! record. A fetcher first fetches the last offset that the local log has, and compares the two records,
//! because the source may have been truncated and written again. Its fetches state the source's leader
//! epoch, so any later election fails a fetch, and every failure leads to another comparison. Where
//! compaction has left gaps in the fetched batches, the fetcher appends only what [`GapFiller`] allows.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{BrokerId, Moment, Offset};
use millrace_kafka_client::raw::FetchedBatches;
use millrace_kafka_client::{Code, Error, IsolationLevel, OffsetSpec, TopicPartition};
use millrace_kafka_wire::batch::{self, BatchError, MirroredBatches, first_difference};
use millrace_log::Log;
use millrace_metadata::mirror::Kind;
use millrace_replica::{MirrorFetch, ReplicaError};
use millrace_runtime::Runtime;

use super::gaps::{FetchOffsets, GapFiller};
use super::source::{FetchAssignment, SourceBroker, source_problem};
use super::source_states::{SourceState, SourceStates};
use crate::clock::BrokerClock;
use crate::replica::{LocalReplica, Replicas};
use crate::storage::{DiskIo, FreeSpace, ReadPriority};

const FETCH_MAX_WAIT: Duration = Duration::from_millis(500);
const RETRY_PAUSE: Duration = Duration::from_millis(250);
const IDLE_PAUSE: Duration = Duration::from_millis(20);
/// After this long, the other partitions continue without one whose followers are slow.
const COMMIT_WAIT: Duration = Duration::from_millis(250);

/// The parts of this broker that fetchers append to.
#[derive(Debug)]
pub(crate) struct Destination {
    pub(crate) broker_id: BrokerId,
    pub(crate) clock: Arc<BrokerClock>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) disk: Arc<DiskIo>,
    pub(crate) free_space: Arc<FreeSpace>,
}

pub(super) struct Fetcher {
    pub(super) runtime: Arc<dyn Runtime>,
    pub(super) source: SourceBroker,
    pub(super) destination: Arc<Destination>,
    pub(super) source_states: Arc<SourceStates>,
    pub(super) gap_filler: Arc<GapFiller>,
}

struct PartitionFetchState {
    assignment: FetchAssignment,
    replica: Arc<LocalReplica>,
    /// The local log end offset when the fetch was planned.
    end_offset: Offset,
    source_start_offset: Offset,
    /// Whether the last local record has been compared with the source since the last failure.
    is_verified: bool,
    has_diverged: bool,
    retry_at: Moment,
}

/// One partition of a fetch response, after its batches have been validated.
struct CheckedPartition {
    source_start_offset: Offset,
    source_end_offset: Offset,
    batches: Result<MirroredBatches, BatchError>,
}

impl Fetcher {
    pub(super) async fn run(self, assignments: Vec<FetchAssignment>) {
        let mut partitions = Vec::from_iter(assignments.into_iter().filter_map(|assignment| {
            Some(PartitionFetchState {
                replica: self.destination.replicas.get(assignment.id)?,
                assignment,
                end_offset: Offset(0),
                source_start_offset: Offset(0),
                is_verified: false,
                has_diverged: false,
                retry_at: Moment::default(),
            })
        }));
        while !partitions.is_empty() {
            // The partitions take turns at being first, because the response has a size limit.
            partitions.rotate_left(1);
            let max_bytes = self.source.throttle.acquire().await;
            let mut ready = Vec::new();
            for partition in &mut partitions {
                if self.prepare_fetch(partition) {
                    ready.push(partition);
                }
            }
            if ready.is_empty() {
                self.runtime.sleep(IDLE_PAUSE).await;
            } else {
                self.fetch(ready, max_bytes).await;
            }
            partitions.retain(|partition| !partition.has_diverged);
        }
    }

    /// Returns whether the partition is ready to be fetched. It is not until all its records are
    /// committed, which keeps the followers in the ISR.
    fn prepare_fetch(&self, partition: &mut PartitionFetchState) -> bool {
        let now = self.runtime.now();
        let offsets = partition.replica.with(|replica| {
            replica.handle_source_start(partition.source_start_offset, now)?;
            replica.check_min_isr()?;
            let serving = replica.serving(Some(partition.assignment.leader_epoch))?;
            Ok::<_, ReplicaError>((serving.high_watermark, serving.log.end_offset()))
        });
        if now < partition.retry_at {
            return false;
        }
        match offsets {
            Ok((high_watermark, end_offset)) => {
                partition.end_offset = end_offset;
                high_watermark == end_offset && !self.gap_filler.is_scanning(&partition.assignment)
            }
            Err(error) => {
                self.back_off(partition, partition.rejected(&error));
                false
            }
        }
    }

    async fn fetch(&self, partitions: Vec<&mut PartitionFetchState>, max_bytes: i32) {
        let SourceBroker { client, address, throttle, .. } = &self.source;
        let targets = Vec::from_iter(
            partitions.iter().map(|state| (&state.assignment.source, state.fetch_offset())),
        );
        let isolation = IsolationLevel::ReadUncommitted;
        let fetch = client.fetch_raw(address, &targets, max_bytes, FETCH_MAX_WAIT, isolation);
        let responses = match fetch.await {
            Ok(responses) => responses,
            Err(error) => {
                for partition in partitions {
                    self.handle_source_error(partition, &error);
                }
                return;
            }
        };
        let fetched = responses.iter().flatten().flatten();
        throttle.charge(fetched.map(|fetched| fetched.bytes.len()).sum());
        // The check runs off the runtime's threads, because a batch may decompress to a thousand times its size.
        let check_all = move || {
            let check = |response: Option<Result<_, _>>| Some(response?.map(CheckedPartition::new));
            Vec::from_iter(responses.into_iter().map(check))
        };
        let responses = self.destination.disk.read(ReadPriority::Normal, check_all).await;

        let (mut out_of_range, mut appended) = (Vec::new(), Vec::new());
        for (partition, response) in partitions.into_iter().zip(responses) {
            match response {
                None => {}
                Some(Err(error)) if error.code() == Some(Code::OffsetOutOfRange) => {
                    out_of_range.push(partition);
                }
                Some(Err(error)) => self.handle_source_error(partition, &error),
                Some(Ok(checked)) => match self.handle_batches(partition, checked).await {
                    Ok(Some(end_offset)) => appended.push((partition, end_offset)),
                    Ok(None) => {}
                    Err(state) => self.back_off(partition, state),
                },
            }
            tokio::task::consume_budget().await;
        }
        self.handle_out_of_range(out_of_range).await;
        let commits = async {
            for (partition, end_offset) in appended {
                let leader_epoch = partition.assignment.leader_epoch;
                _ = partition.replica.wait_for_commit(leader_epoch, end_offset).await;
            }
        };
        _ = self.runtime.timeout(COMMIT_WAIT, commits).await;
    }

    /// Returns the log end offset, if the log may have grown.
    async fn handle_batches(
        &self,
        partition: &mut PartitionFetchState,
        CheckedPartition { source_start_offset, source_end_offset, batches }: CheckedPartition,
    ) -> Result<Option<Offset>, SourceState> {
        let mut batches = batches.map_err(|error| partition.unreadable(&error))?;
        let end_offset = partition.end_offset;
        let overlap = batches.split_before(end_offset);
        let is_verifying = partition.fetch_offset() < end_offset;
        if is_verifying && !overlap.is_empty() {
            self.verify_last_record(partition, overlap.clone()).await?;
        } else if is_verifying && batches.base_offset().is_none() {
            if source_end_offset < end_offset {
                // A new source leader may not know yet what is committed.
                return Err(partition.truncated(Kind::Passing));
            }
            // The response's size limit has left this partition out.
            return Ok(None);
        }
        if batch::batches(&overlap).flatten().any(|(header, _)| header.end_offset() > end_offset) {
            if !is_verifying {
                return Err(SourceState::Diverged(format!(
                    "a batch in {} of the source spans offset {end_offset}, where the copy ends",
                    partition.name()
                )));
            }
            // Some brokers build their batches for each fetch, so the next fetch may start at the right offset.
            batches = MirroredBatches::default();
        }
        // No checksum covers these offsets. Kafka's high watermark may also just lag behind its response.
        let is_beyond_end = batches.truncate(source_end_offset) && batches.base_offset().is_none();
        if is_beyond_end || source_start_offset > source_end_offset {
            return Err(SourceState::Problem(Kind::Passing.with_message(format!(
                "the source returned offsets of {} that are beyond its high watermark",
                partition.name()
            ))));
        }
        partition.is_verified = true;
        partition.source_start_offset = source_start_offset;

        let PartitionFetchState { assignment, replica, .. } = &*partition;
        let offsets = FetchOffsets {
            source_start: source_start_offset,
            copy_end: end_offset,
            source_end: source_end_offset,
        };
        let filled =
            self.gap_filler.fill(&self.source, assignment, replica, offsets, batches).await;
        let Some((batches, progress)) = filled.map_err(|error| partition.unreadable(&error))?
        else {
            return Ok(None);
        };
        let fetch = MirrorFetch {
            fetch_offset: end_offset,
            batches,
            source_start_offset,
            source_end_offset,
        };
        let new_end_offset = self.append(partition, fetch)?;
        self.gap_filler.handle_appended(assignment, progress);
        self.source_states.set(assignment.id, SourceState::Agrees(true));
        Ok(new_end_offset)
    }

    /// Returns the log end offset, unless there was nothing to do.
    fn append(
        &self,
        partition: &PartitionFetchState,
        fetch: MirrorFetch,
    ) -> Result<Option<Offset>, SourceState> {
        let Destination { broker_id, clock, disk, free_space, .. } = &*self.destination;
        let size_bytes = fetch.batches.size_bytes();
        if size_bytes == 0 && fetch.fetch_offset >= fetch.source_start_offset {
            return Ok(None);
        }
        if size_bytes > 0 && !free_space.try_take(size_bytes) {
            let message = format!("the volume of broker {broker_id} is full");
            return Err(SourceState::Problem(Kind::Lasting.with_message(message)));
        }
        let appended = partition.replica.with(|replica| {
            replica.serving(Some(partition.assignment.leader_epoch))?;
            disk.append(size_bytes, || {
                replica.handle_mirror_fetch(fetch, clock.now(), clock.timestamp())
            })?;
            Ok(replica.log().map(Log::end_offset))
        });
        appended.map_err(|error| partition.rejected(&error))
    }

    /// Compares the last local batch with the source's batches for the same offsets.
    async fn verify_last_record(
        &self,
        partition: &PartitionFetchState,
        source_batches: Bytes,
    ) -> Result<(), SourceState> {
        let last_offset = partition.end_offset + -1;
        let read = partition.replica.with(|replica| {
            // Retention may have deleted all that there was to compare.
            if replica.log()?.first_stored_offset() > last_offset {
                return None;
            }
            replica.read(last_offset, partition.end_offset, 1, true)
        });
        let Some(read) = read else { return Ok(()) };
        let read = partition.replica.finish_read(ReadPriority::Normal, read).await;
        let Some(local_batch) = read.ok().and_then(|mut batches| batches.chunks.pop()) else {
            return Err(partition.rejected(&ReplicaError::MirrorFetchOutdated));
        };
        let compare = move || first_difference(&local_batch, &source_batches);
        match self.destination.disk.read(ReadPriority::Normal, compare).await {
            Ok(None) => Ok(()),
            Ok(Some(offset)) => Err(SourceState::Diverged(format!(
                "the source has another record at offset {offset} of {}, so it was truncated or recreated",
                partition.name()
            ))),
            Err(error) => Err(partition.unreadable(&error)),
        }
    }

    /// The source has either deleted each partition's fetch offset, or ends before it.
    async fn handle_out_of_range(&self, partitions: Vec<&mut PartitionFetchState>) {
        let SourceBroker { client, metadata, .. } = &self.source;
        let names = Vec::from_iter(partitions.iter().map(|partition| partition.name().clone()));
        let start_offsets = client
            .list_offsets(metadata, &names, OffsetSpec::Earliest, IsolationLevel::ReadUncommitted)
            .await;
        for partition in partitions {
            match &start_offsets[partition.name()] {
                Ok(start) if *start > partition.fetch_offset() => {
                    partition.source_start_offset = *start;
                }
                Ok(_) => self.back_off(partition, partition.truncated(Kind::Lasting)),
                Err(error) => self.handle_source_error(partition, error),
            }
        }
    }

    fn handle_source_error(&self, partition: &mut PartitionFetchState, error: &Error) {
        self.back_off(partition, SourceState::Problem(source_problem(error)));
        self.source.metadata_refresh.notify_one();
    }

    fn back_off(&self, partition: &mut PartitionFetchState, state: SourceState) {
        partition.has_diverged = matches!(state, SourceState::Diverged(_));
        partition.is_verified = false;
        partition.retry_at = self.runtime.now() + RETRY_PAUSE;
        self.source_states.set(partition.assignment.id, state);
    }
}

impl CheckedPartition {
    fn new(fetched: FetchedBatches) -> CheckedPartition {
        CheckedPartition {
            source_start_offset: fetched.log_start_offset,
            source_end_offset: fetched.high_watermark,
            batches: MirroredBatches::check(&fetched.bytes),
        }
    }
}

impl PartitionFetchState {
    fn name(&self) -> &TopicPartition {
        &self.assignment.source.partition
    }

    fn fetch_offset(&self) -> Offset {
        let wanted = if self.is_verified { self.end_offset } else { self.end_offset + -1 };
        wanted.max(self.source_start_offset)
    }

    /// This is not yet a divergence, because a deposed source leader would respond in the same way. If the
    /// source grows past the copy with other records, the comparison of the last record detects that.
    fn truncated(&self, kind: Kind) -> SourceState {
        SourceState::Problem(kind.with_message(format!(
            "{} ends before offset {} at the source, so it was truncated or recreated",
            self.name(),
            self.end_offset
        )))
    }

    fn unreadable(&self, error: &BatchError) -> SourceState {
        let (name, offset) = (self.name(), self.fetch_offset());
        let message = format!("{name} cannot be copied from offset {offset}: {error}");
        SourceState::Problem(Kind::Lasting.with_message(message))
    }

    fn rejected(&self, error: &ReplicaError) -> SourceState {
        let message = format!("the copy of {} cannot be appended to: {error}", self.name());
        match error {
            ReplicaError::MarkersLost => SourceState::Diverged(message),
            _ => SourceState::Problem(Kind::Passing.with_message(message)),
        }
    }
}
