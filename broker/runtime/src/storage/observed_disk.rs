//! The logs' disk, with every failed change counted towards the health of the volume.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use millrace_disk::{Disk, DiskFault, DiskSpace, FsyncOutcome};

use super::directory_lock::DirectoryLock;
use super::faults::DiskFaults;

/// A read that fails does not count: it concerns one range of one log, which is then repaired.
/// Nor does a failure to remove a directory: one damaged inode would fail every retry, while the
/// rest of the volume works.
#[derive(Debug)]
pub(super) struct ObservedDisk {
    pub(super) inner: Arc<dyn Disk>,
    pub(super) faults: Arc<DiskFaults>,
    pub(super) read_bytes: AtomicU64,
    pub(super) _lock: DirectoryLock,
}

impl ObservedDisk {
    fn observe<T>(&self, outcome: io::Result<T>) -> io::Result<T> {
        outcome.inspect_err(|error| _ = self.faults.record_error(error))
    }

    /// Repeats a change that finds no space, and releases more of the reserve each time. Checkpoints
    /// and similar files must be written before any space can be freed. Records never get the reserve.
    fn retry_with_reserve(
        &self,
        path: &Path,
        change: impl Fn() -> io::Result<()>,
    ) -> io::Result<()> {
        loop {
            let Err(error) = change() else { return Ok(()) };
            let is_full = self.faults.record_error(&error) == Some(DiskFault::Full);
            let holds_records = path.extension().is_some_and(|extension| extension == "log");
            if !is_full || holds_records || !self.faults.reserve.release() {
                return Err(error);
            }
        }
    }
}

impl Disk for ObservedDisk {
    fn create(&self, path: &Path) -> io::Result<()> {
        self.retry_with_reserve(path, || self.inner.create(path))
    }

    fn write(&self, path: &Path, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.retry_with_reserve(path, || self.inner.write(path, position, bytes))
    }

    fn read(&self, path: &Path, position: u64, size_bytes: usize) -> io::Result<Vec<u8>> {
        self.read_bytes.fetch_add(size_bytes as u64, Relaxed);
        self.inner.read(path, position, size_bytes)
    }

    fn evict(&self, path: &Path, position: u64, size_bytes: u64) {
        self.inner.evict(path, position, size_bytes);
    }

    fn size_bytes(&self, path: &Path) -> io::Result<u64> {
        self.inner.size_bytes(path)
    }

    fn resize(&self, path: &Path, size_bytes: u64) -> io::Result<()> {
        self.observe(self.inner.resize(path, size_bytes))
    }

    fn fsync(&self, path: &Path) -> io::Result<FsyncOutcome> {
        self.observe(self.inner.fsync(path))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.retry_with_reserve(to, || self.inner.rename(from, to))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.observe(self.inner.remove(path))
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.observe(self.inner.create_dir(dir))
    }

    fn is_dir(&self, path: &Path) -> bool {
        self.inner.is_dir(path)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.inner.list(dir)
    }

    fn fsync_dir(&self, dir: &Path) -> io::Result<()> {
        self.observe(self.inner.fsync_dir(dir))
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        self.inner.remove_dir(dir)
    }

    fn remove_empty_dir(&self, dir: &Path) -> io::Result<()> {
        self.inner.remove_empty_dir(dir)
    }

    fn space(&self, dir: &Path) -> io::Result<DiskSpace> {
        self.inner.space(dir)
    }
}
