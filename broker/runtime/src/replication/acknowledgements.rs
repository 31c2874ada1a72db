//! The leader's server for replication streams. It accepts a follower's stream, starts a sender for it,
//! and passes the follower's session requests and acknowledged offsets to the replicas.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use futures::stream::{self, Stream};
use millrace_ids::{BrokerEpoch, BrokerId, LeaderEpoch, Moment, Offset, PartitionId};
use millrace_replica::{Follow, ReplicationSession};
use millrace_rpc::InboundStream;
use millrace_rpc::proto::{FollowerMessage, LeaderMessage};
use millrace_runtime::Runtime;
use tonic::Status;

use super::sender::ReplicationSender;
use super::throttle::ReplicationThrottle;
use crate::metadata_cache::MetadataCache;
use crate::replica::{
    ReplicaSendQueue, Replicas, decode_follow, decode_follower_state, decode_session,
};
use crate::supervisor::Supervisor;

/// A request to follow may be waiting for a log that is being truncated, which no metadata change announces.
const FOLLOW_RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Serves the replication streams that followers open to this broker.
#[derive(Clone, Debug)]
pub(crate) struct ReplicationServer {
    pub(crate) supervisor: Supervisor,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) throttle: Arc<ReplicationThrottle>,
}

impl ReplicationServer {
    pub(crate) async fn serve(
        self,
        mut incoming: InboundStream<FollowerMessage>,
    ) -> Result<impl Stream<Item = LeaderMessage>, Status> {
        let ReplicationServer { supervisor, metadata, replicas, throttle } = self;
        let no_hello = || Status::invalid_argument("a replication stream must start with a hello");
        let hello = incoming.message().await?.and_then(|first| first.hello).ok_or_else(no_hello)?;
        let follower = hello.from.ok_or_else(no_hello)?;
        // A copy of this cluster has the same ids, and differs only in its processes.
        let is_for_other_process =
            hello.leader_incarnation.is_some_and(|intended| intended != metadata.incarnation().0);
        if follower.cluster_id != metadata.image().id().map(Into::into)
            || hello.leader != metadata.broker_id().0
            || is_for_other_process
        {
            return Err(Status::failed_precondition("this is another broker, or another cluster"));
        }
        let queue = Arc::new(ReplicaSendQueue::new((
            BrokerId(follower.broker),
            BrokerEpoch(follower.epoch),
        )));
        let handler = AcknowledgementHandler {
            runtime: supervisor.runtime().clone(),
            replicas,
            queue: queue.clone(),
            pending_follows: BTreeMap::new(),
            sessions: BTreeMap::new(),
        };
        supervisor.spawn(handler.run(metadata.clone(), incoming));
        let sender = ReplicationSender { supervisor, metadata, throttle, queue };
        Ok(stream::unfold(
            sender,
            |sender| async move { Some((sender.next_message().await?, sender)) },
        ))
    }
}

struct AcknowledgementHandler {
    runtime: Arc<dyn Runtime>,
    replicas: Arc<Replicas>,
    queue: Arc<ReplicaSendQueue>,
    /// The follower may learn of a new leader before that leader does. Its request then waits here,
    /// which saves a failover the follower's retry.
    pending_follows: BTreeMap<PartitionId, Follow>,
    sessions: BTreeMap<PartitionId, ReplicationSession>,
}

impl AcknowledgementHandler {
    async fn run(
        mut self,
        metadata: Arc<MetadataCache>,
        mut incoming: InboundStream<FollowerMessage>,
    ) {
        let (mut images, runtime) = (metadata.subscribe(), self.runtime.clone());
        let mut retry = runtime.sleep_until(Moment::default());
        loop {
            let has_pending = !self.pending_follows.is_empty();
            tokio::select! {
                biased;
                _ = images.changed(), if has_pending => self.retry_follows(),
                () = &mut retry, if has_pending => {
                    retry = runtime.sleep_until(runtime.now() + FOLLOW_RETRY_INTERVAL);
                    self.retry_follows();
                }
                message = incoming.message() => match message {
                    Ok(Some(message)) => self.handle(message),
                    Ok(None) | Err(_) => break,
                },
            }
        }
        self.queue.close();
        for (partition, session) in mem::take(&mut self.sessions) {
            self.end_session(partition, session);
        }
    }

    fn handle(&mut self, message: FollowerMessage) {
        let (follower, now) = (self.queue.follower, self.runtime.now());
        self.queue.add_credit(message.credit_bytes, message.throttled_credit_bytes);
        for leave in message.leaves {
            let Some((partition, _)) = decode_session(leave.session) else { continue };
            self.pending_follows.remove(&partition);
            if let Some(session) = self.sessions.remove(&partition) {
                self.end_session(partition, session);
            }
            if let Some(replica) = self.replicas.get(partition) {
                replica.with(|replica| {
                    replica.handle_peer_epoch(LeaderEpoch(leave.leader_epoch), now)
                });
            }
        }
        for (partition, follow) in message.follows.into_iter().filter_map(decode_follow) {
            self.handle_follow(partition, follow);
        }
        for ack in message.acks {
            let Some((partition, session)) = decode_session(ack.session) else { continue };
            let Some(replica) = self.replicas.get(partition) else { continue };
            let position = (Offset(ack.end_offset), decode_follower_state(ack.follower_state));
            let is_awaited = replica.with(|replica| {
                replica.handle_ack(follower, session, position, now);
                replica.is_in_maximal_isr(follower.0)
            });
            if is_awaited {
                self.queue.unthrottle(|(replica, queued)| {
                    (replica.id(), *queued) == (partition, session)
                });
            }
        }
    }

    fn handle_follow(&mut self, partition: PartitionId, follow: Follow) {
        let is_accepted = self.replicas.get(partition).is_some_and(|replica| {
            replica.with(|replica| {
                let is_accepted =
                    replica.handle_follow(self.queue.follower, follow, self.runtime.now());
                if is_accepted {
                    replica.attach(&self.queue);
                }
                is_accepted
            })
        });
        if is_accepted {
            self.sessions.insert(partition, follow.session);
        } else {
            self.pending_follows.insert(partition, follow);
        }
    }

    fn retry_follows(&mut self) {
        for (partition, follow) in mem::take(&mut self.pending_follows) {
            self.handle_follow(partition, follow);
        }
    }

    fn end_session(&self, partition: PartitionId, session: ReplicationSession) {
        if let Some(replica) = self.replicas.get(partition) {
            let (follower, now) = (self.queue.follower, self.runtime.now());
            replica.with(|replica| replica.handle_session_ended(follower, session, now));
        }
    }
}

/// The queue's entries refer to replicas, which refer to the queue. Closing the queue breaks that
/// reference cycle, also when the broker stops and cancels this task.
impl Drop for AcknowledgementHandler {
    fn drop(&mut self) {
        self.queue.close();
    }
}
