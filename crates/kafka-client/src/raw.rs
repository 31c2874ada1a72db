//! Fetching batches as the broker stores them, aborted ones and markers too, for a mirror.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use millrace_ids::{Offset, TopicId};
use uuid::Uuid;

use crate::client::sit_out;
use crate::error::check;
use crate::metadata::topic_name;
use crate::{Client, Error, IsolationLevel, TopicPartition};

const FIRST_VERSION_WITH_LOG_START: i16 = 5;
const FIRST_VERSION_WITH_IDS: i16 = 13;
const PARTITION_BYTES: i32 = 2 << 20;

/// A partition as some metadata showed it. The broker refuses it if the topic has since been made
/// again, or the partition has had another leader.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FetchTarget {
    pub partition: TopicPartition,
    pub topic_id: Option<TopicId>,
    pub leader_epoch: i32,
}

#[derive(Debug)]
pub struct FetchedBatches {
    /// The last batch may be cut short.
    pub bytes: Bytes,
    pub log_start_offset: Offset,
    pub high_watermark: Offset,
    pub last_stable_offset: Offset,
    /// With [`IsolationLevel::ReadCommitted`]: the first offset and the producer of each aborted transaction
    /// that the batches may be part of.
    pub aborted_transactions: Vec<(Offset, i64)>,
}

impl Client {
    /// The answers are in the order of `asked`, whose first ones get the first turn at `max_bytes`.
    pub async fn fetch_raw(
        &self,
        leader: &str,
        asked: &[(&FetchTarget, Offset)],
        max_bytes: i32,
        max_wait: Duration,
        isolation: IsolationLevel,
    ) -> Result<Vec<Option<Result<FetchedBatches, Error>>>, Error> {
        let id_of = |it: &FetchTarget| Uuid::from_u128(it.topic_id.map_or(0, |id| id.0));
        let runs = asked.chunk_by(|(a, _), (b, _)| a.partition.topic == b.partition.topic);
        let topics = runs.map(|run| {
            let partitions = run.iter().map(|(it, offset)| {
                FetchPartition::default()
                    .with_partition(it.partition.index)
                    .with_current_leader_epoch(it.leader_epoch)
                    .with_fetch_offset(offset.0)
                    .with_partition_max_bytes(PARTITION_BYTES)
            });
            FetchTopic::default()
                .with_topic(topic_name(&run[0].0.partition.topic))
                .with_topic_id(id_of(run[0].0))
                .with_partitions(partitions.collect())
        });
        let request = FetchRequest::default()
            .with_max_wait_ms(max_wait.as_millis() as i32)
            .with_min_bytes(1)
            .with_isolation_level(isolation as i8)
            .with_max_bytes(max_bytes)
            .with_topics(topics.collect());
        let lacks_ids = asked.iter().any(|(it, _)| it.topic_id.is_none());
        let versions = FIRST_VERSION_WITH_LOG_START..=FIRST_VERSION_WITH_IDS - i16::from(lacks_ids);
        let answer = self.call_in(versions, leader, &request).await?;
        check(answer.error_code, None, || format!("fetching from {leader}"))?;
        sit_out(answer.throttle_time_ms).await;

        // An answer has either the topic's name or its id.
        let mut found = BTreeMap::new();
        for topic in &answer.responses {
            let key = |index| (topic.topic.as_str(), topic.topic_id, index);
            found.extend(topic.partitions.iter().map(|it| (key(it.partition_index), it)));
        }
        let answers = asked.iter().map(|(asked, _)| {
            let TopicPartition { topic, index } = &asked.partition;
            let by_id = || found.get(&("", id_of(asked), *index));
            let it = found.get(&(&**topic, Uuid::nil(), *index)).or_else(by_id)?;
            let aborted = it.aborted_transactions.iter().flatten();
            Some(check(it.error_code, None, || asked.partition.to_string()).map(|()| {
                FetchedBatches {
                    bytes: it.records.clone().unwrap_or_default(),
                    log_start_offset: Offset(it.log_start_offset),
                    high_watermark: Offset(it.high_watermark),
                    last_stable_offset: Offset(it.last_stable_offset),
                    aborted_transactions: aborted
                        .map(|it| (Offset(it.first_offset), it.producer_id.0))
                        .collect(),
                }
            }))
        });
        Ok(answers.collect())
    }
}
