//! The logs' files, with every failed change counted towards the health of the volume.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use millrace_disk::{Disk, DiskFault, FileDisk, FsyncOutcome};

use super::DiskHealth;

/// A read that fails does not count: it concerns one range of one log, which is repaired.
#[derive(Debug)]
pub(crate) struct WatchedDisk {
    pub(crate) files: FileDisk,
    pub(crate) health: Arc<DiskHealth>,
}

impl WatchedDisk {
    fn watch<T>(&self, outcome: io::Result<T>) -> io::Result<T> {
        outcome.inspect_err(|error| _ = self.health.note_error(error))
    }

    /// Repeats a change that finds no space, with more of the reserve released each time. Checkpoints
    /// and their like come before any space is freed. Records never get the reserve.
    fn insist(&self, path: &Path, change: impl Fn() -> io::Result<()>) -> io::Result<()> {
        loop {
            let Err(error) = change() else { return Ok(()) };
            let is_full = self.health.note_error(&error) == Some(DiskFault::Full);
            let holds_records = path.extension().is_some_and(|extension| extension == "log");
            if !is_full || holds_records || !self.health.reserve.release() {
                return Err(error);
            }
        }
    }
}

impl Disk for WatchedDisk {
    fn create(&self, path: &Path) -> io::Result<()> {
        self.insist(path, || self.files.create(path))
    }

    fn write(&self, path: &Path, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.insist(path, || self.files.write(path, position, bytes))
    }

    fn read(&self, path: &Path, position: u64, size_bytes: usize) -> io::Result<Vec<u8>> {
        self.health.read_bytes.fetch_add(size_bytes as u64, Relaxed);
        self.files.read(path, position, size_bytes)
    }

    fn evict(&self, path: &Path, position: u64, size_bytes: u64) {
        self.files.evict(path, position, size_bytes);
    }

    fn size_bytes(&self, path: &Path) -> io::Result<u64> {
        self.files.size_bytes(path)
    }

    fn resize(&self, path: &Path, size_bytes: u64) -> io::Result<()> {
        self.watch(self.files.resize(path, size_bytes))
    }

    fn fsync(&self, path: &Path) -> io::Result<FsyncOutcome> {
        self.watch(self.files.fsync(path))
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        self.insist(to, || self.files.rename(from, to))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.watch(self.files.remove(path))
    }

    fn create_dir(&self, dir: &Path) -> io::Result<()> {
        self.watch(self.files.create_dir(dir))
    }

    fn is_dir(&self, path: &Path) -> bool {
        self.files.is_dir(path)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<String>> {
        self.files.list(dir)
    }

    fn fsync_dir(&self, dir: &Path) -> io::Result<()> {
        self.watch(self.files.fsync_dir(dir))
    }

    fn remove_dir(&self, dir: &Path) -> io::Result<()> {
        self.watch(self.files.remove_dir(dir))
    }
}
