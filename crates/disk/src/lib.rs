//! The [`Disk`] trait, through which logs, journals and volumes reach their files, and its two
//! implementations: the machine's file system, and a disk in memory that can fail.

mod content;
mod fault;
mod file;
mod memory;

use std::fmt::Debug;
use std::io;
use std::path::Path;

pub use fault::DiskFault;
pub use file::FileDisk;
pub use memory::{DiskCounts, InjectedFault, MemoryDisk};

/// Files by name. A change is visible at once. It survives a power cut once its file is fsynced or,
/// if it made, renamed or removed a name, once the directory that holds the name is.
pub trait Disk: Debug + Send + Sync {
    /// Makes an empty file, unless there is one of that name already.
    fn create(&self, path: &Path) -> io::Result<()>;

    /// Writes all of `bytes` into an existing file. A failure may leave a part of them written.
    fn write(&self, path: &Path, position: u64, bytes: &[u8]) -> io::Result<()>;

    /// Reads that many bytes, or fails with [`io::ErrorKind::UnexpectedEof`].
    fn read(&self, path: &Path, position: u64, size_bytes: usize) -> io::Result<Vec<u8>>;

    /// Drops the clean cached pages of this range, so that the next read of it reaches the device.
    fn evict(&self, _path: &Path, _position: u64, _size_bytes: u64) {}

    fn size_bytes(&self, path: &Path) -> io::Result<u64>;

    fn resize(&self, path: &Path, size_bytes: u64) -> io::Result<()>;

    fn fsync(&self, path: &Path) -> io::Result<FsyncOutcome>;

    /// Renames a file or a directory within its parent. An existing file at `to` is replaced atomically.
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;

    fn remove(&self, path: &Path) -> io::Result<()>;

    /// Makes a directory and those above it, unless they exist.
    fn create_dir(&self, dir: &Path) -> io::Result<()>;

    fn is_dir(&self, path: &Path) -> bool;

    /// The names in a directory, in order.
    fn list(&self, dir: &Path) -> io::Result<Vec<String>>;

    fn fsync_dir(&self, dir: &Path) -> io::Result<()>;

    /// Removes a directory and all that it holds. A log's directory must be removed this way, so that no
    /// open file outlives it.
    fn remove_dir(&self, dir: &Path) -> io::Result<()>;

    /// Removes a directory only if it is empty.
    fn remove_empty_dir(&self, dir: &Path) -> io::Result<()>;

    /// Returns the size and the free space of the file system that holds `dir`.
    fn space(&self, dir: &Path) -> io::Result<DiskSpace>;

    /// Makes a range of an existing file take up space. The range's content is unspecified.
    fn allocate(&self, path: &Path, position: u64, size_bytes: u64) -> io::Result<()> {
        self.write(path, position, &vec![0; size_bytes as usize])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskSpace {
    pub total_bytes: u64,
    /// The space that an unprivileged process can still use.
    pub free_bytes: u64,
}

/// What a successful fsync guarantees about the writes since the previous fsync.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FsyncOutcome {
    /// They are all on the device.
    Confirmed,
    /// The file was closed for a while, when the kernel may have failed to write it back and then
    /// forgotten the failure. It forgets the cached pages with it, so reading them back tells.
    Unverified,
}
