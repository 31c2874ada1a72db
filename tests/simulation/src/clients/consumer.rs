//! Consumers that read a partition from its leader or from any replica, and one that watches its end.

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::PartitionData;
use kafka_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use kafka_protocol::messages::{
    BrokerId, FetchRequest, FetchResponse, ListOffsetsRequest, ListOffsetsResponse,
};
use millrace_ids::Offset;
use millrace_kafka_client::Code;

use super::client::{Client, Failure, Target, topic_name};
use crate::environment::executor::sleep;
use crate::history::{Check, Place};
use crate::random;
use crate::records::{self, Entry};
use crate::topics::Partition;

const MAX_WAIT_MS: i32 = 2000;
pub(super) const LATEST_TIMESTAMP: i64 = -1;
pub(super) const EARLIEST_TIMESTAMP: i64 = -2;

impl Client {
    pub(super) async fn keep_consuming(self, partition: Partition, is_read_committed: bool) {
        let mut position = self.history().of(partition).positions[usize::from(is_read_committed)];
        let is_eager = random::percent(30);
        // Only a leader reads from the bucket, and a fetch from there returns at most one tiny block.
        let mut is_catching_up = false;
        loop {
            let replicas = self.metadata(partition).replicas;
            let target = match !replicas.is_empty() && !is_catching_up && random::percent(25) {
                true => Target::Replica(partition, random::pick(&replicas)),
                false => Target::Leader(partition),
            };
            match (self.fetch(target, partition, position, is_read_committed).await, target) {
                (Ok(data), _) => {
                    position = self.consume(partition, position, is_read_committed, &data);
                    is_catching_up =
                        self.world.plan.bucket.is_some() && position.0 < data.last_stable_offset;
                }
                (Err(Failure::Retriable), _) => {}
                // A follower that lags is asked in vain. Only the leader's response counts.
                (Err(Failure::Rejected(Code::OffsetOutOfRange)), Target::Replica(..)) => {}
                (Err(failure), _) => {
                    let detail = format!("a consumer at offset {position} got {failure:?}");
                    let mut history = self.history();
                    history.of(partition).has_consumer_failed = true;
                    return history.report(Check::Lost, Place::Partition(partition), detail);
                }
            }
            if !is_eager && !is_catching_up {
                sleep(random::millis(0..1500)).await;
            }
        }
    }

    /// A consumer that starts at the latest offset must never be sent back (KIP-207).
    pub(super) async fn watch_latest_offset(self, partition: Partition) {
        let mut highest = Offset(0);
        while self.pause().await {
            let Ok(latest) = self.list_offset(partition, LATEST_TIMESTAMP).await else { continue };
            if latest < highest {
                let detail = format!("the latest offset was {highest}");
                self.history().report(
                    Check::LatestOffsetFell,
                    Place::Offset(partition, latest),
                    detail,
                );
            }
            highest = latest;
        }
    }

    pub(super) async fn list_offset(
        &self,
        partition: Partition,
        timestamp: i64,
    ) -> Result<Offset, Failure> {
        let query = ListOffsetsPartition::default()
            .with_partition_index(partition.index)
            .with_current_leader_epoch(self.metadata(partition).leader_epoch)
            .with_timestamp(timestamp);
        let topic = ListOffsetsTopic::default()
            .with_name(topic_name(partition.topic))
            .with_partitions(vec![query]);
        let request =
            ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(vec![topic]);
        let code = |response: &ListOffsetsResponse| response.topics[0].partitions[0].error_code;
        let response = self.call(Target::Leader(partition), 7, &request, code).await?;
        Ok(Offset(response.topics[0].partitions[0].offset))
    }

    pub(super) async fn fetch(
        &self,
        target: Target,
        partition: Partition,
        from: Offset,
        is_read_committed: bool,
    ) -> Result<PartitionData, Failure> {
        let wanted = FetchPartition::default()
            .with_partition(partition.index)
            .with_current_leader_epoch(self.metadata(partition).leader_epoch)
            .with_fetch_offset(from.0)
            .with_partition_max_bytes(random::pick(&[200, 1 << 20, 1 << 20]));
        let topic = FetchTopic::default()
            .with_topic(topic_name(partition.topic))
            .with_partitions(vec![wanted]);
        let request = FetchRequest::default()
            .with_max_wait_ms(MAX_WAIT_MS)
            .with_min_bytes(1)
            .with_isolation_level(is_read_committed.into())
            .with_topics(vec![topic]);
        let code = |response: &FetchResponse| match response.responses.first() {
            Some(topic) => topic.partitions[0].error_code,
            None => response.error_code,
        };
        let mut response = self.call(target, 12, &request, code).await?;
        Ok(response.responses[0].partitions.remove(0))
    }

    /// Returns the consumer's next position.
    fn consume(
        &self,
        partition: Partition,
        from: Offset,
        is_read_committed: bool,
        data: &PartitionData,
    ) -> Offset {
        let (entries, next) = read_response(data, from, is_read_committed);
        let mut history = self.history();
        for (offset, entry) in entries {
            history.observe(partition, offset, entry);
            if is_read_committed {
                history.check_visible(partition, offset, entry);
                history.of(partition).delivered.push((offset, entry));
            }
        }
        history.of(partition).positions[usize::from(is_read_committed)] = next;
        next
    }
}

/// Returns the entries that a consumer at `from` delivers, and its next position.
pub(super) fn read_response(
    data: &PartitionData,
    from: Offset,
    is_read_committed: bool,
) -> (Vec<(Offset, Entry)>, Offset) {
    let aborted = data.aborted_transactions.iter().flatten();
    let aborted = Vec::from_iter(aborted.map(|txn| (Offset(txn.first_offset), txn.producer_id.0)));
    let bytes = data.records.as_deref().unwrap_or_default();
    records::read(bytes, from, is_read_committed.then_some(&aborted))
}
