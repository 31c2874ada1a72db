//! The follower's end of a stream: dialling the leader, and appending what it sends.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use futures::{StreamExt, stream};
use millrace_ids::{BrokerEpoch, BrokerId, Incarnation};
use millrace_metadata::ClusterState;
use millrace_metadata::settings::ThrottleDirection;
use millrace_replica::{FromLeader, StreamKind};
use millrace_rpc::proto::follower_message::Hello;
use millrace_rpc::proto::leader_message::Item;
use millrace_rpc::proto::{BrokerIdentity, FollowerMessage, LeaderMessage};
use millrace_rpc::{MAX_MESSAGE_BYTES, PeerRole, dial, is_connection_refused, replication};
use parking_lot::Mutex;
use tonic::Status;

use super::Link;
use super::messages::decode_item;
use super::redial::Redial;
use super::throttle::{MIN_QUANTUM_BYTES, Throttle};
use crate::node::Node;

#[derive(Debug, Default)]
pub(crate) struct Links(Mutex<HashMap<(BrokerId, StreamKind), Arc<Link>>>);

impl Links {
    pub(crate) fn to(&self, node: &Arc<Node>, leader: BrokerId, lane: StreamKind) -> Arc<Link> {
        let start = || {
            let link = Arc::<Link>::default();
            node.spawn(keep_connected(node.clone(), link.clone(), leader));
            link
        };
        self.0.lock().entry((leader, lane)).or_insert_with(start).clone()
    }
}

/// The two processes that a stream joins. When either changes, so does the stream.
#[derive(Clone, Copy, PartialEq)]
struct Ends {
    me: BrokerIdentity,
    leader: BrokerId,
    leader_epoch: BrokerEpoch,
    leader_incarnation: Incarnation,
    address: SocketAddr,
}

async fn keep_connected(node: Arc<Node>, link: Arc<Link>, leader: BrokerId) {
    let ends_in = |state: &ClusterState| {
        let (me, other) = (node.member(state)?, state.broker(leader)?);
        Some(Ends {
            me,
            leader,
            leader_epoch: other.epoch,
            leader_incarnation: other.incarnation,
            address: other.peer_address,
        })
    };
    let mut redial = Redial::new();
    loop {
        link.await_subscriptions().await;
        let ends = ends_in(&node.state());
        let attempt = async {
            let Some(ends) = ends else { return std::future::pending().await };
            let began = node.clock.now();
            let ending = copy(&node, &link, ends).await;
            let pause = redial.handle_end(node.clock.now().since(began));
            if let Err(status) = ending {
                tracing::debug!(%leader, %status, "a replication stream broke");
                if is_connection_refused(&status) && redial.handle_hang_up(ends.leader_epoch) {
                    node.hang_up.note(leader, ends.leader_epoch, node.clock.now());
                }
            }
            end_stream(&node, &link);
            tokio::time::sleep(pause).await;
        };
        tokio::select! {
            biased;
            () = attempt => {}
            () = node.await_state(|state| ends_in(state) != ends) => end_stream(&node, &link),
        }
    }
}

async fn copy(node: &Arc<Node>, link: &Arc<Link>, ends: Ends) -> Result<(), Status> {
    let channel =
        dial(ends.address, PeerRole::Broker, millrace_rpc::TrafficClass::Main, &node.security);
    let hello = Some(Hello {
        from: Some(ends.me),
        leader: ends.leader.0,
        leader_incarnation: Some(ends.leader_incarnation.0),
    });
    let outgoing = stream::iter([FollowerMessage { hello, ..FollowerMessage::default() }]);
    let window_bytes = node.memory.replication_window_bytes(node.state().brokers().count());
    let outgoing = outgoing.chain(link.clone().begin_stream_within(window_bytes));
    let mut incoming = replication::follow(channel, outgoing).await?;
    let throttle = Throttle::of(node, ThrottleDirection::Receiving);
    // What the leader has left of its credit for throttled replicas, and whether that is to be topped up.
    let (mut credit_bytes, mut is_due) = (MIN_QUANTUM_BYTES as i64, false);
    loop {
        let pause = is_due.then(|| throttle.pause()).flatten();
        let message = match pause {
            Some(pause) => match tokio::time::timeout(pause, incoming.message()).await {
                Ok(message) => message,
                Err(_) => continue,
            },
            None => {
                if std::mem::take(&mut is_due) {
                    let more_bytes = (throttle.quantum_bytes() as i64 - credit_bytes).max(0);
                    link.grant_throttled(more_bytes as u64);
                    credit_bytes += more_bytes;
                }
                incoming.message().await
            }
        };
        let Some(LeaderMessage { items, throttled_bytes }) = message? else { return Ok(()) };
        if throttled_bytes > 0 {
            let size_bytes = throttled_bytes.min(MAX_MESSAGE_BYTES as u64);
            throttle.charge(size_bytes as usize);
            node.metrics.received.throttled_bytes.add(size_bytes);
            (credit_bytes, is_due) = (credit_bytes - size_bytes as i64, true);
        }
        append(node, link, items)?;
    }
}

fn append(node: &Arc<Node>, link: &Link, items: Vec<Item>) -> Result<(), Status> {
    let (now, wall) = (node.clock.now(), node.clock.wall());
    for item in items {
        let (id, subscription, message) =
            decode_item(item).ok_or_else(|| Status::invalid_argument("an incomplete item"))?;
        let size_bytes = match &message {
            FromLeader::Records { batches, .. } => batches.len(),
            FromLeader::Diverged { .. } | FromLeader::RestartAt(_) => 0,
        };
        link.grant(size_bytes as u64);
        node.metrics.received.bytes.add(size_bytes as u64);
        let Some(hosted) = node.replica(id) else { continue };
        hosted.with(node, |replica| {
            if !node.room.take(size_bytes) {
                return replica.handle_disk_full(subscription, message, now);
            }
            node.disk.append(size_bytes, || {
                replica.handle_leader_message(subscription, message, now, wall)
            });
        });
    }
    Ok(())
}

fn end_stream(node: &Arc<Node>, link: &Link) {
    for (id, subscription) in link.end_stream() {
        if let Some(hosted) = node.replica(id) {
            hosted.with(node, |replica| replica.handle_stream_lost(subscription, node.clock.now()));
        }
    }
}
