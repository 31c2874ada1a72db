//! The messages that this broker, as a follower, has for one leader on one replication stream.
//!
//! A later message replaces an earlier one of its kind, so an outbox never holds more than a few
//! entries for each partition.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::task::{Poll, Waker};

use futures::{Stream, stream};
use indexmap::IndexMap;
use millrace_ids::{BrokerId, LeaderEpoch, Offset, PartitionId};
use millrace_replica::{Follow, FollowerState, ReplicationSession, StreamKind};
use millrace_rpc::proto::FollowerMessage;
use millrace_rpc::proto::follower_message::{Ack, Leave};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

use super::wire::{encode_follow, encode_follower_state, encode_session};

/// The credit for throttled replicas that a stream starts with.
pub(crate) const MIN_THROTTLED_CREDIT_BYTES: usize = 16 << 10;

/// An outbox that needs a stream to this leader.
pub(crate) type NewOutbox = (BrokerId, Arc<FollowerOutbox>);

#[derive(Debug)]
pub(crate) struct FollowerOutboxes {
    outboxes: Mutex<BTreeMap<(BrokerId, StreamKind), Arc<FollowerOutbox>>>,
    /// Each outbox is sent here once, when it is created.
    created: mpsc::UnboundedSender<NewOutbox>,
}

#[derive(Debug, Default)]
pub(crate) struct FollowerOutbox {
    pending: Mutex<Pending>,
    session_added: Notify,
}

#[derive(Debug, Default)]
struct Pending {
    sessions: BTreeMap<PartitionId, ReplicationSession>,
    leaves: BTreeMap<PartitionId, (ReplicationSession, LeaderEpoch)>,
    follows: BTreeMap<PartitionId, Follow>,
    /// This map keeps its capacity, so an acknowledgement allocates nothing.
    acks: IndexMap<PartitionId, (ReplicationSession, Offset, FollowerState)>,
    window_bytes: u64,
    /// The credit that has not been sent to the leader yet.
    credit_bytes: u64,
    throttled_credit_bytes: u64,
    /// Only the latest stream takes messages. HTTP/2 may poll a broken one for a while.
    stream_number: u64,
    waker: Option<Waker>,
}

impl FollowerOutboxes {
    pub(crate) fn new(created: mpsc::UnboundedSender<NewOutbox>) -> FollowerOutboxes {
        FollowerOutboxes { outboxes: Mutex::default(), created }
    }

    pub(super) fn to(&self, leader: BrokerId, kind: StreamKind) -> Arc<FollowerOutbox> {
        let create = || {
            let outbox = Arc::<FollowerOutbox>::default();
            // The receiver is gone only when the broker has halted.
            _ = self.created.send((leader, outbox.clone()));
            outbox
        };
        self.outboxes.lock().entry((leader, kind)).or_insert_with(create).clone()
    }
}

impl FollowerOutbox {
    pub(super) fn follow(&self, partition: PartitionId, follow: Follow) {
        let mut pending = self.pending.lock();
        pending.sessions.insert(partition, follow.session);
        pending.follows.insert(partition, follow);
        pending.wake();
        self.session_added.notify_one();
    }

    pub(super) fn acknowledge(
        &self,
        partition: PartitionId,
        session: ReplicationSession,
        end_offset: Offset,
        state: FollowerState,
    ) {
        let mut pending = self.pending.lock();
        pending.acks.insert(partition, (session, end_offset, state));
        pending.wake();
    }

    pub(super) fn leave(
        &self,
        partition: PartitionId,
        session: ReplicationSession,
        known_epoch: LeaderEpoch,
    ) {
        let mut pending = self.pending.lock();
        pending.sessions.remove(&partition);
        pending.follows.remove(&partition);
        pending.acks.swap_remove(&partition);
        pending.leaves.insert(partition, (session, known_epoch));
        pending.wake();
    }

    /// Credit travels with the next acknowledgement, unless a quarter of the window is owed.
    pub(crate) fn grant_credit(&self, bytes: u64) {
        let mut pending = self.pending.lock();
        pending.credit_bytes += bytes;
        if pending.owes_credit() {
            pending.wake();
        }
    }

    pub(crate) fn grant_throttled_credit(&self, bytes: u64) {
        let mut pending = self.pending.lock();
        pending.throttled_credit_bytes += bytes;
        pending.wake();
    }

    pub(crate) async fn wait_for_sessions(&self) {
        while self.pending.lock().sessions.is_empty() {
            self.session_added.notified().await;
        }
    }

    /// Returns the messages for a new stream, which ends at the next [`FollowerOutbox::end_stream`].
    /// The leader may have `window_bytes` of records in flight on this stream.
    pub(crate) fn begin_stream(
        self: Arc<Self>,
        window_bytes: u64,
    ) -> impl Stream<Item = FollowerMessage> {
        let stream_number = {
            let mut pending = self.pending.lock();
            pending.window_bytes = window_bytes;
            pending.credit_bytes = window_bytes;
            pending.throttled_credit_bytes = MIN_THROTTLED_CREDIT_BYTES as u64;
            pending.leaves.clear();
            pending.stream_number
        };
        stream::poll_fn(move |context| {
            let mut pending = self.pending.lock();
            if pending.stream_number != stream_number {
                return Poll::Ready(None);
            }
            let message = pending.take_message();
            if message.is_none() {
                pending.waker = Some(context.waker().clone());
                return Poll::Pending;
            }
            Poll::Ready(message)
        })
    }

    /// Returns the sessions that the stream carried. They have ended with it.
    pub(crate) fn end_stream(&self) -> Vec<(PartitionId, ReplicationSession)> {
        let mut pending = self.pending.lock();
        pending.stream_number += 1;
        pending.wake();
        let sessions = pending.sessions.iter().map(|(&partition, &session)| (partition, session));
        sessions.filter(|(partition, _)| !pending.follows.contains_key(partition)).collect()
    }
}

impl Pending {
    fn take_message(&mut self) -> Option<FollowerMessage> {
        let is_empty = self.leaves.is_empty() && self.follows.is_empty() && self.acks.is_empty();
        if is_empty && !self.owes_credit() {
            return None;
        }
        let leaves =
            mem::take(&mut self.leaves).into_iter().map(|(partition, (session, epoch))| Leave {
                session: encode_session(partition, session),
                leader_epoch: epoch.0,
            });
        let follows = mem::take(&mut self.follows).into_iter();
        let acks = self.acks.drain(..).map(|(partition, (session, end_offset, state))| Ack {
            session: encode_session(partition, session),
            end_offset: end_offset.0,
            follower_state: encode_follower_state(state),
        });
        Some(FollowerMessage {
            hello: None,
            credit_bytes: mem::take(&mut self.credit_bytes),
            throttled_credit_bytes: mem::take(&mut self.throttled_credit_bytes),
            leaves: leaves.collect(),
            follows: follows.map(|(partition, follow)| encode_follow(partition, follow)).collect(),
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
