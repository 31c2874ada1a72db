//! Bounds what a start after a crash has to scan, over all logs together.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::sync::Notify;

use crate::node::Node;

const MAX_UNCHECKED_BYTES: u64 = 1 << 30;
/// Less is quicker to scan than to sync, and does not count.
const MIN_CHECKPOINT_BYTES: u64 = 2 << 20;
const REVIEW_EVERY_BYTES: u64 = 128 << 20;

/// Counts what the logs take in, so that idle ones are not reviewed.
#[derive(Debug, Default)]
pub(crate) struct Growth {
    total_bytes: AtomicU64,
    review: Notify,
}

impl Growth {
    pub(crate) fn total_bytes(&self) -> u64 {
        self.total_bytes.load(Relaxed)
    }

    pub(crate) fn note(&self, size_bytes: usize) {
        let before = self.total_bytes.fetch_add(size_bytes as u64, Relaxed);
        if before % REVIEW_EVERY_BYTES + size_bytes as u64 >= REVIEW_EVERY_BYTES {
            self.review.notify_one();
        }
    }
}

pub(crate) async fn bound_recovery(node: Arc<Node>) {
    loop {
        node.disk.growth.review.notified().await;
        let mut logs = Vec::new();
        for hosted in node.all_replicas() {
            let unchecked = hosted.with(&node, |it| Some(it.log()?.bytes_since_checkpoint()));
            logs.push((unchecked.unwrap_or(0), hosted));
            tokio::task::consume_budget().await;
        }
        for hosted in excess(logs) {
            hosted.with(&node, |replica| replica.handle_checkpoint_due());
        }
    }
}

/// The fewest logs whose checkpoints bring the rest within the bound.
fn excess<T>(mut logs: Vec<(u64, T)>) -> Vec<T> {
    logs.retain(|&(size_bytes, _)| size_bytes >= MIN_CHECKPOINT_BYTES);
    logs.sort_by_key(|&(size_bytes, _)| Reverse(size_bytes));
    let mut left_bytes: u64 = logs.iter().map(|(size_bytes, _)| size_bytes).sum();
    let largest = logs.into_iter().map_while(|(size_bytes, log)| {
        let is_over = left_bytes > MAX_UNCHECKED_BYTES;
        left_bytes -= size_bytes;
        is_over.then_some(log)
    });
    largest.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_logs_go_first_and_small_ones_never() {
        let chosen =
            |sizes_mib: &[u64]| excess(sizes_mib.iter().map(|&it| (it << 20, it)).collect());
        assert_eq!(chosen(&[512, 512]), [0; 0]);
        assert_eq!(chosen(&[200, 500, 250, 400, 240, 230]), [500, 400]);
        assert_eq!(chosen(&[1; 5000]), [0; 0]);
    }
}
