//! Counts the corrupt ranges in this broker's logs, and the work of finding and repairing them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use millrace_metrics::Counter;

#[derive(Debug, Default)]
pub(crate) struct CorruptionCounts {
    corrupt_ranges: AtomicU32,
    pub(crate) repaired_ranges: Counter,
    pub(crate) scrubbed_bytes: Counter,
}

/// One replica's part of the count of corrupt ranges. Dropping it removes that part.
pub(crate) struct ReplicaCount {
    counts: Arc<CorruptionCounts>,
    ranges: u32,
}

impl CorruptionCounts {
    /// Returns the ranges that are not repaired yet. Health checks call this, so it takes no lock.
    pub(crate) fn corrupt_ranges(&self) -> u32 {
        self.corrupt_ranges.load(Relaxed)
    }

    pub(crate) fn for_replica(self: &Arc<Self>) -> ReplicaCount {
        ReplicaCount { counts: self.clone(), ranges: 0 }
    }
}

impl ReplicaCount {
    pub(crate) fn set(&mut self, ranges: u32) {
        self.counts.corrupt_ranges.fetch_add(ranges.wrapping_sub(self.ranges), Relaxed);
        self.ranges = ranges;
    }
}

impl Drop for ReplicaCount {
    fn drop(&mut self) {
        self.set(0);
    }
}
