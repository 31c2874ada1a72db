//! Fetch, with long polling.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::FetchPartition;
use millrace_cluster::{LeaderEpoch, Offset, TopicId};
use millrace_log::LogError;
use millrace_replica::ReplicaError;
use millrace_wire::request::TopicRef;
use millrace_wire::response::{FetchResponse, FetchedPartition, FetchedTopic};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use super::codes::Failure;
use super::{lookup, millis};
use crate::disk::Reader;
use crate::hosted::{Hosted, Read};
use crate::node::Node;

/// The most records in one answer, whatever the client allows, unless one batch is larger.
const MAX_RESPONSE_BYTES: usize = 16 << 20;
/// A parked request holds memory that others may need.
const MAX_WAIT: Duration = Duration::from_secs(60);
const FIRST_VERSION_WITH_TOPIC_IDS: i16 = 13;
const READ_COMMITTED: i8 = 1;

/// One partition of a request, and what has been gathered for it so far.
struct Cursor {
    /// `None` once nothing more can be added.
    hosted: Option<Arc<Hosted>>,
    stated_epoch: Option<LeaderEpoch>,
    /// Of the first read. All later ones must be from the same leadership.
    epoch: Option<LeaderEpoch>,
    next: Offset,
    room_bytes: usize,
    fetched: FetchedPartition,
}

/// The whole response so far.
struct Tally {
    size_bytes: usize,
    max_bytes: usize,
    /// There is an error to report, or more is there than fits.
    is_pressing: bool,
}

/// Waits for `min_bytes` until the request's deadline, or until `give_up`.
pub(super) async fn fetch(
    node: &Arc<Node>,
    version: i16,
    request: FetchRequest,
    wake: &Arc<Notify>,
    give_up: impl Future<Output = ()>,
) -> FetchResponse {
    // No session is ever made (KIP-227), so only an incremental request can name one in error.
    if !matches!(request.session_epoch, -1 | 0) {
        return FetchResponse { error: Some(Code::FetchSessionIdNotFound), topics: Vec::new() };
    }
    let deadline = Instant::now() + millis(request.max_wait_ms).min(MAX_WAIT);
    let mut cursors = open_cursors(node, version, &request);
    let mut tally = Tally {
        size_bytes: 0,
        max_bytes: size(request.max_bytes).min(MAX_RESPONSE_BYTES),
        is_pressing: cursors.is_empty() || cursors.iter().any(|cursor| cursor.hosted.is_none()),
    };
    let mut time_up = pin!(async {
        tokio::select! { biased; () = sleep_until(deadline) => {}, () = give_up => {} }
    });
    loop {
        for cursor in &mut cursors {
            if let Err(failure) = cursor.gather(node, wake, &mut tally).await {
                cursor.fail(failure.code);
                tally.is_pressing = true;
            }
        }
        let has_enough = tally.size_bytes >= size(request.min_bytes);
        if has_enough || tally.is_pressing || request.max_wait_ms <= 0 {
            break;
        }
        tokio::select! { biased; () = &mut time_up => break, () = wake.notified() => {} }
    }
    let mut partitions = cursors.into_iter().map(|cursor| cursor.fetched);
    let topics = request.topics.into_iter().map(|topic| FetchedTopic {
        partitions: partitions.by_ref().take(topic.partitions.len()).collect(),
        id: TopicId(topic.topic_id.as_u128()),
        name: topic.topic,
    });
    FetchResponse { error: None, topics: topics.collect() }
}

fn open_cursors(node: &Node, version: i16, request: &FetchRequest) -> Vec<Cursor> {
    let state = node.state();
    let cursors = request.topics.iter().flat_map(|asked| {
        let named = match version {
            ..FIRST_VERSION_WITH_TOPIC_IDS => TopicRef::Name(asked.topic.clone()),
            _ => TopicRef::Id(TopicId(asked.topic_id.as_u128())),
        };
        let topic = lookup::topic(&state, &named);
        asked.partitions.iter().map(move |partition| {
            let hosted = lookup::replica(node, topic, partition.partition);
            Cursor::new(hosted, partition, request.isolation_level == READ_COMMITTED)
        })
    });
    cursors.collect()
}

impl Cursor {
    fn new(
        hosted: Result<Arc<Hosted>, Code>,
        asked: &FetchPartition,
        lists_aborted: bool,
    ) -> Cursor {
        let mut cursor = Cursor {
            hosted: None,
            stated_epoch: lookup::stated_epoch(asked.current_leader_epoch),
            epoch: None,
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

    fn fail(&mut self, code: Code) {
        (self.hosted, self.fetched) = (None, FetchedPartition::failed(self.fetched.index, code));
    }

    /// Adds what has been committed since the last call.
    async fn gather(
        &mut self,
        node: &Arc<Node>,
        wake: &Arc<Notify>,
        tally: &mut Tally,
    ) -> Result<(), Failure> {
        let Some(hosted) = self.hosted.clone() else { return Ok(()) };
        let max_bytes = self.room_bytes.min(tally.max_bytes.saturating_sub(tally.size_bytes));
        // The first batch comes whole, or a client with small limits could never get past it.
        let at_least_one = tally.size_bytes == 0;
        let read = hosted.with(node, |replica| {
            let serving = replica.serving(self.stated_epoch)?;
            if *self.epoch.get_or_insert(serving.epoch) != serving.epoch {
                return Err(ReplicaError::NotLeader);
            }
            serving.check_offset(self.next)?;
            let committed = serving.high_watermark;
            (self.fetched.high_watermark, self.fetched.last_stable_offset) = (committed, committed);
            self.fetched.log_start_offset = serving.log.start_offset();
            replica.park(wake);
            replica
                .read(self.next, committed, max_bytes, at_least_one)
                .ok_or(ReplicaError::NotLeader)
        })?;
        let was_unlocked = matches!(read, Read::OnDisk(_));
        let batches = match hosted.finish_read(node, Reader::Other, read).await {
            // Retention overtook the read. The client asks again, and is told so.
            Err(LogError::Stale) => {
                tally.is_pressing = true;
                return Ok(());
            }
            batches => batches?,
        };
        if was_unlocked {
            let is_same_leader = hosted.with(node, |replica| replica.serving(self.epoch).is_ok());
            is_same_leader.then_some(()).ok_or(ReplicaError::NotLeader)?;
        }
        let size_bytes = batches.size_bytes();
        tally.size_bytes += size_bytes;
        tally.is_pressing |= batches.end < self.fetched.high_watermark;
        self.room_bytes = self.room_bytes.saturating_sub(size_bytes);
        self.next = batches.end;
        self.fetched.records.extend(batches.chunks);
        Ok(())
    }
}

fn size(stated: i32) -> usize {
    stated.max(0) as usize
}
