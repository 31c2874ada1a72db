//! Which brokers and topics there are, and who leads what.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{BrokerId, MetadataRequest, TopicName};
use millrace_ids::TopicId;

use crate::{Client, Error};

#[derive(Clone, Debug, Default)]
pub struct Metadata {
    pub cluster_id: Option<String>,
    /// Those that are alive.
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
    /// Brokers before Kafka 2.8 have none.
    pub id: Option<TopicId>,
    pub is_internal: bool,
    /// By index.
    pub partitions: Vec<Partition>,
}

#[derive(Clone, Debug)]
pub struct Partition {
    pub leader: Option<i32>,
    /// -1 if the broker does not tell.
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
    /// Of these topics, or of all. With `creates`, the cluster may make those that are missing.
    pub async fn metadata(
        &self,
        topics: Option<&[String]>,
        creates: bool,
    ) -> Result<Metadata, Error> {
        let named = |it: &String| MetadataRequestTopic::default().with_name(Some(topic_name(it)));
        let request = MetadataRequest::default()
            .with_topics(topics.map(|all| all.iter().map(named).collect()))
            .with_allow_auto_topic_creation(creates);
        let answer = self.ask_any(&request).await?;
        let brokers = answer.brokers.into_iter().map(|it| {
            (
                it.node_id.0,
                Broker {
                    address: address(&it.host, it.port),
                    rack: it.rack.map(|it| it.to_string()),
                },
            )
        });
        let brokers: BTreeMap<_, _> = brokers.collect();
        self.learn(brokers.values().map(|it| it.address.clone()).collect());
        let topics = answer.topics.into_iter().filter_map(|mut topic| {
            topic.partitions.sort_by_key(|it| it.partition_index);
            let ids = |all: Vec<BrokerId>| all.into_iter().map(|id| id.0).collect();
            let partitions = topic.partitions.into_iter().map(|it| Partition {
                leader: Some(it.leader_id.0).filter(|&id| id >= 0),
                leader_epoch: it.leader_epoch,
                replicas: ids(it.replica_nodes),
                isr: ids(it.isr_nodes),
            });
            let id = Some(TopicId(topic.topic_id.as_u128())).filter(|id| id.0 != 0);
            let found =
                Topic { id, is_internal: topic.is_internal, partitions: partitions.collect() };
            Some((
                topic.name?.to_string(),
                Code::try_from_code(topic.error_code).map_or(Ok(found), Err),
            ))
        });
        let cluster_id = answer.cluster_id.map(|it| it.to_string());
        Ok(Metadata {
            cluster_id,
            brokers,
            controller: answer.controller_id.0,
            topics: topics.collect(),
        })
    }

    pub(crate) async fn metadata_for(
        &self,
        partitions: impl Iterator<Item = &TopicPartition>,
    ) -> Result<Metadata, Error> {
        let names =
            std::collections::BTreeSet::from_iter(partitions.map(|it| it.topic.to_string()));
        self.metadata(Some(&Vec::from_iter(names)), false).await
    }
}

impl Metadata {
    pub fn topic(&self, name: &str) -> Result<&Topic, Error> {
        let found = self.topics.get(name).unwrap_or(&Err(Code::UnknownTopicOrPartition));
        found.as_ref().map_err(|&code| Error::refused(format_args!("the topic {name:?}"), code))
    }

    pub fn partitions(&self, name: &str) -> Result<Vec<TopicPartition>, Error> {
        let (topic, count) = (Arc::<str>::from(name), self.topic(name)?.partitions.len() as i32);
        Ok((0..count).map(|index| TopicPartition { topic: topic.clone(), index }).collect())
    }

    /// Its address.
    pub fn leader(&self, partition: &TopicPartition) -> Result<&str, Error> {
        let found = self.topic(&partition.topic)?.partitions.get(partition.index as usize);
        let found =
            found.ok_or_else(|| Error::refused(partition, Code::UnknownTopicOrPartition))?;
        let leader = found.leader.and_then(|id| self.brokers.get(&id));
        leader
            .map(|it| &*it.address)
            .ok_or_else(|| Error::refused(partition, Code::LeaderNotAvailable))
    }
}

pub(crate) fn address(host: &str, port: i32) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}

pub(crate) fn topic_name(name: &str) -> TopicName {
    TopicName(name.to_owned().into())
}

/// Requests list partitions under their topics.
pub(crate) fn by_topic<'a, T>(
    all: impl IntoIterator<Item = (&'a TopicPartition, T)>,
) -> impl Iterator<Item = (TopicName, Vec<T>)> {
    let mut topics = BTreeMap::<&str, Vec<T>>::new();
    all.into_iter()
        .for_each(|(partition, item)| topics.entry(&partition.topic).or_default().push(item));
    topics.into_iter().map(|(name, items)| (topic_name(name), items))
}
