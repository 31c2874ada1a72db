//! The consumer's Fetch request, and the records in its response.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::{AbortedTransaction, PartitionData};
use millrace_ids::{Offset, Timestamp};
pub use millrace_kafka_wire::batch::Record;
use millrace_kafka_wire::batch::{BatchError, Records, batches, verify_crc};

use crate::error::check_code;
use crate::metadata::group_by_topic;
use crate::offsets::Offsets;
use crate::{Client, Error, IsolationLevel, Metadata, TopicPartition};

const MAX_FETCH_BYTES: i32 = 16 << 20;
/// How many fetches [`first_timestamp`] makes while it finds only transaction markers.
const MAX_TIMESTAMP_FETCHES: usize = 8;

/// A range of one partition's records, still encoded as the broker sent them.
#[derive(Debug)]
pub struct FetchedRecords {
    pub partition: TopicPartition,
    /// The offsets that were fetched. The partition's next records start at the end of this range.
    pub offsets: Range<Offset>,
    bytes: Bytes,
    aborted: Vec<AbortedTransaction>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct FetchParameters {
    pub(super) isolation: IsolationLevel,
    pub(super) max_wait: Duration,
    pub(super) max_partition_bytes: i32,
}

impl FetchedRecords {
    /// Calls `visit` for each record, except transaction markers and aborted records.
    pub fn for_each<B>(
        &self,
        mut visit: impl FnMut(Record<'_>) -> ControlFlow<B>,
    ) -> Result<ControlFlow<B>, Error> {
        let corrupt = |error| corrupt_batch_error(&self.partition, error);
        let mut aborted = self.aborted.iter().peekable();
        // The producers whose transaction at the current offset is going to be aborted.
        let mut aborting = BTreeSet::new();
        for batch in batches(&self.bytes) {
            let (header, bytes) = batch.map_err(corrupt)?;
            while let Some(transaction) =
                aborted.next_if(|transaction| transaction.first_offset <= header.last_offset().0)
            {
                aborting.insert(transaction.producer_id.0);
            }
            if header.is_control() {
                aborting.remove(&header.producer_id);
                continue;
            }
            if header.is_transactional() && aborting.contains(&header.producer_id) {
                continue;
            }
            verify_crc(bytes).map_err(corrupt)?;
            let mut records = Records::stored(bytes).map_err(corrupt)?;
            while let Some(record) = records.next_record().map_err(corrupt)? {
                if self.offsets.contains(&record.offset)
                    && let ControlFlow::Break(outcome) = visit(record)
                {
                    return Ok(ControlFlow::Break(outcome));
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }
}

/// Fetches each partition from its position. The result omits the partitions that the response
/// omits.
///
/// The broker spends its byte limit on the partitions in order. The order is rotated by `rotation`,
/// so that a caller that varies it starves no partition.
pub(super) async fn fetch(
    client: &Client,
    leader: &str,
    positions: &Offsets,
    rotation: usize,
    parameters: FetchParameters,
) -> Result<Vec<(TopicPartition, Result<FetchedRecords, Error>)>, Error> {
    let partitions = positions.iter().map(|(partition, offset)| {
        let entry = FetchPartition::default()
            .with_partition(partition.index)
            .with_fetch_offset(offset.0)
            .with_partition_max_bytes(parameters.max_partition_bytes);
        (partition, entry)
    });
    let topics = group_by_topic(partitions).map(|(name, mut partitions)| {
        let first_partition = rotation % partitions.len();
        partitions.rotate_left(first_partition);
        FetchTopic::default().with_topic(name).with_partitions(partitions)
    });
    let mut topics = Vec::from_iter(topics);
    let first_topic = rotation % topics.len().max(1);
    topics.rotate_left(first_topic);
    let request = FetchRequest::default()
        .with_max_wait_ms(parameters.max_wait.as_millis() as i32)
        .with_min_bytes(1)
        .with_max_bytes(MAX_FETCH_BYTES)
        .with_isolation_level(parameters.isolation as i8)
        .with_topics(topics);
    let response = client.call(leader, &request).await?;
    check_code(response.error_code, None, || format!("fetching from {leader}"))?;
    client.wait_for_throttle(response.throttle_time_ms).await;
    let mut results = Vec::new();
    for topic in response.responses {
        for data in topic.partitions {
            let partition =
                TopicPartition { topic: topic.topic.as_str().into(), index: data.partition_index };
            let Some(&fetch_offset) = positions.get(&partition) else { continue };
            let records = read_partition(&partition, fetch_offset, data);
            results.push((partition, records));
        }
    }
    Ok(results)
}

fn read_partition(
    partition: &TopicPartition,
    fetch_offset: Offset,
    data: PartitionData,
) -> Result<FetchedRecords, Error> {
    check_code(data.error_code, None, || partition.to_string())?;
    let bytes = data.records.unwrap_or_default();
    let mut end_offset = fetch_offset;
    for batch in batches(&bytes) {
        let (header, _) = batch.map_err(|error| corrupt_batch_error(partition, error))?;
        end_offset = end_offset.max(header.end_offset());
    }
    let mut aborted = data.aborted_transactions.unwrap_or_default();
    aborted.sort_by_key(|transaction| transaction.first_offset);
    Ok(FetchedRecords {
        partition: partition.clone(),
        offsets: fetch_offset..end_offset,
        bytes,
        aborted,
    })
}

fn corrupt_batch_error(partition: &TopicPartition, error: BatchError) -> Error {
    Error::Invalid(format!("{partition} holds a corrupt batch: {error}"))
}

/// Returns the timestamp of the first record in `offsets`, or `None` if that range holds only
/// transaction markers.
pub(crate) async fn first_timestamp(
    client: &Client,
    metadata: &Metadata,
    partition: &TopicPartition,
    mut offsets: Range<Offset>,
) -> Result<Option<Timestamp>, Error> {
    let parameters = FetchParameters {
        isolation: IsolationLevel::ReadUncommitted,
        max_wait: Duration::ZERO,
        max_partition_bytes: 4096,
    };
    for _ in 0..MAX_TIMESTAMP_FETCHES {
        if offsets.is_empty() {
            return Ok(None);
        }
        let positions = [(partition.clone(), offsets.start)].into();
        let leader = metadata.leader(partition)?;
        let Some((_, records)) = fetch(client, leader, &positions, 0, parameters).await?.pop()
        else {
            continue;
        };
        let records = records?;
        let first = records.for_each(|record| ControlFlow::Break(record.timestamp))?;
        if let ControlFlow::Break(timestamp) = first {
            return Ok(Some(timestamp));
        }
        offsets.start = records.offsets.end;
    }
    Err(Error::rejected(partition, Code::OffsetNotAvailable))
}
