//! What is known to be corrupt in a log. It is kept in memory only: after a restart, a read or the
//! scrubber finds it again.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use millrace_ids::Offset;
use parking_lot::Mutex;

use crate::folder::SegmentId;
use crate::segment::Mark;

/// The bytes of a segment between two sound batches, and the offsets that they stood for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CorruptRange {
    pub(crate) from: Mark,
    /// Its `max_timestamp` may leave out the corrupt batches.
    pub(crate) to: Mark,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct CorruptSegment {
    /// In order, and disjoint.
    pub(crate) ranges: Vec<CorruptRange>,
    /// A read has failed outside the ranges, so the segment must be searched for more.
    pub(crate) is_suspect: bool,
    /// Writing into the file has not helped, so the repair needs a new file.
    pub(crate) needs_new_file: bool,
}

/// A log shares this with its jobs.
#[derive(Debug, Default)]
pub(crate) struct Corruption {
    findings: Mutex<Findings>,
    /// Whether there are any findings, so that a sound log never takes the lock.
    is_present: AtomicBool,
}

#[derive(Debug, Default)]
pub(crate) struct Findings {
    pub(crate) segments: BTreeMap<SegmentId, CorruptSegment>,
    /// The segments whose producer snapshot cannot be read.
    pub(crate) snapshots: BTreeSet<Offset>,
}

impl CorruptRange {
    pub(crate) fn holds(&self, offset: Offset) -> bool {
        (self.from.end..self.to.end).contains(&offset)
    }

    pub(crate) fn holds_position(&self, position: u64) -> bool {
        (self.from.position..self.to.position).contains(&position)
    }
}

impl Corruption {
    pub(crate) fn is_present(&self) -> bool {
        self.is_present.load(SeqCst)
    }

    pub(crate) fn with<T>(&self, access: impl FnOnce(&mut Findings) -> T) -> T {
        let mut findings = self.findings.lock();
        let outcome = access(&mut findings);
        findings.segments.retain(|_, segment| segment.is_suspect || !segment.ranges.is_empty());
        let is_empty = findings.segments.is_empty() && findings.snapshots.is_empty();
        self.is_present.store(!is_empty, SeqCst);
        outcome
    }

    pub(crate) fn of(&self, id: SegmentId) -> Option<CorruptSegment> {
        if !self.is_present() {
            return None;
        }
        self.findings.lock().segments.get(&id).cloned()
    }

    pub(crate) fn ranges(&self, id: SegmentId) -> Vec<CorruptRange> {
        self.of(id).map(|segment| segment.ranges).unwrap_or_default()
    }

    pub(crate) fn change(&self, id: SegmentId, change: impl FnOnce(&mut CorruptSegment)) {
        self.with(|findings| change(findings.segments.entry(id).or_default()));
    }

    pub(crate) fn suspect(&self, id: SegmentId) {
        self.change(id, |segment| segment.is_suspect = true);
    }

    /// Forgets the ranges that a truncation has removed. A truncation never ends inside one.
    pub(crate) fn truncate(&self, end: Offset) {
        self.with(|findings| {
            for segment in findings.segments.values_mut() {
                segment.ranges.retain(|range| range.from.end < end);
            }
        });
    }
}
