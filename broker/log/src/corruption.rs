//! The known corruption in a log. It is kept only in memory. After a restart, a read or the
//! scrubber finds it again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use millrace_ids::Offset;
use parking_lot::Mutex;

use crate::boundary::BatchBoundary;
use crate::file_name::SegmentId;

/// The bytes of a segment between two intact batches, and the offsets that they held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CorruptRange {
    /// The last intact batch before the range ends here.
    pub(crate) from: BatchBoundary,
    /// The first intact batch after the range starts here. The boundary's `max_timestamp` may leave
    /// out the corrupt batches.
    pub(crate) to: BatchBoundary,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct CorruptSegment {
    /// These ranges are corrupt. They are in order, and do not overlap.
    pub(crate) ranges: Vec<CorruptRange>,
    /// This is set if a read has failed outside the ranges, so that the segment must be searched
    /// for more.
    pub(crate) is_suspect: bool,
    /// This is set if overwriting a range has not fixed it, so that the repair must write a new
    /// file.
    pub(crate) needs_new_file: bool,
}

/// The known corruption, which a log shares with its jobs.
#[derive(Debug, Default)]
pub(crate) struct Corruption {
    known: Mutex<KnownCorruption>,
    /// This is set while any corruption is known, so that an intact log never takes the lock.
    is_present: AtomicBool,
}

#[derive(Debug, Default)]
pub(crate) struct KnownCorruption {
    /// Each of these segments is suspect or has a corrupt range.
    pub(crate) segments: BTreeMap<SegmentId, CorruptSegment>,
    /// The producer snapshots of the segments with these base offsets cannot be read.
    pub(crate) snapshots: BTreeSet<Offset>,
}

impl CorruptRange {
    pub(crate) fn holds(&self, offset: Offset) -> bool {
        (self.from.end_offset..self.to.end_offset).contains(&offset)
    }

    pub(crate) fn holds_position(&self, position: u64) -> bool {
        (self.from.position..self.to.position).contains(&position)
    }
}

impl Corruption {
    pub(crate) fn is_present(&self) -> bool {
        self.is_present.load(SeqCst)
    }

    pub(crate) fn with<T>(&self, access: impl FnOnce(&mut KnownCorruption) -> T) -> T {
        let mut known = self.known.lock();
        let outcome = access(&mut known);
        known.segments.retain(|_, segment| segment.is_suspect || !segment.ranges.is_empty());
        let is_empty = known.segments.is_empty() && known.snapshots.is_empty();
        self.is_present.store(!is_empty, SeqCst);
        outcome
    }

    pub(crate) fn of(&self, id: SegmentId) -> Option<CorruptSegment> {
        if !self.is_present() {
            return None;
        }
        self.known.lock().segments.get(&id).cloned()
    }

    pub(crate) fn ranges(&self, id: SegmentId) -> Vec<CorruptRange> {
        self.of(id).map(|segment| segment.ranges).unwrap_or_default()
    }

    pub(crate) fn change(&self, id: SegmentId, change: impl FnOnce(&mut CorruptSegment)) {
        self.with(|known| change(known.segments.entry(id).or_default()));
    }

    pub(crate) fn suspect(&self, id: SegmentId) {
        self.change(id, |segment| segment.is_suspect = true);
    }

    /// Forgets the ranges that a truncation has removed. A truncation never ends inside a range.
    pub(crate) fn truncate(&self, end: Offset) {
        self.with(|known| {
            for segment in known.segments.values_mut() {
                segment.ranges.retain(|range| range.from.end_offset < end);
            }
        });
    }
}
