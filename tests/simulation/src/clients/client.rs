//! What all Kafka clients have in common: connections, metadata and retries.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{MetadataRequest, MetadataResponse, TopicName};
use kafka_protocol::protocol::{Request, StrBytes};
use millrace_ids::{BrokerId, TopicId};
use millrace_kafka_client::{Code, Config, Connection};

use crate::cluster::{Cluster, Role};
use crate::environment::executor::{Thread, now, sleep, timeout};
use crate::environment::network::KAFKA_PORT;
use crate::environment::process::{MachineClock, Process};
use crate::environment::tcp::TcpConnector;
use crate::history::History;
use crate::random;
use crate::topics::{Partition, SCRATCH};
use crate::world::{CLIENT_MACHINES, Phase, World};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(4);
const MISSING_TOPIC_TIMEOUT: Duration = Duration::from_secs(120);
/// The `timeout_ms` of requests, which tells a broker how long it may take.
pub(super) const BROKER_TIMEOUT_MS: i32 = 3000;

pub(crate) struct Client {
    pub(super) world: Rc<World>,
    pub(super) number: u8,
    /// The cluster that the client uses, and its number of brokers.
    role: Role,
    brokers: usize,
    process: Process,
    connector: TcpConnector,
    connections: RefCell<BTreeMap<BrokerId, Connection>>,
    /// Like the Java client, this one never goes back to an older leader epoch.
    metadata: RefCell<BTreeMap<Partition, PartitionMetadata>>,
    /// The broker that was last asked for metadata. The next request goes to the one after it.
    metadata_broker: Cell<usize>,
    /// This many requests in a row got no response.
    timeouts: Cell<usize>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct PartitionMetadata {
    pub(super) leader: Option<BrokerId>,
    pub(super) leader_epoch: i32,
    pub(super) replicas: Vec<BrokerId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Failure {
    /// The request may have taken effect, or may still.
    Retriable,
    Rejected(Code),
}

/// Where a request goes.
#[derive(Clone, Copy)]
pub(super) enum Target {
    AnyBroker,
    /// The leader of a partition of an internal topic is a group coordinator or a transaction coordinator.
    Leader(Partition),
    Replica(Partition, BrokerId),
}

impl Client {
    pub(crate) fn new(world: &Rc<World>, number: u8) -> Client {
        Client::of(world, &world.main, number)
    }

    pub(crate) fn of(world: &Rc<World>, cluster: &Cluster, number: u8) -> Client {
        let brokers = cluster.brokers.len();
        Client {
            role: cluster.role,
            brokers,
            world: world.clone(),
            number,
            process: Process::start(Thread::ROOT, "client", MachineClock::new()),
            connector: TcpConnector(random::pick(&CLIENT_MACHINES)),
            connections: RefCell::default(),
            metadata: RefCell::default(),
            metadata_broker: Cell::new(random::below(brokers)),
            timeouts: Cell::new(0),
        }
    }

    /// Repeats a request until its outcome is known.
    pub(super) async fn call_until_known<R: Request>(
        &self,
        target: Target,
        version: i16,
        request: &R,
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Result<R::Response, Failure> {
        let started = now();
        loop {
            match self.call(target, version, request, &error_code).await {
                Err(Failure::Retriable)
                    if now() > started + MISSING_TOPIC_TIMEOUT && self.is_missing(target) =>
                {
                    return Err(Failure::Rejected(Code::UnknownTopicOrPartition));
                }
                Err(Failure::Retriable) => {}
                outcome => return outcome,
            }
        }
    }

    /// Repeats an operation until its outcome is known.
    pub(crate) async fn retry<T>(
        &self,
        operation: impl AsyncFn(&Client) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        loop {
            match operation(self).await {
                Err(Failure::Retriable) => {}
                outcome => return outcome,
            }
        }
    }

    /// Sends a request once. After a retriable failure, it backs off and refreshes the metadata.
    pub(super) async fn call<R: Request>(
        &self,
        target: Target,
        version: i16,
        request: &R,
        error_code: impl Fn(&R::Response) -> i16,
    ) -> Result<R::Response, Failure> {
        let broker = match target {
            Target::AnyBroker => Some(self.any_broker()),
            Target::Leader(partition) => self.metadata(partition).leader,
            Target::Replica(_, broker) => Some(broker),
        };
        if let Some(broker) = broker
            && let Some(response) = self.exchange(broker, version, request).await
        {
            match Code::try_from_code(error_code(&response)) {
                None => return Ok(response),
                Some(code) if code.is_retriable() || code == Code::ConcurrentTransactions => {
                    tracing::debug!(client = self.number, api = R::KEY, %broker, ?code, "will retry");
                }
                Some(code) => return Err(Failure::Rejected(code)),
            }
        }
        sleep(random::millis(10..600)).await;
        if let Target::Leader(partition) | Target::Replica(partition, _) = target {
            self.refresh_metadata(partition).await;
        }
        Err(Failure::Retriable)
    }

    pub(super) fn metadata(&self, partition: Partition) -> PartitionMetadata {
        self.metadata.borrow().get(&partition).cloned().unwrap_or_default()
    }

    pub(super) fn history(&self) -> RefMut<'_, History> {
        self.world.history.borrow_mut()
    }

    /// Waits a while. Returns `false` once clients are to begin no more work.
    pub(super) async fn pause(&self) -> bool {
        sleep(random::millis(0..self.world.plan.max_request_gap_ms)).await;
        self.world.phase.get() < Phase::WindingDown
    }

    /// The final checks wait for `work`.
    pub(super) async fn while_busy(&self, work: impl Future<Output = ()>) {
        self.history().busy_clients += 1;
        work.await;
        self.history().busy_clients -= 1;
    }

    /// Whether the target is a short-lived topic that the store lacks, as after a restore of the store.
    fn is_missing(&self, target: Target) -> bool {
        let Target::Leader(partition) = target else { return false };
        SCRATCH.contains(&partition) && partition.id(&self.world.main.state()).is_none()
    }

    /// Like a real client, this one does not keep choosing brokers that do not respond.
    fn any_broker(&self) -> BrokerId {
        let (brokers, timeouts) = (self.brokers, self.timeouts.get());
        let index = if timeouts < 4 { random::below(brokers) } else { timeouts % brokers };
        BrokerId(index as i32)
    }

    async fn exchange<R: Request>(
        &self,
        broker: BrokerId,
        version: i16,
        request: &R,
    ) -> Option<R::Response> {
        let idle = self.connections.borrow_mut().remove(&broker);
        let exchange = async {
            let mut connection = match idle {
                Some(connection) => connection,
                None => self.connect(broker).await?,
            };
            let response = connection.call(version, request).await.ok()?;
            self.connections.borrow_mut().insert(broker, connection);
            Some(response)
        };
        // A client that gives up early retries while its first request is still being served.
        let limit = if random::percent(5) { random::millis(1..300) } else { REQUEST_TIMEOUT };
        let response = timeout(limit, exchange).await.flatten();
        self.timeouts.update(|count| if response.is_some() { 0 } else { count + 1 });
        response
    }

    async fn connect(&self, broker: BrokerId) -> Option<Connection> {
        let address = self.role.broker(broker.0 as usize).address(KAFKA_PORT).to_string();
        Connection::open(&address, &Config::default(), &self.process, &self.connector).await.ok()
    }

    /// Returns the id and the number of partitions that a broker gives for a topic.
    pub(crate) async fn describe_topic(
        &self,
        name: &'static str,
    ) -> Result<(TopicId, usize), Failure> {
        let topic = MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let request = MetadataRequest::default().with_topics(Some(vec![topic]));
        let code = |response: &MetadataResponse| response.topics[0].error_code;
        let topic = &self.call(Target::AnyBroker, 12, &request, code).await?.topics[0];
        Ok((TopicId(topic.topic_id.as_u128()), topic.partitions.len()))
    }

    /// Like a real client, this one refreshes every partition that it uses, and not only `partition`.
    async fn refresh_metadata(&self, partition: Partition) -> Option<()> {
        let mut partitions = BTreeSet::from_iter(self.metadata.borrow().keys().copied());
        partitions.insert(partition);
        let names = BTreeSet::from_iter(partitions.iter().map(|partition| partition.topic));
        let topic = |name| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let request =
            MetadataRequest::default().with_topics(Some(names.into_iter().map(topic).collect()));
        self.metadata_broker.update(|last| (last + 1) % self.brokers);
        let exchange = self.exchange(BrokerId(self.metadata_broker.get() as i32), 12, &request);
        let response = timeout(REQUEST_TIMEOUT / 4, exchange).await??;
        for partition in partitions {
            if let Some(metadata) = PartitionMetadata::find(&response, partition)
                && metadata.leader_epoch >= self.metadata(partition).leader_epoch
            {
                self.metadata.borrow_mut().insert(partition, metadata);
            }
        }
        Some(())
    }
}

impl PartitionMetadata {
    fn find(response: &MetadataResponse, partition: Partition) -> Option<PartitionMetadata> {
        let name = Some(topic_name(partition.topic));
        let topic = response.topics.iter().find(|topic| topic.name == name)?;
        let found =
            topic.partitions.iter().find(|found| found.partition_index == partition.index)?;
        Some(PartitionMetadata {
            leader: Some(BrokerId(found.leader_id.0)).filter(|leader| leader.0 >= 0),
            leader_epoch: found.leader_epoch,
            replicas: found.replica_nodes.iter().map(|id| BrokerId(id.0)).collect(),
        })
    }
}

pub(super) fn topic_name(name: &'static str) -> TopicName {
    TopicName(StrBytes::from_static_str(name))
}
