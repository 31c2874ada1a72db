//! The cluster state on a local disk, and the small durable-file operations that it is built from.
//!
//! The coordinator's file store and every broker's copy of the state are a [`Journal`]. All calls
//! block, so none belongs on a runtime thread. This crate decides nothing about the state, and
//! knows nothing of records.

mod files;
mod frame;
mod journal;
mod lock;
mod sealed;

use std::io;
use std::path::{Path, PathBuf};

pub use files::{create_directory_durably, remove_durably, write_atomically};
pub use journal::Journal;
pub use lock::LockedDirectory;
pub use sealed::{read_checksummed, write_checksummed};

/// Each prints as one whole line, with its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot {action} {path:?}: {cause}")]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("the data folder {0:?} is locked: another process is using it")]
    Locked(PathBuf),
    #[error("{path:?} is corrupt: {reason}")]
    Corrupt { path: PathBuf, reason: String },
    #[error("this build cannot use {path:?}: {reason}")]
    Unreadable { path: PathBuf, reason: String },
    #[error("{path:?} has format version {found}, and this build reads version {supported}")]
    Version { path: PathBuf, found: u32, supported: u32 },
    #[error("the journal in {0:?} takes no more writes, because an earlier one failed")]
    Failed(PathBuf),
    #[error("the deltas do not lead from the state in {0:?} to the state given")]
    OutOfOrder(PathBuf),
}

impl Error {
    /// Whether what was stored is damaged or gone, rather than out of reach or of a newer release.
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
