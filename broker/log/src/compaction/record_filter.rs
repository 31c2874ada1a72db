//! The filter that decides which records and batches a compaction pass keeps.

use std::borrow::Cow;
use std::collections::BTreeSet;

use millrace_ids::Offset;
use millrace_kafka_wire::batch::{BatchError, BatchHeader, HEADER_BYTES, Record, Records, rewrite};

use super::keys::LastOffsets;
use crate::epochs::LeaderEpochs;
use crate::producers::ProducerView;

#[derive(Debug)]
pub(super) struct RecordFilter {
    /// A record is removed if this map has a later offset for its key.
    pub(super) keys: LastOffsets,
    /// Tombstones and unneeded transaction markers below this offset are removed.
    pub(super) tombstones_below: Offset,
    /// The first batch of each of these epochs is kept.
    pub(super) epochs: LeaderEpochs,
    /// This tells which batches were aborted, and which their producers may still retry.
    pub(super) producers: ProducerView,
    /// This is the lowest tombstone or unneeded marker that the pass has kept so far.
    pub(super) first_tombstone: Option<Offset>,
    /// This tracks which transaction markers are still needed.
    pub(super) markers: MarkerState,
}

/// What a pass keeps of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kept {
    All,
    /// The batch stays with some of its records or none, and has about this size.
    Part {
        size_bytes: u64,
    },
    Nothing,
}

/// The approximate size of a record without its key and value.
const RECORD_OVERHEAD_BYTES: u64 = 8;

/// What a pass has learned about transaction markers so far.
#[derive(Clone, Debug, Default)]
pub(super) struct MarkerState {
    /// These producers have had a batch since their last marker, so their next marker is needed.
    pub(super) needed: BTreeSet<i64>,
    /// This is set if the step does not read the earlier batches, so that any marker may still be
    /// needed.
    pub(super) keeps_all: bool,
    /// The step has removed the markers at these offsets.
    pub(super) dropped: BTreeSet<Offset>,
}

impl RecordFilter {
    /// Decides what to keep of a batch.
    ///
    /// A replica that copies the log learns the leader epochs and the producer state from the
    /// batches, and a segment's end offset from its last batch. A batch that carries any of this is
    /// kept, without records if necessary.
    pub(super) fn classify(
        &mut self,
        header: &BatchHeader,
        batch: &[u8],
        ends_segment: bool,
    ) -> Result<Kept, BatchError> {
        let carries_state = ends_segment
            || self.epochs.starts_at(header.base_offset)
            || self.producers.remembers(header);
        if header.is_control() {
            return Ok(if self.keeps_marker(header, carries_state) {
                Kept::All
            } else {
                Kept::Nothing
            });
        }
        if header.is_transactional() {
            self.markers.needed.insert(header.producer_id);
        }
        let is_aborted = self.producers.is_aborted(header);
        let mut records = Records::stored(batch)?;
        let mut count = 0;
        let mut kept_bytes = 0;
        let mut all_bytes = 0;
        while let Some(record) = records.next_record_head()? {
            let field_bytes = |field: Option<&[u8]>| field.map_or(0, <[u8]>::len) as u64;
            let size_bytes =
                RECORD_OVERHEAD_BYTES + field_bytes(record.key) + field_bytes(record.value);
            all_bytes += size_bytes;
            if !is_aborted && self.keeps(&record) {
                count += 1;
                kept_bytes += size_bytes;
                if record.key.is_some() && record.value.is_none() {
                    self.record_tombstone(record.offset);
                }
            }
        }
        Ok(match count {
            0 if !carries_state => Kept::Nothing,
            _ if count == header.record_count => Kept::All,
            _ => {
                let body_bytes = (header.size_bytes - HEADER_BYTES) as u64;
                let share_bytes = body_bytes.saturating_mul(kept_bytes) / all_bytes.max(1);
                Kept::Part { size_bytes: HEADER_BYTES as u64 + share_bytes }
            }
        })
    }

    /// Returns the bytes to keep of a batch, or `None` if the whole batch is removed.
    pub(super) fn filter_batch<'a>(
        &mut self,
        header: &BatchHeader,
        batch: &'a [u8],
        ends_segment: bool,
    ) -> Result<Option<Cow<'a, [u8]>>, BatchError> {
        Ok(match self.classify(header, batch, ends_segment)? {
            Kept::All => Some(batch.into()),
            Kept::Part { .. } => {
                let is_aborted = self.producers.is_aborted(header);
                let part = rewrite(batch, header.codec, |record| !is_aborted && self.keeps(record));
                Some(Vec::from(part?).into())
            }
            Kept::Nothing => None,
        })
    }

    fn record_tombstone(&mut self, offset: Offset) {
        self.first_tombstone = Some(self.first_tombstone.map_or(offset, |first| first.min(offset)));
    }

    /// A marker expires like a tombstone, but only in a later pass than the one that removed the
    /// last batch of its transaction.
    fn keeps_marker(&mut self, header: &BatchHeader, carries_state: bool) -> bool {
        if self.markers.needed.remove(&header.producer_id) || carries_state {
            return true;
        }
        if header.base_offset >= self.tombstones_below || self.markers.keeps_all {
            self.record_tombstone(header.base_offset);
            return true;
        }
        self.markers.dropped.insert(header.base_offset);
        false
    }

    /// A record without a key is always kept. It was written before the topic became compacted, and
    /// no record replaces it.
    fn keeps(&self, record: &Record<'_>) -> bool {
        record.key.is_none_or(|key| {
            let is_expired = record.value.is_none() && record.offset < self.tombstones_below;
            !is_expired && !self.keys.has_later(key, record.offset)
        })
    }
}
