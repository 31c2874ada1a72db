//! The leader's end of a stream: sending a follower batches as they are appended.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{BrokerEpoch, BrokerId, PartitionId};
use millrace_metadata::settings::{ThrottleDirection, is_throttled};
use millrace_replica::{FromLeader, Outgoing, ReplicationSession};
use millrace_rpc::proto::LeaderMessage;
use millrace_rpc::proto::leader_message::Item;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::messages::encode_item;
use super::throttle::Throttle;
use crate::disk::Reader;
use crate::hosted::Hosted;
use crate::node::Node;

/// A message is full at this size; it may exceed it by one batch.
const MESSAGE_BYTES: usize = 512 << 10;
const MESSAGE_ITEMS: usize = 4096;
/// Smaller batches are joined, which costs a copy here and saves the follower a write for each.
const JOIN_BELOW_BYTES: usize = 32 << 10;
const REPAIR_PAUSE: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct Feed {
    pub(crate) follower: (BrokerId, BrokerEpoch),
    queue: Mutex<Queue>,
    changed: Notify,
}

type Turn = (Arc<Hosted>, ReplicationSession);

/// Partitions take turns. A subscription is here at most once.
#[derive(Debug, Default)]
struct Queue {
    ready: VecDeque<Turn>,
    /// These wait for the throttle, and for all that are ready. The one with the fewest records to
    /// send goes first: with equal shares, busy ones might all stay behind for ever.
    throttled: VecDeque<(i64, Turn)>,
    credit_bytes: i64,
    throttled_credit_bytes: i64,
    is_closed: bool,
}

enum Next {
    Ready(Turn),
    /// With the follower's credit for it.
    Throttled(Turn, usize),
    Nothing,
    Closed,
}

impl Feed {
    pub(super) fn new(follower: (BrokerId, BrokerEpoch)) -> Feed {
        Feed { follower, queue: Mutex::default(), changed: Notify::new() }
    }

    pub(crate) fn announce(&self, hosted: Arc<Hosted>, subscription: ReplicationSession) {
        let mut queue = self.queue.lock();
        if !queue.is_closed {
            queue.ready.push_back((hosted, subscription));
            self.changed.notify_one();
        }
    }

    /// Commits have begun to wait for the follower's replica of this partition.
    pub(super) fn release(&self, id: PartitionId, subscription: ReplicationSession) {
        let Queue { ready, throttled, .. } = &mut *self.queue.lock();
        if let Some(at) =
            throttled.iter().position(|(_, (hosted, of))| (hosted.id(), *of) == (id, subscription))
        {
            ready.extend(throttled.remove(at).map(|(_, turn)| turn));
            self.changed.notify_one();
        }
    }

    pub(super) fn grant(&self, bytes: u64, throttled_bytes: u64) {
        let queue = &mut *self.queue.lock();
        if queue.credit_bytes <= 0 || throttled_bytes > 0 {
            self.changed.notify_one();
        }
        queue.credit_bytes = queue.credit_bytes.saturating_add_unsigned(bytes);
        queue.throttled_credit_bytes =
            queue.throttled_credit_bytes.saturating_add_unsigned(throttled_bytes);
    }

    pub(super) fn close(&self) {
        *self.queue.lock() = Queue { is_closed: true, ..Queue::default() };
        self.changed.notify_one();
    }

    /// `None` ends the stream.
    pub(super) async fn next_message(&self, node: &Arc<Node>) -> Option<LeaderMessage> {
        let throttle = Throttle::of(node, ThrottleDirection::Sending);
        let (mut items, mut size_bytes, mut throttled_bytes) = (Vec::new(), 0, 0);
        while size_bytes < MESSAGE_BYTES && items.len() < MESSAGE_ITEMS {
            let mut pause = None;
            match self.next_turn(|| {
                // What commits may be waiting for does not wait for a backlog to be read.
                pause = throttle.pause();
                pause.is_none() && size_bytes as u64 == throttled_bytes
            }) {
                Next::Ready(turn) if self.hold_back(node, &turn) => {}
                Next::Ready(turn) => {
                    size_bytes += self.take_turn(node, turn, MESSAGE_BYTES, &mut items).await?
                }
                Next::Throttled(turn, credit_bytes) => {
                    let max_bytes = throttle.quantum_bytes().min(credit_bytes).min(MESSAGE_BYTES);
                    let sent_bytes = self.take_turn(node, turn, max_bytes, &mut items).await?;
                    throttle.charge(sent_bytes);
                    self.queue.lock().throttled_credit_bytes -= sent_bytes as i64;
                    size_bytes += sent_bytes;
                    throttled_bytes += sent_bytes as u64;
                }
                Next::Nothing if !items.is_empty() => break,
                Next::Nothing => match pause {
                    Some(pause) => _ = tokio::time::timeout(pause, self.changed.notified()).await,
                    None => self.changed.notified().await,
                },
                Next::Closed => return None,
            }
        }
        self.queue.lock().credit_bytes -= size_bytes as i64;
        node.metrics.sent.bytes.add(size_bytes as u64);
        node.metrics.sent.throttled_bytes.add(throttled_bytes);
        Some(LeaderMessage { items, throttled_bytes })
    }

    fn next_turn(&self, is_throttle_open: impl FnOnce() -> bool) -> Next {
        let mut queue = self.queue.lock();
        let credit_bytes = queue.throttled_credit_bytes.max(0) as usize;
        if queue.is_closed {
            Next::Closed
        } else if queue.credit_bytes <= 0 {
            Next::Nothing
        } else if let Some(turn) = queue.ready.pop_front() {
            Next::Ready(turn)
        } else if credit_bytes > 0
            && let Some((_, turn)) = queue.throttled.pop_front_if(|_| is_throttle_open())
        {
            Next::Throttled(turn, credit_bytes)
        } else {
            Next::Nothing
        }
    }

    /// Queues a turn for the throttle, if that applies. Under the replica's lock, so that no
    /// [`Feed::release`] comes in between.
    fn hold_back(&self, node: &Arc<Node>, turn: &Turn) -> bool {
        let (follower, hosted) = (self.follower.0, &turn.0);
        hosted.with(node, |replica| {
            let is_held = !replica.is_in_maximal_isr(follower)
                && is_throttled(&node.state(), hosted.id(), &replica.view().partition, follower);
            if is_held {
                let mut queue = self.queue.lock();
                if !queue.is_closed {
                    let unsent = replica.unsent_records(follower);
                    let at = queue.throttled.partition_point(|(other, _)| *other <= unsent);
                    queue.throttled.insert(at, (unsent, turn.clone()));
                }
            }
            is_held
        })
    }

    /// Adds what one partition has to send, and returns its size; `None` if the stream must end.
    async fn take_turn(
        &self,
        node: &Arc<Node>,
        (hosted, subscription): Turn,
        max_bytes: usize,
        items: &mut Vec<Item>,
    ) -> Option<usize> {
        let mut send = |message| items.push(encode_item(hosted.id(), subscription, message));
        let planned =
            hosted.with(node, |replica| match replica.poll_send(self.follower, subscription)? {
                Outgoing::Records { from, below, watermarks: marks } => {
                    let reader = if replica.is_in_maximal_isr(self.follower.0) {
                        Reader::InSync
                    } else {
                        Reader::Other
                    };
                    Some((replica.read(from, below, max_bytes, true)?, reader, from, marks))
                }
                Outgoing::Final(verdict) => {
                    send(verdict);
                    None
                }
            });
        let Some((read, reader, from, marks)) = planned else { return Some(0) };
        let (chunks, end) = match hosted.finish_read(node, reader, read).await {
            Ok(batches) => (batches.chunks, batches.end),
            // Retention or compaction overtook the read, and the next turn sees that.
            Err(millrace_log::LogError::Stale) => (Vec::new(), from),
            // This partition waits for its repair, and the stream goes on with the others.
            Err(millrace_log::LogError::CorruptRange { .. }) => {
                let (node, follower) = (node.clone(), self.follower.0);
                node.clone().spawn(async move {
                    tokio::time::sleep(REPAIR_PAUSE).await;
                    hosted.announce_again(&node, follower, subscription);
                });
                return Some(0);
            }
            // The replica has failed, and with it the subscription.
            Err(error) if error.is_fatal() => return Some(0),
            // The follower's pause before it dials again is our pause before we try again.
            Err(_) => return None,
        };
        if !hosted.with(node, |replica| replica.handle_sent(self.follower, subscription, end)) {
            return Some(0);
        }
        let size_bytes = chunks.iter().map(Bytes::len).sum();
        if chunks.is_empty() {
            send(FromLeader::Records { watermarks: marks, batches: Bytes::new() });
        }
        for run in chunks.chunk_by(|a, b| a.len().max(b.len()) < JOIN_BELOW_BYTES) {
            let batches = if let [one] = run { one.clone() } else { run.concat().into() };
            send(FromLeader::Records { watermarks: marks, batches });
        }
        Some(size_bytes)
    }
}
