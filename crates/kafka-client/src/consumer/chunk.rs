//! Fetching, and reading the records out of what was fetched.

use std::collections::BTreeSet;
use std::ops::{ControlFlow, Range};
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::FetchRequest;
use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::fetch_response::AbortedTransaction;
use millrace_ids::{Offset, Timestamp};
pub use millrace_kafka_wire::batch::Record;
use millrace_kafka_wire::batch::{BatchError, Records, batches, verify_crc};

use crate::client::sit_out;
use crate::error::check;
use crate::metadata::by_topic;
use crate::offsets::Offsets;
use crate::{Client, Error, IsolationLevel, Metadata, TopicPartition};

const MAX_FETCH_BYTES: i32 = 16 << 20;
/// Markers that are read past in search of a record.
const MAX_GLANCES: usize = 8;

/// A stretch of one partition, still as the broker sent it.
#[derive(Debug)]
pub struct FetchedRecords {
    pub partition: TopicPartition,
    /// The next chunk starts at its end.
    pub offsets: Range<Offset>,
    bytes: Bytes,
    aborted: Vec<AbortedTransaction>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Terms {
    pub(super) isolation: IsolationLevel,
    pub(super) max_wait: Duration,
    pub(super) partition_bytes: i32,
}

impl FetchedRecords {
    /// Visits the records, without markers and aborted ones.
    pub fn for_each<B>(
        &self,
        mut visit: impl FnMut(Record<'_>) -> ControlFlow<B>,
    ) -> Result<ControlFlow<B>, Error> {
        let damaged = |error: BatchError| {
            Error::Invalid(format!("{} holds a damaged batch: {error}", self.partition))
        };
        let (mut aborted, mut aborting) = (self.aborted.iter().peekable(), BTreeSet::new());
        for batch in batches(&self.bytes) {
            let (header, bytes) = batch.map_err(damaged)?;
            while let Some(begun) = aborted.next_if(|it| it.first_offset <= header.last_offset().0)
            {
                aborting.insert(begun.producer_id.0);
            }
            if header.is_control() {
                aborting.remove(&header.producer_id);
            }
            if header.is_control()
                || (header.is_transactional() && aborting.contains(&header.producer_id))
            {
                continue;
            }
            let mut records =
                verify_crc(bytes).and_then(|()| Records::stored(bytes)).map_err(damaged)?;
            while let Some(record) = records.next_record().map_err(damaged)? {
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

/// Leaves out the partitions that the broker does. `first` gets the first turn at the limit in bytes.
pub(super) async fn fetch(
    client: &Client,
    leader: &str,
    positions: &Offsets,
    first: usize,
    terms: Terms,
) -> Result<Vec<(TopicPartition, Result<FetchedRecords, Error>)>, Error> {
    let asked = positions.iter().map(|(it, offset)| {
        let asked = FetchPartition::default().with_partition(it.index).with_fetch_offset(offset.0);
        (it, asked.with_partition_max_bytes(terms.partition_bytes))
    });
    let topics = by_topic(asked).map(|(name, mut partitions)| {
        let turn = first % partitions.len();
        partitions.rotate_left(turn);
        FetchTopic::default().with_topic(name).with_partitions(partitions)
    });
    let mut topics = Vec::from_iter(topics);
    let turn = first % topics.len().max(1);
    topics.rotate_left(turn);
    let request = FetchRequest::default()
        .with_max_wait_ms(terms.max_wait.as_millis() as i32)
        .with_min_bytes(1)
        .with_max_bytes(MAX_FETCH_BYTES)
        .with_isolation_level(terms.isolation as i8)
        .with_topics(topics);
    let answer = client.call(leader, &request).await?;
    check(answer.error_code, None, || format!("fetching from {leader}"))?;
    sit_out(answer.throttle_time_ms).await;
    let mut chunks = Vec::new();
    for topic in answer.responses {
        for it in topic.partitions {
            let partition =
                TopicPartition { topic: topic.topic.as_str().into(), index: it.partition_index };
            let Some(&from) = positions.get(&partition) else { continue };
            let (bytes, mut aborted) =
                (it.records.unwrap_or_default(), it.aborted_transactions.unwrap_or_default());
            aborted.sort_by_key(|it| it.first_offset);
            let chunk = check(it.error_code, None, || partition.to_string()).and_then(|()| {
                let end = batches(&bytes)
                    .try_fold(from, |end, batch| batch.map(|(it, _)| end.max(it.end_offset())));
                let end = end.map_err(|error| {
                    Error::Invalid(format!("{partition} holds a damaged batch: {error}"))
                })?;
                Ok(FetchedRecords {
                    partition: partition.clone(),
                    offsets: from..end,
                    bytes,
                    aborted,
                })
            });
            chunks.push((partition, chunk));
        }
    }
    Ok(chunks)
}

/// Of the first record among `offsets`, which may hold only markers.
pub(crate) async fn first_timestamp(
    client: &Client,
    metadata: &Metadata,
    partition: &TopicPartition,
    mut offsets: Range<Offset>,
) -> Result<Option<Timestamp>, Error> {
    let terms = Terms {
        isolation: IsolationLevel::ReadUncommitted,
        max_wait: Duration::ZERO,
        partition_bytes: 4096,
    };
    for _ in 0..MAX_GLANCES {
        if offsets.is_empty() {
            return Ok(None);
        }
        let positions = [(partition.clone(), offsets.start)].into();
        if let Some((_, chunk)) =
            fetch(client, metadata.leader(partition)?, &positions, 0, terms).await?.pop()
        {
            let chunk = chunk?;
            if let ControlFlow::Break(timestamp) =
                chunk.for_each(|it| ControlFlow::Break(it.timestamp))?
            {
                return Ok(Some(timestamp));
            }
            offsets.start = chunk.offsets.end;
        }
    }
    Err(Error::refused(partition, Code::OffsetNotAvailable))
}
