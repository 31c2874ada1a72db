//! Which records and batches a pass keeps.

use std::borrow::Cow;
use std::collections::BTreeSet;

use millrace_ids::Offset;
use millrace_kafka_wire::batch::{BatchError, BatchHeader, HEADER_BYTES, Record, Records, rewrite};

use super::keys::LastOffsets;
use crate::epochs::Epochs;
use crate::producers::ProducerView;

#[derive(Debug)]
pub(super) struct Sieve {
    pub(super) keys: LastOffsets,
    pub(super) tombstones_below: Offset,
    pub(super) epochs: Epochs,
    pub(super) producers: ProducerView,
    pub(super) first_tombstone: Option<Offset>,
    pub(super) markers: Markers,
}

/// What is left of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kept {
    All,
    /// Some records or none, in a batch of about this size.
    Part {
        size_bytes: u64,
    },
    Nothing,
}

/// About what a record takes besides its key and its value.
const RECORD_OVERHEAD_BYTES: u64 = 8;

/// What a pass has seen of transactions so far.
#[derive(Clone, Debug, Default)]
pub(super) struct Markers {
    /// The producers that have had a batch since their last marker.
    pub(super) needed: BTreeSet<i64>,
    /// The batches before these are not being read, so any marker may still be needed.
    pub(super) keeps_all: bool,
    pub(super) dropped: BTreeSet<Offset>,
}

impl Sieve {
    /// A replica that copies the log learns epochs and producers from its batches, and a segment's
    /// end from its last. So those that tell of these stay, if need be without records.
    pub(super) fn judge(
        &mut self,
        header: &BatchHeader,
        batch: &[u8],
        ends_segment: bool,
    ) -> Result<Kept, BatchError> {
        let tells = ends_segment
            || self.epochs.starts_at(header.base_offset)
            || self.producers.remembers(header);
        if header.is_control() {
            return Ok(if self.keeps_marker(header, tells) { Kept::All } else { Kept::Nothing });
        } else if header.is_transactional() {
            self.markers.needed.insert(header.producer_id);
        }
        let is_aborted = self.producers.is_aborted(header);
        let (mut records, mut count) = (Records::stored(batch)?, 0);
        let (mut kept_bytes, mut all_bytes) = (0, 0);
        while let Some(record) = records.next_record_head()? {
            let field_bytes = |field: Option<&[u8]>| field.map_or(0, <[u8]>::len) as u64;
            let size_bytes =
                RECORD_OVERHEAD_BYTES + field_bytes(record.key) + field_bytes(record.value);
            all_bytes += size_bytes;
            if !is_aborted && self.keeps(&record) {
                (count, kept_bytes) = (count + 1, kept_bytes + size_bytes);
                if record.key.is_some() && record.value.is_none() {
                    self.note_tombstone(record.offset);
                }
            }
        }
        Ok(match count {
            0 if !tells => Kept::Nothing,
            _ if count == header.record_count => Kept::All,
            _ => {
                let body_bytes = (header.size_bytes - HEADER_BYTES) as u64;
                let share_bytes = body_bytes.saturating_mul(kept_bytes) / all_bytes.max(1);
                Kept::Part { size_bytes: HEADER_BYTES as u64 + share_bytes }
            }
        })
    }

    /// What is left of a batch, if anything.
    pub(super) fn sift<'a>(
        &mut self,
        header: &BatchHeader,
        batch: &'a [u8],
        ends_segment: bool,
    ) -> Result<Option<Cow<'a, [u8]>>, BatchError> {
        Ok(match self.judge(header, batch, ends_segment)? {
            Kept::All => Some(batch.into()),
            Kept::Part { .. } => {
                let is_aborted = self.producers.is_aborted(header);
                let part = rewrite(batch, header.codec, |record| !is_aborted && self.keeps(record));
                Some(Vec::from(part?).into())
            }
            Kept::Nothing => None,
        })
    }

    fn note_tombstone(&mut self, offset: Offset) {
        self.first_tombstone = Some(self.first_tombstone.map_or(offset, |first| first.min(offset)));
    }

    /// A marker goes as a tombstone does, in a later pass than the last batch of its transaction.
    fn keeps_marker(&mut self, header: &BatchHeader, tells: bool) -> bool {
        if self.markers.needed.remove(&header.producer_id) || tells {
            return true;
        } else if header.base_offset >= self.tombstones_below || self.markers.keeps_all {
            self.note_tombstone(header.base_offset);
            return true;
        }
        self.markers.dropped.insert(header.base_offset);
        false
    }

    /// A record without a key is from before the topic was compacted, and nothing replaces it.
    fn keeps(&self, record: &Record<'_>) -> bool {
        record.key.is_none_or(|key| {
            let is_expired = record.value.is_none() && record.offset < self.tombstones_below;
            !is_expired && !self.keys.has_later(key, record.offset)
        })
    }
}
