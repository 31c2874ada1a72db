//! The leader's end of a stream: taking a follower's positions.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, Stream};
use millrace_ids::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionId};
use millrace_replica::{Follow, ReplicationSession};
use millrace_rpc::InboundStream;
use millrace_rpc::proto::{FollowerMessage, LeaderMessage};
use tonic::Status;

use super::Feed;
use super::messages::{decode_follow, decode_standing, decode_subscription};
use crate::node::Node;

/// An offer waits for a log that is being cut, which no change of state announces.
const OFFER_AGAIN_AFTER: Duration = Duration::from_millis(100);

pub(crate) async fn serve_follower(
    node: Arc<Node>,
    mut incoming: InboundStream<FollowerMessage>,
) -> Result<impl Stream<Item = LeaderMessage>, Status> {
    let hello = incoming.message().await?.and_then(|first| first.hello);
    let (from, leader, incarnation) = hello
        .and_then(|hello| Some((hello.from?, hello.leader, hello.leader_incarnation)))
        .ok_or_else(|| Status::invalid_argument("a stream starts with a hello"))?;
    // A copy of this cluster has the same ids, and differs only in its processes.
    let is_other_process = incarnation.is_some_and(|meant| meant != node.incarnation.0);
    if from.cluster_id != node.state().id().map(Into::into)
        || leader != node.id.0
        || is_other_process
    {
        return Err(Status::failed_precondition("this is another broker, or another cluster"));
    }
    let follower = (BrokerId(from.broker), BrokerEpoch(from.epoch));
    let feed = Arc::new(Feed::new(follower));
    let (offers, accepted) = Default::default();
    node.spawn(Intake { node: node.clone(), feed: feed.clone(), offers, accepted }.run(incoming));
    Ok(stream::unfold((node, feed), |(node, feed)| async move {
        Some((feed.next_message(&node).await?, (node, feed)))
    }))
}

struct Intake {
    node: Arc<Node>,
    feed: Arc<Feed>,
    /// The follower may hear of a leadership before we do. Its offer then waits here, which saves
    /// a failover the follower's retry.
    offers: HashMap<PartitionId, Follow>,
    accepted: HashMap<PartitionId, ReplicationSession>,
}

impl Intake {
    async fn run(mut self, mut incoming: InboundStream<FollowerMessage>) {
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
        self.feed.grant(message.credit_bytes, message.throttled_credit_bytes);
        for leave in message.leaves {
            let Some((id, _)) = decode_subscription(leave.session) else { continue };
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
            if let Some((id, subscription)) = decode_subscription(ack.session)
                && let Some(hosted) = node.replica(id)
            {
                let (from, held) = (
                    self.feed.follower,
                    (Offset(ack.end_offset), decode_standing(ack.follower_state)),
                );
                let is_awaited = hosted.with(&node, |replica| {
                    replica.handle_ack(from, subscription, held, now);
                    replica.is_in_maximal_isr(from.0)
                });
                if is_awaited {
                    self.feed.release(id, subscription);
                }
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
            self.accepted.insert(id, follow.session);
        } else {
            self.offers.insert(id, follow);
        }
    }

    fn offer_again(&mut self) {
        for (id, follow) in std::mem::take(&mut self.offers) {
            self.offer(id, follow);
        }
    }

    fn unsubscribe(&self, id: PartitionId, subscription: ReplicationSession) {
        if let Some(hosted) = self.node.replica(id) {
            let (from, now) = (self.feed.follower, self.node.clock.now());
            hosted
                .with(&self.node, |replica| replica.handle_session_ended(from, subscription, now));
        }
    }
}
