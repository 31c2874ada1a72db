//! What makes producers idempotent: each one's epoch and last few batches (KIP-98, KIP-360).

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes, TryGetError};
use millrace_cluster::{Offset, Timestamp};
use millrace_wire::batch::Header;

use crate::encoding::{DecodeError, Encoder, Section, Sections, get_time, put_time};
use crate::error::AppendError;
use crate::transactions::{Open, ProducerState};

const SNAPSHOT_MAGIC: [u8; 4] = *b"MRPS";
/// As many as a producer may have in flight.
const REMEMBERED_BATCHES: usize = 5;
const EXPIRY_MS: i64 = 24 * 60 * 60 * 1000;
/// Beyond this, the producer that has been silent longest is forgotten.
const MAX_PRODUCERS: usize = 10_000;

#[derive(Clone, Debug, Default)]
pub(crate) struct Producers {
    by_id: BTreeMap<i64, Producer>,
    /// Ordered by the log rather than by a clock, so that every replica forgets the same ones.
    id_by_end: BTreeMap<Offset, i64>,
    any_undated: bool,
    pub(crate) open: Open,
}

#[derive(Clone, Debug)]
struct Producer {
    epoch: i16,
    /// Where its last batch ends.
    end: Offset,
    /// Unknown after a replay. The batch's own time will not do: old records can be sent today.
    seen_at: Option<Timestamp>,
    coordinator_epoch: i32,
    /// Oldest first. Empty after a control batch has raised the epoch.
    batches: Vec<SentBatch>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SentBatch {
    first_sequence: i32,
    last_sequence: i32,
    pub(crate) base: Offset,
    pub(crate) end: Offset,
    pub(crate) max_timestamp: Timestamp,
}

impl Producers {
    /// Whether the batch may be appended; or its original, if it is a retry.
    pub(crate) fn check(&self, header: &Header) -> Result<Option<SentBatch>, AppendError> {
        let producer_id = header.producer_id;
        // An unknown producer may have been forgotten, so it may start anywhere.
        let Some(producer) = self.by_id.get(&producer_id) else { return Ok(None) };
        if header.producer_epoch < producer.epoch {
            let (current, received) = (producer.epoch, header.producer_epoch);
            return Err(AppendError::StaleProducerEpoch { producer_id, current, received });
        }
        if !header.is_transactional() && self.open.since(producer_id).is_some() {
            return Err(AppendError::OutsideTransaction(producer_id));
        } else if header.base_sequence < 0 {
            // The broker's own: a marker, or a transaction's offsets.
            return Ok(None);
        }
        let mut expected = 0;
        if header.producer_epoch == producer.epoch {
            let sequences = (header.base_sequence, header.last_sequence());
            let same = |sent: &&SentBatch| (sent.first_sequence, sent.last_sequence) == sequences;
            if let Some(original) = producer.batches.iter().find(same) {
                return Ok(Some(*original));
            }
            expected = producer.next_sequence();
        }
        let received = header.base_sequence;
        if received != expected {
            return Err(AppendError::OutOfOrderSequence { producer_id, expected, received });
        }
        Ok(None)
    }

    /// Notes a batch that is in the log. Its leader has checked it, so it is believed.
    pub(crate) fn record(&mut self, header: &Header, now: Option<Timestamp>) {
        if !header.has_producer_id() {
            return;
        }
        let (id, epoch, end) = (header.producer_id, header.producer_epoch, header.end_offset());
        let new = Producer { epoch, end, seen_at: now, coordinator_epoch: -1, batches: Vec::new() };
        self.open.record(header);
        let producer = self.by_id.entry(id).or_insert(new);
        self.id_by_end.remove(&producer.end);
        self.id_by_end.insert(end, id);

        let sequenced = header.base_sequence >= 0;
        // A jump means that the leader had forgotten the producer, and its batches with it.
        if epoch != producer.epoch || sequenced && header.base_sequence != producer.next_sequence()
        {
            producer.batches.clear();
        }
        if sequenced {
            if producer.batches.len() == REMEMBERED_BATCHES {
                producer.batches.remove(0);
            }
            producer.batches.push(SentBatch {
                first_sequence: header.base_sequence,
                last_sequence: header.last_sequence(),
                base: header.base_offset,
                end,
                max_timestamp: header.max_timestamp,
            });
        }
        (producer.epoch, producer.end, producer.seen_at) = (epoch, end, now);
        self.any_undated |= now.is_none();
        if self.by_id.len() > MAX_PRODUCERS {
            self.forget_oldest();
        }
    }

    pub(crate) fn expire(&mut self, now: Timestamp) {
        if std::mem::take(&mut self.any_undated) {
            for producer in self.by_id.values_mut() {
                producer.seen_at.get_or_insert(now);
            }
        }
        while let Some((_, id)) = self.oldest()
            && self.by_id[&id].seen_at.is_some_and(|at| now.0.saturating_sub(at.0) >= EXPIRY_MS)
        {
            self.forget_oldest();
        }
    }

    fn forget_oldest(&mut self) {
        if let Some((end, id)) = self.oldest() {
            self.id_by_end.remove(&end);
            self.by_id.remove(&id);
        }
    }

    /// One with a transaction open is never forgotten.
    fn oldest(&self) -> Option<(Offset, i64)> {
        self.id_by_end
            .iter()
            .map(|(&end, &id)| (end, id))
            .find(|&(_, id)| self.open.since(id).is_none())
    }

    pub(crate) fn note_coordinator(&mut self, id: i64, epoch: i32) {
        if let Some(producer) = self.by_id.get_mut(&id) {
            producer.coordinator_epoch = epoch;
        }
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = i64> {
        self.by_id.keys().copied()
    }

    pub(crate) fn describe(&self, id: i64) -> Option<ProducerState> {
        let Producer { epoch, end, seen_at, coordinator_epoch, ref batches } =
            *self.by_id.get(&id)?;
        let sent_last =
            batches.last().filter(|sent| sent.end == end).map(|sent| sent.max_timestamp);
        Some(ProducerState {
            id,
            epoch,
            end,
            oldest_end: batches.first().map_or(end, |sent| sent.end),
            coordinator_epoch,
            last_sequence: batches.last().map_or(-1, |sent| sent.last_sequence),
            last_timestamp: sent_last.or(seen_at).unwrap_or(Timestamp(-1)),
            open_since: self.open.since(id),
        })
    }

    pub(crate) fn knows(&self, id: i64) -> bool {
        self.by_id.contains_key(&id)
    }

    /// Where each batch that is remembered ends.
    pub(crate) fn batch_ends(&self) -> impl Iterator<Item = Offset> {
        self.by_id.values().flat_map(|it| it.batches.iter().map(|sent| sent.end).chain([it.end]))
    }

    pub(crate) fn any_after(&self, end: Offset) -> bool {
        self.id_by_end.last_key_value().is_some_and(|(&last, _)| last > end)
    }

    /// The content of a snapshot file, unless there is nothing to put in one.
    pub(crate) fn snapshot(&self) -> Option<Bytes> {
        (!self.by_id.is_empty()).then(|| self.add_to(Encoder::new(SNAPSHOT_MAGIC)).finish().into())
    }

    pub(crate) fn from_snapshot(bytes: &[u8]) -> Result<Producers, DecodeError> {
        Producers::decode(&Sections::decode(SNAPSHOT_MAGIC, bytes)?)
    }

    pub(crate) fn add_to(&self, encoder: Encoder) -> Encoder {
        encoder.section(Section::Producers, |out| self.encode(out)).optional(
            Section::Transactional,
            |out| {
                for (&id, producer) in &self.by_id {
                    let first = self.open.since(id).map_or(-1, |first| first.0);
                    if first >= 0 || producer.coordinator_epoch >= 0 {
                        out.put_i64(id);
                        out.put_i64(first);
                        out.put_i32(producer.coordinator_epoch);
                    }
                }
            },
        )
    }

    fn encode(&self, out: &mut Vec<u8>) {
        for (id, producer) in &self.by_id {
            out.put_i64(*id);
            out.put_i16(producer.epoch);
            out.put_i64(producer.end.0);
            put_time(out, producer.seen_at);
            out.put_u8(producer.batches.len() as u8);
            for sent in &producer.batches {
                out.put_i32(sent.first_sequence);
                out.put_i32(sent.last_sequence);
                out.put_i64(sent.base.0);
                out.put_i64(sent.end.0);
                out.put_i64(sent.max_timestamp.0);
            }
        }
    }

    pub(crate) fn decode(sections: &Sections<'_>) -> Result<Producers, DecodeError> {
        let producers = sections.items(Section::Producers, |bytes| {
            let id = bytes.try_get_i64()?;
            let epoch = bytes.try_get_i16()?;
            let end = Offset(bytes.try_get_i64()?);
            let seen_at = get_time(bytes)?;
            let batches = (0..bytes.try_get_u8()?).map(|_| SentBatch::decode(bytes));
            Ok((
                id,
                Producer {
                    epoch,
                    end,
                    seen_at,
                    coordinator_epoch: -1,
                    batches: batches.collect::<Result<_, _>>()?,
                },
            ))
        })?;
        let mut decoded = Producers {
            open: Open::default(),
            id_by_end: producers.iter().map(|(id, producer)| (producer.end, *id)).collect(),
            by_id: producers.into_iter().collect(),
            any_undated: true,
        };
        let read = |bytes: &mut &[u8]| {
            Ok((bytes.try_get_i64()?, bytes.try_get_i64()?, bytes.try_get_i32()?))
        };
        for (id, first, coordinator_epoch) in sections.items(Section::Transactional, read)? {
            decoded.note_coordinator(id, coordinator_epoch);
            if first >= 0 {
                decoded.open.insert(id, Offset(first));
            }
        }
        Ok(decoded)
    }
}

impl Producer {
    /// After `i32::MAX` comes 0.
    fn next_sequence(&self) -> i32 {
        self.batches.last().map_or(0, |sent| sent.last_sequence.checked_add(1).unwrap_or(0))
    }
}

impl SentBatch {
    fn decode(bytes: &mut &[u8]) -> Result<SentBatch, TryGetError> {
        Ok(SentBatch {
            first_sequence: bytes.try_get_i32()?,
            last_sequence: bytes.try_get_i32()?,
            base: Offset(bytes.try_get_i64()?),
            end: Offset(bytes.try_get_i64()?),
            max_timestamp: Timestamp(bytes.try_get_i64()?),
        })
    }
}
