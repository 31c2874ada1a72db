//! Which records and batches a pass keeps.

use std::borrow::Cow;
use std::collections::BTreeSet;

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
        if header.is_control() {
            return Ok(Some(batch.into()));
        }
        let (mut records, mut kept) = (Records::stored(batch)?, 0);
        while let Some(record) = records.next_record()? {
            if self.keeps(&record) {
                kept += 1;
                if record.key.is_some() && record.value.is_none() {
                    self.first_tombstone.get_or_insert(record.offset);
                }
            }
        }
        let tells = ends_segment
            || self.epochs.starts_at(header.base_offset)
            || self.remembered.contains(&header.end_offset());
        Ok(match kept {
            0 if !tells => None,
            _ if kept == header.record_count => Some(batch.into()),
            _ => Some(Vec::from(rewrite(batch, header.codec, |record| self.keeps(record))?).into()),
        })
    }

    /// A record without a key is from before the topic was compacted, and nothing replaces it.
    fn keeps(&self, record: &Record<'_>) -> bool {
        record.key.is_none_or(|key| {
            let is_expired = record.value.is_none() && record.offset < self.tombstones_below;
            !is_expired && !self.keys.has_later(key, record.offset)
        })
    }
}
