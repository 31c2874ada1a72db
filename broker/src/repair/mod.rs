//! Finding corrupt ranges in the logs, and repairing them from other replicas.

mod read_range;
mod rounds;
mod scrubber;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use millrace_metrics::catalog::broker::{CORRUPT_RANGES, REPAIRED_RANGES, SCRUBBED_BYTES};
use millrace_metrics::{Counter, Page};
use tokio::sync::Semaphore;

pub(crate) use read_range::serve_read_range;
pub(crate) use rounds::repair_replica;
pub(crate) use scrubber::run;

use crate::node::Node;

/// Each repair holds a few batches, and may write a copy of a segment.
const MAX_CONCURRENT_REPAIRS: usize = 4;

#[derive(Debug)]
pub(crate) struct Repairs {
    corrupt_ranges: AtomicU32,
    repaired_ranges: Counter,
    scrubbed_bytes: Counter,
    permits: Semaphore,
}

impl Default for Repairs {
    fn default() -> Repairs {
        Repairs {
            corrupt_ranges: AtomicU32::default(),
            repaired_ranges: Counter::default(),
            scrubbed_bytes: Counter::default(),
            permits: Semaphore::new(MAX_CONCURRENT_REPAIRS),
        }
    }
}

impl Repairs {
    /// The ranges that are not repaired yet. Health checks call this, so it takes no replica's lock.
    pub(crate) fn corrupt_ranges(&self) -> u32 {
        self.corrupt_ranges.load(Relaxed)
    }

    pub(crate) fn report(&self, node: &Node, page: &mut Page) {
        page.gauge(CORRUPT_RANGES, [&node.id], self.corrupt_ranges().into());
        page.counter(REPAIRED_RANGES, [&node.id], self.repaired_ranges.get() as f64);
        page.counter(SCRUBBED_BYTES, [&node.id], self.scrubbed_bytes.get() as f64);
    }
}
