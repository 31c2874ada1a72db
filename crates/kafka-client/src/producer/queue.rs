//! One partition's records, from their arrival to their acknowledgement.

use std::collections::VecDeque;

use bytes::Bytes;
use millrace_kafka_wire::batch::{BatchBuilder, Codec, Records};
use tokio::time::Instant;

use super::Record;

/// The most that framing adds to a record.
const RECORD_OVERHEAD_BYTES: usize = 32;

/// One batch is on its way at a time, so a retry can neither overtake nor be overtaken.
#[derive(Debug, Default)]
pub(super) struct Queue {
    batches: VecDeque<Batch>,
    sequence: i32,
    pub(super) is_in_flight: bool,
}

#[derive(Debug)]
pub(super) struct Batch {
    builder: BatchBuilder,
    /// Once it has been sent, it is sent again only as the same bytes.
    sealed: Option<Bytes>,
    pub(super) count: u32,
    pub(super) size_bytes: usize,
    pub(super) since: Instant,
}

impl Record {
    pub(super) fn size_bytes(&self) -> usize {
        let size = |bytes: &Option<Bytes>| bytes.as_ref().map_or(0, Bytes::len);
        let headers = self.headers.iter().map(|(name, value)| name.len() + size(value) + 10);
        RECORD_OVERHEAD_BYTES + size(&self.key) + size(&self.value) + headers.sum::<usize>()
    }
}

impl Queue {
    pub(super) fn push(&mut self, record: &Record, max_batch_bytes: usize, now: Instant) {
        let size_bytes = record.size_bytes();
        if self
            .batches
            .back()
            .is_none_or(|it| it.sealed.is_some() || it.size_bytes + size_bytes > max_batch_bytes)
        {
            self.batches.push_back(Batch::new(now));
        }
        let batch = self.batches.back_mut().expect("one was just made");
        let headers =
            Vec::from_iter(record.headers.iter().map(|(name, value)| (&**name, value.as_deref())));
        let timestamp = record.timestamp.unwrap_or_else(crate::now);
        batch.builder.record_with_headers(
            timestamp,
            record.key.as_deref(),
            record.value.as_deref(),
            &headers,
        );
        (batch.count, batch.size_bytes) = (batch.count + 1, batch.size_bytes + size_bytes);
    }

    pub(super) fn first(&self) -> Option<&Batch> {
        self.batches.front()
    }

    /// Whether waiting would add nothing to the first batch.
    pub(super) fn is_first_closed(&self) -> bool {
        self.batches.len() > 1 || self.first().is_some_and(|it| it.sealed.is_some())
    }

    /// `producer` has its id and epoch.
    pub(super) fn begin(&mut self, codec: Codec, producer: Option<(i64, i16)>) -> Bytes {
        self.is_in_flight = true;
        let Batch { builder, sealed, .. } =
            self.batches.front_mut().expect("the caller has seen one");
        let seal = || {
            if let Some((id, epoch)) = producer {
                builder.producer(id, epoch, self.sequence);
            }
            builder.codec(codec).build().freeze()
        };
        sealed.get_or_insert_with(seal).clone()
    }

    pub(super) fn acknowledge(&mut self) -> Batch {
        let batch = self.batches.pop_front().expect("it was in flight");
        self.sequence = self.sequence.wrapping_add_unsigned(batch.count) & i32::MAX;
        batch
    }

    /// After the first batch was refused as too large. Returns false if it is one record.
    pub(super) fn halve(&mut self) -> bool {
        let Some(whole) = self.batches.pop_front_if(|it| it.count > 1) else { return false };
        let (bytes, mut halves) =
            (whole.sealed.unwrap_or_default(), [(); 2].map(|()| Batch::new(whole.since)));
        let mut records = Records::stored(&bytes).expect("it is our own");
        while let Some(it) = records.next_record().expect("it is our own") {
            let half = &mut halves[usize::from(halves[0].count == whole.count / 2)];
            let headers = it
                .headers
                .map(|(name, value)| (str::from_utf8(name).expect("it was a string"), value));
            half.builder.record_with_headers(
                it.timestamp,
                it.key,
                it.value,
                &Vec::from_iter(headers),
            );
            half.count += 1;
        }
        halves[0].size_bytes = whole.size_bytes / 2;
        halves[1].size_bytes = whole.size_bytes - halves[0].size_bytes;
        halves.into_iter().rev().for_each(|half| self.batches.push_front(half));
        true
    }
}

impl Batch {
    fn new(since: Instant) -> Batch {
        Batch { builder: BatchBuilder::new(), sealed: None, count: 0, size_bytes: 0, since }
    }
}
