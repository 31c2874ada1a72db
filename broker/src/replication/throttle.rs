//! The rate at which a broker sends, and receives, for throttled replicas.

use std::num::NonZeroU64;
use std::time::Duration;

use millrace_ids::Moment;
use millrace_metadata::settings::{ThrottleDirection, throttle_bytes_per_second};
use parking_lot::Mutex;

use crate::node::Node;

/// How much may be saved up, so that a late timer costs no throughput. No pause is longer either,
/// so that a new rate soon takes effect.
const SLACK: Duration = Duration::from_millis(100);
pub(super) const MIN_QUANTUM_BYTES: usize = 16 << 10;
const MAX_QUANTUM_BYTES: usize = 2 << 20;

#[derive(Debug, Default)]
pub(crate) struct Throttles {
    sending: Mutex<Bucket>,
    receiving: Mutex<Bucket>,
}

/// One direction, which all of a broker's streams share.
#[derive(Clone, Copy)]
pub(super) struct Throttle<'a> {
    node: &'a Node,
    direction: ThrottleDirection,
    bucket: &'a Mutex<Bucket>,
}

/// A batch cannot be split, so it is sent on credit and paid for afterwards.
#[derive(Debug, Default)]
pub(crate) struct Bucket {
    debt_bytes: f64,
    at: Moment,
}

impl Throttle<'_> {
    pub(super) fn of(node: &Node, direction: ThrottleDirection) -> Throttle<'_> {
        let bucket = match direction {
            ThrottleDirection::Sending => &node.throttles.sending,
            ThrottleDirection::Receiving => &node.throttles.receiving,
        };
        Throttle { node, direction, bucket }
    }

    /// How long to wait before asking again; `None` if more may pass now.
    pub(super) fn pause(self) -> Option<Duration> {
        let rate = self.rate();
        self.bucket.lock().pause(self.node.clock.now(), rate)
    }

    pub(super) fn charge(self, size_bytes: usize) {
        let rate = self.rate();
        self.bucket.lock().charge(self.node.clock.now(), rate, size_bytes);
    }

    /// How much to let pass at a time.
    pub(super) fn quantum_bytes(self) -> usize {
        ((self.rate().get() as f64 * SLACK.as_secs_f64()) as usize)
            .clamp(MIN_QUANTUM_BYTES, MAX_QUANTUM_BYTES)
    }

    fn rate(self) -> NonZeroU64 {
        throttle_bytes_per_second(&self.node.state(), self.node.id, self.direction)
    }
}

impl Bucket {
    pub(crate) fn charge(&mut self, now: Moment, rate: NonZeroU64, size_bytes: usize) {
        let earned = |span: Duration| rate.get() as f64 * span.as_secs_f64();
        let debt_bytes = (self.debt_bytes - earned(now.since(self.at))).max(-earned(SLACK));
        (self.debt_bytes, self.at) = (debt_bytes + size_bytes as f64, now.max(self.at));
    }

    pub(crate) fn pause(&mut self, now: Moment, rate: NonZeroU64) -> Option<Duration> {
        self.charge(now, rate, 0);
        let seconds = (self.debt_bytes / rate.get() as f64).min(SLACK.as_secs_f64());
        (seconds > 0.0).then(|| Duration::from_secs_f64(seconds))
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
            let (mut bucket, start) = (Bucket::default(), Moment(Duration::from_secs(3600)));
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
