//! A file that holds a little space, for the writes that free more space when no block is left.
//!
//! Records stop well before the volume is full, so only other programs' files can take its last block.
//! The file's content means nothing and release 0.1 ignores it, so it needs no format level.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use millrace_disk::{Disk, DiskSpace};
use parking_lot::Mutex;

use super::directory_lock::DirectoryLock;

const FILE: &str = "reserve";
const MAX_BYTES: u64 = 4 << 20;
/// Whatever fills the volume may take the space that is released, so it is released in parts.
const RELEASE_BYTES: u64 = MAX_BYTES / 16;
/// The first block is never released. The probes of the volume's latency overwrite it.
const PROBE_BYTES: usize = 4096;

/// All methods block.
#[derive(Debug)]
pub(crate) struct Reserve {
    /// This disk serves no other file. So the reserve stays open, and needs no free descriptor.
    disk: Arc<dyn Disk>,
    path: PathBuf,
    /// The size of the open file, which still holds its space if somebody deletes its name.
    ///
    /// This is `None` until the file is created. The coordinator may yet reject the volume, which must
    /// then stay as it was.
    size_bytes: Mutex<Option<u64>>,
    _lock: DirectoryLock,
}

impl Reserve {
    pub(crate) fn new(disk: Arc<dyn Disk>, data_dir: &Path, lock: DirectoryLock) -> Reserve {
        Reserve { disk, path: data_dir.join(FILE), size_bytes: Mutex::new(None), _lock: lock }
    }

    /// Opens the file, and creates it if it is missing.
    pub(super) fn create(&self) -> io::Result<()> {
        let mut size_bytes = self.size_bytes.lock();
        if size_bytes.is_none() {
            self.disk.create(&self.path)?;
            *size_bytes = Some(self.disk.size_bytes(&self.path)?);
        }
        Ok(())
    }

    pub(super) fn probe(&self) -> io::Result<()> {
        self.create()?;
        self.disk.write(&self.path, 0, &[0; PROBE_BYTES])?;
        if let Some(size_bytes) = &mut *self.size_bytes.lock() {
            *size_bytes = (*size_bytes).max(PROBE_BYTES as u64);
        }
        self.disk.fsync(&self.path).map(drop)
    }

    pub(super) fn size_bytes(&self) -> u64 {
        self.size_bytes.lock().unwrap_or(0)
    }

    /// Releases one part of the reserve. Returns `false` if nothing was left to release.
    pub(super) fn release(&self) -> bool {
        // A write may find no space before the first probe has opened the file.
        _ = self.create();
        let Some(size_bytes) = &mut *self.size_bytes.lock() else { return false };
        let left_bytes = size_bytes.saturating_sub(RELEASE_BYTES).max(PROBE_BYTES as u64);
        if left_bytes >= *size_bytes || self.disk.resize(&self.path, left_bytes).is_err() {
            return false;
        }
        *size_bytes = left_bytes;
        true
    }

    /// Grows the file to its full size, if at least as much space would stay free.
    pub(super) fn replenish(&self, space: DiskSpace) -> io::Result<()> {
        let Some(size_bytes) = &mut *self.size_bytes.lock() else { return Ok(()) };
        let wanted_bytes = (space.total_bytes / 64).min(MAX_BYTES);
        let missing_bytes = wanted_bytes.saturating_sub(*size_bytes);
        if missing_bytes == 0 || space.free_bytes < missing_bytes + wanted_bytes {
            return Ok(());
        }
        let allocated = self.disk.allocate(&self.path, *size_bytes, missing_bytes);
        *size_bytes = match allocated {
            Ok(()) => wanted_bytes,
            // An allocation that fails may have taken part of the space.
            Err(_) => self.disk.size_bytes(&self.path).unwrap_or(*size_bytes),
        };
        allocated
    }
}

#[cfg(test)]
mod tests {
    use millrace_disk::FileDisk;

    use super::*;

    #[test]
    fn the_reserve_is_released_in_parts_and_returns_only_when_there_is_space() {
        let directory = tempfile::tempdir().unwrap();
        let reserve = Reserve::new(Arc::new(FileDisk::new(1)), directory.path(), None);
        let with_free = |free_bytes| DiskSpace { total_bytes: 1 << 40, free_bytes };
        reserve.create().unwrap();
        reserve.replenish(with_free(1 << 39)).unwrap();
        assert_eq!(reserve.size_bytes(), MAX_BYTES);
        assert_eq!((0..100).take_while(|_| reserve.release()).count(), 16);
        reserve.replenish(with_free(MAX_BYTES)).unwrap();
        assert_eq!(reserve.size_bytes(), PROBE_BYTES as u64);
        let file = std::fs::metadata(directory.path().join(FILE)).unwrap();
        assert_eq!(file.len(), PROBE_BYTES as u64);
    }

    #[test]
    fn a_reserve_is_released_before_its_first_probe_and_after_its_name_is_deleted() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join(FILE);
        std::fs::write(&path, vec![0; MAX_BYTES as usize]).unwrap();
        let reserve = Reserve::new(Arc::new(FileDisk::new(1)), directory.path(), None);
        assert!(reserve.release());
        std::fs::remove_file(path).unwrap();
        assert!(reserve.release());
        assert_eq!(reserve.size_bytes(), MAX_BYTES - 2 * RELEASE_BYTES);
    }
}
