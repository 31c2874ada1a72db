//! Fetches batches for a mirror, exactly as the broker stores them, including aborted batches and
//! transaction markers.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use millrace_ids::{Offset, TopicId};
use uuid::Uuid;

use crate::error::check_code;
use crate::metadata::topic_name;
use crate::{Client, Error, IsolationLevel, TopicPartition};

const FIRST_VERSION_WITH_LOG_START: i16 = 5;
const FIRST_VERSION_WITH_IDS: i16 = 13;
const MAX_PARTITION_FETCH_BYTES: i32 = 2 << 20;

/// A partition as a Metadata response described it. The broker rejects a fetch if the topic has
/// since been recreated, or if the leader epoch has changed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FetchTarget {
    pub partition: TopicPartition,
    pub topic_id: Option<TopicId>,
    pub leader_epoch: i32,
}

#[derive(Debug)]
pub struct FetchedBatches {
    /// The record batches, of which the last may be incomplete.
    pub bytes: Bytes,
    pub log_start_offset: Offset,
    pub high_watermark: Offset,
    pub last_stable_offset: Offset,
    /// The first offset and the producer id of each aborted transaction that the batches may belong
    /// to. The broker lists them only for [`IsolationLevel::ReadCommitted`].
    pub aborted_transactions: Vec<(Offset, i64)>,
}

impl Client {
    /// Fetches each target from its offset. The broker spends `max_bytes` on the targets in order.
    ///
    /// The results are in the order of `targets`, with `None` where the response omits a partition.
    pub async fn fetch_raw(
        &self,
        leader: &str,
        targets: &[(&FetchTarget, Offset)],
        max_bytes: i32,
        max_wait: Duration,
        isolation: IsolationLevel,
    ) -> Result<Vec<Option<Result<FetchedBatches, Error>>>, Error> {
        let request = FetchRequest::default()
            .with_max_wait_ms(max_wait.as_millis() as i32)
            .with_min_bytes(1)
            .with_isolation_level(isolation as i8)
            .with_max_bytes(max_bytes)
            .with_topics(fetch_topics(targets));
        let has_topic_ids = targets.iter().all(|(target, _)| target.topic_id.is_some());
        let max_version =
            if has_topic_ids { FIRST_VERSION_WITH_IDS } else { FIRST_VERSION_WITH_IDS - 1 };
        let versions = FIRST_VERSION_WITH_LOG_START..=max_version;
        let response = self.call_with_versions(versions, leader, &request).await?;
        check_code(response.error_code, None, || format!("fetching from {leader}"))?;
        self.wait_for_throttle(response.throttle_time_ms).await;

        // Depending on its version, a response has either the name of each topic or its id.
        let mut fetched = BTreeMap::new();
        for topic in &response.responses {
            for data in &topic.partitions {
                fetched.insert((topic.topic.as_str(), topic.topic_id, data.partition_index), data);
            }
        }
        let results = targets.iter().map(|(target, _)| {
            let TopicPartition { topic, index } = &target.partition;
            let key_by_name = (&**topic, Uuid::nil(), *index);
            let key_by_id = ("", target.topic_uuid(), *index);
            let data = fetched.get(&key_by_name).or_else(|| fetched.get(&key_by_id))?;
            Some(read_partition(&target.partition, data))
        });
        Ok(results.collect())
    }
}

impl FetchTarget {
    fn topic_uuid(&self) -> Uuid {
        Uuid::from_u128(self.topic_id.map_or(0, |id| id.0))
    }
}

/// Groups adjacent targets by topic, which keeps their order.
fn fetch_topics(targets: &[(&FetchTarget, Offset)]) -> Vec<FetchTopic> {
    let runs =
        targets.chunk_by(|(left, _), (right, _)| left.partition.topic == right.partition.topic);
    let topics = runs.map(|run| {
        let partitions = run.iter().map(|(target, offset)| {
            FetchPartition::default()
                .with_partition(target.partition.index)
                .with_current_leader_epoch(target.leader_epoch)
                .with_fetch_offset(offset.0)
                .with_partition_max_bytes(MAX_PARTITION_FETCH_BYTES)
        });
        let (first, _) = run[0];
        FetchTopic::default()
            .with_topic(topic_name(&first.partition.topic))
            .with_topic_id(first.topic_uuid())
            .with_partitions(partitions.collect())
    });
    topics.collect()
}

fn read_partition(
    partition: &TopicPartition,
    data: &PartitionData,
) -> Result<FetchedBatches, Error> {
    check_code(data.error_code, None, || partition.to_string())?;
    let aborted = data.aborted_transactions.iter().flatten();
    let aborted =
        aborted.map(|transaction| (Offset(transaction.first_offset), transaction.producer_id.0));
    Ok(FetchedBatches {
        bytes: data.records.clone().unwrap_or_default(),
        log_start_offset: Offset(data.log_start_offset),
        high_watermark: Offset(data.high_watermark),
        last_stable_offset: Offset(data.last_stable_offset),
        aborted_transactions: aborted.collect(),
    })
}
