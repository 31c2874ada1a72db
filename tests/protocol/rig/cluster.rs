//! Three brokers, and topics on them.

use std::collections::BTreeMap;
use std::{env, thread};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::create_topics_response::CreatableTopicResult;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{
    BrokerId, CreateTopicsRequest, DeleteTopicsRequest, InitProducerIdRequest, MetadataRequest,
    TopicName,
};
use tempfile::TempDir;
use uuid::Uuid;

use super::dev::{self, Dev, Stop};
use super::{Connection, LATEST, Partition, TIMEOUT, eventually, to_result};

pub(crate) struct Cluster {
    /// The brokers' addresses, separated by commas.
    addresses: String,
    /// The process and its directory, if this test started the cluster.
    process: Option<(Dev, TempDir)>,
}

#[derive(Clone)]
pub(crate) struct Topic {
    pub(crate) name: TopicName,
    pub(crate) id: Uuid,
}

impl Cluster {
    /// Returns the cluster that `MILLRACE_TEST_BOOTSTRAP` names, or else starts a new one.
    pub(crate) fn any() -> Cluster {
        match env::var("MILLRACE_TEST_BOOTSTRAP") {
            Ok(addresses) => Cluster { addresses, process: None },
            Err(_) => Cluster::start(),
        }
    }

    pub(crate) fn start() -> Cluster {
        let directory = TempDir::new().unwrap();
        let (dev, addresses) = Dev::start(directory.path());
        Cluster { addresses, process: Some((dev, directory)) }
    }

    /// The brokers come back on other ports.
    pub(crate) fn restart(&mut self, how: Stop) {
        let (dev, directory) = self.process.take().expect("only our own cluster restarts");
        dev.stop(how);
        let (dev, addresses) = Dev::start(directory.path());
        self.addresses = addresses;
        self.process = Some((dev, directory));
    }

    pub(crate) fn addresses(&self) -> impl Iterator<Item = &str> {
        self.addresses.split(',')
    }

    pub(crate) fn connect(&self) -> Connection {
        Connection::open(self.addresses().next().unwrap())
    }

    pub(crate) fn connect_to(&self, id: BrokerId) -> Connection {
        let brokers = self.connect().call(&MetadataRequest::default()).brokers;
        let broker = brokers.iter().find(|broker| broker.node_id == id).unwrap();
        Connection::open(&format!("{}:{}", broker.host, broker.port))
    }

    /// Creates a topic, and returns its only partition.
    pub(crate) fn partition(&self) -> Partition {
        self.partition_with(&[])
    }

    pub(crate) fn partition_with(&self, config: &[(&str, &str)]) -> Partition {
        self.open(&self.topic(creatable(&fresh_name(), config)), 0)
    }

    /// Creates a topic, and returns three of its partitions that have the same leader.
    pub(crate) fn partitions_with_one_leader(&self) -> [Partition; 3] {
        let topic = self.topic(creatable(&fresh_name(), &[]).with_num_partitions(7));
        let mut by_leader = BTreeMap::<_, Vec<_>>::new();
        for partition in (0..7).map(|index| self.open(&topic, index)) {
            by_leader.entry(partition.leader).or_default().push(partition);
        }
        let mut most = by_leader.into_values().max_by_key(Vec::len).unwrap().into_iter();
        [(); 3].map(|()| most.next().expect("one of three brokers leads three of seven"))
    }

    /// Creates a topic, and waits until every broker knows it.
    pub(crate) fn topic(&self, topic: CreatableTopic) -> Topic {
        let created = self.create(topic);
        assert_eq!(to_result(created.error_code), Ok(()), "{:?}", created.error_message);
        self.wait_for_topic_on_all_brokers(&created.name, Ok(()));
        Topic { name: created.name, id: created.topic_id }
    }

    pub(crate) fn create(&self, topic: CreatableTopic) -> CreatableTopicResult {
        self.connect()
            .call(&CreateTopicsRequest::default().with_topics(vec![topic]))
            .topics
            .remove(0)
    }

    /// Deletes a topic, and waits until every broker has forgotten it.
    pub(crate) fn delete(&self, name: &TopicName) {
        let request = DeleteTopicsRequest::default()
            .with_topic_names(vec![name.clone()])
            .with_timeout_ms(TIMEOUT.as_millis() as i32);
        assert_eq!(to_result(self.connect().call_in(5, &request).responses[0].error_code), Ok(()));
        self.wait_for_topic_on_all_brokers(name, Err(ResponseError::UnknownTopicOrPartition));
    }

    pub(crate) fn describe(&self, name: &TopicName) -> MetadataResponseTopic {
        self.connect().call(&by_name(name)).topics.remove(0)
    }

    pub(crate) fn wait_for_topic_on_all_brokers(
        &self,
        name: &TopicName,
        expected: Result<(), ResponseError>,
    ) {
        for mut broker in self.addresses().map(Connection::open) {
            eventually(&format!("Metadata of {name:?} says {expected:?}"), || {
                (to_result(broker.call(&by_name(name)).topics[0].error_code) == expected)
                    .then_some(())
            });
        }
    }

    /// Connects to a partition's leader, once that is the preferred replica and all are in sync.
    pub(crate) fn open(&self, topic: &Topic, index: i32) -> Partition {
        eventually("the partition is served", || {
            let partitions = self.describe(&topic.name).partitions;
            let found = partitions.into_iter().find(|found| found.partition_index == index)?;
            if found.leader_id != found.replica_nodes[0]
                || found.isr_nodes.len() < found.replica_nodes.len()
            {
                return None;
            }
            let mut partition = Partition {
                topic: topic.clone(),
                index,
                leader: found.leader_id,
                leader_epoch: found.leader_epoch,
                replicas: found.replica_nodes,
                connection: self.connect_to(found.leader_id),
            };
            partition.offset_at(LATEST).is_ok().then_some(partition)
        })
    }

    pub(crate) fn producer_id(&self) -> i64 {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        eventually("a producer id is given", || {
            let response = self.connect().call(&request);
            (response.error_code == 0).then_some(response.producer_id.0)
        })
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let Some((_, directory)) = self.process.as_ref().filter(|_| thread::panicking()) {
            eprintln!("The cluster's log:\n{}", dev::log(directory.path()));
        }
    }
}

pub(crate) fn fresh_name() -> TopicName {
    TopicName(format!("test-{}", Uuid::new_v4()).into())
}

/// Describes a topic with one partition and three replicas.
pub(crate) fn creatable(name: &TopicName, config: &[(&str, &str)]) -> CreatableTopic {
    let configs = config.iter().map(|&(key, value)| {
        CreatableTopicConfig::default()
            .with_name(key.to_owned().into())
            .with_value(Some(value.to_owned().into()))
    });
    CreatableTopic::default()
        .with_name(name.clone())
        .with_num_partitions(1)
        .with_replication_factor(3)
        .with_configs(configs.collect())
}

/// Returns a Metadata request for one topic, which does not auto-create it.
pub(crate) fn by_name(name: &TopicName) -> MetadataRequest {
    let topic = MetadataRequestTopic::default().with_name(Some(name.clone()));
    MetadataRequest::default().with_topics(Some(vec![topic])).with_allow_auto_topic_creation(false)
}
