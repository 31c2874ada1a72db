//! Reading one partition for a fetch.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::fetch_request::FetchPartition;
use millrace_cluster::{BrokerId, LeaderEpoch, Offset};
use millrace_log::LogError;
use millrace_replica::{ReplicaError, Serving};
use millrace_wire::response::{AbortedTransaction, FetchedPartition};
use tokio::sync::Notify;

use super::{MAX_RESPONSE_BYTES, size};
use crate::api::budget::Share;
use crate::api::codes::Failure;
use crate::api::lookup;
use crate::disk::Reader;
use crate::hosted::{Hosted, Locked, Read};
use crate::node::Node;

const FIRST_VERSION_WITH_FOLLOWERS: i16 = 11;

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
    pub(super) max_bytes: usize,
    pub(super) share: &'a mut Share,
    /// What the first read that the budget could not cover would take.
    pub(super) lacking_bytes: Option<usize>,
    /// There is an error to report, or more is there than fits.
    pub(super) is_pressing: bool,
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
                aborted: lists_aborted.then(Vec::new),
                ..FetchedPartition::failed(asked.partition, Code::NotLeaderOrFollower)
            },
        };
        match hosted {
            Ok(hosted) => cursor.hosted = Some(hosted),
            Err(code) => cursor.fail(code),
        }
        cursor
    }

    pub(super) fn fail(&mut self, code: Code) {
        (self.hosted, self.fetched) = (None, FetchedPartition::failed(self.fetched.index, code));
        // As in Kafka.
        let is_unknown = matches!(code, Code::UnknownTopicOrPartition | Code::UnknownTopicId);
        self.fetched.aborted = is_unknown.then(Vec::new);
    }

    /// Adds what has been committed since the last call.
    pub(super) async fn gather(
        &mut self,
        node: &Arc<Node>,
        wake: &Arc<Notify>,
        tally: &mut Tally<'_>,
    ) -> Result<(), Failure> {
        let Some(hosted) = self.hosted.clone() else { return Ok(()) };
        let max_bytes = self.room_bytes.min(tally.max_bytes.saturating_sub(tally.size_bytes));
        // The first batch comes whole, or a client with small limits could never get past it.
        let at_least_one = tally.size_bytes == 0;
        let mut first_bytes = 0;
        let read = hosted.with(node, |replica| {
            let serving = serve(replica, tally.version, self.stated_epoch, self.next)?;
            if *self.epoch.get_or_insert(serving.epoch) != serving.epoch {
                return Err(ReplicaError::NotLeader);
            }
            serving.check_offset(self.next)?;
            self.fetched.high_watermark = serving.high_watermark;
            self.fetched.last_stable_offset = serving.log.stable_offset(serving.high_watermark);
            self.fetched.log_start_offset = serving.log.floor();
            if !tally.nearer.is_empty() && self.fetched.records.is_empty() {
                let mut holders = replica.holders(self.next).into_iter();
                self.fetched.nearer = holders.find(|it| tally.nearer.contains(it));
                if self.fetched.nearer.is_some() {
                    return Ok(None);
                }
            }
            if at_least_one {
                first_bytes = replica.view().settings.max_message_bytes.min(MAX_RESPONSE_BYTES);
            }
            replica.park(wake);
            let read = replica.read(self.next, self.visible_end(), max_bytes, at_least_one);
            Ok(Some(read.ok_or(ReplicaError::NotLeader)?))
        })?;
        let Some(read) = read else {
            tally.is_pressing = true;
            return Ok(());
        };
        let needed_bytes = match &read {
            Read::Cached(batches) => batches.size_bytes(),
            Read::OnDisk(_) => max_bytes.max(first_bytes),
        };
        if needed_bytes > 0 && !tally.share.try_cover(tally.size_bytes + needed_bytes) {
            tally.lacking_bytes.get_or_insert(needed_bytes);
            return Ok(());
        }
        let was_unlocked = matches!(read, Read::OnDisk(_));
        let batches = match hosted.finish_read(node, Reader::Other, read).await {
            // Retention or compaction overtook the read. The client asks again.
            Err(LogError::Stale) => {
                tally.is_pressing = true;
                return Ok(());
            }
            batches => batches?,
        };
        if was_unlocked {
            let is_same_role =
                hosted.with(node, |it| serve(it, tally.version, self.epoch, self.next).is_ok());
            is_same_role.then_some(()).ok_or(ReplicaError::NotLeader)?;
        }
        let size_bytes = batches.size_bytes();
        tally.size_bytes += size_bytes;
        tally.is_pressing |= batches.end < self.visible_end();
        self.room_bytes = self.room_bytes.saturating_sub(size_bytes);
        let from = std::mem::replace(&mut self.next, batches.end);
        if size_bytes > 0
            && let Some(listed) = &mut self.fetched.aborted
        {
            let aborted = hosted.with(node, |it| {
                serve(it, tally.version, self.epoch, self.next)?.aborted(from, self.next)
            })?;
            // Those that began earlier came with the records before these.
            let new = aborted.into_iter().filter(|it| from == self.first || it.first >= from);
            listed.extend(new.map(|it| AbortedTransaction {
                producer_id: it.producer_id,
                first_offset: it.first,
            }));
        }
        self.fetched.records.extend(batches.chunks);
        Ok(())
    }

    /// Only a fetch under `read_committed` lists aborted transactions.
    fn visible_end(&self) -> Offset {
        match self.fetched.aborted {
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
) -> Result<Serving<'_>, ReplicaError> {
    match version {
        ..FIRST_VERSION_WITH_FOLLOWERS => replica.serving(epoch),
        _ => replica.serving_reader(epoch, offset),
    }
}
