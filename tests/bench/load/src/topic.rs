//! Prepares a run: creates the topic, finds its leaders, and gets producer ids. Only these steps
//! are retried.

use std::time::{Duration, Instant};

use kafka_protocol::ResponseError;
use kafka_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::metadata_request::MetadataRequestTopic;
use kafka_protocol::messages::{
    CreateTopicsRequest, InitProducerIdRequest, ListOffsetsRequest, MetadataRequest, TopicName,
};

use crate::Result;
use crate::connection::{Connection, check};
use crate::endpoint::Endpoint;

const RETRY_TIMEOUT: Duration = Duration::from_secs(300);
const RETRY_BACKOFF: Duration = Duration::from_millis(10);
const LATEST: i64 = -1;

/// A broker, and those of the topic's partitions that it leads.
pub(crate) struct Leader {
    pub(crate) endpoint: Endpoint,
    pub(crate) topic: TopicName,
    pub(crate) partitions: Vec<i32>,
}

pub(crate) async fn retry<T>(attempt: impl AsyncFn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + RETRY_TIMEOUT;
    loop {
        match attempt().await {
            Err(_) if Instant::now() < deadline => tokio::time::sleep(RETRY_BACKOFF).await,
            result => return result,
        }
    }
}

pub(crate) async fn create(bootstrap: &Endpoint, name: &TopicName, partitions: i32) -> Result<()> {
    // Kafka would also place replicas on brokers that are still starting.
    let mut connection = Connection::open(bootstrap).await?;
    let no_topics = MetadataRequest::default().with_topics(Some(Vec::new()));
    if connection.call(9, &no_topics).await?.brokers.len() < 3 {
        return Err("fewer than three brokers are up".into());
    }
    let min_isr = CreatableTopicConfig::default()
        .with_name("min.insync.replicas".into())
        .with_value(Some("2".into()));
    let topic = CreatableTopic::default()
        .with_name(name.clone())
        .with_num_partitions(partitions)
        .with_replication_factor(3)
        .with_configs(vec![min_isr]);
    let request = CreateTopicsRequest::default().with_topics(vec![topic]);
    let response = connection.call(5, &request).await?;
    let codes = response.topics.iter().map(|topic| topic.error_code);
    codes
        .filter(|&code| code != ResponseError::TopicAlreadyExists.code())
        .try_for_each(|code| check(code, "create the topic"))
}

/// Returns the topic's leaders. Fails unless each of them already serves all its partitions.
pub(crate) async fn leaders(bootstrap: &Endpoint, name: &TopicName) -> Result<Vec<Leader>> {
    let topics = vec![MetadataRequestTopic::default().with_name(Some(name.clone()))];
    let request =
        MetadataRequest::default().with_topics(Some(topics)).with_allow_auto_topic_creation(false);
    let metadata = Connection::open(bootstrap).await?.call(9, &request).await?;
    let topic = metadata.topics.first().ok_or("the metadata lacks the topic")?;
    check(topic.error_code, "find the topic")?;
    let mut leaders = Vec::new();
    for broker in &metadata.brokers {
        let led = topic.partitions.iter().filter(|partition| partition.leader_id == broker.node_id);
        let partitions: Vec<_> = led.map(|partition| partition.partition_index).collect();
        if !partitions.is_empty() {
            let endpoint = bootstrap.sibling(format!("{}:{}", broker.host.as_str(), broker.port));
            let leader = Leader { endpoint, topic: name.clone(), partitions };
            leader.check_serving().await?;
            leaders.push(leader);
        }
    }
    if leaders.iter().map(|leader| leader.partitions.len()).sum::<usize>() < topic.partitions.len()
    {
        return Err("a partition has no leader".into());
    }
    Ok(leaders)
}

pub(crate) async fn producer_id(broker: &Endpoint) -> Result<(i64, i16)> {
    let request = InitProducerIdRequest::default().with_transactional_id(None);
    let response = Connection::open(broker).await?.call(2, &request).await?;
    check(response.error_code, "get a producer id")?;
    Ok((response.producer_id.0, response.producer_epoch))
}

impl Leader {
    async fn check_serving(&self) -> Result<()> {
        let latest = |&index| {
            ListOffsetsPartition::default().with_partition_index(index).with_timestamp(LATEST)
        };
        let topic = ListOffsetsTopic::default()
            .with_name(self.topic.clone())
            .with_partitions(self.partitions.iter().map(latest).collect());
        let request =
            ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let response = Connection::open(&self.endpoint).await?.call(5, &request).await?;
        let mut partitions = response.topics.iter().flat_map(|topic| &topic.partitions);
        partitions.try_for_each(|partition| check(partition.error_code, "list offsets"))
    }
}
