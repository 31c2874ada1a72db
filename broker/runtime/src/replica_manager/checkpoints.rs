//! Bounds how much a start after a crash has to scan, over all logs together.

use std::cmp::Reverse;
use std::sync::Arc;

use crate::replica::Replicas;
use crate::storage::DiskIo;

/// Reviews the logs each time that they have grown, so an idle broker does nothing.
///
/// `max_bytes` is the most that all logs together may hold beyond their checkpoints.
pub(crate) async fn bound_recovery_time(
    disk: Arc<DiskIo>,
    replicas: Arc<Replicas>,
    max_bytes: u64,
) {
    loop {
        disk.wait_for_growth().await;
        let mut logs = Vec::new();
        for replica in replicas.all() {
            let size_bytes = replica.with(|replica| Some(replica.log()?.bytes_since_checkpoint()));
            logs.push((size_bytes.unwrap_or(0), replica));
            tokio::task::consume_budget().await;
        }
        for replica in choose_logs(logs, max_bytes) {
            replica.with(|replica| replica.handle_checkpoint_due());
        }
    }
}

/// Returns the fewest logs whose checkpoints bring the rest within `max_bytes`.
fn choose_logs<T>(mut logs: Vec<(u64, T)>, max_bytes: u64) -> Vec<T> {
    // A small log is quicker to scan than to flush, and does not count.
    logs.retain(|&(size_bytes, _)| size_bytes >= max_bytes / 512);
    logs.sort_by_key(|&(size_bytes, _)| Reverse(size_bytes));
    let mut left_bytes: u64 = logs.iter().map(|(size_bytes, _)| size_bytes).sum();
    let mut chosen = Vec::new();
    for (size_bytes, log) in logs {
        if left_bytes <= max_bytes {
            break;
        }
        left_bytes -= size_bytes;
        chosen.push(log);
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_largest_logs_go_first_and_small_ones_never() {
        let chosen = |sizes_mib: &[u64]| {
            choose_logs(sizes_mib.iter().map(|&mib| (mib << 20, mib)).collect(), 1 << 30)
        };
        assert_eq!(chosen(&[512, 512]), [0; 0]);
        assert_eq!(chosen(&[200, 500, 250, 400, 240, 230]), [500, 400]);
        assert_eq!(chosen(&[1; 5000]), [0; 0]);
    }
}
