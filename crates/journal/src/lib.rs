//! The cluster state on a local disk, and the durable file operations that it is built from.
//!
//! The coordinator's file store and every broker's metadata image are each a [`Journal`]. All calls
//! block, so none may run on a runtime thread. This crate makes no decision about the state, and
//! knows nothing about records.

mod checksummed;
mod files;
mod frame;
mod journal;
mod lock;

use std::io;
use std::path::{Path, PathBuf};

pub use checksummed::{read_checksummed, write_checksummed};
pub use files::{create_directory_durably, remove_durably, write_atomically};
pub use journal::Journal;
pub use lock::LockedDirectory;

/// Each error prints as one complete line that includes its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {path:?}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("the data directory {0:?} is locked: another process is using it")]
    Locked(PathBuf),
    #[error("{path:?} is corrupt: {reason}")]
    Corrupt { path: PathBuf, reason: String },
    #[error("this build cannot use {path:?}: {reason}")]
    Unreadable { path: PathBuf, reason: String },
    #[error("{path:?} has format version {found}, and this build reads version {supported}")]
    Version { path: PathBuf, found: u32, supported: u32 },
    #[error("the journal in {0:?} accepts no more writes, because an earlier write failed")]
    Failed(PathBuf),
    #[error("the deltas do not lead from the state in {0:?} to the state given")]
    OutOfOrder(PathBuf),
}

impl Error {
    /// Whether stored data is corrupt or missing, as opposed to temporarily unreachable or written
    /// by a newer release.
    pub fn is_corruption(&self) -> bool {
        /// `EIO`, which the standard library has no kind for.
        const DEVICE_ERROR: i32 = 5;
        match self {
            Error::Corrupt { .. } => true,
            Error::Io { action: "read", cause, .. } => {
                cause.kind() == io::ErrorKind::NotFound
                    || cause.raw_os_error() == Some(DEVICE_ERROR)
            }
            _ => false,
        }
    }

    pub fn is_out_of_space(&self) -> bool {
        use io::ErrorKind::{QuotaExceeded, StorageFull};
        matches!(self, Error::Io { cause, .. } if matches!(cause.kind(), StorageFull | QuotaExceeded))
    }

    fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Io { action, path: path.to_owned(), cause }
    }

    fn corrupt(path: &Path, reason: impl ToString) -> Error {
        Error::Corrupt { path: path.to_owned(), reason: reason.to_string() }
    }
}

fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::checksum(crc_fast::CrcAlgorithm::Crc32Iscsi, bytes) as u32
}
