//! The lock that limits a data directory to one process.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use millrace_disk::FileDisk;

use crate::{Error, create_directory_durably};

/// A directory that nobody else can acquire until this value is dropped or the process ends, even
/// by a crash.
#[derive(Debug)]
pub struct LockedDirectory {
    path: PathBuf,
    _lock: File,
}

impl LockedDirectory {
    /// Creates the directory if necessary, and locks the file `lock` in it. This never waits for
    /// the lock.
    pub fn acquire(path: impl AsRef<Path>) -> Result<LockedDirectory, Error> {
        let path = path.as_ref().to_owned();
        create_directory_durably(&FileDisk::new(1), &path)?;
        let lock_path = path.join("lock");
        let lock = File::options().create(true).write(true).truncate(false).open(&lock_path);
        let lock = lock.map_err(Error::io("open", &lock_path))?;
        match lock.try_lock() {
            Ok(()) => Ok(LockedDirectory { path, _lock: lock }),
            Err(TryLockError::WouldBlock) => Err(Error::Locked(path)),
            Err(TryLockError::Error(cause)) => Err(Error::io("lock", &lock_path)(cause)),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }
}
