//! An active coordinator with a store that answers at once, and brokers that do as a test says.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

pub(crate) const INTERVAL: Duration = Duration::from_millis(500);
pub(crate) const CLUSTER: ClusterId = ClusterId(7);
pub(crate) const TOPIC: TopicId = TopicId(1);
pub(crate) const PARTITION: PartitionId = PartitionId { topic: TOPIC, index: 0 };

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Store {
    Up,
    Away,
    /// Writes land, and are reported as failed.
    LosingAnswers,
}

pub(crate) struct World {
    pub now: Moment,
    pub active: ActiveCoordinator,
    pub store: Store,
    pub stored: Arc<ClusterState>,
    pub writes: usize,
    pub published: Option<MetadataHistory>,
    pub has_resigned: bool,
    /// What each broker says of its log of [`PARTITION`]. One that is absent does not answer.
    pub logs: BTreeMap<i32, LogEnd>,
    /// Of each partition that is not empty.
    pub sizes: BTreeMap<PartitionId, u64>,
    pub room_bytes: u64,
    replies: BTreeMap<RequestId, Result<Reply, Rejection>>,
    serial: u64,
}

impl World {
    pub(crate) fn claim(stored: Arc<ClusterState>, size: u32, seen: Vec<BrokerInfo>) -> World {
        let claim = TermClaim {
            holder: Incarnation(stored.position().hash ^ 1),
            cluster: CLUSTER,
            address: address(100),
            check_interval: INTERVAL,
            spec: Some(ClusterSpec { broker_count: size, ..ClusterSpec::default() }),
            finalize_after: None,
        };
        let mut world = World {
            now: Moment::default(),
            active: ActiveCoordinator::claim(Moment::default(), stored.clone(), claim, seen),
            store: Store::Up,
            stored,
            writes: 0,
            published: None,
            has_resigned: false,
            logs: BTreeMap::new(),
            sizes: BTreeMap::new(),
            room_bytes: 1 << 50,
            replies: BTreeMap::new(),
            serial: 1000,
        };
        world.settle();
        world
    }

    pub(crate) fn founded(size: i32) -> World {
        World::founded_at(size, FormatLevel::NEWEST)
    }

    /// By brokers that support no higher level.
    pub(crate) fn founded_at(size: i32, max_format: FormatLevel) -> World {
        let mut world = World::claim(Arc::default(), size as u32, Vec::new());
        for id in 0..size {
            let mut registration = registration(id);
            registration.broker.max_format_level = max_format;
            let _ = world.ask(Request::Register(registration));
        }
        assert_eq!(world.stored.brokers().count(), size as usize);
        world
    }

    /// Three brokers, and [`PARTITION`] on 0, 1 and 2.
    pub(crate) fn trio() -> World {
        World::trio_at(FormatLevel::NEWEST)
    }

    pub(crate) fn trio_at(level: FormatLevel) -> World {
        let mut world = World::founded_at(3, level);
        let assignments = vec![(0..3).map(BrokerId).collect()];
        world.create(NewTopic { assignments, ..topic(1, "t") }).unwrap();
        world
    }

    /// The next term, which knows only what is stored.
    pub(crate) fn next_term(&self) -> World {
        World::claim(self.stored.clone(), self.stored.spec().broker_count, Vec::new())
    }

    pub(crate) fn settle(&mut self) {
        while let Some(effect) = self.active.poll(self.now) {
            match effect {
                Effect::Write(write) => self.write(write),
                Effect::Read => {
                    let found = (self.store != Store::Away).then(|| self.stored.position());
                    self.active.handle_read(self.now, found);
                }
                Effect::Publish(history) => {
                    let is_stored =
                        |it: &MetadataHistory| it.state().position() == self.stored.position();
                    assert!(history.iter().all(is_stored), "published before it was stored");
                    self.published = history;
                }
                Effect::Reply(ticket, reply) => {
                    assert!(self.replies.insert(ticket, reply).is_none(), "answered twice");
                }
                Effect::QueryLogs(query) => {
                    let logs = self
                        .logs
                        .get(&query.broker.0)
                        .filter(|_| query.partitions.contains(&PARTITION));
                    let logs = logs.cloned().into_iter().collect();
                    self.active.handle_logs(self.now, &query, logs);
                }
                Effect::QueryDiskUsage(broker) => {
                    let mut logs = self.sizes.clone();
                    logs.retain(|&id, _| {
                        self.stored.partition(id).is_some_and(|it| it.is_election_candidate(broker))
                    });
                    let usage = DiskUsage { available_bytes: self.room_bytes, logs };
                    self.active.handle_disk_usage(self.now, broker, Some(usage));
                }
                Effect::Inspect(_) | Effect::SpecRejected(_) => {}
                Effect::Resign => self.has_resigned = true,
            }
        }
    }

    fn write(&mut self, StoreWrite { delta, state }: StoreWrite) {
        let lands = self.store != Store::Away
            && delta.is_none_or(|delta| delta.follows(self.stored.position()));
        if lands {
            (self.stored, self.writes) = (state, self.writes + 1);
        }
        self.active.handle_write(self.now, lands && self.store == Store::Up);
    }

    pub(crate) fn wait(&mut self, ms: u64) {
        let end = self.now + Duration::from_millis(ms);
        while self.now < end {
            self.now = self.now + POLL_INTERVAL;
            self.settle();
        }
    }

    pub(crate) fn send(&mut self, request: Request) -> RequestId {
        self.serial += 1;
        self.active.handle_request(self.now, RequestId(self.serial), request);
        RequestId(self.serial)
    }

    pub(crate) fn reply(&mut self, ticket: RequestId) -> Option<Result<Response, Rejection>> {
        self.settle();
        self.replies.remove(&ticket).map(|reply| reply.map(|reply| reply.response))
    }

    pub(crate) fn ask(&mut self, request: Request) -> Result<Response, Rejection> {
        let ticket = self.send(request);
        self.reply(ticket).expect("no reply")
    }

    pub(crate) fn ask_topic(&mut self, request: Request) -> AdminResult {
        let Ok(Response::AdminResults(mut results)) = self.ask(request) else {
            panic!("no result")
        };
        results.remove(0)
    }

    pub(crate) fn create(&mut self, topic: NewTopic) -> AdminResult {
        self.ask_topic(creation(topic))
    }

    pub(crate) fn declare(
        &mut self,
        change: impl FnOnce(&mut ClusterSpec),
    ) -> Result<(), AdminRejection> {
        let mut spec = self.stored.spec().clone();
        change(&mut spec);
        let Ok(Response::Spec(result)) = self.ask(Request::ApplySpec(spec, None)) else { panic!() };
        result.map(drop)
    }

    pub(crate) fn describe(&mut self) -> ClusterDescription {
        let Ok(Response::Description(it)) = self.ask(Request::Describe) else { panic!() };
        it
    }

    pub(crate) fn broker(&self, id: i32) -> &BrokerRegistration {
        self.stored.broker(BrokerId(id)).unwrap()
    }

    pub(crate) fn member(&self, id: i32) -> BrokerIdentity {
        BrokerIdentity { cluster: CLUSTER, broker: BrokerId(id), epoch: self.broker(id).epoch }
    }

    pub(crate) fn judge(&mut self, brokers: &[i32], verdict: BrokerHealth) {
        let verdicts = brokers.iter().map(|&id| (BrokerId(id), (self.broker(id).epoch, verdict)));
        self.active
            .handle_report(HealthReport { health: verdicts.collect(), ..HealthReport::default() });
        self.settle();
    }

    /// What the broker's present process says of itself in a health check.
    pub(crate) fn report(&mut self, id: i32, report: BrokerReport) {
        let brokers = BrokerReports([(BrokerId(id), (self.broker(id).epoch, report))].into());
        self.active.handle_report(HealthReport { brokers, ..HealthReport::default() });
        self.settle();
    }

    /// One after another.
    pub(crate) fn kill(&mut self, brokers: &[i32]) {
        brokers.iter().for_each(|&id| self.judge(&[id], BrokerHealth::Gone));
    }

    pub(crate) fn commit(&mut self, offset: i64) {
        let leader_epoch = self.partition().leader_epoch;
        let committed =
            HighWatermark { partition: PARTITION, leader_epoch, offset: Offset(offset) };
        let report = HealthReport {
            high_watermarks: [(PARTITION, committed)].into(),
            ..HealthReport::default()
        };
        self.active.handle_report(report);
        self.settle();
    }

    /// What a new process of this broker sends, after a crash.
    pub(crate) fn successor(&mut self, id: i32) -> RegistrationRequest {
        self.serial += 1;
        let broker =
            BrokerRegistration { incarnation: Incarnation(self.serial), ..self.broker(id).clone() };
        let copy = Some(self.stored.position());
        RegistrationRequest {
            broker,
            cluster: Some(CLUSTER),
            image_position: copy,
            clean_shutdown_epoch: None,
            has_lost_image: false,
        }
    }

    pub(crate) fn restart_unclean(&mut self, id: i32) {
        let registration = self.successor(id);
        self.ask(Request::Register(registration)).unwrap();
    }

    pub(crate) fn restart_clean(&mut self, id: i32) {
        let clean_epoch = Some(self.broker(id).epoch);
        let registration =
            RegistrationRequest { clean_shutdown_epoch: clean_epoch, ..self.successor(id) };
        self.ask(Request::Register(registration)).unwrap();
    }

    /// Restarts the broker cleanly, with a release that supports levels up to this one.
    pub(crate) fn restart_at(
        &mut self,
        id: i32,
        level: FormatLevel,
    ) -> Result<Response, Rejection> {
        let mut registration = self.successor(id);
        registration.clean_shutdown_epoch = Some(self.broker(id).epoch);
        registration.broker.max_format_level = level;
        self.ask(Request::Register(registration))
    }

    pub(crate) fn restart_empty(&mut self, id: i32) -> Result<Response, Rejection> {
        let broker = self.successor(id).broker;
        let broker = BrokerRegistration { volume: VolumeId(self.serial.into()), ..broker };
        self.ask(Request::Register(RegistrationRequest { broker, ..registration(id) }))
    }

    pub(crate) fn proposal(&self, members: &[i32]) -> Request {
        let partition = self.partition();
        let proposal = IsrChange {
            partition: PARTITION,
            leader_epoch: partition.leader_epoch,
            partition_epoch: partition.partition_epoch,
            isr: members.iter().map(|&id| (BrokerId(id), self.broker(id).epoch)).collect(),
        };
        Request::AlterPartition(self.member(partition.leader.unwrap().0), vec![proposal])
    }

    pub(crate) fn propose(&mut self, members: &[i32]) {
        self.ask(self.proposal(members)).unwrap();
    }

    /// Declares the size, and starts the brokers that it adds.
    pub(crate) fn scale(&mut self, size: i32) {
        self.declare(|it| it.broker_count = size as u32).unwrap();
        (0..size).for_each(|id| _ = self.ask(Request::Register(registration(id))));
    }

    /// Lets every live replica catch up until nothing moves. Returns how many were copied.
    pub(crate) fn come_to_rest(&mut self) -> usize {
        let (mut copied, mut quiet_s) = (0, 0);
        for _ in 0..2000 {
            let (state, writes) = (self.stored.clone(), self.writes);
            let is_live = |id: &BrokerId| state.broker(*id).unwrap().status == BrokerStatus::Live;
            for (id, it) in state.topics().flat_map(|topic| topic.partitions_by_id()) {
                let live = Vec::from_iter(it.brokers().filter(is_live));
                if let Some(leader) = it.leader.filter(|_| live.len() > it.isr.len()) {
                    copied += live.len() - it.isr.len();
                    let in_sync = live.iter().map(|&id| (id, self.broker(id.0).epoch)).collect();
                    let proposal = IsrChange {
                        partition: id,
                        leader_epoch: it.leader_epoch,
                        partition_epoch: it.partition_epoch,
                        isr: in_sync,
                    };
                    self.send(Request::AlterPartition(self.member(leader.0), vec![proposal]));
                }
            }
            self.wait(1000);
            quiet_s = if self.writes == writes { quiet_s + 1 } else { 0 };
            if quiet_s == 100 {
                return copied;
            }
        }
        panic!("it never came to rest");
    }

    /// The brokers of each partition of [`TOPIC`].
    pub(crate) fn replicas(&self) -> Vec<Vec<i32>> {
        let partitions = &self.stored.topic(TOPIC).unwrap().partitions;
        partitions.iter().map(|partition| partition.brokers().map(|id| id.0).collect()).collect()
    }

    pub(crate) fn partition(&self) -> &Partition {
        self.stored.partition(PARTITION).unwrap()
    }

    /// As in `"leader 1, in sync 1, eligible 0, last known 2"`, without what is empty.
    #[track_caller]
    pub(crate) fn expect(&self, expected: &str) {
        let Partition { leader, isr: in_sync, elr: eligible, last_known_elr: last_known, .. } =
            self.partition();
        let lists = [
            ("leader", leader.as_slice()),
            ("in sync", in_sync),
            ("eligible", eligible),
            ("last known", last_known),
        ];
        let lists = lists.iter().filter(|(_, list)| !list.is_empty());
        let parts = lists.map(|(name, list)| {
            list.iter().fold(name.to_string(), |text, broker| format!("{text} {broker}"))
        });
        assert_eq!(parts.collect::<Vec<_>>().join(", "), expected);
    }
}

pub(crate) fn address(id: i32) -> SocketAddr {
    ([127, 0, 0, 1], 1000 + id as u16).into()
}

/// Of the first process on an empty volume.
pub(crate) fn registration(id: i32) -> RegistrationRequest {
    let broker = BrokerRegistration {
        id: BrokerId(id),
        epoch: BrokerEpoch(0),
        incarnation: Incarnation(id as u64),
        volume: VolumeId(id as u128),
        listeners: Vec::new(),
        peer_address: address(id),
        rack: None,
        status: BrokerStatus::Live,
        max_format_level: FormatLevel::NEWEST,
    };
    RegistrationRequest {
        broker,
        cluster: None,
        image_position: None,
        clean_shutdown_epoch: None,
        has_lost_image: false,
    }
}

pub(crate) fn topic(id: u128, name: &str) -> NewTopic {
    NewTopic {
        id: TopicId(id),
        name: name.into(),
        partitions: None,
        replication_factor: None,
        config: Config::new(),
        assignments: Vec::new(),
    }
}

pub(crate) fn sized(partitions: i32, factor: i32) -> NewTopic {
    NewTopic { partitions: Some(partitions), replication_factor: Some(factor), ..topic(1, "t") }
}

pub(crate) fn creation(topic: NewTopic) -> Request {
    Request::CreateTopics { topics: vec![topic], validate_only: false }
}

pub(crate) fn sighting(id: i32, copy: Option<&Arc<ClusterState>>) -> BrokerInfo {
    BrokerInfo {
        broker: BrokerId(id),
        incarnation: Incarnation(id as u64),
        address: address(id),
        volume: copy.and_then(|copy| copy.broker(BrokerId(id))).map(|broker| broker.volume),
        cluster: copy.and_then(|copy| copy.id()),
        image_position: copy.map(|copy| copy.position()),
        snapshot: copy.cloned(),
        has_lost_image: false,
        coordinator_lost: true,
        since_last_check: INTERVAL * 3,
    }
}

/// A log in which each leader epoch's records end at the given offset.
pub(crate) fn log(epochs: &[(i32, i64)]) -> LogEnd {
    let epoch_ends: Vec<_> = epochs.iter().map(|&(e, end)| (LeaderEpoch(e), Offset(end))).collect();
    LogEnd {
        partition: PARTITION,
        last_epoch: epoch_ends.last().map(|last| last.0),
        end_offset: epoch_ends.last().map_or(Offset(0), |last| last.1),
        epoch_ends,
        failed: false,
    }
}
