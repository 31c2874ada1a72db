//! One replica in a running broker. This module locks the replica's state machine, and performs the
//! actions that the state machine requests as [`Effect`]s.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use millrace_ids::{BrokerId, LeaderEpoch, Offset, PartitionId};
use millrace_log::{Log, LogError, ReadJob};
use millrace_replica::{Effect, Replica, ReplicaError, ReplicationSession};
use millrace_rpc::proto::PartitionHighWatermark;
use millrace_runtime::Runtime;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};

use super::effect_queues::EffectQueues;
use super::follower_outbox::FollowerOutbox;
use super::high_watermarks::HighWatermarkCell;
use super::send_queue::SendQueue;
use super::tail_cache::{Batches, Tail};
use super::traffic::Traffic;
use crate::storage::{DiskIo, ReadPriority, ReplicaDirectory};

const CLOSE_POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Receives the outcome of a write, once the replicas that it waits for have it.
pub type Waiter = oneshot::Sender<Result<(), ReplicaError>>;
/// An entry in a stream's send queue. It says that this replica has something to send in this session.
pub(crate) type PendingSend = (Arc<LocalReplica>, ReplicationSession);
pub(crate) type ReplicaSendQueue = SendQueue<PendingSend>;

/// What all local replicas need to carry out their effects.
#[derive(Debug)]
pub(crate) struct ReplicaContext {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) disk: Arc<DiskIo>,
    pub(crate) queues: EffectQueues,
    /// A replica asks for each kind of task at most once at a time, which bounds this channel.
    pub(crate) log_tasks: mpsc::UnboundedSender<(LogTask, Arc<LocalReplica>)>,
}

/// Long-running work that a replica needs after a failure of its log.
#[derive(Clone, Copy, Debug)]
pub(crate) enum LogTask {
    /// Open an intact log again, after an operation failed for lack of file descriptors or space.
    Reopen,
    /// Replace a failed log with an empty one, which then copies the leader's.
    Rebuild,
    /// Copy the log's corrupt ranges from other replicas.
    Repair,
}

/// Locks nest in one order: a group or transaction coordinator's, then a replica's, then any other.
#[derive(Debug)]
pub struct LocalReplica {
    context: Arc<ReplicaContext>,
    directory: ReplicaDirectory,
    traffic: Arc<Traffic>,
    locked: Mutex<LockedReplica>,
    /// This is outside the replica's lock, which health checks must never wait for.
    high_watermark: Arc<HighWatermarkCell>,
}

/// The replica's state machine, with the streams and the fetches that its effects go to.
#[derive(Debug)]
pub struct LockedReplica {
    replica: Replica<Waiter>,
    tail: Arc<Tail>,
    /// As the leader, the replica has at most one queue for each follower.
    send_queues: Vec<Arc<ReplicaSendQueue>>,
    /// As a follower, the replica queues its messages to the leader here.
    outbox: Option<Arc<FollowerOutbox>>,
    /// The requests that wait for more committed records, like Kafka's delayed fetches.
    delayed_fetches: Vec<Weak<Notify>>,
}

/// A read that the tail cache has served, or that still has to go to the disk.
#[derive(Debug)]
pub enum PlannedRead {
    Cached(Batches),
    OnDisk(ReadJob),
}

impl LocalReplica {
    pub(crate) fn new(
        context: Arc<ReplicaContext>,
        directory: ReplicaDirectory,
        replica: Replica<Waiter>,
        traffic: Arc<Traffic>,
    ) -> Arc<LocalReplica> {
        let (tail, send_queues, outbox, delayed_fetches) = Default::default();
        let locked =
            Mutex::new(LockedReplica { replica, tail, send_queues, outbox, delayed_fetches });
        let high_watermark = HighWatermarkCell::new(directory.partition);
        Arc::new(LocalReplica { context, directory, traffic, locked, high_watermark })
    }

    pub fn id(&self) -> PartitionId {
        self.directory.partition
    }

    pub fn traffic(&self) -> &Arc<Traffic> {
        &self.traffic
    }

    pub(crate) fn directory(&self) -> ReplicaDirectory {
        self.directory
    }

    /// This does not take the replica's lock.
    pub fn is_leader(&self) -> bool {
        self.high_watermark.is_set()
    }

    /// Returns the leader's high watermark for a health check, without taking the replica's lock.
    pub(crate) fn report_high_watermark(&self) -> Option<PartitionHighWatermark> {
        self.high_watermark.report()
    }

    /// Blocks for as long as another thread holds the replica's lock.
    pub fn wait_until_unlocked(&self) {
        drop(self.locked.lock());
    }

    /// Locks the replica for `access`. This is the only way to reach it.
    ///
    /// The effects are carried out before the lock is released, which keeps them in order. None of them waits.
    pub fn with<T>(self: &Arc<Self>, access: impl FnOnce(&mut LockedReplica) -> T) -> T {
        let mut locked = self.locked.lock();
        let outcome = access(&mut locked);
        while let Some(effect) = locked.poll_effect() {
            self.carry_out(&mut locked, effect);
        }
        outcome
    }

    fn carry_out(self: &Arc<Self>, locked: &mut LockedReplica, effect: Effect<Waiter>) {
        let (id, queues) = (self.id(), &self.context.queues);
        match effect {
            Effect::Appended { base_offset, end_offset, bytes } => {
                queues.tail_cache.push(&locked.tail, base_offset, end_offset, bytes);
            }
            Effect::HighWatermark(epoch, offset) => {
                queues.high_watermarks.advance(&self.high_watermark, epoch, offset);
                locked.wake_fetches();
            }
            Effect::Resigned => {
                self.high_watermark.clear();
                locked.tail.clear();
                locked.wake_fetches();
            }
            Effect::Compacted => locked.tail.clear(),
            Effect::ReadableRangeChanged => locked.wake_fetches(),
            // The producer may have disconnected.
            Effect::Respond(waiter, outcome) => _ = waiter.send(outcome),
            Effect::SendToFollower(follower, session) => {
                if let Some(queue) =
                    locked.send_queues.iter().find(|queue| queue.follower.0 == follower)
                {
                    queue.push((self.clone(), session));
                }
            }
            Effect::AlterPartition => queues.isr_changes.insert(id),
            Effect::Follow(leader, stream, follow) => {
                locked
                    .outbox
                    .insert(queues.follower_outboxes.to(leader, stream))
                    .follow(id, follow);
            }
            Effect::Ack(session, end_offset, state) => {
                if let Some(outbox) = &locked.outbox {
                    outbox.acknowledge(id, session, end_offset, state);
                }
            }
            Effect::EndSession(session, epoch) => {
                if let Some(outbox) = locked.outbox.take() {
                    outbox.leave(id, session, epoch);
                }
            }
            Effect::Timer(deadline) => queues.timers.set(deadline, id),
            Effect::Disk(job) => {
                let this = self.clone();
                // A shutdown waits for the outcome, so the task must outlive the halt.
                self.context.runtime.spawn(async move {
                    let outcome = this.context.disk.write(|| job.run()).await;
                    this.with(|replica| replica.handle_disk(outcome, this.context.runtime.now()));
                });
            }
            Effect::ReportFailure => queues.failures.insert(id),
            Effect::Rebuild => self.request(LogTask::Rebuild),
            Effect::Reopen => self.request(LogTask::Reopen),
            Effect::Repair => self.request(LogTask::Repair),
        }
    }

    fn request(self: &Arc<Self>, task: LogTask) {
        // The receiver is gone only when the broker has halted.
        _ = self.context.log_tasks.send((task, self.clone()));
    }

    /// Puts the partition back in a follower's send queue, after a read for it has failed. If the session
    /// has ended by then, nothing is sent.
    pub(crate) fn requeue_send(self: &Arc<Self>, follower: BrokerId, session: ReplicationSession) {
        self.with(|locked| self.carry_out(locked, Effect::SendToFollower(follower, session)));
    }

    /// Waits until the high watermark reaches `end_offset`. Fails once the replica does not lead in `epoch`.
    pub(crate) async fn wait_for_commit(
        self: &Arc<Self>,
        epoch: LeaderEpoch,
        end_offset: Offset,
    ) -> Result<(), ReplicaError> {
        let wake = Arc::new(Notify::new());
        let is_committed = |replica: &mut LockedReplica| {
            let is_committed = replica.serving(Some(epoch))?.high_watermark >= end_offset;
            if !is_committed {
                replica.delay_fetch(&wake);
            }
            Ok::<_, ReplicaError>(is_committed)
        };
        while !self.with(is_committed)? {
            wake.notified().await;
        }
        Ok(())
    }

    /// Completes a planned read. Afterwards the caller must check that the replica is still in the same
    /// leader epoch: otherwise the log may have been truncated during the read.
    pub async fn finish_read(
        self: &Arc<Self>,
        priority: ReadPriority,
        read: PlannedRead,
    ) -> Result<Batches, LogError> {
        match read {
            PlannedRead::Cached(batches) => Ok(batches),
            PlannedRead::OnDisk(job) => {
                let chunk = self.run_read(priority, || job.run()).await?;
                let chunks = if chunk.bytes.is_empty() { Vec::new() } else { vec![chunk.bytes] };
                Ok(Batches { chunks, end_offset: chunk.end_offset })
            }
        }
    }

    /// Runs a job that reads the log, and tells the replica of any corruption that the job finds.
    pub async fn run_read<T: Send + 'static>(
        self: &Arc<Self>,
        priority: ReadPriority,
        job: impl FnOnce() -> Result<T, LogError> + Send + 'static,
    ) -> Result<T, LogError> {
        let outcome = self.context.disk.read(priority, job).await;
        outcome.inspect_err(|error| self.with(|replica| replica.handle_log_error(error)))
    }

    /// Stops the replica for good once its disk work is done. Returns its log, unless that has failed.
    pub(crate) async fn close(self: &Arc<Self>) -> Option<Log> {
        let runtime = &self.context.runtime;
        loop {
            if let Poll::Ready(log) = self.with(|replica| replica.poll_close(runtime.now())) {
                return log;
            }
            runtime.sleep(CLOSE_POLL_INTERVAL).await;
        }
    }
}

impl LockedReplica {
    /// Plans a read of whole batches. Returns `None` if the replica has no log.
    pub fn read(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Option<PlannedRead> {
        let log = self.log()?;
        if from >= below {
            return Some(PlannedRead::Cached(Batches { chunks: Vec::new(), end_offset: from }));
        }
        Some(match self.tail.read(from, below, max_bytes, at_least_one) {
            Some(batches) => PlannedRead::Cached(batches),
            None => PlannedRead::OnDisk(log.plan_read(from, below, max_bytes, at_least_one)),
        })
    }

    /// Makes `queue` this partition's send queue for the queue's follower, in place of any earlier one.
    pub(crate) fn attach(&mut self, queue: &Arc<ReplicaSendQueue>) {
        self.send_queues.retain(|other| other.follower.0 != queue.follower.0);
        self.send_queues.push(queue.clone());
    }

    /// Registers a waiting request. `wake` is notified once, when the offsets that consumers can read
    /// change or the replica's role ends.
    pub fn delay_fetch(&mut self, wake: &Arc<Notify>) {
        let wake = Arc::downgrade(wake);
        self.delayed_fetches.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&wake));
        self.delayed_fetches.push(wake);
    }

    fn wake_fetches(&mut self) {
        for wake in self.delayed_fetches.drain(..).filter_map(|wake| wake.upgrade()) {
            wake.notify_one();
        }
    }
}

impl Deref for LockedReplica {
    type Target = Replica<Waiter>;

    fn deref(&self) -> &Self::Target {
        &self.replica
    }
}

impl DerefMut for LockedReplica {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.replica
    }
}
