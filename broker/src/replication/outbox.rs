//! What a follower has to tell one leader on one lane. Later news replaces earlier, so it never
//! holds more than an entry a partition.

use std::collections::HashMap;
use std::mem;
use std::sync::Arc;
use std::task::{Poll, Waker};

use futures::{Stream, stream};
use millrace_ids::{LeaderEpoch, Offset, PartitionId};
use millrace_replica::{Follow, FollowerState, ReplicationSession};
use millrace_rpc::proto::FollowerMessage;
use millrace_rpc::proto::follower_message::{Ack, Leave};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::messages::{encode_follow, encode_standing, encode_subscription};
use super::throttle::MIN_QUANTUM_BYTES;

#[derive(Debug, Default)]
pub(crate) struct Link {
    outbox: Mutex<Outbox>,
    needed: Notify,
}

#[derive(Debug, Default)]
struct Outbox {
    subscriptions: HashMap<PartitionId, ReplicationSession>,
    leaves: HashMap<PartitionId, (ReplicationSession, LeaderEpoch)>,
    follows: HashMap<PartitionId, Follow>,
    acks: HashMap<PartitionId, (ReplicationSession, Offset, FollowerState)>,
    window_bytes: u64,
    credit_bytes: u64,
    throttled_credit_bytes: u64,
    /// Only the latest stream takes messages: HTTP/2 may poll a broken one for a while yet.
    stream: u64,
    waker: Option<Waker>,
}

impl Link {
    pub(crate) fn follow(&self, partition: PartitionId, follow: Follow) {
        let mut outbox = self.outbox.lock();
        outbox.subscriptions.insert(partition, follow.session);
        outbox.follows.insert(partition, follow);
        outbox.wake();
        self.needed.notify_one();
    }

    pub(crate) fn acknowledge(
        &self,
        partition: PartitionId,
        of: ReplicationSession,
        offset: Offset,
        standing: FollowerState,
    ) {
        let mut outbox = self.outbox.lock();
        outbox.acks.insert(partition, (of, offset, standing));
        outbox.wake();
    }

    pub(crate) fn leave(&self, partition: PartitionId, of: ReplicationSession, known: LeaderEpoch) {
        let mut outbox = self.outbox.lock();
        outbox.subscriptions.remove(&partition);
        outbox.follows.remove(&partition);
        outbox.acks.remove(&partition);
        outbox.leaves.insert(partition, (of, known));
        outbox.wake();
    }

    /// Credit travels with the next acknowledgement, unless much of it is owed.
    pub(super) fn grant(&self, bytes: u64) {
        let mut outbox = self.outbox.lock();
        outbox.credit_bytes += bytes;
        if outbox.owes_credit() {
            outbox.wake();
        }
    }

    pub(super) fn grant_throttled(&self, bytes: u64) {
        let mut outbox = self.outbox.lock();
        outbox.throttled_credit_bytes += bytes;
        outbox.wake();
    }

    pub(super) async fn await_subscriptions(&self) {
        while self.outbox.lock().subscriptions.is_empty() {
            self.needed.notified().await;
        }
    }

    /// The messages for a new stream, which ends at the next [`Link::end_stream`].
    /// The leader may have `window_bytes` of records on their way in this stream.
    pub(super) fn begin_stream_within(
        self: Arc<Self>,
        window_bytes: u64,
    ) -> impl Stream<Item = FollowerMessage> {
        let this_stream = {
            let mut outbox = self.outbox.lock();
            (outbox.window_bytes, outbox.credit_bytes) = (window_bytes, window_bytes);
            outbox.throttled_credit_bytes = MIN_QUANTUM_BYTES as u64;
            outbox.leaves.clear();
            outbox.stream
        };
        stream::poll_fn(move |context| {
            let mut outbox = self.outbox.lock();
            if outbox.stream != this_stream {
                return Poll::Ready(None);
            }
            let message = outbox.take_message();
            if message.is_none() {
                outbox.waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(message)
        })
    }

    /// Returns the subscriptions that the stream carried, which ended with it.
    pub(super) fn end_stream(&self) -> Vec<(PartitionId, ReplicationSession)> {
        let mut outbox = self.outbox.lock();
        outbox.stream += 1;
        outbox.wake();
        let all = outbox.subscriptions.iter().map(|(&id, &subscription)| (id, subscription));
        all.filter(|(id, _)| !outbox.follows.contains_key(id)).collect()
    }
}

impl Outbox {
    fn take_message(&mut self) -> Option<FollowerMessage> {
        let is_empty = self.leaves.is_empty() && self.follows.is_empty() && self.acks.is_empty();
        if is_empty && !self.owes_credit() {
            return None;
        }
        let leaves = mem::take(&mut self.leaves).into_iter().map(|(id, (of, known))| Leave {
            session: encode_subscription(id, of),
            leader_epoch: known.0,
        });
        let follows = mem::take(&mut self.follows).into_iter();
        let acks = self.acks.drain().map(|(id, (of, offset, standing))| Ack {
            session: encode_subscription(id, of),
            end_offset: offset.0,
            follower_state: encode_standing(standing),
        });
        Some(FollowerMessage {
            hello: None,
            credit_bytes: mem::take(&mut self.credit_bytes),
            throttled_credit_bytes: mem::take(&mut self.throttled_credit_bytes),
            leaves: leaves.collect(),
            follows: follows.map(|(id, follow)| encode_follow(id, follow)).collect(),
            acks: acks.collect(),
        })
    }

    fn owes_credit(&self) -> bool {
        self.credit_bytes >= (self.window_bytes / 4).max(1) || self.throttled_credit_bytes > 0
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }
}
