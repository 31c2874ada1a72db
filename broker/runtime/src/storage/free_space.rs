//! How many more bytes of records the volume can take.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use millrace_disk::{Disk, DiskSpace};
use millrace_runtime::Runtime;

use super::faults::DiskFaults;

/// A twentieth of the volume, up to this much, is kept from records. Without that margin, a full volume
/// could not store the metadata that shortens a retention or deletes a topic.
const MAX_MARGIN_BYTES: u64 = 256 << 20;
const MAX_GROWTH_ALLOWANCE_BYTES: u64 = 4 << 30;
const MEASURE_INTERVAL: Duration = Duration::from_secs(1);
const MIN_MEASURE_INTERVAL: Duration = Duration::from_millis(50);

/// The free space is measured every second, and appends are subtracted from it in between.
#[derive(Debug)]
pub struct FreeSpace {
    runtime: Arc<dyn Runtime>,
    disk: Arc<dyn Disk>,
    data_dir: PathBuf,
    faults: Arc<DiskFaults>,
    /// This is 0 until the volume has been measured.
    total_bytes: AtomicU64,
    /// This is unlimited until the volume has been measured.
    writable_bytes: AtomicI64,
}

impl FreeSpace {
    pub(crate) fn new(
        runtime: Arc<dyn Runtime>,
        disk: Arc<dyn Disk>,
        data_dir: PathBuf,
        faults: Arc<DiskFaults>,
    ) -> FreeSpace {
        let (total_bytes, writable_bytes) = (AtomicU64::new(0), AtomicI64::new(i64::MAX));
        FreeSpace { runtime, disk, data_dir, faults, total_bytes, writable_bytes }
    }

    /// Takes the space for records that are about to be appended. Returns `false` if they do not fit.
    pub fn try_take(&self, size_bytes: usize) -> bool {
        let take =
            |writable: i64| writable.checked_sub(size_bytes as i64).filter(|&left| left >= 0);
        let fits = self.writable_bytes.fetch_update(Relaxed, Relaxed, take).is_ok();
        if !fits {
            self.faults.record_rejected_batch();
        }
        fits
    }

    pub fn writable_bytes(&self) -> u64 {
        self.writable_bytes.load(Relaxed).max(0) as u64
    }

    /// Returns the size of the volume, or 0 until it has been measured.
    pub(crate) fn total_bytes(&self) -> u64 {
        self.total_bytes.load(Relaxed)
    }

    /// Asks the file system. The result includes the margin that records may not use.
    pub async fn measure(&self) -> Option<DiskSpace> {
        let (disk, data_dir) = (self.disk.clone(), self.data_dir.clone());
        self.runtime.run_blocking(move || disk.space(&data_dir)).await.ok()
    }

    /// Returns the space that reassignments may take. They leave the present replicas room to grow.
    pub(crate) async fn available_for_reassignments_bytes(&self) -> u64 {
        let total_bytes = self.measure().await.map_or(0, |space| space.total_bytes);
        self.writable_bytes().saturating_sub((total_bytes / 10).min(MAX_GROWTH_ALLOWANCE_BYTES))
    }

    pub(crate) async fn keep_measured(self: Arc<Self>) {
        loop {
            let this = self.clone();
            self.runtime.run_blocking(move || this.refresh()).await;
            self.runtime.sleep(MIN_MEASURE_INTERVAL).await;
            let out_of_space = self.faults.out_of_space.notified();
            _ = self.runtime.timeout(MEASURE_INTERVAL - MIN_MEASURE_INTERVAL, out_of_space).await;
        }
    }

    /// Measures the volume, and replenishes the reserve if there is space for that. Blocks.
    pub(super) fn refresh(&self) {
        let Ok(space) = self.disk.space(&self.data_dir) else { return };
        // The reserve file is part of the margin.
        let free_bytes = space.free_bytes + self.faults.reserve.size_bytes();
        let margin_bytes = (space.total_bytes / 20).min(MAX_MARGIN_BYTES);
        let writable_bytes = free_bytes.saturating_sub(margin_bytes);
        self.writable_bytes.store(writable_bytes.try_into().unwrap_or(i64::MAX), Relaxed);
        self.total_bytes.store(space.total_bytes, Relaxed);
        if let Err(error) = self.faults.reserve.replenish(space) {
            tracing::debug!(%error, "cannot replenish the reserve file");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use millrace_disk::MemoryDisk;
    use millrace_runtime::TokioRuntime;

    use super::*;
    use crate::storage::reserve::Reserve;

    #[tokio::test]
    #[expect(clippy::disallowed_methods, reason = "a test may choose its runtime")]
    async fn records_stop_short_of_the_margin() {
        let disk = Arc::new(MemoryDisk::new());
        disk.set_capacity(2000);
        disk.set_foreign_bytes(1600);
        let faults = Arc::new(DiskFaults::new(Reserve::new(disk.clone(), Path::new("/"), None)));
        let space = FreeSpace::new(TokioRuntime::current(), disk, "/".into(), faults);
        space.refresh();
        assert_eq!(
            [200, 101, 100, 1, 0].map(|size| space.try_take(size)),
            [true, false, true, false, true]
        );
    }
}
