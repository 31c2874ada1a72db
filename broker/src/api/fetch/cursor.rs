//! Reading the partitions of a fetch.

use std::sync::Arc;

use futures::future::join_all;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::fetch_request::FetchPartition;
use millrace_ids::{BrokerId, LeaderEpoch, Offset};
use millrace_kafka_wire::response::{AbortedTransaction, FetchedPartition};
use millrace_log::{AppendError, LogError};
use millrace_replica::{ReplicaError, ServingReplica};
use tokio::sync::Notify;

use super::{MAX_RESPONSE_BYTES, size};
use crate::api::budget::Share;
use crate::api::codes::Failure;
use crate::api::lookup;
use crate::disk::Reader;
use crate::hosted::{Hosted, Locked, Read};
use crate::node::Node;
use crate::tail::Batches;

const FIRST_VERSION_WITH_FOLLOWERS: i16 = 11;
/// So that one client does not take all the threads that read.
const MAX_READS_TOGETHER: usize = 4;

/// One partition of a request, and what has been gathered for it so far.
pub(super) struct Cursor {
    /// `None` once nothing more can be added.
    hosted: Option<Arc<Hosted>>,
    stated_epoch: Option<LeaderEpoch>,
    /// Of the first read. All later ones must be from the same leadership.
    epoch: Option<LeaderEpoch>,
    first: Offset,
    next: Offset,
    room_bytes: usize,
    pub(super) fetched: FetchedPartition,
}

/// The whole response so far.
pub(super) struct Tally<'a> {
    pub(super) version: i16,
    /// Followers that would serve the client better.
    pub(super) nearer: Vec<BrokerId>,
    pub(super) size_bytes: usize,
    /// The most that the planned reads may add.
    pub(super) planned_bytes: usize,
    pub(super) max_bytes: usize,
    pub(super) share: &'a mut Share,
    /// What the first read that the budget could not cover would take.
    pub(super) lacking_bytes: Option<usize>,
    /// There is an error to report, or more is there than fits.
    pub(super) is_pressing: bool,
}

/// Adds what has been committed since the last call.
///
/// Reads from disk run together, as far as that gives each partition what it would get in its turn.
pub(super) async fn gather(
    mut cursors: &mut [Cursor],
    node: &Arc<Node>,
    wake: &Arc<Notify>,
    tally: &mut Tally<'_>,
) {
    while !cursors.is_empty() {
        let (mut reads, mut passed) = (Vec::new(), 0);
        for cursor in cursors.iter_mut() {
            let taken_bytes = tally.size_bytes + tally.planned_bytes;
            let may_not_fit =
                !reads.is_empty() && taken_bytes + cursor.room_bytes > tally.max_bytes;
            if may_not_fit || reads.len() == MAX_READS_TOGETHER {
                break;
            }
            if let Some(hosted) = cursor.hosted.clone() {
                match cursor.plan(&hosted, node, wake, tally) {
                    Ok(None) => {}
                    Ok(Some(Read::Cached(batches))) => cursor.take(node, Ok(batches), tally),
                    Ok(Some(read)) => reads.push(read_from_disk(passed, hosted, node, read)),
                    Err(failure) => cursor.take(node, Err(failure), tally),
                }
            }
            passed += 1;
        }
        let outcomes = join_all(reads).await;
        let first = outcomes.first().map(|&(at, _)| at);
        for (at, outcome) in outcomes {
            cursors[at].take_from_disk(node, outcome, tally);
        }
        tally.planned_bytes = 0;
        // The right to a batch beyond the limits passes on, if the first read made no use of it.
        let next = first.filter(|_| tally.size_bytes == 0).map_or(passed, |first| first + 1);
        cursors = &mut cursors[next..];
    }
}

async fn read_from_disk(
    at: usize,
    hosted: Arc<Hosted>,
    node: &Arc<Node>,
    read: Read,
) -> (usize, Result<Batches, LogError>) {
    (at, hosted.finish_read(node, Reader::Other, read).await)
}

impl Cursor {
    pub(super) fn new(
        hosted: Result<Arc<Hosted>, Code>,
        asked: &FetchPartition,
        lists_aborted: bool,
    ) -> Cursor {
        let mut cursor = Cursor {
            hosted: None,
            stated_epoch: lookup::stated_epoch(asked.current_leader_epoch.max(-1)),
            epoch: None,
            first: Offset(asked.fetch_offset),
            next: Offset(asked.fetch_offset),
            room_bytes: size(asked.partition_max_bytes),
            fetched: FetchedPartition {
                error: None,
                aborted_transactions: lists_aborted.then(Vec::new),
                ..FetchedPartition::failed(asked.partition, Code::NotLeaderOrFollower)
            },
        };
        match hosted {
            Ok(hosted) => cursor.hosted = Some(hosted),
            Err(code) => cursor.fail(code),
        }
        cursor
    }

    fn fail(&mut self, code: Code) {
        (self.hosted, self.fetched) = (None, FetchedPartition::failed(self.fetched.index, code));
        // As in Kafka.
        let is_unread = matches!(
            code,
            Code::UnknownTopicOrPartition | Code::UnknownTopicId | Code::TopicAuthorizationFailed
        );
        self.fetched.aborted_transactions = is_unread.then(Vec::new);
    }

    /// Notes the partition's offsets, and reserves the memory for a read.
    fn plan(
        &mut self,
        hosted: &Arc<Hosted>,
        node: &Arc<Node>,
        wake: &Arc<Notify>,
        tally: &mut Tally<'_>,
    ) -> Result<Option<Read>, Failure> {
        let taken_bytes = tally.size_bytes + tally.planned_bytes;
        let max_bytes = self.room_bytes.min(tally.max_bytes.saturating_sub(taken_bytes));
        // The first batch comes whole, or a client with small limits could never get past it.
        let at_least_one = taken_bytes == 0;
        let mut first_bytes = 0;
        let read = hosted.with(node, |replica| {
            let serving = serve(replica, tally.version, self.stated_epoch, self.next)?;
            if *self.epoch.get_or_insert(serving.leader_epoch) != serving.leader_epoch {
                return Err(ReplicaError::NotLeader);
            }
            serving.check_offset(self.next)?;
            self.fetched.high_watermark = serving.high_watermark;
            self.fetched.last_stable_offset =
                serving.log.last_stable_offset(serving.high_watermark);
            self.fetched.log_start_offset = serving.log_start_offset();
            if !tally.nearer.is_empty() && self.fetched.records.is_empty() {
                let mut holders = replica.read_replica_candidates(self.next).into_iter();
                self.fetched.preferred_read_replica = holders.find(|it| tally.nearer.contains(it));
                if self.fetched.preferred_read_replica.is_some() {
                    return Ok(None);
                }
            }
            if at_least_one {
                let largest_bytes = match node.memory.is_ample() {
                    true => MAX_RESPONSE_BYTES,
                    false => node.memory.max_request_bytes(),
                };
                first_bytes = replica.view().settings.max_message_bytes.min(largest_bytes);
            }
            replica.park(wake);
            let read = replica.read(self.next, self.visible_end(), max_bytes, at_least_one);
            Ok(Some(read.ok_or(ReplicaError::NotLeader)?))
        })?;
        let needed_bytes = match &read {
            None => {
                tally.is_pressing = true;
                return Ok(None);
            }
            Some(Read::Cached(batches)) => batches.size_bytes(),
            Some(Read::OnDisk(_)) => max_bytes.max(first_bytes),
        };
        if needed_bytes > 0 && !tally.share.try_cover(taken_bytes + needed_bytes) {
            tally.lacking_bytes.get_or_insert(needed_bytes);
            return Ok(None);
        }
        if matches!(read, Some(Read::OnDisk(_))) {
            tally.planned_bytes += needed_bytes;
        }
        Ok(read)
    }

    fn take_from_disk(
        &mut self,
        node: &Arc<Node>,
        outcome: Result<Batches, LogError>,
        tally: &mut Tally<'_>,
    ) {
        let is_same_role = |hosted: &Arc<Hosted>| {
            hosted.with(node, |it| serve(it, tally.version, self.epoch, self.next).is_ok())
        };
        let outcome = match outcome {
            // Retention or compaction overtook the read. The client asks again.
            Err(LogError::Stale) => return tally.is_pressing = true,
            Err(error) => Err(error.into()),
            Ok(batches) if self.hosted.as_ref().is_some_and(is_same_role) => Ok(batches),
            Ok(_) => Err(ReplicaError::NotLeader.into()),
        };
        self.take(node, outcome, tally);
    }

    fn take(&mut self, node: &Arc<Node>, outcome: Result<Batches, Failure>, tally: &mut Tally<'_>) {
        if let Err(failure) = outcome.and_then(|batches| self.add(node, batches, tally)) {
            self.fail(failure.code);
            tally.is_pressing = true;
        }
    }

    fn add(
        &mut self,
        node: &Arc<Node>,
        batches: Batches,
        tally: &mut Tally<'_>,
    ) -> Result<(), Failure> {
        let size_bytes = batches.size_bytes();
        tally.size_bytes += size_bytes;
        tally.is_pressing |= batches.end < self.visible_end();
        self.room_bytes = self.room_bytes.saturating_sub(size_bytes);
        let from = std::mem::replace(&mut self.next, batches.end);
        if size_bytes > 0
            && let (Some(hosted), Some(listed)) =
                (&self.hosted, &mut self.fetched.aborted_transactions)
        {
            let aborted = hosted.with(node, |it| {
                let aborted = serve(it, tally.version, self.epoch, self.next)?
                    .aborted_transactions(from, self.next);
                if let Err(ReplicaError::Append(AppendError::Log(error))) = &aborted {
                    it.handle_log_error(error);
                }
                aborted
            })?;
            // Those that began earlier came with the records before these.
            let new =
                aborted.into_iter().filter(|it| from == self.first || it.first_offset >= from);
            listed.extend(new.map(|it| AbortedTransaction {
                producer_id: it.producer_id,
                first_offset: it.first_offset,
            }));
        }
        if let Some(hosted) = self.hosted.as_ref().filter(|_| size_bytes > 0) {
            hosted.traffic.fetched_bytes.add(size_bytes as u64);
        }
        self.fetched.records.extend(batches.chunks);
        Ok(())
    }

    /// Only a fetch under `read_committed` lists aborted transactions.
    fn visible_end(&self) -> Offset {
        match self.fetched.aborted_transactions {
            Some(_) => self.fetched.last_stable_offset,
            None => self.fetched.high_watermark,
        }
    }
}

fn serve(
    replica: &mut Locked,
    version: i16,
    epoch: Option<LeaderEpoch>,
    offset: Offset,
) -> Result<ServingReplica<'_>, ReplicaError> {
    match version {
        ..FIRST_VERSION_WITH_FOLLOWERS => replica.serving(epoch),
        _ => replica.serving_consumer(epoch, offset),
    }
}
