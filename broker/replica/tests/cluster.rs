//! The test harness. It carries out the effects of three replicas, and records their responses and
//! reports.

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

pub(crate) struct TestCluster {
    pub(crate) replicas: Vec<Replica<&'static str>>,
    pub(crate) disks: Vec<Arc<MemoryDisk>>,
    /// This is the coordinator's view, which the replicas see once it is published.
    pub(crate) view: PartitionView,
    /// Messages from and to these brokers are delayed until the brokers are removed from the set.
    pub(crate) isolated: BTreeSet<usize>,
    /// The disk jobs of these brokers are delayed.
    pub(crate) slow_disks: BTreeSet<usize>,
    /// These replicas have reported a failure.
    pub(crate) failures: Vec<usize>,
    /// These replicas have asked for a rebuild.
    pub(crate) rebuilds: Vec<usize>,
    /// These replicas have asked for a repair.
    pub(crate) repairs: Vec<usize>,
    pub(crate) now: Moment,
    responses: Vec<String>,
    delayed: VecDeque<(usize, usize, Effect<&'static str>)>,
    following: BTreeMap<usize, (usize, ReplicationSession)>,
    timers: BTreeSet<(Moment, usize)>,
}

impl TestCluster {
    /// Creates a cluster in which broker 0 leads and all three brokers are in the ISR.
    pub(crate) fn new(config: &[(&str, &str)]) -> TestCluster {
        let config = config.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let assign =
            |index| ReplicaAssignment { broker: BrokerId(index), assigned_at: MetadataSequence(1) };
        let partition = Partition {
            replicas: (0..3).map(assign).collect(),
            leader: Some(BrokerId(0)),
            isr: ids(&[0, 1, 2]),
            ..Partition::default()
        };
        let broker = |index| BrokerRegistration {
            id: BrokerId(index),
            epoch: BrokerEpoch(index.into()),
            incarnation: Incarnation(0),
            volume: VolumeId(0),
            listeners: Vec::new(),
            peer_address: ([127, 0, 0, 1], 0).into(),
            rack: None,
            status: BrokerStatus::Live,
            max_format_level: millrace_metadata::FormatLevel::NEWEST,
        };
        let brokers = Arc::new((0..3).map(|index| (BrokerId(index), broker(index))).collect());
        let settings = TopicSettings::resolve(&Config::new(), &config, 3);
        let mut cluster = TestCluster {
            replicas: Vec::new(),
            disks: (0..3).map(|_| Arc::new(MemoryDisk::new())).collect(),
            view: PartitionView {
                partition,
                settings,
                brokers,
                is_mirrored: false,
                tiering: Default::default(),
                is_read_only: false,
            },
            isolated: BTreeSet::new(),
            slow_disks: BTreeSet::new(),
            failures: Vec::new(),
            rebuilds: Vec::new(),
            repairs: Vec::new(),
            now: Moment::default(),
            responses: Vec::new(),
            delayed: VecDeque::new(),
            following: BTreeMap::new(),
            timers: BTreeSet::new(),
        };
        let start = |index| {
            Replica::new(
                ID,
                BrokerId(index as i32),
                cluster.open(index),
                cluster.view.clone(),
                cluster.now,
            )
        };
        cluster.replicas = (0..3).map(start).collect();
        cluster.run_until_idle();
        cluster
    }

    pub(crate) fn open(&self, index: usize) -> Result<Log, LogError> {
        Log::open(self.disks[index].clone(), "/log".into(), self.view.log_config())
    }

    /// Restarts a broker on this disk. Broker epochs are fixed here, so a new assignment makes the
    /// replica's sessions newer than its earlier ones. The caller must publish the view.
    pub(crate) fn restart_on(&mut self, index: usize, disk: Arc<MemoryDisk>) {
        self.disks[index] = disk;
        self.delayed.retain(|(from, to, _)| *from != index && *to != index);
        let assigned_at = &mut self.view.partition.replicas[index].assigned_at;
        *assigned_at = MetadataSequence(assigned_at.0 + 1);
        let broker = BrokerId(index as i32);
        self.replicas[index] =
            Replica::new(ID, broker, self.open(index), self.view.clone(), self.now);
    }

    /// Produces one record with `acks=all`, and runs the cluster until it is idle.
    pub(crate) fn produce(
        &mut self,
        index: usize,
        value: &'static str,
    ) -> Result<i64, ReplicaError> {
        self.produce_as(index, Acks::All(value), BatchBuilder::new(), value)
    }

    pub(crate) fn produce_as(
        &mut self,
        index: usize,
        acks: Acks<&'static str>,
        mut builder: BatchBuilder,
        value: &str,
    ) -> Result<i64, ReplicaError> {
        let bytes = builder.record(Timestamp(0), None, Some(value.as_bytes())).build();
        let batch = CheckedBatch::check(bytes, &BatchLimits::NONE).unwrap();
        let produce = Produce { batch, acks, deadline: self.now + Duration::from_secs(30) };
        let appended = self.replicas[index].handle_produce(produce, self.now, Timestamp(0));
        self.run_until_idle();
        appended.map(|appended| appended.base_offset.0)
    }

    /// Produces a value for a key, or a tombstone.
    pub(crate) fn put(&mut self, key: &str, value: Option<&str>) {
        let mut builder = BatchBuilder::new();
        builder.record(Timestamp(0), Some(key.as_bytes()), value.map(str::as_bytes));
        let batch = CheckedBatch::check(builder.build(), &BatchLimits::NONE).unwrap();
        let produce = Produce { batch, acks: Acks::None, deadline: self.now };
        self.replicas[0].handle_produce(produce, self.now, Timestamp(0)).unwrap();
        self.run_until_idle();
    }

    /// Returns the responses to waiting requests since the last call.
    pub(crate) fn take_responses(&mut self) -> Vec<String> {
        std::mem::take(&mut self.responses)
    }

    /// Changes the partition as the coordinator would, and publishes the view to the brokers that
    /// are not isolated.
    pub(crate) fn set_leader_and_isr(&mut self, leader: usize, isr: &[i32]) {
        let partition = &mut self.view.partition;
        if partition.leader.replace(BrokerId(leader as i32)) != partition.leader {
            partition.leader_epoch = partition.leader_epoch.next();
        }
        partition.isr = ids(isr);
        partition.partition_epoch = partition.partition_epoch.next();
        self.publish_view();
    }

    pub(crate) fn publish_view(&mut self) {
        for index in (0..3).filter(|index| !self.isolated.contains(index)) {
            self.replicas[index].handle_view(self.view.clone(), self.now);
        }
        self.run_until_idle();
    }

    pub(crate) fn heal(&mut self) {
        self.isolated.clear();
        self.slow_disks.clear();
        self.publish_view();
    }

    /// Tells the leader that this follower's stream has broken.
    pub(crate) fn break_stream(&mut self, index: usize) {
        let from = self.identity(index);
        let (leader, session) = self.following[&index];
        self.replicas[leader].handle_session_ended(from, session, self.now);
    }

    pub(crate) fn broker_mut(&mut self, index: i32) -> &mut BrokerRegistration {
        Arc::make_mut(&mut self.view.brokers).get_mut(&BrokerId(index)).unwrap()
    }

    pub(crate) fn advance_ms(&mut self, span_ms: u64) {
        let until = self.now + Duration::from_millis(span_ms);
        while let Some((at, index)) = self.timers.first().copied().filter(|&(at, _)| at <= until) {
            self.timers.pop_first();
            self.now = at;
            self.replicas[index].handle_timer(at);
            self.run_until_idle();
        }
        self.now = until;
    }

    pub(crate) fn has_timers(&self) -> bool {
        !self.timers.is_empty()
    }

    pub(crate) fn pending_isr(&self, index: usize) -> Option<Vec<i32>> {
        Some(self.replicas[index].pending_isr_change()?.isr.iter().map(|(id, _)| id.0).collect())
    }

    pub(crate) fn high_watermark(&self, index: usize) -> i64 {
        self.replicas[index].serving(None).unwrap().high_watermark.0
    }

    /// Formats the log as `value@epoch` for each batch. Each value must be one character.
    pub(crate) fn log(&self, index: usize) -> String {
        let log = self.replicas[index].log().unwrap();
        let (mut next, mut shown) = (log.first_stored_offset(), Vec::new());
        while next < log.end_offset() {
            let read = log.plan_read(next, log.end_offset(), 1, true).run().unwrap();
            let (header, bytes) = batches(&read.bytes).next().unwrap().unwrap();
            shown.push(format!("{}@{}", bytes[bytes.len() - 2] as char, header.leader_epoch));
            next = read.end_offset;
        }
        shown.join(" ")
    }

    pub(crate) fn run_until_idle(&mut self) {
        for _ in 0..1000 {
            let mut effects = std::mem::take(&mut self.delayed);
            for index in 0..3 {
                while let Some(effect) = self.replicas[index].poll_effect() {
                    effects.push_back((index, self.recipient(index, &effect), effect));
                }
            }
            let count = effects.len();
            effects
                .into_iter()
                .for_each(|(index, peer, effect)| self.carry_out(index, peer, effect));
            if self.delayed.len() == count {
                return;
            }
        }
        panic!("the replicas never become idle");
    }

    fn recipient(&mut self, index: usize, effect: &Effect<&'static str>) -> usize {
        if let Effect::Follow(leader, _, follow) = effect {
            self.following.insert(index, (leader.0 as usize, follow.session));
        }
        match effect {
            Effect::SendToFollower(follower, _) => follower.0 as usize,
            Effect::Follow(..) | Effect::Ack(..) | Effect::EndSession(..) => {
                self.following[&index].0
            }
            _ => index,
        }
    }

    fn carry_out(&mut self, index: usize, peer: usize, effect: Effect<&'static str>) {
        let is_isolated =
            peer != index && [index, peer].iter().any(|broker| self.isolated.contains(broker));
        if is_isolated || (matches!(effect, Effect::Disk(_)) && self.slow_disks.contains(&index)) {
            return self.delayed.push_back((index, peer, effect));
        }
        let me = self.identity(index);
        let now = self.now;
        match effect {
            Effect::Respond(name, Ok(())) => self.responses.push(format!("{name}: ok")),
            Effect::Respond(name, Err(error)) => self.responses.push(format!("{name}: {error:?}")),
            Effect::Follow(_, _, follow) => _ = self.replicas[peer].handle_follow(me, follow, now),
            Effect::Ack(session, offset, follower_state) => {
                self.replicas[peer].handle_ack(me, session, (offset, follower_state), now)
            }
            Effect::EndSession(session, epoch) => {
                self.replicas[peer].handle_session_ended(me, session, now);
                self.replicas[peer].handle_peer_epoch(epoch, now);
            }
            Effect::SendToFollower(_, session) => self.send_to_follower(index, peer, session),
            Effect::Timer(at) => _ = self.timers.insert((at, index)),
            Effect::Disk(job) => self.replicas[index].handle_disk(job.run(), now),
            Effect::ReportFailure => self.failures.push(index),
            Effect::Rebuild => self.rebuilds.push(index),
            Effect::Reopen => {
                let log = self.open(index);
                self.replicas[index].handle_log_opened(log, now);
            }
            Effect::Repair => self.repairs.push(index),
            Effect::Appended { .. }
            | Effect::HighWatermark(..)
            | Effect::Resigned
            | Effect::ReadableRangeChanged
            | Effect::Compacted
            | Effect::AlterPartition => {}
        }
    }

    fn send_to_follower(&mut self, leader: usize, follower: usize, session: ReplicationSession) {
        let to = self.identity(follower);
        let source = &mut self.replicas[leader];
        let message = match source.poll_send(to, session) {
            None => return,
            Some(Outgoing::Final(message)) => message,
            Some(Outgoing::Records { from, below, watermarks }) => {
                let read = match source.log().unwrap().plan_read(from, below, 1, true).run() {
                    Ok(read) => read,
                    Err(error) => return source.handle_log_error(&error),
                };
                assert!(source.handle_sent(to, session, read.end_offset));
                FromLeader::Records { watermarks, batches: read.bytes }
            }
        };
        self.replicas[follower].handle_leader_message(session, message, self.now, Timestamp(0));
    }

    fn identity(&self, index: usize) -> (BrokerId, BrokerEpoch) {
        (BrokerId(index as i32), BrokerEpoch(index as i64))
    }
}

pub(crate) fn ids(numbers: &[i32]) -> Vec<BrokerId> {
    numbers.iter().copied().map(BrokerId).collect()
}
