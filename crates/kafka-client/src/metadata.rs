//! The Metadata request: a cluster's brokers, topics and partition leaders.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::metadata_response::MetadataResponseTopic;
use kafka_protocol::messages::{BrokerId, MetadataRequest, TopicName};
use millrace_ids::TopicId;

use crate::{Client, Error};

#[derive(Clone, Debug, Default)]
pub struct Metadata {
    pub cluster_id: Option<String>,
    /// The live brokers, by id.
    pub brokers: BTreeMap<i32, Broker>,
    pub(crate) controller: i32,
    pub topics: BTreeMap<String, Result<Topic, Code>>,
}

#[derive(Clone, Debug)]
pub struct Broker {
    pub address: String,
    pub rack: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Topic {
    /// Brokers older than Kafka 2.8 have no topic ids.
    pub id: Option<TopicId>,
    pub is_internal: bool,
    /// The partitions, in the order of their indexes.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug)]
pub struct Partition {
    pub leader: Option<i32>,
    /// The leader epoch, or -1 if the broker does not report it.
    pub leader_epoch: i32,
    pub replicas: Vec<i32>,
    pub isr: Vec<i32>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TopicPartition {
    pub topic: Arc<str>,
    pub index: i32,
}

impl fmt::Display for TopicPartition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "partition {} of {:?}", self.index, self.topic)
    }
}

impl Client {
    /// Returns the metadata of `topics`, or of all topics if that is `None`.
    pub async fn metadata(
        &self,
        topics: Option<&[String]>,
        allow_auto_topic_creation: bool,
    ) -> Result<Metadata, Error> {
        let by_name =
            |name: &String| MetadataRequestTopic::default().with_name(Some(topic_name(name)));
        let request = MetadataRequest::default()
            .with_topics(topics.map(|names| names.iter().map(by_name).collect()))
            .with_allow_auto_topic_creation(allow_auto_topic_creation);
        let response = self.call_any_broker(&request).await?;

        let mut brokers = BTreeMap::new();
        for broker in response.brokers {
            let address = format_address(&broker.host, broker.port);
            let rack = broker.rack.map(|rack| rack.to_string());
            brokers.insert(broker.node_id.0, Broker { address, rack });
        }
        self.set_known_brokers(brokers.values().map(|broker| broker.address.clone()).collect());
        let topics = response.topics.into_iter().filter_map(|topic| {
            let name = topic.name.as_ref()?.to_string();
            Some((name, read_topic(topic)))
        });
        Ok(Metadata {
            cluster_id: response.cluster_id.map(|id| id.to_string()),
            brokers,
            controller: response.controller_id.0,
            topics: topics.collect(),
        })
    }

    /// Returns the metadata of the topics that `partitions` belong to.
    pub(crate) async fn metadata_for(
        &self,
        partitions: impl Iterator<Item = &TopicPartition>,
    ) -> Result<Metadata, Error> {
        let names = BTreeSet::from_iter(partitions.map(|partition| partition.topic.to_string()));
        self.metadata(Some(&Vec::from_iter(names)), false).await
    }
}

impl Metadata {
    pub fn topic(&self, name: &str) -> Result<&Topic, Error> {
        let code = match self.topics.get(name) {
            Some(Ok(topic)) => return Ok(topic),
            Some(Err(code)) => *code,
            None => Code::UnknownTopicOrPartition,
        };
        Err(Error::rejected(format_args!("the topic {name:?}"), code))
    }

    pub fn partitions(&self, name: &str) -> Result<Vec<TopicPartition>, Error> {
        let count = self.topic(name)?.partitions.len() as i32;
        let topic = Arc::<str>::from(name);
        Ok((0..count).map(|index| TopicPartition { topic: topic.clone(), index }).collect())
    }

    /// Returns the address of the partition's leader.
    pub fn leader(&self, partition: &TopicPartition) -> Result<&str, Error> {
        let topic = self.topic(&partition.topic)?;
        let Some(state) = topic.partitions.get(partition.index as usize) else {
            return Err(Error::rejected(partition, Code::UnknownTopicOrPartition));
        };
        match state.leader.and_then(|id| self.brokers.get(&id)) {
            Some(leader) => Ok(&leader.address),
            None => Err(Error::rejected(partition, Code::LeaderNotAvailable)),
        }
    }
}

fn read_topic(mut topic: MetadataResponseTopic) -> Result<Topic, Code> {
    if let Some(code) = Code::try_from_code(topic.error_code) {
        return Err(code);
    }
    topic.partitions.sort_by_key(|partition| partition.partition_index);
    let ids = |brokers: Vec<BrokerId>| brokers.into_iter().map(|id| id.0).collect();
    let partitions = topic.partitions.into_iter().map(|partition| Partition {
        leader: Some(partition.leader_id.0).filter(|&id| id >= 0),
        leader_epoch: partition.leader_epoch,
        replicas: ids(partition.replica_nodes),
        isr: ids(partition.isr_nodes),
    });
    let id = Some(TopicId(topic.topic_id.as_u128())).filter(|id| id.0 != 0);
    Ok(Topic { id, is_internal: topic.is_internal, partitions: partitions.collect() })
}

pub(crate) fn format_address(host: &str, port: i32) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub(crate) fn topic_name(name: &str) -> TopicName {
    TopicName(name.to_owned().into())
}

/// Groups items by the topic of their partition, which is how requests list them.
pub(crate) fn group_by_topic<'a, T>(
    items: impl IntoIterator<Item = (&'a TopicPartition, T)>,
) -> impl Iterator<Item = (TopicName, Vec<T>)> {
    let mut topics = BTreeMap::<&str, Vec<T>>::new();
    for (partition, item) in items {
        topics.entry(&partition.topic).or_default().push(item);
    }
    topics.into_iter().map(|(name, items)| (topic_name(name), items))
}
