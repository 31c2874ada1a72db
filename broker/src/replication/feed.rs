//! The leader's end of a stream: taking a follower's positions, and sending it batches as they
//! are appended.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::stream::{self, Stream};
use millrace_cluster::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionId};
use millrace_replica::{Follow, FromLeader, Outgoing, Subscription};
use millrace_rpc::Inbound;
use millrace_rpc::proto::leader_message::Item;
use millrace_rpc::proto::{FollowerMessage, LeaderMessage};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tonic::Status;

use super::messages::{decode_follow, decode_standing, decode_subscription, encode_item};
use crate::disk::Reader;
use crate::hosted::Hosted;
use crate::node::Node;

/// A message is full at this size; it may exceed it by one batch.
const MESSAGE_BYTES: usize = 512 << 10;
const MESSAGE_ITEMS: usize = 4096;
/// Smaller batches are joined, which costs a copy here and saves the follower a write for each.
const JOIN_BELOW_BYTES: usize = 32 << 10;
/// An offer waits for a log that is being cut, which no change of state announces.
const OFFER_AGAIN_AFTER: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct Feed {
    pub(crate) follower: (BrokerId, BrokerEpoch),
    queue: Mutex<Queue>,
    changed: Notify,
}

#[derive(Debug, Default)]
struct Queue {
    /// Partitions take turns. A subscription is here at most once.
    ready: VecDeque<(Arc<Hosted>, Subscription)>,
    credit_bytes: i64,
    is_closed: bool,
}

pub(crate) async fn serve_follower(
    node: Arc<Node>,
    mut incoming: Inbound<FollowerMessage>,
) -> Result<impl Stream<Item = LeaderMessage>, Status> {
    let hello = incoming.message().await?.and_then(|first| first.hello);
    let (from, leader) = hello
        .and_then(|hello| Some((hello.from?, hello.leader)))
        .ok_or_else(|| Status::invalid_argument("a stream starts with a hello"))?;
    if from.cluster_id != node.state().id().map(Into::into) || leader != node.id.0 {
        return Err(Status::failed_precondition("this is another broker, or another cluster"));
    }
    let follower = (BrokerId(from.broker), BrokerEpoch(from.epoch));
    let feed = Arc::new(Feed { follower, queue: Mutex::default(), changed: Notify::new() });
    let (offers, accepted) = Default::default();
    node.spawn(Intake { node: node.clone(), feed: feed.clone(), offers, accepted }.run(incoming));
    Ok(stream::unfold((node, feed), |(node, feed)| async move {
        Some((feed.next_message(&node).await?, (node, feed)))
    }))
}

impl Feed {
    pub(crate) fn announce(&self, hosted: Arc<Hosted>, subscription: Subscription) {
        let mut queue = self.queue.lock();
        if !queue.is_closed {
            queue.ready.push_back((hosted, subscription));
            self.changed.notify_one();
        }
    }

    fn grant(&self, bytes: u64) {
        let mut queue = self.queue.lock();
        let was_exhausted = queue.credit_bytes <= 0;
        queue.credit_bytes = queue.credit_bytes.saturating_add_unsigned(bytes);
        if was_exhausted {
            self.changed.notify_one();
        }
    }

    fn close(&self) {
        *self.queue.lock() = Queue { is_closed: true, ..Queue::default() };
        self.changed.notify_one();
    }

    /// `None` ends the stream.
    async fn next_message(&self, node: &Arc<Node>) -> Option<LeaderMessage> {
        let (mut items, mut size_bytes) = (Vec::new(), 0);
        while size_bytes < MESSAGE_BYTES && items.len() < MESSAGE_ITEMS {
            let next = {
                let mut queue = self.queue.lock();
                if queue.is_closed {
                    return None;
                }
                if queue.credit_bytes > 0 { queue.ready.pop_front() } else { None }
            };
            match next {
                Some((hosted, subscription)) => {
                    size_bytes += self.take_turn(node, &hosted, subscription, &mut items).await?;
                }
                None if items.is_empty() => self.changed.notified().await,
                None => break,
            }
        }
        self.queue.lock().credit_bytes -= size_bytes as i64;
        Some(LeaderMessage { items })
    }

    /// Adds what one partition has to send, and returns its size; `None` if the stream must end.
    async fn take_turn(
        &self,
        node: &Arc<Node>,
        hosted: &Arc<Hosted>,
        subscription: Subscription,
        items: &mut Vec<Item>,
    ) -> Option<usize> {
        let mut send = |message| items.push(encode_item(hosted.id(), subscription, message));
        let planned =
            hosted.with(node, |replica| match replica.poll_send(self.follower, subscription)? {
                Outgoing::Records { from, below, marks } => {
                    let is_in_sync = replica.view().partition.in_sync.contains(&self.follower.0);
                    let reader = if is_in_sync { Reader::InSync } else { Reader::Other };
                    Some((replica.read(from, below, MESSAGE_BYTES, true)?, reader, from, marks))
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
            send(FromLeader::Records { marks, batches: Bytes::new() });
        }
        for run in chunks.chunk_by(|a, b| a.len().max(b.len()) < JOIN_BELOW_BYTES) {
            let batches = if let [one] = run { one.clone() } else { run.concat().into() };
            send(FromLeader::Records { marks, batches });
        }
        Some(size_bytes)
    }
}

/// Reads what the follower says.
struct Intake {
    node: Arc<Node>,
    feed: Arc<Feed>,
    /// The follower may hear of a leadership before we do. Its offer then waits here, which saves
    /// a failover the follower's retry.
    offers: HashMap<PartitionId, Follow>,
    accepted: HashMap<PartitionId, Subscription>,
}

impl Intake {
    async fn run(mut self, mut incoming: Inbound<FollowerMessage>) {
        let mut states = self.node.state.subscribe();
        let mut retries = tokio::time::interval(OFFER_AGAIN_AFTER);
        retries.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let has_offers = !self.offers.is_empty();
            tokio::select! {
                biased;
                _ = states.changed(), if has_offers => self.offer_again(),
                _ = retries.tick(), if has_offers => self.offer_again(),
                message = incoming.message() => match message {
                    Ok(Some(message)) => self.handle(message),
                    Ok(None) | Err(_) => break,
                },
            }
        }
        self.feed.close();
        for (id, subscription) in std::mem::take(&mut self.accepted) {
            self.unsubscribe(id, subscription);
        }
    }

    fn handle(&mut self, message: FollowerMessage) {
        let (node, now) = (self.node.clone(), self.node.clock.now());
        self.feed.grant(message.credit_bytes);
        for leave in message.leaves {
            let Some((id, _)) = decode_subscription(leave.subscription) else { continue };
            self.offers.remove(&id);
            if let Some(subscription) = self.accepted.remove(&id) {
                self.unsubscribe(id, subscription);
            }
            if let Some(hosted) = node.replica(id) {
                let epoch = LeaderEpoch(leave.leader_epoch);
                hosted.with(&node, |replica| replica.handle_peer_epoch(epoch, now));
            }
        }
        for (id, follow) in message.follows.into_iter().filter_map(decode_follow) {
            self.offer(id, follow);
        }
        for ack in message.acks {
            if let Some((id, subscription)) = decode_subscription(ack.subscription)
                && let Some(hosted) = node.replica(id)
            {
                let (from, held) =
                    (self.feed.follower, (Offset(ack.end_offset), decode_standing(ack.standing)));
                hosted.with(&node, |replica| replica.handle_ack(from, subscription, held, now));
            }
        }
    }

    fn offer(&mut self, id: PartitionId, follow: Follow) {
        let (node, feed) = (&self.node, &self.feed);
        let is_accepted = node.replica(id).is_some_and(|hosted| {
            hosted.with(node, |replica| {
                let is_accepted = replica.handle_follow(feed.follower, follow, node.clock.now());
                if is_accepted {
                    replica.attach(feed);
                }
                is_accepted
            })
        });
        if is_accepted {
            self.accepted.insert(id, follow.subscription);
        } else {
            self.offers.insert(id, follow);
        }
    }

    fn offer_again(&mut self) {
        for (id, follow) in std::mem::take(&mut self.offers) {
            self.offer(id, follow);
        }
    }

    fn unsubscribe(&self, id: PartitionId, subscription: Subscription) {
        if let Some(hosted) = self.node.replica(id) {
            let (from, now) = (self.feed.follower, self.node.clock.now());
            hosted.with(&self.node, |replica| replica.handle_unsubscribed(from, subscription, now));
        }
    }
}
