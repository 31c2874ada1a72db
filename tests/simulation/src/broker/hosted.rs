//! A broker's replicas: opening and closing them, their effects, and their housekeeping.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;

use millrace_disk::Disk;
use millrace_ids::{BrokerId, LeaderEpoch, Moment, Offset, PartitionId};
use millrace_log::{
    FlushDepth, Log, LogConfig, LogError, ProducerStateMemory, RangeCopy, ReadJob, ReadOutcome,
    RepairJob, RepairRange,
};
use millrace_metadata::settings::TopicSettings;
use millrace_metadata::{ClusterState, ClusterTime};
use millrace_replica::{Brokers, Effect, PartitionView, Replica, ReplicaError};

use super::replication::{Feed, Link};
use super::{Ends, Node, Volume};
use crate::coordinator::CALL_TIMEOUT;
use crate::runtime::{Queue, Signal, dice, ms, now, sleep, sleep_until};

pub(super) type Waiter = Rc<Queue<Result<(), ReplicaError>>>;
type OpenLog = fn(Arc<dyn Disk>, PathBuf, LogConfig, ProducerStateMemory) -> Result<Log, LogError>;

pub(super) struct Hosted {
    pub(super) id: PartitionId,
    path: PathBuf,
    replica: RefCell<Replica<Waiter>>,
    /// While it leads.
    pub(super) committed: Cell<Option<(LeaderEpoch, Offset)>>,
    /// More is committed, or its role has ended.
    pub(super) moved: Signal,
    pub(super) feeds: RefCell<BTreeMap<BrokerId, Rc<Feed>>>,
    link: RefCell<Option<Rc<Link>>>,
    timer: Cell<Option<Moment>>,
}

impl Hosted {
    pub(super) fn with<T>(
        self: &Rc<Self>,
        node: &Rc<Node>,
        access: impl FnOnce(&mut Replica<Waiter>) -> T,
    ) -> T {
        let mut replica = self.replica.borrow_mut();
        let outcome = access(&mut replica);
        node.die_with_disk();
        while let Some(effect) = replica.poll_effect() {
            self.carry_out(node, effect);
        }
        outcome
    }

    pub(super) async fn read(
        self: &Rc<Self>,
        node: &Rc<Node>,
        job: ReadJob,
    ) -> Result<ReadOutcome, LogError> {
        // Most reads are from a cache, under the lock.
        let read = if dice::percent(85) { job.run() } else { node.on_disk(|| job.run()).await };
        read.inspect_err(|error| self.with(node, |replica| replica.handle_log_error(error)))
    }

    fn carry_out(self: &Rc<Self>, node: &Rc<Node>, effect: Effect<Waiter>) {
        let (hosted, host) = (self.clone(), node.clone());
        match effect {
            Effect::Appended { .. } | Effect::Compacted => {}
            Effect::HighWatermark(epoch, offset) => {
                self.committed.set(Some((epoch, offset)));
                self.moved.notify();
            }
            Effect::Resigned => {
                self.committed.set(None);
                self.moved.notify();
            }
            Effect::ReadableRangeChanged => self.moved.notify(),
            Effect::Respond(waiter, outcome) => waiter.push(outcome),
            Effect::SendToFollower(follower, subscription) => {
                if let Some(feed) = self.feeds.borrow().get(&follower) {
                    feed.push((self.id, subscription));
                }
            }
            Effect::AlterPartition => node.proposals.push(self.id),
            Effect::Follow(leader, lane, follow) => {
                self.link.borrow_mut().insert(node.link_to(leader, lane)).follow(self.id, follow);
            }
            Effect::Ack(subscription, offset, standing) => {
                if let Some(link) = &*self.link.borrow() {
                    link.acknowledge(self.id, subscription, (offset, standing));
                }
            }
            Effect::EndSession(_, epoch) => {
                if let Some(link) = self.link.take() {
                    link.leave(self.id, epoch);
                }
            }
            Effect::Timer(at) => {
                self.timer.set(Some(at));
                node.process.spawn(async move {
                    sleep_until(at).await;
                    if hosted.timer.get() == Some(at) {
                        hosted.timer.set(None);
                        hosted.with(&host, |replica| replica.handle_timer(now()));
                    }
                });
            }
            Effect::Disk(job) => node.process.spawn(async move {
                let outcome = host.on_disk(|| job.run()).await;
                hosted.with(&host, |replica| replica.handle_disk(outcome, now()));
            }),
            Effect::ReportFailure => node.failures.push(self.id),
            Effect::Rebuild => node.process.spawn(hosted.provide_log(host, Log::move_to_salvage)),
            Effect::Reopen => node.process.spawn(hosted.provide_log(host, Log::open_with_memory)),
            Effect::Repair => node.process.spawn(hosted.repair(host)),
        }
    }

    async fn provide_log(self: Rc<Self>, node: Rc<Node>, open: OpenLog) {
        while let Some(config) =
            self.with(&node, |it| (!it.is_closed()).then(|| it.view().log_config()))
        {
            let (disk, path) = (node.volume.disk.clone(), self.path.clone());
            let log =
                node.on_disk(|| open(disk, path, config, ProducerStateMemory::default())).await;
            let is_final = log.as_ref().err().is_none_or(LogError::is_fatal);
            self.with(&node, |replica| replica.handle_log_opened(log, now()));
            if is_final {
                return;
            }
            sleep(ms(500)).await;
        }
    }

    async fn repair(self: Rc<Self>, node: Rc<Node>) {
        let mut from = Offset(0);
        loop {
            match self.with(&node, |replica| replica.poll_repair(from)) {
                Poll::Ready(Some(job)) => {
                    from = job.next();
                    let outcome = self.attempt_repair(&node, job).await;
                    self.with(&node, |replica| replica.handle_repaired(outcome, now()));
                }
                Poll::Ready(None) if self.with(&node, Replica::handle_repair_round_ended) => {
                    from = Offset(0);
                    sleep(ms(300)).await;
                }
                Poll::Ready(None) => return,
                Poll::Pending => sleep(ms(50)).await,
            }
        }
    }

    /// No loss is reported: within the fault budget there is none, and the audit would find it.
    async fn attempt_repair(
        self: &Rc<Self>,
        node: &Rc<Node>,
        mut job: RepairJob,
    ) -> Result<RepairJob, LogError> {
        node.on_disk(|| job.start(u64::MAX)).await?;
        while let Some(wanted) = job.wanted_range() {
            let (id, mut answers) = (self.id, Vec::new());
            for source in self.with(node, |replica| replica.repair_sources()) {
                let read = async move |peer: Rc<Node>| peer.replica(id)?.read_range(&peer, wanted);
                let port = &node.world.broker(source).port;
                let answer = node.world.network.call(node.caller, port, CALL_TIMEOUT, read).await;
                answers.extend(answer.ok().flatten().map(|copy| (source, copy)));
            }
            let patch = self.with(node, |replica| replica.decide_patch(wanted, &answers));
            node.on_disk(|| job.apply(patch)).await?;
        }
        Ok(job)
    }

    fn read_range(self: Rc<Self>, node: &Rc<Node>, wanted: RepairRange) -> Option<RangeCopy> {
        self.with(node, |replica| {
            let has_failed = replica.has_failed();
            let copy = match replica.log() {
                None if has_failed => Ok(RangeCopy::Missing { end: wanted.end }),
                log => log?.plan_copy(wanted).run(),
            };
            let copy = copy.inspect_err(|error| replica.handle_log_error(error)).ok()?;
            let (disk, path) = (node.volume.disk.clone(), self.path.clone());
            Some(copy.or_salvaged(Log::salvage_range(disk, path, has_failed, wanted).ok()?))
        })
    }
}

impl Node {
    /// Brings the replicas to `state`. A clean shutdown has promised where their logs end.
    pub(super) fn host(self: &Rc<Self>, state: &ClusterState, promised: &Ends) {
        let brokers: Brokers = Arc::new(state.brokers().map(|it| (it.id, it.clone())).collect());
        let is_gone = |hosted: &Rc<Hosted>| {
            let assignment = state.partition(hosted.id).and_then(|it| it.assignment(self.id));
            assignment.is_none_or(|it| Volume::path_of(hosted.id, it) != hosted.path)
        };
        // Its files stay, but no later assignment opens them.
        for hosted in self.all_replicas().into_iter().filter(is_gone) {
            self.replicas.borrow_mut().remove(&hosted.id);
            _ = hosted.with(self, |replica| replica.poll_close(now()));
        }
        for topic in state.topics() {
            for (id, partition) in
                topic.partitions_by_id().filter(|(_, it)| it.assignment(self.id).is_some())
            {
                let settings = TopicSettings::resolve(
                    &state.spec().config,
                    &topic.config,
                    partition.replication_factor(),
                );
                let view = PartitionView {
                    partition: partition.clone(),
                    settings,
                    brokers: brokers.clone(),
                    is_mirrored: false,
                };
                let path = Volume::path_of(id, partition.assignment(self.id).expect("it is ours"));
                match self.replica(id) {
                    Some(hosted) => hosted.with(self, |replica| replica.handle_view(view, now())),
                    None => self.open(id, view, promised.get(&path).copied(), path),
                }
            }
        }
    }

    fn open(
        self: &Rc<Self>,
        id: PartitionId,
        view: PartitionView,
        promised: Option<Offset>,
        path: PathBuf,
    ) {
        let log = match Log::open(self.volume.disk.clone(), path.clone(), view.log_config()) {
            Err(error) if !error.is_fatal() => return self.process.kill(),
            Ok(log) if promised > Some(log.end_offset()) => Err(LogError::Corrupt {
                path: path.clone(),
                reason: "it is shorter than at shutdown".into(),
            }),
            log => log,
        };
        let replica = RefCell::new(Replica::new(id, self.id, log, view, now()));
        let (committed, moved, feeds, link, timer) = Default::default();
        let hosted = Rc::new(Hosted { id, path, replica, committed, moved, feeds, link, timer });
        self.replicas.borrow_mut().insert(id, hosted.clone());
        hosted.with(self, |_| ());
    }

    /// Syncs every log, and says where each ends; `None` unless all are whole.
    pub(super) async fn close_all(self: &Rc<Self>) -> Option<Ends> {
        let mut ends = BTreeMap::new();
        for hosted in self.all_replicas() {
            let mut log = loop {
                match hosted.with(self, |replica| replica.poll_close(now())) {
                    Poll::Ready(log) => break log?,
                    Poll::Pending => sleep(ms(2)).await,
                }
            };
            if let Some(job) = log.plan_flush(FlushDepth::Checkpoint) {
                log.finish_flush(self.on_disk(|| job.run()).await.ok()?);
            }
            ends.insert(hosted.path.clone(), log.end_offset());
        }
        Some(ends)
    }

    pub(super) async fn keep_house(self: Rc<Self>) {
        for round in 1.. {
            sleep(ms(250)).await;
            let is_lost = self.last_check.get().is_some() && self.has_lost_coordinator();
            for hosted in self.all_replicas() {
                hosted.with(&self, |replica| {
                    replica.handle_coordinator_lost(is_lost);
                    if round % 8 == 0 {
                        replica.handle_cluster_time(ClusterTime::exactly(self.wall()));
                        replica.handle_retention_due(self.wall());
                    }
                });
            }
            self.tend_shards();
        }
    }

    pub(super) async fn keep_compacting(self: Rc<Self>) {
        loop {
            sleep(dice::millis(200..1500)).await;
            for hosted in self.all_replicas() {
                let mut next = hosted.with(&self, |replica| replica.poll_compaction(self.wall()));
                while let Some(job) = next {
                    let outcome = self.on_disk(|| job.run(u64::MAX)).await;
                    next =
                        hosted.with(&self, |it| it.handle_compacted(outcome, now(), self.wall()));
                }
            }
        }
    }

    /// For the audit, which reads every replica as if it led.
    pub(crate) fn with_log<T>(&self, id: PartitionId, look: impl FnOnce(&Log) -> T) -> Option<T> {
        self.replica(id)?.replica.borrow().log().map(look)
    }
}
