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

/// The last version before flexible versions, so every field has a fixed position.
const VERSION: i16 = 8;
/// What Kafka allows an idempotent producer.
const MAX_IN_FLIGHT: usize = 5;
/// The size of the partition index and the batch length, which precede each batch.
const ENTRY_HEAD_BYTES: usize = 8;
const CRC_POSITION: usize = 17;
const SEQUENCE_POSITION: usize = 53;

pub(crate) struct Producer {
    connection: Connection,
    /// The index and the next sequence number of each partition. They are used round-robin.
    partitions: Vec<(i32, i32)>,
    cursor: usize,
    /// The encoded request, which is patched in place before each send.
    request: BytesMut,
    entry_bytes: usize,
    request_batches: usize,
    batch_records: i32,
}

impl Producer {
    pub(crate) async fn open(
        leader: &Leader,
        (id, epoch): (i64, i16),
        options: &Options,
    ) -> Result<Producer> {
        let now = SystemTime::UNIX_EPOCH.elapsed()?.as_millis().try_into()?;
        let value = vec![b'x'; options.record_bytes as usize];
        let mut batch = BatchBuilder::new();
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
        Ok(Producer {
            connection: Connection::open(&leader.endpoint).await?,
            partitions: leader.partitions.iter().map(|&index| (index, 0)).collect(),
            // Each producer starts at another partition.
            cursor: id as usize,
            request: frame(VERSION, &request)?,
            entry_bytes,
            request_batches,
            batch_records: options.batch_records.into(),
        })
    }

    pub(crate) fn request_records(&self) -> u64 {
        self.request_batches as u64 * self.batch_records as u64
    }

    /// Sends a request at each time in `schedule`. Without a schedule, it sends as fast as the
    /// broker responds.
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
                response = self.connection.receive::<ProduceRequest>(VERSION), if in_flight > 0 => {
                    for partition in response?.responses.iter().flat_map(|topic| &topic.partition_responses) {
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
            self.cursor = (self.cursor + 1) % self.partitions.len();
            let (index, sequence) = &mut self.partitions[self.cursor];
            let (head, batch) = entry.split_at_mut(ENTRY_HEAD_BYTES);
            head[..4].copy_from_slice(&index.to_be_bytes());
            batch[SEQUENCE_POSITION..][..4].copy_from_slice(&sequence.to_be_bytes());
            *sequence += self.batch_records;
            let position = scheduled_time_position(batch);
            batch[position..][..8].copy_from_slice(&(due.as_micros() as u64).to_be_bytes());
            let crc = crc_fast::crc32_iscsi(&batch[CRC_POSITION + 4..]);
            batch[CRC_POSITION..][..4].copy_from_slice(&crc.to_be_bytes());
        }
    }
}

/// Returns when a batch from this generator was scheduled to be sent.
pub(crate) fn scheduled_time(batch: &[u8]) -> Duration {
    let micros = batch[scheduled_time_position(batch)..]
        .first_chunk()
        .expect("the time lies inside the batch");
    Duration::from_micros(u64::from_be_bytes(*micros))
}

/// The scheduled time is in the last eight bytes of the last value, which only a header count
/// follows.
fn scheduled_time_position(batch: &[u8]) -> usize {
    batch.len() - 9
}
