//! Which records and batches a pass keeps.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use millrace_cluster::Offset;
use millrace_wire::batch::{BatchError, Header, Record, Records, rewrite};

use super::keys::LastOffsets;
use crate::epochs::Epochs;

#[derive(Debug)]
pub(super) struct Sieve {
    pub(super) keys: LastOffsets,
    pub(super) tombstones_below: Offset,
    pub(super) epochs: Epochs,
    /// Where the batches end that producers may yet retry.
    pub(super) remembered: BTreeSet<Offset>,
    pub(super) first_tombstone: Option<Offset>,
    /// By producer and first offset, where each aborted transaction ends.
    pub(super) aborted: BTreeMap<(i64, Offset), Offset>,
    pub(super) markers: Markers,
}

/// What a pass has seen of transactions so far.
#[derive(Clone, Debug, Default)]
pub(super) struct Markers {
    /// The producers that have had a batch since their last marker.
    needed: BTreeSet<i64>,
    pub(super) dropped: BTreeSet<Offset>,
}

impl Sieve {
    /// What is left of a batch, if anything.
    ///
    /// A replica that copies the log learns epochs and producers from its batches, and a segment's
    /// end from its last. So those that tell of these stay, if need be without records.
    pub(super) fn sift<'a>(
        &mut self,
        header: &Header,
        batch: &'a [u8],
        ends_segment: bool,
    ) -> Result<Option<Cow<'a, [u8]>>, BatchError> {
        let tells = ends_segment
            || self.epochs.starts_at(header.base_offset)
            || self.remembered.contains(&header.end_offset());
        if header.is_control() {
            return Ok(self.keeps_marker(header, tells).then(|| batch.into()));
        } else if header.is_transactional() {
            self.markers.needed.insert(header.producer_id);
        }
        let is_aborted = self.is_aborted(header);
        let (mut records, mut kept) = (Records::stored(batch)?, 0);
        while let Some(record) = records.next_record()? {
            if !is_aborted && self.keeps(&record) {
                kept += 1;
                if record.key.is_some() && record.value.is_none() {
                    self.first_tombstone.get_or_insert(record.offset);
                }
            }
        }
        Ok(match kept {
            0 if !tells => None,
            _ if kept == header.record_count => Some(batch.into()),
            _ => Some(
                Vec::from(rewrite(batch, header.codec, |record| {
                    !is_aborted && self.keeps(record)
                })?)
                .into(),
            ),
        })
    }

    pub(super) fn is_aborted(&self, header: &Header) -> bool {
        let (producer, base) = (header.producer_id, header.base_offset);
        let last_begun = self.aborted.range((producer, Offset(0))..=(producer, base)).next_back();
        header.is_transactional() && last_begun.is_some_and(|(_, &marker)| base < marker)
    }

    /// A marker goes as a tombstone does, in a later pass than the last batch of its transaction.
    fn keeps_marker(&mut self, header: &Header, tells: bool) -> bool {
        if self.markers.needed.remove(&header.producer_id) || tells {
            return true;
        } else if header.base_offset >= self.tombstones_below {
            self.first_tombstone.get_or_insert(header.base_offset);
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
