//! Limits how much a broker fetches from a mirror's source, and when.

use std::num::NonZeroU64;
use std::sync::Arc;

use millrace_metrics::Counter;
use millrace_runtime::Runtime;
use parking_lot::Mutex;

use crate::replication::TokenBucket;

const MAX_FETCH_BYTES: u64 = 8 << 20;
const MIN_FETCH_BYTES: u64 = 16 << 10;

/// All of one mirror's fetches on this broker share the throttle.
#[derive(Debug)]
pub(super) struct FetchThrottle {
    runtime: Arc<dyn Runtime>,
    bytes_per_second: Option<NonZeroU64>,
    max_fetch_bytes: u64,
    bucket: Mutex<TokenBucket>,
    /// The counter continues across the mirror's revisions.
    fetched_bytes: Arc<Counter>,
}

impl FetchThrottle {
    /// A rate of 0 means no limit. `memory_bytes` is the broker's budget for records in transit.
    pub(super) fn new(
        runtime: Arc<dyn Runtime>,
        bytes_per_second: u64,
        memory_bytes: usize,
        fetched_bytes: Arc<Counter>,
    ) -> FetchThrottle {
        FetchThrottle {
            runtime,
            bytes_per_second: NonZeroU64::new(bytes_per_second),
            // A response is held twice while it is checked, and each source broker has its own fetcher.
            max_fetch_bytes: MAX_FETCH_BYTES.min(memory_bytes as u64 / 12),
            bucket: Mutex::default(),
            fetched_bytes,
        }
    }

    /// Waits until the next fetch may be sent, and returns how many bytes it may ask for.
    pub(super) async fn acquire(&self) -> i32 {
        let Some(rate) = self.bytes_per_second else { return self.max_fetch_bytes as i32 };
        let next_pause = || self.bucket.lock().pause(self.runtime.now(), rate);
        while let Some(pause) = next_pause() {
            self.runtime.sleep(pause).await;
        }
        (rate.get() / 4).clamp(MIN_FETCH_BYTES, self.max_fetch_bytes) as i32
    }

    pub(super) fn charge(&self, size_bytes: usize) {
        self.fetched_bytes.add(size_bytes as u64);
        if let Some(rate) = self.bytes_per_second {
            self.bucket.lock().charge(self.runtime.now(), rate, size_bytes);
        }
    }

    pub(super) fn fetched_bytes(&self) -> &Arc<Counter> {
        &self.fetched_bytes
    }
}
