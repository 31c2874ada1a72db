//! The harness: carries out the effects of three replicas, and keeps what they tell the world.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use millrace_disk::MemoryDisk;
use millrace_ids::*;
use millrace_kafka_wire::batch::{BatchBuilder, BatchLimits, CheckedBatch, batches};
use millrace_log::{Log, LogError};
use millrace_metadata::settings::TopicSettings;
use millrace_metadata::*;
use millrace_replica::*;

const ID: PartitionId = PartitionId { topic: TopicId(1), index: 0 };

pub(crate) struct Trio {
    pub(crate) replicas: Vec<Replica<&'static str>>,
    pub(crate) disks: Vec<Arc<MemoryDisk>>,
    /// As the coordinator has it.
    pub(crate) view: PartitionView,
    /// These hear nothing and are not heard, until they are taken out again.
    pub(crate) cut_off: BTreeSet<usize>,
    /// These brokers' disk jobs wait.
    pub(crate) slow_disks: BTreeSet<usize>,
    pub(crate) failures: Vec<usize>,
    pub(crate) rebuilds: Vec<usize>,
    /// The replicas that have asked for a repair.
    pub(crate) repairs: Vec<usize>,
    pub(crate) now: Moment,
    answers: Vec<String>,
    delayed: VecDeque<(usize, usize, Effect<&'static str>)>,
    following: BTreeMap<usize, (usize, ReplicationSession)>,
    timers: BTreeSet<(Moment, usize)>,
}

impl Trio {
    /// Broker 0 leads, and all three are in sync.
    pub(crate) fn new(config: &[(&str, &str)]) -> Trio {
        let config = config.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let assign =
            |n| ReplicaAssignment { broker: BrokerId(n), assigned_at: MetadataSequence(1) };
        let partition = Partition {
            replicas: (0..3).map(assign).collect(),
            leader: Some(BrokerId(0)),
            isr: ids(&[0, 1, 2]),
            ..Partition::default()
        };
        let broker = |n| BrokerRegistration {
            id: BrokerId(n),
            epoch: BrokerEpoch(n.into()),
            incarnation: Incarnation(0),
            volume: VolumeId(0),
            listeners: Vec::new(),
            peer_address: ([127, 0, 0, 1], 0).into(),
            rack: None,
            status: BrokerStatus::Live,
            max_format_level: millrace_metadata::FormatLevel::NEWEST,
        };
        let brokers = Arc::new((0..3).map(|n| (BrokerId(n), broker(n))).collect());
        let settings = TopicSettings::resolve(&Config::new(), &config, 3);
        let mut trio = Trio {
            replicas: Vec::new(),
            disks: (0..3).map(|_| Arc::new(MemoryDisk::new())).collect(),
            view: PartitionView { partition, settings, brokers, is_mirrored: false },
            cut_off: BTreeSet::new(),
            slow_disks: BTreeSet::new(),
            failures: Vec::new(),
            rebuilds: Vec::new(),
            repairs: Vec::new(),
            now: Moment::default(),
            answers: Vec::new(),
            delayed: VecDeque::new(),
            following: BTreeMap::new(),
            timers: BTreeSet::new(),
        };
        let start =
            |n| Replica::new(ID, BrokerId(n as i32), trio.open(n), trio.view.clone(), trio.now);
        trio.replicas = (0..3).map(start).collect();
        trio.settle();
        trio
    }

    pub(crate) fn open(&self, n: usize) -> Result<Log, LogError> {
        Log::open(self.disks[n].clone(), "/log".into(), self.view.log_config())
    }

    /// Produces one record with acks=all, and lets everything that can happen happen.
    pub(crate) fn produce(&mut self, n: usize, value: &'static str) -> Result<i64, ReplicaError> {
        self.produce_as(n, Acks::All(value), BatchBuilder::new(), value)
    }

    pub(crate) fn produce_as(
        &mut self,
        n: usize,
        acks: Acks<&'static str>,
        mut builder: BatchBuilder,
        value: &str,
    ) -> Result<i64, ReplicaError> {
        let bytes = builder.record(Timestamp(0), None, Some(value.as_bytes())).build();
        let batch = CheckedBatch::check(bytes, &BatchLimits::NONE).unwrap();
        let produce = Produce { batch, acks, deadline: self.now + Duration::from_secs(30) };
        let appended = self.replicas[n].handle_produce(produce, self.now, Timestamp(0));
        self.settle();
        appended.map(|appended| appended.base_offset.0)
    }

    /// Produces a value for a key, or a tombstone.
    pub(crate) fn put(&mut self, key: &str, value: Option<&str>) {
        let mut builder = BatchBuilder::new();
        builder.record(Timestamp(0), Some(key.as_bytes()), value.map(str::as_bytes));
        let batch = CheckedBatch::check(builder.build(), &BatchLimits::NONE).unwrap();
        let produce = Produce { batch, acks: Acks::None, deadline: self.now };
        self.replicas[0].handle_produce(produce, self.now, Timestamp(0)).unwrap();
        self.settle();
    }

    /// What producers were told since the last call.
    pub(crate) fn answers(&mut self) -> Vec<String> {
        std::mem::take(&mut self.answers)
    }

    /// The coordinator changes the partition, and tells the brokers that it reaches.
    pub(crate) fn decide(&mut self, leader: usize, in_sync: &[i32]) {
        let partition = &mut self.view.partition;
        if partition.leader.replace(BrokerId(leader as i32)) != partition.leader {
            partition.leader_epoch = partition.leader_epoch.next();
        }
        (partition.isr, partition.partition_epoch) =
            (ids(in_sync), partition.partition_epoch.next());
        self.publish();
    }

    pub(crate) fn publish(&mut self) {
        for n in (0..3).filter(|n| !self.cut_off.contains(n)) {
            self.replicas[n].handle_view(self.view.clone(), self.now);
        }
        self.settle();
    }

    pub(crate) fn heal(&mut self) {
        self.cut_off.clear();
        self.slow_disks.clear();
        self.publish();
    }

    /// The leader sees this follower's stream break.
    pub(crate) fn hang_up(&mut self, n: usize) {
        let (from, (leader, subscription)) = (self.identity(n), self.following[&n]);
        self.replicas[leader].handle_session_ended(from, subscription, self.now);
    }

    pub(crate) fn broker_mut(&mut self, n: i32) -> &mut BrokerRegistration {
        Arc::make_mut(&mut self.view.brokers).get_mut(&BrokerId(n)).unwrap()
    }

    pub(crate) fn pass_ms(&mut self, span_ms: u64) {
        let until = self.now + Duration::from_millis(span_ms);
        while let Some((at, n)) = self.timers.first().copied().filter(|&(at, _)| at <= until) {
            self.timers.pop_first();
            self.now = at;
            self.replicas[n].handle_timer(at);
            self.settle();
        }
        self.now = until;
    }

    pub(crate) fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    pub(crate) fn proposed(&self, n: usize) -> Option<Vec<i32>> {
        Some(self.replicas[n].pending_isr_change()?.isr.iter().map(|(id, _)| id.0).collect())
    }

    pub(crate) fn high_watermark(&self, n: usize) -> i64 {
        self.replicas[n].serving(None).unwrap().high_watermark.0
    }

    /// The log as `value@epoch`, for values of one character.
    pub(crate) fn log(&self, n: usize) -> String {
        let log = self.replicas[n].log().unwrap();
        let (mut next, mut shown) = (log.first_stored_offset(), Vec::new());
        while next < log.end_offset() {
            let chunk = log.plan_read(next, log.end_offset(), 1, true).run().unwrap();
            let (header, bytes) = batches(&chunk.bytes).next().unwrap().unwrap();
            shown.push(format!("{}@{}", bytes[bytes.len() - 2] as char, header.leader_epoch));
            next = chunk.end_offset;
        }
        shown.join(" ")
    }

    pub(crate) fn settle(&mut self) {
        for _ in 0..1000 {
            let mut effects = std::mem::take(&mut self.delayed);
            for n in 0..3 {
                while let Some(effect) = self.replicas[n].poll_effect() {
                    effects.push_back((n, self.addressee(n, &effect), effect));
                }
            }
            let count = effects.len();
            effects.into_iter().for_each(|(n, peer, effect)| self.carry_out(n, peer, effect));
            if self.delayed.len() == count {
                return;
            }
        }
        panic!("the replicas do not come to rest");
    }

    fn addressee(&mut self, n: usize, effect: &Effect<&'static str>) -> usize {
        if let Effect::Follow(leader, _, follow) = effect {
            self.following.insert(n, (leader.0 as usize, follow.session));
        }
        match effect {
            Effect::SendToFollower(follower, _) => follower.0 as usize,
            Effect::Follow(..) | Effect::Ack(..) | Effect::Leave(..) => self.following[&n].0,
            _ => n,
        }
    }

    fn carry_out(&mut self, n: usize, peer: usize, effect: Effect<&'static str>) {
        let is_cut = peer != n && [n, peer].iter().any(|it| self.cut_off.contains(it));
        if is_cut || (matches!(effect, Effect::Disk(_)) && self.slow_disks.contains(&n)) {
            return self.delayed.push_back((n, peer, effect));
        }
        let (me, now) = (self.identity(n), self.now);
        match effect {
            Effect::Respond(name, Ok(())) => self.answers.push(format!("{name}: ok")),
            Effect::Respond(name, Err(error)) => self.answers.push(format!("{name}: {error:?}")),
            Effect::Follow(_, _, follow) => _ = self.replicas[peer].handle_follow(me, follow, now),
            Effect::Ack(of, offset, standing) => {
                self.replicas[peer].handle_ack(me, of, (offset, standing), now)
            }
            Effect::Leave(of, epoch) => {
                self.replicas[peer].handle_session_ended(me, of, now);
                self.replicas[peer].handle_peer_epoch(epoch, now);
            }
            Effect::SendToFollower(_, subscription) => self.feed(n, peer, subscription),
            Effect::Timer(at) => _ = self.timers.insert((at, n)),
            Effect::Disk(job) => self.replicas[n].handle_disk(job.run(), now),
            Effect::ReportFailure => self.failures.push(n),
            Effect::Rebuild => self.rebuilds.push(n),
            Effect::Reopen => {
                let log = self.open(n);
                self.replicas[n].handle_rebuilt(log, now);
            }
            Effect::Repair => self.repairs.push(n),
            Effect::Appended { .. }
            | Effect::HighWatermark(..)
            | Effect::Resigned
            | Effect::ReadableRangeChanged
            | Effect::Compacted
            | Effect::AlterPartition => {}
        }
    }

    fn feed(&mut self, leader: usize, follower: usize, subscription: ReplicationSession) {
        let (to, source) = (self.identity(follower), &mut self.replicas[leader]);
        let message = match source.poll_send(to, subscription) {
            None => return,
            Some(Outgoing::Final(verdict)) => verdict,
            Some(Outgoing::Records { from, below, watermarks: marks }) => {
                let chunk = match source.log().unwrap().plan_read(from, below, 1, true).run() {
                    Ok(chunk) => chunk,
                    Err(error) => return source.handle_log_error(&error),
                };
                assert!(source.handle_sent(to, subscription, chunk.end_offset));
                FromLeader::Records { watermarks: marks, batches: chunk.bytes }
            }
        };
        self.replicas[follower].handle_leader_message(
            subscription,
            message,
            self.now,
            Timestamp(0),
        );
    }

    fn identity(&self, n: usize) -> (BrokerId, BrokerEpoch) {
        (BrokerId(n as i32), BrokerEpoch(n as i64))
    }
}

pub(crate) fn ids(numbers: &[i32]) -> Vec<BrokerId> {
    numbers.iter().copied().map(BrokerId).collect()
}
