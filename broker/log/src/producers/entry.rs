//! What a log knows of one producer, and its two encodings: in files, and packed in memory.

use bytes::{Buf, BufMut, TryGetError};
use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::BatchHeader;

use super::table::{Entry, put_delta, take_delta};
use crate::encoding::{get_time, put_time};

/// As many as a producer may have in flight.
const REMEMBERED_BATCHES: usize = 5;
/// The rank of a producer whose last append has no time yet.
pub(super) const UNDATED: i64 = i64::MIN;

#[derive(Clone, Copy, Debug)]
pub(super) struct Producer {
    pub(super) id: i64,
    pub(super) epoch: i16,
    /// Where its last batch ends.
    pub(super) end: Offset,
    /// Unknown after a replay. The batch's own time will not do: old records can be sent today.
    pub(super) seen_at: Option<Timestamp>,
    pub(super) coordinator_epoch: i32,
    batch_count: usize,
    batches: [SentBatch; REMEMBERED_BATCHES],
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SentBatch {
    pub(super) first_sequence: i32,
    pub(super) last_sequence: i32,
    pub(crate) base: Offset,
    pub(crate) end: Offset,
    pub(crate) max_timestamp: Timestamp,
}

impl Producer {
    pub(super) fn new(id: i64) -> Producer {
        Producer { id, ..Producer::ZERO }
    }

    /// Oldest first. There is none after a control batch has raised the epoch.
    pub(super) fn batches(&self) -> &[SentBatch] {
        &self.batches[..self.batch_count]
    }

    /// After `i32::MAX` comes 0.
    pub(super) fn next_sequence(&self) -> i32 {
        self.batches().last().map_or(0, |sent| sent.last_sequence.checked_add(1).unwrap_or(0))
    }

    pub(super) fn record(&mut self, header: &BatchHeader, now: Option<Timestamp>) {
        let is_sequenced = header.base_sequence >= 0;
        // A jump means that the leader had forgotten the producer, and its batches with it.
        let jumps = is_sequenced && header.base_sequence != self.next_sequence();
        if jumps || header.producer_epoch != self.epoch {
            self.batch_count = 0;
        }
        if is_sequenced {
            self.push(SentBatch {
                first_sequence: header.base_sequence,
                last_sequence: header.last_sequence(),
                base: header.base_offset,
                end: header.end_offset(),
                max_timestamp: header.max_timestamp,
            });
        }
        (self.epoch, self.end, self.seen_at) = (header.producer_epoch, header.end_offset(), now);
    }

    fn push(&mut self, sent: SentBatch) {
        if self.batch_count == REMEMBERED_BATCHES {
            self.batches.copy_within(1.., 0);
            self.batch_count -= 1;
        }
        self.batches[self.batch_count] = sent;
        self.batch_count += 1;
    }

    /// Writes an item of a file's section of producers, which leaves out the coordinator's epoch.
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_i64(self.id);
        out.put_i16(self.epoch);
        out.put_i64(self.end.0);
        put_time(out, self.seen_at);
        out.put_u8(self.batch_count as u8);
        for sent in self.batches() {
            out.put_i32(sent.first_sequence);
            out.put_i32(sent.last_sequence);
            out.put_i64(sent.base.0);
            out.put_i64(sent.end.0);
            out.put_i64(sent.max_timestamp.0);
        }
    }

    pub(super) fn decode(bytes: &mut &[u8]) -> Result<Producer, TryGetError> {
        let mut producer = Producer::new(bytes.try_get_i64()?);
        producer.epoch = bytes.try_get_i16()?;
        producer.end = Offset(bytes.try_get_i64()?);
        producer.seen_at = get_time(bytes)?;
        for _ in 0..bytes.try_get_u8()? {
            producer.push(SentBatch {
                first_sequence: bytes.try_get_i32()?,
                last_sequence: bytes.try_get_i32()?,
                base: Offset(bytes.try_get_i64()?),
                end: Offset(bytes.try_get_i64()?),
                max_timestamp: Timestamp(bytes.try_get_i64()?),
            });
        }
        Ok(producer)
    }
}

/// A producer that wrote once takes about 13 bytes.
impl Entry for Producer {
    const ZERO: Producer = Producer {
        id: 0,
        epoch: 0,
        end: Offset(0),
        seen_at: None,
        coordinator_epoch: -1,
        batch_count: 0,
        batches: [SentBatch {
            first_sequence: 0,
            last_sequence: 0,
            base: Offset(0),
            end: Offset(0),
            max_timestamp: Timestamp(0),
        }; REMEMBERED_BATCHES],
    };

    fn key(&self) -> i64 {
        self.id
    }

    fn rank(&self) -> i64 {
        self.seen_at.map_or(UNDATED, |seen_at| seen_at.0)
    }

    fn pack(&self, previous: &Producer, out: &mut Vec<u8>) {
        put_delta(out, self.id, previous.id);
        put_delta(out, self.epoch.into(), 0);
        put_delta(out, self.end.0, previous.end.0);
        put_delta(out, self.rank(), previous.rank());
        put_delta(out, self.coordinator_epoch.into(), 0);
        put_delta(out, self.batch_count as i64, 0);
        let mut before = &previous.batches[0];
        for sent in self.batches() {
            put_delta(out, sent.first_sequence.into(), before.first_sequence.into());
            put_delta(out, sent.last_sequence.into(), sent.first_sequence.into());
            put_delta(out, sent.end.0, self.end.0);
            put_delta(out, sent.base.0, sent.end.0);
            put_delta(out, sent.max_timestamp.0, before.max_timestamp.0);
            before = sent;
        }
        if self.batch_count == 0 {
            // The next entry is packed against this slot, whatever an earlier epoch left in it.
            put_delta(out, self.batches[0].first_sequence.into(), 0);
            put_delta(out, self.batches[0].max_timestamp.0, before.max_timestamp.0);
        }
    }

    fn unpack(previous: &Producer, bytes: &mut &[u8]) -> Option<Producer> {
        let mut producer = Producer::new(take_delta(bytes, previous.id)?);
        producer.epoch = take_delta(bytes, 0)? as i16;
        producer.end = Offset(take_delta(bytes, previous.end.0)?);
        let rank = take_delta(bytes, previous.rank())?;
        producer.seen_at = (rank != UNDATED).then_some(Timestamp(rank));
        producer.coordinator_epoch = take_delta(bytes, 0)? as i32;
        let mut before = previous.batches[0];
        for _ in 0..take_delta(bytes, 0)? {
            let first_sequence = take_delta(bytes, before.first_sequence.into())? as i32;
            let last_sequence = take_delta(bytes, first_sequence.into())? as i32;
            let end = Offset(take_delta(bytes, producer.end.0)?);
            let base = Offset(take_delta(bytes, end.0)?);
            let max_timestamp = Timestamp(take_delta(bytes, before.max_timestamp.0)?);
            before = SentBatch { first_sequence, last_sequence, base, end, max_timestamp };
            producer.push(before);
        }
        if producer.batch_count == 0 {
            producer.batches[0].first_sequence = take_delta(bytes, 0)? as i32;
            producer.batches[0].max_timestamp.0 = take_delta(bytes, before.max_timestamp.0)?;
        }
        Some(producer)
    }
}
