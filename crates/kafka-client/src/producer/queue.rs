//! The batches of one partition that have not been acknowledged yet.

use std::collections::VecDeque;
use std::time::UNIX_EPOCH;

use bytes::Bytes;
use millrace_ids::Timestamp;
use millrace_kafka_wire::batch::{BatchBuilder, Codec, Records};
use tokio::time::Instant;

use super::Record;

/// An upper bound on the bytes that encoding adds to a record.
const RECORD_OVERHEAD_BYTES: usize = 32;

/// Only the first batch is ever in flight, so retries cannot reorder batches.
#[derive(Debug, Default)]
pub(super) struct BatchQueue {
    batches: VecDeque<Batch>,
    /// The sequence number of the first record in the first batch.
    sequence: i32,
    pub(super) is_in_flight: bool,
}

#[derive(Debug)]
pub(super) struct Batch {
    builder: BatchBuilder,
    /// The encoded batch, set when it is first sent. A retry sends the same bytes.
    encoded: Option<Bytes>,
    pub(super) count: u32,
    pub(super) size_bytes: usize,
    pub(super) created_at: Instant,
}

impl Record {
    pub(super) fn size_bytes(&self) -> usize {
        let size = |bytes: &Option<Bytes>| bytes.as_ref().map_or(0, Bytes::len);
        let headers = self.headers.iter().map(|(name, value)| name.len() + size(value) + 10);
        RECORD_OVERHEAD_BYTES + size(&self.key) + size(&self.value) + headers.sum::<usize>()
    }
}

impl BatchQueue {
    pub(super) fn push(&mut self, record: &Record, max_batch_bytes: usize, now: Instant) {
        let size_bytes = record.size_bytes();
        let has_room = |batch: &Batch| {
            batch.encoded.is_none() && batch.size_bytes + size_bytes <= max_batch_bytes
        };
        if !self.batches.back().is_some_and(has_room) {
            self.batches.push_back(Batch::new(now));
        }
        let batch = self.batches.back_mut().expect("the queue has an open batch");
        let headers =
            Vec::from_iter(record.headers.iter().map(|(name, value)| (&**name, value.as_deref())));
        let timestamp = record.timestamp.unwrap_or_else(current_time);
        batch.builder.record_with_headers(
            timestamp,
            record.key.as_deref(),
            record.value.as_deref(),
            &headers,
        );
        batch.count += 1;
        batch.size_bytes += size_bytes;
    }

    pub(super) fn first(&self) -> Option<&Batch> {
        self.batches.front()
    }

    /// Returns whether the first batch takes no more records, so that lingering is pointless.
    pub(super) fn is_first_closed(&self) -> bool {
        self.batches.len() > 1 || self.first().is_some_and(|batch| batch.encoded.is_some())
    }

    /// Marks the first batch as in flight and returns its bytes. `producer` is a producer id and
    /// epoch.
    pub(super) fn start_send(&mut self, codec: Codec, producer: Option<(i64, i16)>) -> Bytes {
        self.is_in_flight = true;
        let Batch { builder, encoded, .. } =
            self.batches.front_mut().expect("only a queue with a batch is sent");
        let encode = || {
            if let Some((id, epoch)) = producer {
                builder.producer(id, epoch, self.sequence);
            }
            builder.codec(codec).build().freeze()
        };
        encoded.get_or_insert_with(encode).clone()
    }

    pub(super) fn acknowledge(&mut self) -> Batch {
        let batch = self.batches.pop_front().expect("an acknowledged batch was in flight");
        self.sequence = self.sequence.wrapping_add_unsigned(batch.count) & i32::MAX;
        batch
    }

    /// Splits the first batch in two, after the broker rejected it as too large. Returns false if
    /// the batch has only one record.
    pub(super) fn split_first(&mut self) -> bool {
        let Some(whole) = self.batches.pop_front_if(|batch| batch.count > 1) else { return false };
        let bytes = whole.encoded.unwrap_or_default();
        let mut first = Batch::new(whole.created_at);
        let mut second = Batch::new(whole.created_at);
        let mut records = Records::stored(&bytes).expect("this producer built the batch");
        while let Some(record) = records.next_record().expect("this producer built the batch") {
            let half = if first.count < whole.count / 2 { &mut first } else { &mut second };
            let headers = record.headers.map(|(name, value)| {
                (str::from_utf8(name).expect("a header's name came from a String"), value)
            });
            let headers = Vec::from_iter(headers);
            half.builder.record_with_headers(record.timestamp, record.key, record.value, &headers);
            half.count += 1;
        }
        first.size_bytes = whole.size_bytes / 2;
        second.size_bytes = whole.size_bytes - first.size_bytes;
        self.batches.push_front(second);
        self.batches.push_front(first);
        true
    }
}

impl Batch {
    fn new(created_at: Instant) -> Batch {
        Batch { builder: BatchBuilder::new(), encoded: None, count: 0, size_bytes: 0, created_at }
    }
}

fn current_time() -> Timestamp {
    let since_epoch = UNIX_EPOCH.elapsed().unwrap_or_default();
    Timestamp(since_epoch.as_millis() as i64)
}
