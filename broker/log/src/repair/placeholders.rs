//! The batches that stand in for those that a repair cannot bring back.
//!
//! The log still knows how each transaction ended, and where each leader epoch began. Consumers, group
//! coordinators and replicas that copy the log learn that from batches, so those are made anew.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{TransactionMarker, empty_batch};

use crate::cursor::Cursor;
use crate::error::LogError;
use crate::folder::Folder;
use crate::producers::Producers;
use crate::segment::{Mark, Segment};
use crate::transactions::AbortedIndex;

/// What the log knows of its transactions now.
#[derive(Debug)]
pub(super) struct Outcomes {
    pub(super) producers: Producers,
    pub(super) aborted: AbortedIndex,
}

/// Offsets of one leader epoch for which a repair has no batch.
#[derive(Clone, Debug)]
pub(super) struct Gap {
    pub(super) offsets: Range<Offset>,
    pub(super) epoch: LeaderEpoch,
    pub(super) starts_epoch: bool,
    /// A batch must end here: the segment does, or readers must be moved past a loss.
    pub(super) needs_end: bool,
}

impl Outcomes {
    /// Fails if an answer may have been wrong, since what has spilled to disk could not be read.
    pub(super) fn check_readable(&self) -> Result<(), LogError> {
        self.producers.check_readable().and_then(|()| self.aborted.check_readable())
    }

    /// The batches for a gap, in order. `before` are the producers at its start, and `committed`
    /// those of them whose commit markers belong into it.
    pub(super) fn placeholders(
        &self,
        gap: &Gap,
        before: &Producers,
        committed: &[i64],
    ) -> Vec<Bytes> {
        let Range { start, end } = gap.offsets;
        let marker = |producer_id, commits, offset| {
            let latest =
                self.producers.describe(producer_id).filter(|latest| latest.end_offset <= end);
            let known = latest.or_else(|| before.describe(producer_id));
            let (producer_epoch, coordinator_epoch) =
                known.map_or((0, 0), |known| (known.epoch, known.coordinator_epoch.max(0)));
            let marker = TransactionMarker {
                producer_id,
                producer_epoch,
                is_commit: commits,
                coordinator_epoch,
            };
            marker.to_batch(Timestamp(-1)).assign_offsets(offset, gap.epoch)
        };
        let mut batches = BTreeMap::new();
        for aborted in self.aborted.iter_from(start).take_while(|it| it.marker < end) {
            batches.insert(aborted.marker, marker(aborted.producer_id, false, aborted.marker));
        }
        let offsets = (start.0..end.0).map(Offset);
        let free = offsets.filter(|offset| !batches.contains_key(offset)).take(committed.len());
        for (offset, &producer_id) in free.collect::<Vec<_>>().into_iter().zip(committed) {
            batches.insert(offset, marker(producer_id, true, offset));
        }
        for (offset, is_needed) in [(start, gap.starts_epoch), (end + -1, gap.needs_end)] {
            if is_needed {
                batches.entry(offset).or_insert_with(|| empty_batch(offset, gap.epoch).freeze());
            }
        }
        batches.into_values().collect()
    }

    /// The producers whose transaction was open `before` a gap and has been committed, and for which
    /// no commit marker follows. The batches after the corrupt range start at `from`, in the first
    /// of `segments`.
    pub(super) fn committed_without_marker(
        &self,
        folder: &Folder,
        before: &Producers,
        segments: &[Segment],
        from: Mark,
    ) -> Result<Vec<i64>, LogError> {
        let (mut unmarked, mut unsure) = (Vec::new(), Vec::new());
        if before.open.first().is_none() {
            return Ok(unmarked);
        }
        for producer in before.describe_all() {
            let (id, Some(first)) = (producer.id, producer.transaction_first_offset) else {
                continue;
            };
            let is_open = self.producers.open.since(id).is_some_and(|since| since <= first);
            let is_aborted =
                self.aborted.overlapping(first, first.next()).iter().any(|it| it.producer_id == id);
            if is_open || is_aborted {
                continue;
            }
            match self.producers.describe(id) {
                Some(latest) if latest.end_offset <= from.end => unmarked.push(id),
                _ => unsure.push(id),
            }
        }
        for (nth, segment) in segments.iter().enumerate() {
            let start = if nth == 0 { from } else { Mark::start(segment.base) };
            let mut cursor = Cursor::new(folder, segment, start);
            while !unsure.is_empty() {
                cursor.skip_corrupt_ranges();
                let Some((header, batch)) = cursor.next_batch()? else { break };
                let Some(marker) = TransactionMarker::read(&header, batch) else { continue };
                if let Some(at) = unsure.iter().position(|&id| id == marker.producer_id) {
                    unsure.remove(at);
                    // A later commit marker serves for both transactions.
                    unmarked.extend((!marker.is_commit).then_some(marker.producer_id));
                }
            }
        }
        unmarked.append(&mut unsure);
        Ok(unmarked)
    }
}
