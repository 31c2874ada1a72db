//! Placeholder batches, which replace the batches that a repair cannot restore.
//!
//! The log still knows how each transaction ended and where each leader epoch began. Consumers,
//! group coordinators and followers learn both from batches, so a repair recreates those batches.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{TransactionMarker, empty_batch};

use crate::boundary::BatchBoundary;
use crate::cursor::BatchCursor;
use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::producers::{AbortedIndex, Producers};
use crate::segment::Segment;

/// What the log currently knows about its transactions.
#[derive(Debug)]
pub(super) struct TransactionOutcomes {
    pub(super) producers: Producers,
    pub(super) aborted: AbortedIndex,
}

/// A range of offsets in one leader epoch for which a repair has no batch.
#[derive(Clone, Debug)]
pub(super) struct Gap {
    pub(super) offsets: Range<Offset>,
    pub(super) epoch: LeaderEpoch,
    /// This is set if the epoch starts at the gap, so that a batch must start there too.
    pub(super) starts_epoch: bool,
    /// This is set if a batch must end where the gap ends: either the segment ends there, or
    /// readers must be moved past a loss.
    pub(super) needs_end: bool,
}

impl TransactionOutcomes {
    /// Fails if an earlier result may have been wrong, because spilled state could not be read.
    pub(super) fn check_readable(&self) -> Result<(), LogError> {
        self.producers.check_readable().and_then(|()| self.aborted.check_readable())
    }

    /// Returns the placeholder batches for a gap, in order. `before` is the producer state at the
    /// start of the gap. `committed` lists the producers whose commit markers belong in the gap.
    pub(super) fn placeholders(
        &self,
        gap: &Gap,
        before: &Producers,
        committed: &[i64],
    ) -> Vec<Bytes> {
        let Range { start, end } = gap.offsets;
        let marker = |producer_id, is_commit, offset| {
            let latest =
                self.producers.describe(producer_id).filter(|latest| latest.end_offset <= end);
            let known = latest.or_else(|| before.describe(producer_id));
            let (producer_epoch, coordinator_epoch) =
                known.map_or((0, 0), |known| (known.epoch, known.coordinator_epoch.max(0)));
            let marker =
                TransactionMarker { producer_id, producer_epoch, is_commit, coordinator_epoch };
            marker.to_batch(Timestamp(-1)).assign_offsets(offset, gap.epoch)
        };
        let mut batches = BTreeMap::new();
        for aborted in
            self.aborted.iter_from(start).take_while(|aborted| aborted.marker_offset < end)
        {
            let offset = aborted.marker_offset;
            batches.insert(offset, marker(aborted.producer_id, false, offset));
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

    /// Returns the producers whose transaction was open `before` a gap and has since been
    /// committed, but for which no commit marker follows the gap. The batches after the corrupt
    /// range start at `from`, in the first of `segments`.
    pub(super) fn committed_without_marker(
        &self,
        directory: &LogDirectory,
        before: &Producers,
        segments: &[Segment],
        from: BatchBoundary,
    ) -> Result<Vec<i64>, LogError> {
        let mut unmarked = Vec::new();
        let mut unsure = Vec::new();
        if before.open.first().is_none() {
            return Ok(unmarked);
        }
        for producer in before.describe_all() {
            let id = producer.id;
            let Some(first) = producer.transaction_first_offset else { continue };
            let is_open = self.producers.open.since(id).is_some_and(|since| since <= first);
            let is_aborted = self
                .aborted
                .overlapping(first, first.next())
                .iter()
                .any(|aborted| aborted.producer_id == id);
            if is_open || is_aborted {
                continue;
            }
            match self.producers.describe(id) {
                Some(latest) if latest.end_offset <= from.end_offset => unmarked.push(id),
                _ => unsure.push(id),
            }
        }
        for (index, segment) in segments.iter().enumerate() {
            let start = if index == 0 { from } else { BatchBoundary::start(segment.base_offset) };
            let mut cursor = BatchCursor::new(directory, segment, start);
            while !unsure.is_empty() {
                cursor.skip_corrupt_ranges();
                let Some((header, batch)) = cursor.next_batch()? else { break };
                let Some(marker) = TransactionMarker::read(&header, batch) else { continue };
                if let Some(index) = unsure.iter().position(|&id| id == marker.producer_id) {
                    unsure.remove(index);
                    // A later commit marker ends both transactions, but a later abort marker must
                    // not.
                    if !marker.is_commit {
                        unmarked.push(marker.producer_id);
                    }
                }
            }
        }
        unmarked.append(&mut unsure);
        Ok(unmarked)
    }
}
