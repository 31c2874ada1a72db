//! One producer's connection to one leader.

use std::time::{Duration, SystemTime};

use bytes::BytesMut;
use kafka_protocol::messages::ProduceRequest;
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use millrace_ids::Timestamp;
use millrace_kafka_wire::batch::BatchBuilder;
use tokio::sync::mpsc;

use crate::Result;
use crate::connection::{Connection, check, frame};
use crate::run::{Options, Progress};
use crate::topic::Leader;

/// The last before flexible versions, so that every field has a fixed place.
const VERSION: i16 = 8;
/// What Kafka allows an idempotent producer.
const MAX_IN_FLIGHT: usize = 5;
/// A partition's index and the size of its batch, which follows them.
const ENTRY_HEAD_BYTES: usize = 8;
const CRC_AT: usize = 17;
const SEQUENCE_AT: usize = 53;

pub(crate) struct Writer {
    connection: Connection,
    /// Each with its next sequence number. They take turns.
    partitions: Vec<(i32, i32)>,
    turn: usize,
    /// Patched for each sending.
    request: BytesMut,
    entry_bytes: usize,
    request_batches: usize,
    batch_records: i32,
}

impl Writer {
    pub(crate) async fn open(
        leader: &Leader,
        (id, epoch): (i64, i16),
        options: &Options,
    ) -> Result<Writer> {
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_millis().try_into()?;
        let (mut batch, value) = (BatchBuilder::new(), vec![b'x'; options.record_bytes as usize]);
        for _ in 0..options.batch_records {
            batch.record(Timestamp(now), None, Some(&value));
        }
        let batch = batch.producer(id, epoch, 0).build().freeze();
        let entry_bytes = ENTRY_HEAD_BYTES + batch.len();
        let request_batches = leader.partitions.len().min(options.request_batches.into());
        let entries =
            vec![PartitionProduceData::default().with_records(Some(batch)); request_batches];
        let topic = TopicProduceData::default()
            .with_name(leader.topic.clone())
            .with_partition_data(entries);
        let request = ProduceRequest::default()
            .with_acks(-1)
            .with_timeout_ms(120_000)
            .with_topic_data(vec![topic]);
        Ok(Writer {
            connection: Connection::open(&leader.endpoint).await?,
            partitions: leader.partitions.iter().map(|&index| (index, 0)).collect(),
            // So that producers do not march in step.
            turn: id as usize,
            request: frame(VERSION, &request)?,
            entry_bytes,
            request_batches,
            batch_records: options.batch_records.into(),
        })
    }

    pub(crate) fn request_records(&self) -> u64 {
        self.request_batches as u64 * self.batch_records as u64
    }

    /// Sends a request for each time in `schedule`, or without one as fast as they are answered.
    pub(crate) async fn run(
        mut self,
        mut schedule: Option<mpsc::Receiver<Duration>>,
        progress: &Progress,
    ) -> Result<()> {
        let (mut in_flight, mut has_more) = (0, true);
        while has_more || in_flight > 0 {
            let next = async {
                match &mut schedule {
                    Some(schedule) => schedule.recv().await,
                    None => Some(progress.elapsed()),
                }
            };
            tokio::select! {
                biased;
                due = next, if has_more && in_flight < MAX_IN_FLIGHT => {
                    match due.filter(|&due| progress.may_send(due, self.request_records())) {
                        Some(due) => {
                            self.prepare(due);
                            self.connection.send(&self.request).await?;
                            in_flight += 1;
                        }
                        None => has_more = false,
                    }
                }
                answer = self.connection.receive::<ProduceRequest>(VERSION), if in_flight > 0 => {
                    for partition in answer?.responses.iter().flat_map(|it| &it.partition_responses) {
                        check(partition.error_code, "write")?;
                    }
                    in_flight -= 1;
                }
            }
        }
        Ok(())
    }

    fn prepare(&mut self, due: Duration) {
        let entries = self.request.rchunks_exact_mut(self.entry_bytes).take(self.request_batches);
        for entry in entries {
            self.turn = (self.turn + 1) % self.partitions.len();
            let (index, sequence) = &mut self.partitions[self.turn];
            let (head, batch) = entry.split_at_mut(ENTRY_HEAD_BYTES);
            head[..4].copy_from_slice(&index.to_be_bytes());
            batch[SEQUENCE_AT..][..4].copy_from_slice(&sequence.to_be_bytes());
            *sequence += self.batch_records;
            let at = due_at(batch);
            batch[at..][..8].copy_from_slice(&(due.as_micros() as u64).to_be_bytes());
            let crc = crc_fast::crc32_iscsi(&batch[CRC_AT + 4..]);
            batch[CRC_AT..][..4].copy_from_slice(&crc.to_be_bytes());
        }
    }
}

/// When a batch of ours was meant to be sent.
pub(crate) fn due(batch: &[u8]) -> Duration {
    let micros = batch[due_at(batch)..].first_chunk().expect("it lies inside the batch");
    Duration::from_micros(u64::from_be_bytes(*micros))
}

/// The end of the last value, which only a count of headers follows.
fn due_at(batch: &[u8]) -> usize {
    batch.len() - 9
}
