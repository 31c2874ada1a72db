//! The replication receiver: the follower's end of a stream, which connects to the leader and appends
//! what the leader sends.

use std::net::SocketAddr;
use std::sync::Arc;

use futures::{StreamExt, stream};
use millrace_ids::{BrokerEpoch, BrokerId, Incarnation};
use millrace_metadata::ClusterState;
use millrace_replica::FromLeader;
use millrace_rpc::proto::follower_message::Hello;
use millrace_rpc::proto::leader_message::Item;
use millrace_rpc::proto::{BrokerIdentity, FollowerMessage, LeaderMessage};
use millrace_rpc::{
    MAX_MESSAGE_BYTES, Network, PeerRole, TrafficClass, is_connection_refused, replication,
};
use tokio::sync::mpsc;
use tonic::Status;

use super::backoff::ReconnectBackoff;
use super::disconnected_leader::DisconnectedLeader;
use super::throttle::ReplicationThrottle;
use crate::clock::BrokerClock;
use crate::memory::MemoryBudgets;
use crate::metadata_cache::MetadataCache;
use crate::replica::{
    FollowerOutbox, MIN_THROTTLED_CREDIT_BYTES, NewOutbox, Replicas, decode_item,
};
use crate::storage::{DiskIo, FreeSpace};
use crate::supervisor::Supervisor;

#[derive(Debug)]
pub(crate) struct ReplicationReceiver {
    pub(crate) supervisor: Supervisor,
    pub(crate) network: Arc<dyn Network>,
    pub(crate) clock: Arc<BrokerClock>,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) disk: Arc<DiskIo>,
    pub(crate) free_space: Arc<FreeSpace>,
    pub(crate) throttle: Arc<ReplicationThrottle>,
    pub(crate) disconnected_leader: Arc<DisconnectedLeader>,
    pub(crate) memory: MemoryBudgets,
}

/// The two processes that a stream connects. When either of them changes, the stream is replaced.
#[derive(Clone, Copy, PartialEq)]
struct Endpoints {
    follower: BrokerIdentity,
    leader: BrokerId,
    leader_broker_epoch: BrokerEpoch,
    leader_incarnation: Incarnation,
    leader_address: SocketAddr,
}

impl ReplicationReceiver {
    /// Keeps a stream open for each outbox that a local replica has used.
    pub(crate) async fn run(self, mut new_outboxes: mpsc::UnboundedReceiver<NewOutbox>) {
        let this = Arc::new(self);
        while let Some((leader, outbox)) = new_outboxes.recv().await {
            this.supervisor.spawn(this.clone().keep_connected(leader, outbox));
        }
    }

    async fn keep_connected(self: Arc<Self>, leader: BrokerId, outbox: Arc<FollowerOutbox>) {
        let mut backoff = ReconnectBackoff::new();
        loop {
            outbox.wait_for_sessions().await;
            let endpoints = self.endpoints(&self.metadata.image(), leader);
            let attempt = async {
                match endpoints {
                    Some(endpoints) => self.attempt(endpoints, &outbox, &mut backoff).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                biased;
                () = attempt => {}
                () = self.metadata.wait_for(|image| self.endpoints(image, leader) != endpoints) => self.end_stream(&outbox),
            }
        }
    }

    fn endpoints(&self, image: &ClusterState, leader: BrokerId) -> Option<Endpoints> {
        let registration = image.broker(leader)?;
        Some(Endpoints {
            follower: self.metadata.identity_in(image)?,
            leader,
            leader_broker_epoch: registration.epoch,
            leader_incarnation: registration.incarnation,
            leader_address: registration.peer_address,
        })
    }

    /// Runs one stream until it ends, and then pauses.
    async fn attempt(
        &self,
        endpoints: Endpoints,
        outbox: &Arc<FollowerOutbox>,
        backoff: &mut ReconnectBackoff,
    ) {
        let Endpoints { leader, leader_broker_epoch, .. } = endpoints;
        let began = self.clock.now();
        let outcome = self.receive(endpoints, outbox).await;
        let pause = backoff.handle_stream_ended(self.clock.now().since(began));
        if let Err(status) = outcome {
            tracing::debug!(%leader, %status, "a replication stream broke");
            if is_connection_refused(&status) && backoff.handle_disconnected(leader_broker_epoch) {
                self.disconnected_leader.record(leader, leader_broker_epoch, self.clock.now());
            }
        }
        self.end_stream(outbox);
        self.supervisor.runtime().sleep(pause).await;
    }

    async fn receive(
        &self,
        endpoints: Endpoints,
        outbox: &Arc<FollowerOutbox>,
    ) -> Result<(), Status> {
        let channel =
            self.network.dial(endpoints.leader_address, PeerRole::Broker, TrafficClass::Main);
        let hello = Hello {
            from: Some(endpoints.follower),
            leader: endpoints.leader.0,
            leader_incarnation: Some(endpoints.leader_incarnation.0),
        };
        let hello = FollowerMessage { hello: Some(hello), ..FollowerMessage::default() };
        let window_bytes =
            self.memory.replication_window_bytes(self.metadata.image().brokers().count());
        let outgoing = stream::iter([hello]).chain(outbox.clone().begin_stream(window_bytes));
        let mut incoming = replication::follow(channel, outgoing).await?;

        // The leader's remaining credit for throttled replicas, and whether it must be replenished.
        let (mut throttled_credit_bytes, mut owes_credit) =
            (MIN_THROTTLED_CREDIT_BYTES as i64, false);
        loop {
            let pause = if owes_credit { self.throttle.pause() } else { None };
            let message = if let Some(pause) = pause {
                let Ok(message) =
                    self.supervisor.runtime().timeout(pause, incoming.message()).await
                else {
                    continue;
                };
                message
            } else {
                if std::mem::take(&mut owes_credit) {
                    let more_bytes =
                        (self.throttle.quantum_bytes() as i64 - throttled_credit_bytes).max(0);
                    outbox.grant_throttled_credit(more_bytes as u64);
                    throttled_credit_bytes += more_bytes;
                }
                incoming.message().await
            };
            let Some(LeaderMessage { items, throttled_bytes }) = message? else { return Ok(()) };
            if throttled_bytes > 0 {
                let size_bytes = throttled_bytes.min(MAX_MESSAGE_BYTES as u64);
                self.throttle.charge(size_bytes as usize);
                throttled_credit_bytes -= size_bytes as i64;
                owes_credit = true;
            }
            self.append(outbox, items)?;
        }
    }

    fn append(&self, outbox: &FollowerOutbox, items: Vec<Item>) -> Result<(), Status> {
        let (now, timestamp) = (self.clock.now(), self.clock.timestamp());
        for item in items {
            let incomplete = || Status::invalid_argument("the leader sent an incomplete item");
            let (partition, session, message) = decode_item(item).ok_or_else(incomplete)?;
            let size_bytes = match &message {
                FromLeader::Records { batches, .. } => batches.len(),
                FromLeader::Diverged { .. }
                | FromLeader::TruncateFullyAndStartAt(_)
                | FromLeader::TruncateFullyAndStartAfter(_) => 0,
            };
            let received_bytes = (size_bytes + message.state_bytes()) as u64;
            outbox.grant_credit(received_bytes);
            self.throttle.total_bytes.add(received_bytes);
            let Some(replica) = self.replicas.get(partition) else { continue };
            replica.with(|replica| {
                if !self.free_space.try_take(size_bytes) {
                    return replica.handle_disk_full(session, message, now);
                }
                self.disk.append(size_bytes, || {
                    replica.handle_leader_message(session, message, now, timestamp)
                });
            });
        }
        Ok(())
    }

    fn end_stream(&self, outbox: &FollowerOutbox) {
        for (partition, session) in outbox.end_stream() {
            if let Some(replica) = self.replicas.get(partition) {
                replica.with(|replica| replica.handle_stream_lost(session, self.clock.now()));
            }
        }
    }
}
