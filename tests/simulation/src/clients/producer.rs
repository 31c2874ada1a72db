//! An idempotent producer.

use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{InitProducerIdRequest, ProduceRequest, ProduceResponse};
use kafka_protocol::protocol::StrBytes;
use millrace_ids::Offset;
use millrace_kafka_wire::batch::BatchBuilder;

use super::client::{BROKER_TIMEOUT_MS, Client, Failure, Target, topic_name};
use crate::history::{Check, Place};
use crate::random;
use crate::records::{self, Entry, RecordId};
use crate::topics::{Partition, TABLE};

/// Few enough keys that they are overwritten, and enough that some are left alone for long.
const KEYS: usize = 24;
/// The last version in which a producer adds partitions to its transaction itself.
pub(super) const PRODUCE_VERSION: i16 = 11;

impl Client {
    pub(super) async fn keep_producing(self, partition: Partition) {
        self.history().of(partition).last_batches.insert(self.number, Offset(0));
        self.history().count_success(self.number);
        self.while_busy(async {
            while self.pause().await {
                let (producer_id, mut sequence) = (self.new_producer_id().await, 0);
                // Now and then the application restarts.
                while self.pause().await && random::percent(97) {
                    let number = self.history().next_number(self.number);
                    match self.produce_batch(partition, producer_id, sequence, number).await {
                        Ok(count) => sequence += count,
                        Err(failure) => {
                            let detail = format!("producer {} got {failure:?}", self.number);
                            self.history().report(Check::Lost, Place::Partition(partition), detail);
                            break;
                        }
                    }
                }
            }
        })
        .await;
    }

    /// Sends a batch with `acks=all` until its outcome is known, and returns its base offset.
    pub(crate) async fn produce(
        &self,
        partition: Partition,
        batch: &BatchBuilder,
    ) -> Result<Offset, Failure> {
        self.produce_with_acks(partition, batch, -1).await
    }

    pub(crate) async fn produce_with_acks(
        &self,
        partition: Partition,
        batch: &BatchBuilder,
        acks: i16,
    ) -> Result<Offset, Failure> {
        self.produce_in(None, PRODUCE_VERSION, partition, batch, acks).await
    }

    pub(super) async fn produce_in(
        &self,
        transactional_id: Option<&'static str>,
        version: i16,
        partition: Partition,
        batch: &BatchBuilder,
        acks: i16,
    ) -> Result<Offset, Failure> {
        let data = PartitionProduceData::default()
            .with_index(partition.index)
            .with_records(Some(batch.build().freeze()));
        let topic = TopicProduceData::default()
            .with_name(topic_name(partition.topic))
            .with_partition_data(vec![data]);
        let request = ProduceRequest::default()
            .with_transactional_id(transactional_id.map(|id| StrBytes::from_static_str(id).into()))
            .with_acks(acks)
            .with_timeout_ms(BROKER_TIMEOUT_MS)
            .with_topic_data(vec![topic]);
        let code =
            |response: &ProduceResponse| response.responses[0].partition_responses[0].error_code;
        let response =
            self.call_until_known(Target::Leader(partition), version, &request, code).await?;
        Ok(Offset(response.responses[0].partition_responses[0].base_offset))
    }

    async fn new_producer_id(&self) -> i64 {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        let response =
            self.call_until_known(Target::AnyBroker, 4, &request, |response| response.error_code);
        response.await.expect("a broker gives a producer id to anyone").producer_id.0
    }

    /// Returns the number of records in the batch.
    async fn produce_batch(
        &self,
        partition: Partition,
        producer_id: i64,
        sequence: i32,
        number: u16,
    ) -> Result<i32, Failure> {
        let client = self.number;
        let mut batch = BatchBuilder::new();
        batch.producer(producer_id, 0, sequence);
        let written = Vec::from_iter((0..=random::below(3) as u8).map(|part| {
            let is_tombstone = partition == TABLE && random::percent(40);
            (
                random::below(KEYS) as u8,
                (!is_tombstone).then_some(RecordId { client, number, part }),
            )
        }));
        for &(key, value) in &written {
            records::add(&mut batch, key, value);
        }
        if partition == TABLE {
            self.history().table_in_doubt.extend(&written);
        }
        let base_offset = self.produce(partition, &batch).await?;

        let mut history = self.history();
        history.count_success(client);
        history.of(partition).last_batches.insert(client, base_offset);
        for (delta, &(key, value)) in (0..).zip(&written) {
            history.observe(partition, base_offset + delta, Entry::Record { key, value });
            if partition == TABLE {
                history.table.insert(key, value);
                history.table_in_doubt.remove(&(key, value));
            }
        }
        Ok(written.len() as i32)
    }
}
