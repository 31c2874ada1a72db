//! One replica in a running broker: its lock, and the carrying out of its effects.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::task::Poll;
use std::time::Duration;

use millrace_ids::{BrokerId, LeaderEpoch, Offset, PartitionId};
use millrace_log::{Log, LogError, ReadJob};
use millrace_replica::{Effect, Replica, ReplicaError, ReplicationSession};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::disk::Reader;
use crate::metrics::Traffic;
use crate::node::Node;
use crate::replication::{Feed, Link};
use crate::tail::{Batches, Tail};
use crate::volume::ReplicaFolder;
use crate::{hosting, repair};

pub(crate) type Waiter = oneshot::Sender<Result<(), ReplicaError>>;

#[derive(Debug)]
pub(crate) struct Hosted {
    pub(crate) folder: ReplicaFolder,
    /// Its topic's.
    pub(crate) traffic: Arc<Traffic>,
    locked: Mutex<Locked>,
    /// While it leads. Apart from the replica's lock, which health checks must never wait for.
    committed: Mutex<Option<(LeaderEpoch, Offset)>>,
    has_moved: AtomicBool,
}

/// A replica, with the connections that its effects go to.
#[derive(Debug)]
pub(crate) struct Locked {
    replica: Replica<Waiter>,
    tail: Arc<Tail>,
    feeds: Vec<Arc<Feed>>,
    link: Option<Arc<Link>>,
    parked_fetches: Vec<Weak<Notify>>,
}

/// A read that is done, or still has to go to the disk.
#[derive(Debug)]
pub(crate) enum Read {
    Cached(Batches),
    OnDisk(ReadJob),
}

impl Hosted {
    pub(crate) fn new(
        folder: ReplicaFolder,
        replica: Replica<Waiter>,
        traffic: Arc<Traffic>,
    ) -> Arc<Hosted> {
        let (feeds, parked_fetches) = (Vec::new(), Vec::new());
        let locked = Locked { replica, tail: Arc::default(), feeds, link: None, parked_fetches };
        let (committed, has_moved) = Default::default();
        Arc::new(Hosted { folder, traffic, locked: Mutex::new(locked), committed, has_moved })
    }

    pub(crate) fn id(&self) -> PartitionId {
        self.folder.partition
    }

    /// Blocks for as long as another thread holds the replica's lock.
    pub(crate) fn await_unlocked(&self) {
        drop(self.locked.lock());
    }

    /// The only way to the replica. Its effects are carried out before the lock is released, which
    /// keeps them in order; none of them waits.
    pub(crate) fn with<T>(
        self: &Arc<Self>,
        node: &Arc<Node>,
        access: impl FnOnce(&mut Locked) -> T,
    ) -> T {
        let mut locked = self.locked.lock();
        let outcome = access(&mut locked);
        while let Some(effect) = locked.poll_effect() {
            self.carry_out(node, &mut locked, effect);
        }
        outcome
    }

    fn carry_out(self: &Arc<Self>, node: &Arc<Node>, locked: &mut Locked, effect: Effect<Waiter>) {
        let id = self.id();
        match effect {
            Effect::Appended { base_offset: base, end_offset: end, bytes } => {
                node.tails.push(&locked.tail, base, end, bytes)
            }
            Effect::HighWatermark(epoch, offset) => {
                *self.committed.lock() = Some((epoch, offset));
                if !self.has_moved.swap(true, SeqCst) {
                    node.contact.note_moved(self);
                }
                locked.wake_fetches();
            }
            Effect::Resigned => {
                *self.committed.lock() = None;
                locked.tail.clear();
                locked.wake_fetches();
            }
            Effect::Compacted => locked.tail.clear(),
            Effect::ReadableRangeChanged => locked.wake_fetches(),
            // The producer may have hung up.
            Effect::Respond(waiter, outcome) => _ = waiter.send(outcome),
            Effect::SendToFollower(follower, subscription) => {
                if let Some(feed) = locked.feeds.iter().find(|feed| feed.follower.0 == follower) {
                    feed.announce(self.clone(), subscription);
                }
            }
            Effect::AlterPartition => node.reports.proposals.insert(id),
            Effect::Follow(leader, lane, follow) => {
                locked.link.insert(node.links.to(node, leader, lane)).follow(id, follow);
            }
            Effect::Ack(subscription, offset, standing) => {
                if let Some(link) = &locked.link {
                    link.acknowledge(id, subscription, offset, standing);
                }
            }
            Effect::Leave(subscription, epoch) => {
                if let Some(link) = locked.link.take() {
                    link.leave(id, subscription, epoch);
                }
            }
            Effect::Timer(at) => node.timers.set(at, id),
            Effect::Disk(job) => {
                let (hosted, node) = (self.clone(), node.clone());
                // Not ended by the halt: a shutdown waits for the outcome.
                node.runtime.clone().spawn(async move {
                    let outcome = node.disk.write(|| job.run()).await;
                    hosted.with(&node, |replica| replica.handle_disk(outcome, node.clock.now()));
                });
            }
            Effect::ReportFailure => node.reports.failures.insert(id),
            Effect::Rebuild => node.spawn(hosting::rebuild(node.clone(), self.clone())),
            Effect::Reopen => node.spawn(hosting::reopen(node.clone(), self.clone(), None)),
            Effect::Repair => node.spawn(repair::repair_replica(node.clone(), self.clone())),
        }
    }

    /// Gives a follower the turn that it could not use. A subscription that has ended sends nothing.
    pub(crate) fn announce_again(
        self: &Arc<Self>,
        node: &Arc<Node>,
        follower: BrokerId,
        subscription: ReplicationSession,
    ) {
        self.with(node, |locked| {
            self.carry_out(node, locked, Effect::SendToFollower(follower, subscription))
        });
    }

    pub(crate) fn is_leading(&self) -> bool {
        self.committed.lock().is_some()
    }

    /// The leader's high watermark; a later move is noted anew.
    pub(crate) fn take_committed(&self) -> Option<(LeaderEpoch, Offset)> {
        self.has_moved.store(false, SeqCst);
        *self.committed.lock()
    }

    /// Waits until all below `end` is committed. It fails once the replica does not lead in `epoch`.
    pub(crate) async fn await_commit(
        self: &Arc<Self>,
        node: &Arc<Node>,
        epoch: LeaderEpoch,
        end: Offset,
    ) -> Result<(), ReplicaError> {
        let wake = Arc::new(Notify::new());
        let is_committed = |replica: &mut Locked| {
            let is_committed = replica.serving(Some(epoch))?.high_watermark >= end;
            if !is_committed {
                replica.park(&wake);
            }
            Ok::<_, ReplicaError>(is_committed)
        };
        while !self.with(node, is_committed)? {
            wake.notified().await;
        }
        Ok(())
    }

    /// The caller checks afterwards that the replica still leads in the same epoch: if not, the log
    /// may have been cut meanwhile.
    pub(crate) async fn finish_read(
        self: &Arc<Self>,
        node: &Arc<Node>,
        reader: Reader,
        read: Read,
    ) -> Result<Batches, LogError> {
        match read {
            Read::Cached(batches) => Ok(batches),
            Read::OnDisk(job) => {
                let chunk = self.run_read(node, reader, || job.run()).await?;
                let chunks = Some(chunk.bytes).into_iter().filter(|bytes| !bytes.is_empty());
                Ok(Batches { chunks: chunks.collect(), end: chunk.end_offset })
            }
        }
    }

    /// Runs a job that reads the log, and lets the replica know of any damage that it finds.
    pub(crate) async fn run_read<T: Send + 'static>(
        self: &Arc<Self>,
        node: &Arc<Node>,
        reader: Reader,
        job: impl FnOnce() -> Result<T, LogError> + Send + 'static,
    ) -> Result<T, LogError> {
        let outcome = node.disk.read(reader, job).await;
        outcome.inspect_err(|error| self.with(node, |replica| replica.handle_log_error(error)))
    }

    /// Stops the replica for good once its disk work is done, and gives back its log if it is whole.
    pub(crate) async fn close(self: &Arc<Self>, node: &Arc<Node>) -> Option<Log> {
        loop {
            if let Poll::Ready(log) =
                self.with(node, |replica| replica.poll_close(node.clock.now()))
            {
                return log;
            }
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }
}

impl Locked {
    /// `None` if the replica has no log.
    pub(crate) fn read(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> Option<Read> {
        let log = self.log()?;
        if from >= below {
            return Some(Read::Cached(Batches { chunks: Vec::new(), end: from }));
        }
        Some(match self.tail.read(from, below, max_bytes, at_least_one) {
            Some(batches) => Read::Cached(batches),
            None => Read::OnDisk(log.plan_read(from, below, max_bytes, at_least_one)),
        })
    }

    /// Sends what is for this feed's follower to this feed from now on.
    pub(crate) fn attach(&mut self, feed: &Arc<Feed>) {
        self.feeds.retain(|other| other.follower.0 != feed.follower.0);
        self.feeds.push(feed.clone());
    }

    /// Has `wake` notified once, when more is committed or the replica's role ends.
    pub(crate) fn park(&mut self, wake: &Arc<Notify>) {
        let wake = Arc::downgrade(wake);
        self.parked_fetches.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&wake));
        self.parked_fetches.push(wake);
    }

    fn wake_fetches(&mut self) {
        for wake in self.parked_fetches.drain(..).filter_map(|wake| wake.upgrade()) {
            wake.notify_one();
        }
    }
}

impl Deref for Locked {
    type Target = Replica<Waiter>;

    fn deref(&self) -> &Self::Target {
        &self.replica
    }
}

impl DerefMut for Locked {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.replica
    }
}
