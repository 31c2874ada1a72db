//! Writes tombstones and transaction markers into the gaps of fetched batches. It does no I/O.

use std::collections::BTreeMap;
use std::ops::Range;

use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{
    BatchError, BatchHeader, MirroredBatches, Records, Tombstone, TransactionMarker,
    insert_tombstones, tombstone_batch,
};

use super::keys::KEY_OVERHEAD_BYTES;

/// A batch of restored tombstones ends with the key that takes it past this size.
const BATCH_BYTES: usize = 256 << 10;

#[derive(Debug, Default)]
pub(super) struct Plan {
    /// No gap from this offset on may be passed under this plan. No batch spans it.
    pub(super) end: Offset,
    /// What belongs at an offset, and is written there if the source has no record there.
    pub(super) restorable: BTreeMap<Offset, Restorable>,
    /// How many of the restorable entries are abort markers at offsets that were free already.
    pub(super) aborts_in_gaps: i64,
    /// Tombstones whose offsets are unknown. They take the first free offsets. Their keys have no
    /// record at the source, so their order does not matter.
    pub(super) lost_tombstones: Vec<Tombstone>,
    /// More tombstones may be lost than `lost_tombstones` holds, so no free offset may be left unused.
    pub(super) is_partial: bool,
    pub(super) size_bytes: usize,
}

#[derive(Debug)]
pub(super) enum Restorable {
    Tombstone(Tombstone),
    Marker(TransactionMarker, Timestamp),
}

/// How far a plan has been applied.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::mirror) struct Progress {
    /// How many of the lost tombstones are written.
    written_count: usize,
    /// The next gap needs a new plan.
    pub(super) is_exhausted: bool,
}

/// Returns whether an offset from `after` to the end of the batches has no record.
pub(super) fn has_gaps(after: Offset, batches: &MirroredBatches) -> bool {
    let (mut end, mut record_count) = (after, 0);
    for (header, _) in batches.iter() {
        end = header.end_offset();
        record_count += i64::from(header.record_count);
    }
    record_count < end - after
}

/// Returns how many offsets within a batch can take a tombstone.
pub(super) fn removed_records(header: &BatchHeader) -> i64 {
    if header.is_control() {
        return 0;
    }
    header.end_offset() - header.base_offset - i64::from(header.record_count)
}

impl Plan {
    pub(super) fn remember(&mut self, offset: Offset, restorable: Restorable) {
        self.size_bytes += KEY_OVERHEAD_BYTES;
        if let Restorable::Tombstone(tombstone) = &restorable {
            self.size_bytes += tombstone.key.len();
        }
        self.restorable.insert(offset, restorable);
    }

    /// Returns the batches that follow `after`, with their gaps filled, as far as the plan reaches.
    pub(super) fn apply(
        &self,
        progress: Progress,
        after: Offset,
        batches: &MirroredBatches,
    ) -> Result<(MirroredBatches, Progress), BatchError> {
        let filled = MirroredBatches::default();
        let mut filler = BatchFiller { plan: self, written_count: progress.written_count, filled };
        let (mut position, mut is_exhausted) = (after, false);
        for (header, batch) in batches.iter() {
            is_exhausted = !filler.fill_gap(position..header.base_offset.min(self.end))?
                || header.end_offset() > self.end
                || !filler.fill_batch(&header, batch)?;
            if is_exhausted {
                break;
            }
            position = header.end_offset();
        }
        Ok((filler.filled, Progress { written_count: filler.written_count, is_exhausted }))
    }
}

struct BatchFiller<'a> {
    plan: &'a Plan,
    written_count: usize,
    filled: MirroredBatches,
}

impl<'a> BatchFiller<'a> {
    /// Fills the offsets between two batches. Returns whether the copy may continue past them.
    fn fill_gap(&mut self, gap: Range<Offset>) -> Result<bool, BatchError> {
        if gap.is_empty() {
            return Ok(true);
        }
        let (mut tombstones, unused_from) = self.assign(gap.clone());
        let end = if self.plan.is_partial { unused_from } else { gap.end };
        tombstones.retain(|&(offset, _)| offset < end);

        let mut built = BTreeMap::new();
        for run in tombstones.chunk_by(|(previous, _), (next, _)| previous.next() == *next) {
            let longest_key =
                run.iter().map(|(_, tombstone)| tombstone.key.len()).max().unwrap_or(0);
            for part in run.chunks(BATCH_BYTES.div_ceil(KEY_OVERHEAD_BYTES + longest_key)) {
                let base = part[0].0;
                built.insert(base, tombstone_batch(base..base + part.len() as i64, part)?.freeze());
            }
        }
        for (&offset, restorable) in self.plan.restorable.range(gap.start..end) {
            if let Restorable::Marker(marker, timestamp) = restorable {
                built.insert(
                    offset,
                    marker.to_batch(*timestamp).assign_offsets(offset, LeaderEpoch(0)),
                );
            }
        }
        built.values().for_each(|batch| self.filled.push_checked(batch));
        Ok(end == gap.end)
    }

    /// Adds a batch, with what compaction has removed from it. Returns `false` if it has to wait.
    fn fill_batch(&mut self, header: &BatchHeader, batch: &[u8]) -> Result<bool, BatchError> {
        let (base, end) = (header.base_offset, header.end_offset());
        if let Some(Restorable::Marker(marker, timestamp)) = self.plan.restorable.get(&base)
            && header.record_count == 0
            && end == base.next()
        {
            self.filled
                .push_checked(&marker.to_batch(*timestamp).assign_offsets(base, LeaderEpoch(0)));
            return Ok(true);
        }
        let (free_count, lost_count) =
            (removed_records(header), self.plan.lost_tombstones.len() - self.written_count);
        if self.plan.is_partial && self.written_count > 0 && free_count > lost_count as i64 {
            return Ok(false);
        }
        let mut tombstones = Vec::new();
        if free_count > 0 && (lost_count > 0 || self.plan.restorable.range(base..end).count() > 0) {
            let (mut records, mut position) = (Records::stored(batch)?, base);
            while let Some(record) = records.next_record_head()? {
                tombstones.extend(self.assign(position..record.offset).0);
                position = record.offset.next();
            }
            tombstones.extend(self.assign(position..end).0);
        }
        if tombstones.is_empty() {
            self.filled.push_checked(batch);
        } else if header.record_count == 0 {
            // An empty batch may belong to an aborted transaction. A compacted batch that still has records cannot.
            self.filled.push_checked(&tombstone_batch(base..end, &tombstones)?);
        } else {
            self.filled.push_checked(&insert_tombstones(batch, &tombstones)?);
        }
        Ok(true)
    }

    /// Returns the tombstones for these free offsets, and the first offset for which no lost tombstone was left.
    fn assign(&mut self, free: Range<Offset>) -> (Vec<(Offset, &'a Tombstone)>, Offset) {
        let plan = self.plan;
        let (mut assigned, mut offset) = (Vec::new(), free.start);
        while offset < free.end
            && let Some(lost) = plan.lost_tombstones.get(self.written_count)
        {
            if !plan.restorable.contains_key(&offset) {
                assigned.push((offset, lost));
                self.written_count += 1;
            }
            offset = offset.next();
        }
        for (&at, restorable) in plan.restorable.range(free) {
            if let Restorable::Tombstone(tombstone) = restorable {
                assigned.push((at, tombstone));
            }
        }
        assigned.sort_by_key(|&(at, _)| at);
        (assigned, offset)
    }
}
