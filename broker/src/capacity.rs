//! What the machine has to give: file descriptors, and room on the volume.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};

use crate::disk::unblock;
use crate::node::Node;

const MAX_OPEN_LOG_FILES: u64 = 4096;
const MAX_CONNECTIONS: u64 = 20_000;
/// A twentieth of the volume is kept from records, up to this much. Without it, a full volume could
/// not store the state that shortens a retention or deletes a topic.
const MAX_RESERVE_BYTES: u64 = 256 << 20;
const MAX_HEADROOM_BYTES: u64 = 4 << 30;
const MEASURE_INTERVAL: Duration = Duration::from_secs(1);
const MIN_MEASURE_INTERVAL: Duration = Duration::from_millis(50);

/// The process's descriptors, shared out so that clients cannot take those that the logs need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Descriptors {
    pub(crate) log_files: usize,
    pub(crate) connections: usize,
}

impl Descriptors {
    pub(crate) fn available() -> Descriptors {
        Descriptors::share(getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX))
    }

    /// An eighth is left to peers, the state and reads under way.
    fn share(limit: u64) -> Descriptors {
        let log_files = (limit / 4).min(MAX_OPEN_LOG_FILES);
        let connections = (limit - log_files - limit / 8).min(MAX_CONNECTIONS);
        Descriptors { log_files: log_files as usize, connections: connections as usize }
    }
}

/// The bytes of records that the volume can still take: measured now and then, counted in between.
#[derive(Debug)]
pub(crate) struct Room {
    left_bytes: AtomicI64,
    has_rejected: AtomicBool,
}

impl Room {
    pub(crate) fn unmeasured() -> Room {
        Room { left_bytes: AtomicI64::new(i64::MAX), has_rejected: AtomicBool::new(false) }
    }

    pub(crate) fn take(&self, size_bytes: usize) -> bool {
        let take = |room: i64| room.checked_sub(size_bytes as i64).filter(|&left| left >= 0);
        let fits = self.left_bytes.fetch_update(Relaxed, Relaxed, take).is_ok();
        if !fits {
            self.has_rejected.store(true, Relaxed);
        }
        fits
    }

    /// Whether any records have not fitted since the last call.
    pub(crate) fn take_rejection(&self) -> bool {
        self.has_rejected.swap(false, Relaxed)
    }

    pub(crate) fn left_bytes(&self) -> u64 {
        self.left_bytes.load(Relaxed).max(0) as u64
    }

    fn set(&self, total_bytes: u64, free_bytes: u64) {
        let room_bytes = free_bytes.saturating_sub((total_bytes / 20).min(MAX_RESERVE_BYTES));
        self.left_bytes.store(room_bytes.try_into().unwrap_or(i64::MAX), Relaxed);
    }
}

/// Its size, and what is free, in bytes.
pub(crate) async fn measure_volume(node: &Node) -> Option<(u64, u64)> {
    let path = node.volume.path().to_owned();
    let volume = unblock(move || rustix::fs::statvfs(path)).await.ok()?;
    let bytes = |blocks: u64| blocks.saturating_mul(volume.f_frsize);
    Some((bytes(volume.f_blocks), bytes(volume.f_bavail)))
}

/// What moves may take. They leave the partitions that are here already some room to grow.
pub(crate) async fn room_for_moves_bytes(node: &Node) -> u64 {
    let total_bytes = measure_volume(node).await.map_or(0, |(total_bytes, _)| total_bytes);
    node.room.left_bytes().saturating_sub((total_bytes / 10).min(MAX_HEADROOM_BYTES))
}

pub(crate) async fn measure_room(node: Arc<Node>) {
    loop {
        if let Some((total_bytes, free_bytes)) = measure_volume(&node).await {
            let health = node.disk.health.clone();
            // The reserve file is part of what is kept from records.
            let reserve_bytes = unblock(move || health.reserve.size_bytes()).await;
            node.room.set(total_bytes, free_bytes + reserve_bytes);
            node.metrics.volume_bytes.store(total_bytes, Relaxed);
            let health = node.disk.health.clone();
            let replenished = unblock(move || health.reserve.replenish(total_bytes, free_bytes));
            if let Err(error) = replenished.await {
                tracing::debug!(%error, "cannot set space aside");
            }
        }
        tokio::time::sleep(MIN_MEASURE_INTERVAL).await;
        let out_of_space = node.disk.health.out_of_space.notified();
        _ = tokio::time::timeout(MEASURE_INTERVAL - MIN_MEASURE_INTERVAL, out_of_space).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn descriptors_are_shared_within_the_limit() {
        let shares = [1024, 4096, u64::MAX].map(Descriptors::share);
        let shares = shares.map(|share| (share.log_files, share.connections));
        assert_eq!(shares, [(256, 640), (1024, 2560), (4096, 20_000)]);
    }

    #[test]
    fn records_stop_short_of_the_reserve() {
        let room = Room::unmeasured();
        room.set(2000, 400);
        assert_eq!(
            [200, 101, 100, 1, 0].map(|size| room.take(size)),
            [true, false, true, false, true]
        );
    }
}
