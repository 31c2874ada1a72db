//! Limits the rate at which a broker sends, and receives, records for throttled replicas.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::Moment;
use millrace_metadata::settings::{ThrottleDirection, throttle_bytes_per_second};
use millrace_metrics::Counter;
use millrace_runtime::Runtime;
use parking_lot::Mutex;

use crate::metadata_cache::MetadataCache;
use crate::replica::MIN_THROTTLED_CREDIT_BYTES;

/// This much time may be saved up, so that a late timer costs no throughput. No pause is longer either,
/// so that a new rate soon takes effect.
const BURST: Duration = Duration::from_millis(100);
const MAX_QUANTUM_BYTES: usize = 2 << 20;

/// The throttle and the counters for one direction, which all of a broker's streams share.
#[derive(Debug)]
pub(crate) struct ReplicationThrottle {
    runtime: Arc<dyn Runtime>,
    metadata: Arc<MetadataCache>,
    direction: ThrottleDirection,
    bucket: Mutex<TokenBucket>,
    /// All replicated bytes in this direction, and the part of them that was throttled.
    pub(crate) total_bytes: Counter,
    pub(crate) throttled_bytes: Counter,
}

/// A batch cannot be split, so it is sent first and paid for afterwards.
#[derive(Debug, Default)]
pub(crate) struct TokenBucket {
    debt_bytes: f64,
    updated_at: Moment,
}

impl ReplicationThrottle {
    pub(crate) fn new(
        runtime: Arc<dyn Runtime>,
        metadata: Arc<MetadataCache>,
        direction: ThrottleDirection,
    ) -> Self {
        let (bucket, total_bytes, throttled_bytes) = Default::default();
        ReplicationThrottle { runtime, metadata, direction, bucket, total_bytes, throttled_bytes }
    }

    /// Returns how long to wait before asking again, or `None` if more records may pass now.
    pub(super) fn pause(&self) -> Option<Duration> {
        let rate = self.bytes_per_second();
        self.bucket.lock().pause(self.runtime.now(), rate)
    }

    pub(super) fn charge(&self, size_bytes: usize) {
        let rate = self.bytes_per_second();
        self.bucket.lock().charge(self.runtime.now(), rate, size_bytes);
        self.throttled_bytes.add(size_bytes as u64);
    }

    /// Returns how much to let pass at a time.
    pub(super) fn quantum_bytes(&self) -> usize {
        let burst_bytes = self.bytes_per_second().get() as f64 * BURST.as_secs_f64();
        (burst_bytes as usize).clamp(MIN_THROTTLED_CREDIT_BYTES, MAX_QUANTUM_BYTES)
    }

    pub(crate) fn bytes_per_second(&self) -> NonZeroU64 {
        throttle_bytes_per_second(&self.metadata.image(), self.metadata.broker_id(), self.direction)
    }
}

impl TokenBucket {
    pub(crate) fn charge(&mut self, now: Moment, rate: NonZeroU64, size_bytes: usize) {
        let earned = |span: Duration| rate.get() as f64 * span.as_secs_f64();
        let debt_bytes = (self.debt_bytes - earned(now.since(self.updated_at))).max(-earned(BURST));
        self.debt_bytes = debt_bytes + size_bytes as f64;
        self.updated_at = now.max(self.updated_at);
    }

    pub(crate) fn pause(&mut self, now: Moment, rate: NonZeroU64) -> Option<Duration> {
        self.charge(now, rate, 0);
        let seconds = (self.debt_bytes / rate.get() as f64).min(BURST.as_secs_f64());
        // A debt too small for a nanosecond must not make the caller spin.
        Some(Duration::from_secs_f64(seconds.max(0.0))).filter(|pause| !pause.is_zero())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_holds_whatever_the_batches_and_however_late_the_timer() {
        for (rate, batch_bytes, late_ms) in
            [(1 << 20, 1000, 1), (1 << 20, 1 << 20, 30), (50_000, 16_000, 90)]
        {
            // After an hour in which nothing was saved up.
            let (mut bucket, start) = (TokenBucket::default(), Moment(Duration::from_secs(3600)));
            let (mut now, mut sent_bytes, rate) = (start, 0, NonZeroU64::new(rate).unwrap());
            while now.since(start).as_secs() < 60 {
                match bucket.pause(now, rate) {
                    Some(pause) => now = now + pause + Duration::from_millis(late_ms),
                    None => {
                        bucket.charge(now, rate, batch_bytes);
                        sent_bytes += batch_bytes;
                    }
                }
            }
            let share = sent_bytes as f64 / (60 * rate.get()) as f64;
            assert!((0.98..1.02).contains(&share), "{share} of {rate}");
        }
    }
}
