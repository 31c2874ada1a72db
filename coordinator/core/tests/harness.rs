//! An active coordinator with a store that responds at once, and brokers that each test scripts.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

pub(crate) const INTERVAL: Duration = Duration::from_millis(500);
pub(crate) const INTERNAL_PARTITIONS: i32 = 12;
pub(crate) const CLUSTER: ClusterId = ClusterId(7);
pub(crate) const TOPIC: TopicId = TopicId(1);
pub(crate) const PARTITION: PartitionId = PartitionId { topic: TOPIC, index: 0 };

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Store {
    Up,
    Unavailable,
    /// Writes succeed, but return an error.
    LosingResponses,
}

pub(crate) struct TestCluster {
    pub now: Moment,
    pub active: ActiveCoordinator,
    pub store: Store,
    pub stored: Arc<ClusterState>,
    pub writes: usize,
    pub published: Option<MetadataHistory>,
    pub has_resigned: bool,
    pub bucket_job: Option<BucketJob>,
    /// The addresses of the brokers whose images the coordinator has asked for.
    pub inspected: Vec<SocketAddr>,
    /// Each broker's log of [`PARTITION`]. A broker without an entry does not respond to queries.
    pub logs: BTreeMap<i32, LogEnd>,
    /// The size of each partition that is not empty.
    pub sizes: BTreeMap<PartitionId, u64>,
    pub available_bytes: u64,
    replies: BTreeMap<RequestId, Result<Reply, Rejection>>,
    next_id: u64,
}

impl TestCluster {
    pub(crate) fn claim(
        stored: Arc<ClusterState>,
        broker_count: u32,
        infos: Vec<BrokerInfo>,
    ) -> TestCluster {
        let spec = ClusterSpec { broker_count, ..ClusterSpec::default() };
        TestCluster::claim_with_spec(stored, Some(spec), infos)
    }

    pub(crate) fn claim_with_spec(
        stored: Arc<ClusterState>,
        spec: Option<ClusterSpec>,
        infos: Vec<BrokerInfo>,
    ) -> TestCluster {
        let claim = TermClaim {
            holder: Incarnation(stored.position().hash ^ 1),
            cluster: CLUSTER,
            address: address(100),
            check_interval: INTERVAL,
            spec,
            finalize_after: None,
            internal_topic_partitions: INTERNAL_PARTITIONS,
            confirmation: String::new(),
        };
        let mut cluster = TestCluster {
            now: Moment::default(),
            active: ActiveCoordinator::claim(Moment::default(), stored.clone(), claim, infos),
            store: Store::Up,
            stored,
            writes: 0,
            published: None,
            has_resigned: false,
            bucket_job: None,
            inspected: Vec::new(),
            logs: BTreeMap::new(),
            sizes: BTreeMap::new(),
            available_bytes: 1 << 50,
            replies: BTreeMap::new(),
            next_id: 1000,
        };
        cluster.run_effects();
        cluster
    }

    pub(crate) fn bootstrapped(broker_count: i32) -> TestCluster {
        TestCluster::bootstrapped_at(broker_count, FormatLevel::NEWEST)
    }

    /// Bootstraps a cluster with brokers that support no higher format level.
    pub(crate) fn bootstrapped_at(broker_count: i32, max_format_level: FormatLevel) -> TestCluster {
        let mut cluster = TestCluster::claim(Arc::default(), broker_count as u32, Vec::new());
        for id in 0..broker_count {
            let mut registration = registration(id);
            registration.broker.max_format_level = max_format_level;
            let _ = cluster.request(Request::Register(registration));
        }
        assert_eq!(cluster.stored.brokers().count(), broker_count as usize);
        cluster
    }

    /// Three brokers, and [`PARTITION`] on 0, 1 and 2.
    pub(crate) fn three_replicas() -> TestCluster {
        TestCluster::three_replicas_at(FormatLevel::NEWEST)
    }

    pub(crate) fn three_replicas_at(level: FormatLevel) -> TestCluster {
        let mut cluster = TestCluster::bootstrapped_at(3, level);
        let assignments = vec![(0..3).map(BrokerId).collect()];
        cluster.create(NewTopic { assignments, ..topic(1, "t") }).unwrap();
        cluster
    }

    /// The next term, which knows only what is stored.
    pub(crate) fn next_term(&self) -> TestCluster {
        TestCluster::claim(self.stored.clone(), self.stored.spec().broker_count, Vec::new())
    }

    pub(crate) fn run_effects(&mut self) {
        while let Some(effect) = self.active.poll(self.now) {
            match effect {
                Effect::Write(write) => self.write(write),
                Effect::Read => {
                    let position =
                        (self.store != Store::Unavailable).then(|| self.stored.position());
                    self.active.handle_read(self.now, position);
                }
                Effect::Publish(history) => {
                    let is_stored = |history: &MetadataHistory| {
                        history.state().position() == self.stored.position()
                    };
                    assert!(history.iter().all(is_stored), "published before it was stored");
                    self.published = history;
                }
                Effect::Reply(request_id, reply) => {
                    assert!(
                        self.replies.insert(request_id, reply).is_none(),
                        "a request got two replies"
                    );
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
                        self.stored
                            .partition(id)
                            .is_some_and(|partition| partition.is_election_candidate(broker))
                    });
                    let usage = DiskUsage { available_bytes: self.available_bytes, logs };
                    self.active.handle_disk_usage(self.now, broker, Some(usage));
                }
                Effect::Inspect(address) => self.inspected.push(address),
                Effect::UseBucket(job) => self.bucket_job = job,
                Effect::SpecRejected(_) => {}
                Effect::Resign => self.has_resigned = true,
            }
        }
    }

    fn write(&mut self, StoreWrite { delta, state }: StoreWrite) {
        let succeeds = self.store != Store::Unavailable
            && delta.is_none_or(|delta| delta.follows(self.stored.position()));
        if succeeds {
            (self.stored, self.writes) = (state, self.writes + 1);
        }
        self.active.handle_write(self.now, succeeds && self.store == Store::Up);
    }

    pub(crate) fn wait(&mut self, ms: u64) {
        let end = self.now + Duration::from_millis(ms);
        while self.now < end {
            self.now = self.now + POLL_INTERVAL;
            self.run_effects();
        }
    }

    pub(crate) fn send(&mut self, request: Request) -> RequestId {
        self.next_id += 1;
        self.active.handle_request(self.now, RequestId(self.next_id), request);
        RequestId(self.next_id)
    }

    pub(crate) fn reply(&mut self, request_id: RequestId) -> Option<Result<Response, Rejection>> {
        self.run_effects();
        self.replies.remove(&request_id).map(|reply| reply.map(|reply| reply.response))
    }

    pub(crate) fn request(&mut self, request: Request) -> Result<Response, Rejection> {
        let request_id = self.send(request);
        self.reply(request_id).expect("no reply")
    }

    pub(crate) fn admin_request(&mut self, request: Request) -> AdminResult {
        let Ok(Response::AdminResults(mut results)) = self.request(request) else {
            panic!("no result")
        };
        results.remove(0)
    }

    pub(crate) fn create(&mut self, topic: NewTopic) -> AdminResult {
        self.admin_request(create_request(topic))
    }

    pub(crate) fn declare(
        &mut self,
        change: impl FnOnce(&mut ClusterSpec),
    ) -> Result<(), AdminRejection> {
        let mut spec = self.stored.spec().clone();
        change(&mut spec);
        let Ok(Response::Spec(result)) = self.request(Request::ApplySpec(spec, None)) else {
            panic!()
        };
        result.map(drop)
    }

    pub(crate) fn describe(&mut self) -> ClusterDescription {
        let Ok(Response::Description(description)) = self.request(Request::Describe) else {
            panic!()
        };
        description
    }

    pub(crate) fn broker(&self, id: i32) -> &BrokerRegistration {
        self.stored.broker(BrokerId(id)).unwrap()
    }

    pub(crate) fn identity(&self, id: i32) -> BrokerIdentity {
        BrokerIdentity { cluster: CLUSTER, broker: BrokerId(id), epoch: self.broker(id).epoch }
    }

    pub(crate) fn report_health(&mut self, brokers: &[i32], health: BrokerHealth) {
        let reports = brokers.iter().map(|&id| (BrokerId(id), (self.broker(id).epoch, health)));
        self.active
            .handle_report(HealthReport { health: reports.collect(), ..HealthReport::default() });
        self.run_effects();
    }

    /// Delivers the report that the broker's current process sends with a health check.
    pub(crate) fn report(&mut self, id: i32, report: BrokerReport) {
        let brokers = BrokerReports([(BrokerId(id), (self.broker(id).epoch, report))].into());
        self.active.handle_report(HealthReport { brokers, ..HealthReport::default() });
        self.run_effects();
    }

    /// Reports the brokers as gone, one after another.
    pub(crate) fn kill(&mut self, brokers: &[i32]) {
        brokers.iter().for_each(|&id| self.report_health(&[id], BrokerHealth::Gone));
    }

    pub(crate) fn commit(&mut self, offset: i64) {
        let leader_epoch = self.partition().leader_epoch;
        let high_watermark =
            HighWatermark { partition: PARTITION, leader_epoch, offset: Offset(offset) };
        let report = HealthReport {
            high_watermarks: [(PARTITION, high_watermark)].into(),
            ..HealthReport::default()
        };
        self.active.handle_report(report);
        self.run_effects();
    }

    /// Returns the request that a new process of this broker sends after a crash.
    pub(crate) fn new_process(&mut self, id: i32) -> RegistrationRequest {
        self.next_id += 1;
        let broker = BrokerRegistration {
            incarnation: Incarnation(self.next_id),
            ..self.broker(id).clone()
        };
        let image = Some(self.stored.position());
        RegistrationRequest {
            broker,
            cluster: Some(CLUSTER),
            image_position: image,
            clean_shutdown_epoch: None,
            has_lost_image: false,
        }
    }

    pub(crate) fn restart_unclean(&mut self, id: i32) {
        let registration = self.new_process(id);
        self.request(Request::Register(registration)).unwrap();
    }

    pub(crate) fn restart_clean(&mut self, id: i32) {
        let clean_shutdown_epoch = Some(self.broker(id).epoch);
        let registration = RegistrationRequest { clean_shutdown_epoch, ..self.new_process(id) };
        self.request(Request::Register(registration)).unwrap();
    }

    /// Restarts the broker cleanly, with a release that supports levels up to this one.
    pub(crate) fn restart_at(
        &mut self,
        id: i32,
        level: FormatLevel,
    ) -> Result<Response, Rejection> {
        let mut registration = self.new_process(id);
        registration.clean_shutdown_epoch = Some(self.broker(id).epoch);
        registration.broker.max_format_level = level;
        self.request(Request::Register(registration))
    }

    pub(crate) fn restart_empty(&mut self, id: i32) -> Result<Response, Rejection> {
        let broker = self.new_process(id).broker;
        let broker = BrokerRegistration { volume: VolumeId(self.next_id.into()), ..broker };
        self.request(Request::Register(RegistrationRequest { broker, ..registration(id) }))
    }

    pub(crate) fn isr_change(&self, members: &[i32]) -> Request {
        let partition = self.partition();
        let isr_change = IsrChange {
            partition: PARTITION,
            leader_epoch: partition.leader_epoch,
            partition_epoch: partition.partition_epoch,
            isr: members.iter().map(|&id| (BrokerId(id), self.broker(id).epoch)).collect(),
        };
        Request::AlterPartition(self.identity(partition.leader.unwrap().0), vec![isr_change])
    }

    pub(crate) fn alter_isr(&mut self, members: &[i32]) {
        self.request(self.isr_change(members)).unwrap();
    }

    /// Declares the size, and starts the brokers that it adds.
    pub(crate) fn scale(&mut self, broker_count: i32) {
        self.declare(|spec| spec.broker_count = broker_count as u32).unwrap();
        (0..broker_count).for_each(|id| _ = self.request(Request::Register(registration(id))));
    }

    /// Lets every live replica catch up until nothing moves. Returns how many were copied.
    pub(crate) fn finish_moves(&mut self) -> usize {
        let (mut copied, mut quiet_s) = (0, 0);
        for _ in 0..2000 {
            let (state, writes) = (self.stored.clone(), self.writes);
            let is_live = |id: &BrokerId| state.broker(*id).unwrap().status == BrokerStatus::Live;
            for (id, partition) in state.topics().flat_map(|topic| topic.partitions_by_id()) {
                let live = Vec::from_iter(partition.brokers().filter(is_live));
                if let Some(leader) = partition.leader.filter(|_| live.len() > partition.isr.len())
                {
                    copied += live.len() - partition.isr.len();
                    let isr = live.iter().map(|&id| (id, self.broker(id.0).epoch)).collect();
                    let isr_change = IsrChange {
                        partition: id,
                        leader_epoch: partition.leader_epoch,
                        partition_epoch: partition.partition_epoch,
                        isr,
                    };
                    self.send(Request::AlterPartition(self.identity(leader.0), vec![isr_change]));
                }
            }
            self.wait(1000);
            quiet_s = if self.writes == writes { quiet_s + 1 } else { 0 };
            if quiet_s == 100 {
                return copied;
            }
        }
        panic!("the moves never ended");
    }

    /// The brokers of each partition of [`TOPIC`].
    pub(crate) fn replicas(&self) -> Vec<Vec<i32>> {
        let partitions = &self.stored.topic(TOPIC).unwrap().partitions;
        partitions.iter().map(|partition| partition.brokers().map(|id| id.0).collect()).collect()
    }

    pub(crate) fn partition(&self) -> &Partition {
        self.stored.partition(PARTITION).unwrap()
    }

    /// Checks [`PARTITION`] against a text such as `"leader 1, ISR 1, ELR 0, last known ELR 2"`.
    /// The text omits the lists that are empty.
    #[track_caller]
    pub(crate) fn expect(&self, expected: &str) {
        let Partition { leader, isr, elr, last_known_elr, .. } = self.partition();
        let lists = [
            ("leader", leader.as_slice()),
            ("ISR", isr),
            ("ELR", elr),
            ("last known ELR", last_known_elr),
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

/// Returns the request of a broker's first process, on an empty volume.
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

pub(crate) fn create_request(topic: NewTopic) -> Request {
    Request::CreateTopics { topics: vec![topic], validate_only: false }
}

pub(crate) fn broker_info(id: i32, image: Option<&Arc<ClusterState>>) -> BrokerInfo {
    BrokerInfo {
        broker: BrokerId(id),
        incarnation: Incarnation(id as u64),
        address: address(id),
        volume: image.and_then(|image| image.broker(BrokerId(id))).map(|broker| broker.volume),
        cluster: image.and_then(|image| image.id()),
        image_position: image.map(|image| image.position()),
        snapshot: image.cloned(),
        has_lost_image: false,
        coordinator_lost: true,
        since_last_check: INTERVAL * 3,
    }
}

/// A log in which each leader epoch's records end at the given offset.
pub(crate) fn log(epochs: &[(i32, i64)]) -> LogEnd {
    let epoch_ends: Vec<_> =
        epochs.iter().map(|&(epoch, end)| (LeaderEpoch(epoch), Offset(end))).collect();
    LogEnd {
        partition: PARTITION,
        last_epoch: epoch_ends.last().map(|last| last.0),
        end_offset: epoch_ends.last().map_or(Offset(0), |last| last.1),
        epoch_ends,
        failed: false,
    }
}
