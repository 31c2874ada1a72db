//! One producer's state, and its two encodings: one for files, and a packed one for memory.

use bytes::{Buf, BufMut, TryGetError};
use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::BatchHeader;

use super::table::{Entry, put_delta, take_delta};
use crate::encoding::{get_time, put_time};

/// A producer may have this many batches in flight, so it may retry any of them.
const REMEMBERED_BATCHES: usize = 5;
/// The rank of a producer whose last append has no time yet. Otherwise the rank is that time.
pub(super) const UNKNOWN_TIME: i64 = i64::MIN;

#[derive(Clone, Copy, Debug)]
pub(super) struct Producer {
    pub(super) id: i64,
    pub(super) epoch: i16,
    /// The producer's last batch or marker ends at this offset.
    pub(super) end_offset: Offset,
    /// The producer last appended at this time. It is unknown after a replay. The batch's own
    /// timestamp cannot replace it, because old records can be sent today.
    pub(super) seen_at: Option<Timestamp>,
    /// This is the coordinator epoch of the producer's last marker, or -1.
    pub(super) coordinator_epoch: i32,
    /// This many entries of `batches` are in use.
    ///
    /// Invariant: it never exceeds [`REMEMBERED_BATCHES`].
    batch_count: usize,
    /// These are the producer's last batches, oldest first.
    batches: [SentBatch; REMEMBERED_BATCHES],
}

/// What is remembered of a batch in order to recognize a duplicate.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SentBatch {
    pub(super) first_sequence: i32,
    pub(super) last_sequence: i32,
    pub(crate) base_offset: Offset,
    pub(crate) end_offset: Offset,
    pub(crate) max_timestamp: Timestamp,
}

impl Producer {
    pub(super) fn new(id: i64) -> Producer {
        Producer { id, ..Producer::ZERO }
    }

    /// Returns the remembered batches, oldest first. There are none after a marker has bumped the
    /// epoch.
    pub(super) fn batches(&self) -> &[SentBatch] {
        &self.batches[..self.batch_count]
    }

    /// Returns the next sequence number, which wraps from `i32::MAX` to 0.
    pub(super) fn next_sequence(&self) -> i32 {
        self.batches().last().map_or(0, |sent| sent.last_sequence.checked_add(1).unwrap_or(0))
    }

    pub(super) fn record(&mut self, header: &BatchHeader, now: Option<Timestamp>) {
        let is_sequenced = header.base_sequence >= 0;
        // A jump in the sequence means that the leader had forgotten the producer and its batches.
        let jumps = is_sequenced && header.base_sequence != self.next_sequence();
        if jumps || header.producer_epoch != self.epoch {
            self.batch_count = 0;
        }
        if is_sequenced {
            self.push(SentBatch {
                first_sequence: header.base_sequence,
                last_sequence: header.last_sequence(),
                base_offset: header.base_offset,
                end_offset: header.end_offset(),
                max_timestamp: header.max_timestamp,
            });
        }
        self.epoch = header.producer_epoch;
        self.end_offset = header.end_offset();
        self.seen_at = now;
    }

    /// Returns the producer without its batches that end after `end`, or `None` if that leaves nothing.
    pub(super) fn before(mut self, end: Offset) -> Option<Producer> {
        if self.end_offset > end {
            self.batch_count = self.batches().partition_point(|sent| sent.end_offset <= end);
            self.end_offset = self.batches().last()?.end_offset;
        }
        Some(self)
    }

    fn push(&mut self, sent: SentBatch) {
        if self.batch_count == REMEMBERED_BATCHES {
            self.batches.copy_within(1.., 0);
            self.batch_count -= 1;
        }
        self.batches[self.batch_count] = sent;
        self.batch_count += 1;
    }

    /// Writes an item of a file's producers section. The coordinator epoch is stored in another
    /// section.
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.put_i64(self.id);
        out.put_i16(self.epoch);
        out.put_i64(self.end_offset.0);
        put_time(out, self.seen_at);
        out.put_u8(self.batch_count as u8);
        for sent in self.batches() {
            out.put_i32(sent.first_sequence);
            out.put_i32(sent.last_sequence);
            out.put_i64(sent.base_offset.0);
            out.put_i64(sent.end_offset.0);
            out.put_i64(sent.max_timestamp.0);
        }
    }

    pub(super) fn decode(bytes: &mut &[u8]) -> Result<Producer, TryGetError> {
        let mut producer = Producer::new(bytes.try_get_i64()?);
        producer.epoch = bytes.try_get_i16()?;
        producer.end_offset = Offset(bytes.try_get_i64()?);
        producer.seen_at = get_time(bytes)?;
        for _ in 0..bytes.try_get_u8()? {
            producer.push(SentBatch {
                first_sequence: bytes.try_get_i32()?,
                last_sequence: bytes.try_get_i32()?,
                base_offset: Offset(bytes.try_get_i64()?),
                end_offset: Offset(bytes.try_get_i64()?),
                max_timestamp: Timestamp(bytes.try_get_i64()?),
            });
        }
        Ok(producer)
    }
}

/// A packed producer that has written one batch uses about 13 bytes.
impl Entry for Producer {
    const ZERO: Producer = Producer {
        id: 0,
        epoch: 0,
        end_offset: Offset(0),
        seen_at: None,
        coordinator_epoch: -1,
        batch_count: 0,
        batches: [SentBatch {
            first_sequence: 0,
            last_sequence: 0,
            base_offset: Offset(0),
            end_offset: Offset(0),
            max_timestamp: Timestamp(0),
        }; REMEMBERED_BATCHES],
    };

    fn key(&self) -> i64 {
        self.id
    }

    fn rank(&self) -> i64 {
        self.seen_at.map_or(UNKNOWN_TIME, |seen_at| seen_at.0)
    }

    fn pack(&self, previous: &Producer, out: &mut Vec<u8>) {
        put_delta(out, self.id, previous.id);
        put_delta(out, self.epoch.into(), 0);
        put_delta(out, self.end_offset.0, previous.end_offset.0);
        put_delta(out, self.rank(), previous.rank());
        put_delta(out, self.coordinator_epoch.into(), 0);
        put_delta(out, self.batch_count as i64, 0);
        let mut before = &previous.batches[0];
        for sent in self.batches() {
            put_delta(out, sent.first_sequence.into(), before.first_sequence.into());
            put_delta(out, sent.last_sequence.into(), sent.first_sequence.into());
            put_delta(out, sent.end_offset.0, self.end_offset.0);
            put_delta(out, sent.base_offset.0, sent.end_offset.0);
            put_delta(out, sent.max_timestamp.0, before.max_timestamp.0);
            before = sent;
        }
        if self.batch_count == 0 {
            // The next entry is encoded relative to this slot, so store whatever an earlier epoch
            // left in it.
            put_delta(out, self.batches[0].first_sequence.into(), 0);
            put_delta(out, self.batches[0].max_timestamp.0, before.max_timestamp.0);
        }
    }

    fn unpack(previous: &Producer, bytes: &mut &[u8]) -> Option<Producer> {
        let mut producer = Producer::new(take_delta(bytes, previous.id)?);
        producer.epoch = take_delta(bytes, 0)? as i16;
        producer.end_offset = Offset(take_delta(bytes, previous.end_offset.0)?);
        let rank = take_delta(bytes, previous.rank())?;
        producer.seen_at = (rank != UNKNOWN_TIME).then_some(Timestamp(rank));
        producer.coordinator_epoch = take_delta(bytes, 0)? as i32;
        let mut before = previous.batches[0];
        for _ in 0..take_delta(bytes, 0)? {
            let first_sequence = take_delta(bytes, before.first_sequence.into())? as i32;
            let last_sequence = take_delta(bytes, first_sequence.into())? as i32;
            let end_offset = Offset(take_delta(bytes, producer.end_offset.0)?);
            let base_offset = Offset(take_delta(bytes, end_offset.0)?);
            let max_timestamp = Timestamp(take_delta(bytes, before.max_timestamp.0)?);
            before =
                SentBatch { first_sequence, last_sequence, base_offset, end_offset, max_timestamp };
            producer.push(before);
        }
        if producer.batch_count == 0 {
            producer.batches[0].first_sequence = take_delta(bytes, 0)? as i32;
            producer.batches[0].max_timestamp.0 = take_delta(bytes, before.max_timestamp.0)?;
        }
        Some(producer)
    }
}
