//! How much a broker may fetch from a mirror's source, and when.

use std::num::NonZeroU64;

use tokio::time::sleep;

use super::Running;
use crate::node::Node;

const MAX_FETCH_BYTES: u64 = 8 << 20;
const MIN_FETCH_BYTES: u64 = 16 << 10;

impl Running {
    /// Returns how much to ask for.
    pub(super) async fn await_allowance(&self, node: &Node) -> i32 {
        // A response is held twice while it is checked, and each of the source's brokers has a lane.
        let max_bytes = MAX_FETCH_BYTES.min(node.memory.replication_bytes as u64 / 12);
        let Some(rate) = self.rate() else { return max_bytes as i32 };
        let pause = || self.throttle.lock().pause(node.clock.now(), rate);
        while let Some(pause) = pause() {
            sleep(pause).await;
        }
        (rate.get() / 4).clamp(MIN_FETCH_BYTES, max_bytes) as i32
    }

    pub(super) fn count_fetched(&self, node: &Node, size_bytes: usize) {
        self.fetched_bytes.add(size_bytes as u64);
        if let Some(rate) = self.rate() {
            self.throttle.lock().charge(node.clock.now(), rate, size_bytes);
        }
    }

    fn rate(&self) -> Option<NonZeroU64> {
        NonZeroU64::new(self.mirror.throttle_bytes_per_second)
    }
}
