//! Reads the partitions of a fetch.

use std::sync::Arc;
use std::task::Poll;

use bytes::Bytes;
use futures::future::join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::fetch_request::FetchPartition;
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::replica::{Batches, LocalReplica, LockedReplica, PlannedRead};
use millrace_broker_runtime::storage::ReadPriority;
use millrace_broker_runtime::tier::{RemoteLog, RemoteRead, RemoteReader};
use millrace_ids::{BrokerId, LeaderEpoch, Offset};
use millrace_kafka_wire::response::{AbortedTransaction, FetchedPartition};
use millrace_log::{AppendError, LogError};
use millrace_replica::{ReplicaError, ServingReplica};
use tokio::sync::Notify;

use super::limits::stated_bytes;
use crate::handlers::lookup;
use crate::memory::Reservation;

const FIRST_VERSION_WITH_FOLLOWERS: i16 = 11;
/// This keeps one client from taking all the threads that read.
const MAX_CONCURRENT_READS: usize = 4;

/// One partition of a request, and what has been read for it so far.
pub(super) struct Cursor {
    /// This is `None` once the partition has failed.
    replica: Option<Arc<LocalReplica>>,
    requested_epoch: Option<LeaderEpoch>,
    /// The leader epoch of the first read. All later reads must be from the same epoch.
    read_epoch: Option<LeaderEpoch>,
    next_offset: Offset,
    /// What is left of the client's limit for this partition.
    remaining_bytes: usize,
    pub(super) fetched: FetchedPartition,
}

/// The state of the whole response so far.
pub(super) struct FetchProgress<'a> {
    pub(super) version: i16,
    /// The brokers in the client's rack, one of which may become its preferred read replica (KIP-392).
    pub(super) closer_brokers: Vec<BrokerId>,
    pub(super) max_first_batch_bytes: usize,
    /// Each replica that is read notifies this once it has more.
    pub(super) wake: &'a Arc<Notify>,
    pub(super) remote_reader: &'a RemoteReader,
    pub(super) size_bytes: usize,
    /// The most that the planned reads may add.
    pub(super) planned_bytes: usize,
    pub(super) max_bytes: usize,
    pub(super) reservation: &'a mut Reservation,
    /// The size of the first read that the budget could not cover.
    pub(super) missing_bytes: Option<usize>,
    /// There is an error to report, or there are more records than fit.
    pub(super) must_respond: bool,
}

/// Adds the records that have been committed since the last call.
///
/// Reads from disk run concurrently, as long as each partition gets what it would get if they ran in order.
pub(super) async fn read_available(mut cursors: &mut [Cursor], progress: &mut FetchProgress<'_>) {
    while !cursors.is_empty() {
        let (mut reads, mut planned_count) = (Vec::new(), 0);
        for cursor in cursors.iter_mut() {
            let may_not_fit = !reads.is_empty()
                && progress.projected_bytes() + cursor.remaining_bytes > progress.max_bytes;
            if may_not_fit || reads.len() == MAX_CONCURRENT_READS {
                break;
            }
            if let Some(replica) = cursor.replica.clone() {
                match cursor.plan(&replica, progress) {
                    Ok(None) => {}
                    Ok(Some(PlannedRead::Cached(batches))) => {
                        cursor.complete(Ok(batches), progress)
                    }
                    Ok(Some(read)) => reads.push(read_from_disk(planned_count, replica, read)),
                    Err(error) => cursor.complete(Err(error), progress),
                }
            }
            planned_count += 1;
        }
        let results = join_all(reads).await;
        let first_read = results.first().map(|&(position, _)| position);
        for (position, result) in results {
            cursors[position].complete_disk_read(result, progress);
        }
        progress.planned_bytes = 0;
        // The first read may exceed the limits by a batch. If it found nothing, the next partition may.
        let resume_at = match first_read {
            Some(position) if progress.size_bytes == 0 => position + 1,
            _ => planned_count,
        };
        cursors = &mut cursors[resume_at..];
    }
}

async fn read_from_disk(
    position: usize,
    replica: Arc<LocalReplica>,
    read: PlannedRead,
) -> (usize, Result<Batches, LogError>) {
    (position, replica.finish_read(ReadPriority::Normal, read).await)
}

impl FetchProgress<'_> {
    /// Returns the size that the response will have at most, once the planned reads are done.
    fn projected_bytes(&self) -> usize {
        self.size_bytes + self.planned_bytes
    }
}

impl Cursor {
    pub(super) fn new(
        replica: Result<Arc<LocalReplica>, Code>,
        request: &FetchPartition,
        is_read_committed: bool,
    ) -> Cursor {
        let mut cursor = Cursor {
            replica: None,
            requested_epoch: lookup::leader_epoch(request.current_leader_epoch.max(-1)),
            read_epoch: None,
            next_offset: Offset(request.fetch_offset),
            remaining_bytes: stated_bytes(request.partition_max_bytes),
            fetched: FetchedPartition {
                error: None,
                aborted_transactions: is_read_committed.then(Vec::new),
                ..FetchedPartition::failed(request.partition, Code::NotLeaderOrFollower)
            },
        };
        match replica {
            Ok(replica) => cursor.replica = Some(replica),
            Err(code) => cursor.fail(code),
        }
        cursor
    }

    fn fail(&mut self, code: Code) {
        self.replica = None;
        self.fetched = FetchedPartition::failed(self.fetched.index, code);
        // As in Kafka, these errors come with an empty list, and the others with null.
        let has_empty_list = matches!(
            code,
            Code::UnknownTopicOrPartition | Code::UnknownTopicId | Code::TopicAuthorizationFailed
        );
        self.fetched.aborted_transactions = has_empty_list.then(Vec::new);
    }

    /// Records the partition's offsets, and reserves the memory for a read.
    fn plan(
        &mut self,
        replica: &Arc<LocalReplica>,
        progress: &mut FetchProgress<'_>,
    ) -> Result<Option<PlannedRead>, ApiError> {
        let used_bytes = progress.projected_bytes();
        let max_bytes = self.remaining_bytes.min(progress.max_bytes.saturating_sub(used_bytes));
        // The first batch is sent whole. Otherwise a client with small limits could never get past it.
        let at_least_one = used_bytes == 0;
        let (partition, mut first_batch_bytes, mut remote) = (replica.id(), 0, None);
        let read = replica.with(|replica| {
            let serving = serve(replica, progress.version, self.requested_epoch, self.next_offset)?;
            if *self.read_epoch.get_or_insert(serving.leader_epoch) != serving.leader_epoch {
                return Err(ReplicaError::NotLeader);
            }
            serving.check_offset(self.next_offset)?;
            self.fetched.high_watermark = serving.high_watermark;
            self.fetched.last_stable_offset =
                serving.log.last_stable_offset(serving.high_watermark);
            self.fetched.log_start_offset = serving.log_start_offset();
            remote = RemoteLog::holding(partition, &serving, self.next_offset);
            if !progress.closer_brokers.is_empty() && self.fetched.records.is_empty() {
                let mut candidates = replica.read_replica_candidates(self.next_offset).into_iter();
                self.fetched.preferred_read_replica =
                    candidates.find(|broker| progress.closer_brokers.contains(broker));
                if self.fetched.preferred_read_replica.is_some() {
                    return Ok(None);
                }
            }
            if at_least_one {
                let max_message_bytes = replica.view().settings.max_message_bytes;
                first_batch_bytes = max_message_bytes.min(progress.max_first_batch_bytes);
            }
            replica.delay_fetch(progress.wake);
            if remote.is_some() {
                return Ok(None);
            }
            let read = replica.read(self.next_offset, self.visible_end(), max_bytes, at_least_one);
            Ok(Some(read.ok_or(ReplicaError::NotLeader)?))
        })?;
        if let Some(log) = remote.filter(|_| self.fetched.preferred_read_replica.is_none()) {
            let has_found_gap = self.read_remote(replica, log, max_bytes, progress)?;
            return if has_found_gap { self.plan(replica, progress) } else { Ok(None) };
        }
        let Some(read) = read else {
            // The client is sent to its preferred read replica.
            progress.must_respond = true;
            return Ok(None);
        };
        let needed_bytes = match &read {
            PlannedRead::Cached(batches) => batches.size_bytes(),
            PlannedRead::OnDisk(_) => max_bytes.max(first_batch_bytes),
        };
        if needed_bytes > 0 && !progress.reservation.try_grow_to(used_bytes + needed_bytes) {
            progress.missing_bytes.get_or_insert(needed_bytes);
            return Ok(None);
        }
        if matches!(read, PlannedRead::OnDisk(_)) {
            progress.planned_bytes += needed_bytes;
        }
        Ok(Some(read))
    }

    /// Adds records from the bucket, if they have been downloaded. This never waits, so that it delays
    /// no other partition. Returns whether the rest of the remote history has turned out to be a gap.
    fn read_remote(
        &mut self,
        replica: &Arc<LocalReplica>,
        log: RemoteLog,
        max_bytes: usize,
        progress: &mut FetchProgress<'_>,
    ) -> Result<bool, ApiError> {
        let (reader, used_bytes) = (progress.remote_reader, progress.projected_bytes());
        let offsets = self.next_offset..log.end_offset.min(self.visible_end());
        if offsets.is_empty() {
            return Ok(false);
        }
        let read = RemoteRead { log, offsets, max_bytes, is_sequential: true };
        let Poll::Ready(outcome) = reader.poll_read(&read, progress.wake) else { return Ok(false) };
        let read = outcome.map_err(|error| reader.handle_failure(replica, log, &error))?;
        let size_bytes = read.batches.len();
        if size_bytes == 0 {
            self.next_offset = read.end_offset;
            return Ok(true);
        }
        progress.must_respond |= used_bytes > 0;
        if size_bytes > max_bytes && used_bytes > 0 {
            return Ok(false);
        }
        if !progress.reservation.try_grow_to(used_bytes + size_bytes) {
            progress.missing_bytes.get_or_insert(size_bytes);
            return Ok(false);
        }
        self.list_aborted_transactions(read.aborted);
        // A slice would keep its whole block in memory until the client has read the response.
        let chunks = vec![Bytes::copy_from_slice(&read.batches)];
        self.add_records(Batches { chunks, end_offset: read.end_offset }, progress);
        Ok(false)
    }

    fn complete_disk_read(
        &mut self,
        result: Result<Batches, LogError>,
        progress: &mut FetchProgress<'_>,
    ) {
        let is_in_same_epoch = |replica: &Arc<LocalReplica>| {
            replica.with(|replica| {
                serve(replica, progress.version, self.read_epoch, self.next_offset).is_ok()
            })
        };
        let result = match result {
            // Retention or compaction changed the log during the read. The client will fetch again.
            Err(LogError::Stale) => {
                progress.must_respond = true;
                return;
            }
            Err(error) => Err(error.into()),
            Ok(batches) if self.replica.as_ref().is_some_and(is_in_same_epoch) => Ok(batches),
            Ok(_) => Err(ReplicaError::NotLeader.into()),
        };
        self.complete(result, progress);
    }

    fn complete(&mut self, result: Result<Batches, ApiError>, progress: &mut FetchProgress<'_>) {
        if let Err(error) = result.and_then(|batches| self.add(batches, progress)) {
            self.fail(error.code);
            progress.must_respond = true;
        }
    }

    fn add(&mut self, batches: Batches, progress: &mut FetchProgress<'_>) -> Result<(), ApiError> {
        if !batches.chunks.is_empty() {
            self.add_aborted_transactions(progress.version, batches.end_offset)?;
        }
        self.add_records(batches, progress);
        Ok(())
    }

    fn add_records(&mut self, batches: Batches, progress: &mut FetchProgress<'_>) {
        let size_bytes = batches.size_bytes();
        progress.size_bytes += size_bytes;
        progress.must_respond |= batches.end_offset < self.visible_end();
        self.remaining_bytes = self.remaining_bytes.saturating_sub(size_bytes);
        self.next_offset = batches.end_offset;
        if let Some(replica) = self.replica.as_ref().filter(|_| size_bytes > 0) {
            replica.traffic().fetched_bytes.add(size_bytes as u64);
        }
        self.fetched.records.extend(batches.chunks);
    }

    /// Lists the aborted transactions of the records that were just read from the log, up to `end_offset`.
    fn add_aborted_transactions(
        &mut self,
        version: i16,
        end_offset: Offset,
    ) -> Result<(), ReplicaError> {
        let (Some(replica), Some(_)) = (&self.replica, &self.fetched.aborted_transactions) else {
            return Ok(());
        };
        let aborted = replica.with(|replica| {
            let serving = serve(replica, version, self.read_epoch, end_offset)?;
            let aborted = serving.aborted_transactions(self.next_offset, end_offset);
            if let Err(ReplicaError::Append(AppendError::Log(error))) = &aborted {
                replica.handle_log_error(error);
            }
            aborted
        })?;
        self.list_aborted_transactions(aborted.into_iter().map(|transaction| AbortedTransaction {
            producer_id: transaction.producer_id,
            first_offset: transaction.first_offset,
        }));
        Ok(())
    }

    /// Lists the aborted transactions of the records that are about to be added.
    fn list_aborted_transactions(&mut self, aborted: impl IntoIterator<Item = AbortedTransaction>) {
        let Some(listed) = &mut self.fetched.aborted_transactions else { return };
        // A transaction that began earlier was listed with the records before these.
        let is_first = self.fetched.records.is_empty();
        listed.extend(
            aborted
                .into_iter()
                .filter(|aborted| is_first || aborted.first_offset >= self.next_offset),
        );
    }

    /// Only a fetch under `read_committed` has a list of aborted transactions.
    fn visible_end(&self) -> Offset {
        match self.fetched.aborted_transactions {
            Some(_) => self.fetched.last_stable_offset,
            None => self.fetched.high_watermark,
        }
    }
}

/// A follower serves only clients that know about fetching from followers.
fn serve(
    replica: &mut LockedReplica,
    version: i16,
    epoch: Option<LeaderEpoch>,
    offset: Offset,
) -> Result<ServingReplica<'_>, ReplicaError> {
    match version {
        ..FIRST_VERSION_WITH_FOLLOWERS => replica.serving(epoch),
        _ => replica.serving_consumer(epoch, offset),
    }
}
