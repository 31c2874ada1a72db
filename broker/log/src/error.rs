//! The log's errors, grouped by what the caller should do about them.

use std::io;
use std::path::{Path, PathBuf};

use millrace_disk::DiskFault;
use millrace_ids::Offset;

pub(crate) const FSYNC_ACTION: &str = "fsync";

/// A failure of the log. See [`LogError::is_fatal`].
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    /// The disk rejected a write, for example because it is full. The log is unchanged, and the
    /// caller may retry.
    #[error("{0}")]
    Write(FileError),
    /// The process has run out of file descriptors. The log is unchanged, and the caller may retry.
    #[error("{0}")]
    OutOfDescriptors(FileError),
    /// The batches are invalid, or cannot follow the end of this log. The log is unchanged.
    #[error("the batches cannot be appended: {0}")]
    BadBatches(String),
    /// Truncation, retention or compaction changed the log after the job was planned. The caller
    /// should plan the job again.
    #[error("the records were removed while they were being read")]
    Stale,
    /// A file that was once stored intact is corrupt, and the log cannot repair it.
    #[error("{path:?} is corrupt: {reason}")]
    Corrupt { path: PathBuf, reason: String },
    /// Some batches cannot be read. The rest of the log stays in use while they are repaired.
    #[error("{path:?} is corrupt at offset {offset}: {reason}")]
    CorruptRange { path: PathBuf, offset: Offset, reason: String },
    /// A newer release wrote this file. The file is not corrupt, and must be left unchanged.
    #[error("{path:?} has a newer format: {reason}")]
    NewerFormat { path: PathBuf, reason: String },
    /// An fsync or a read failed, so the contents of the disk are unknown.
    #[error("{0}")]
    Io(FileError),
}

impl LogError {
    /// Whether the replica must stop using this log.
    pub fn is_fatal(&self) -> bool {
        matches!(self, LogError::Corrupt { .. } | LogError::Io(_))
    }

    /// Classifies the failed disk operation, if there was one, whether or not the error is fatal.
    pub fn fault(&self) -> Option<DiskFault> {
        match self {
            LogError::Write(error) | LogError::OutOfDescriptors(error) | LogError::Io(error) => {
                DiskFault::classify(&error.source)
            }
            _ => None,
        }
    }

    pub(crate) fn write(action: &'static str, path: &Path, source: io::Error) -> LogError {
        match LogError::io(action, path, source) {
            LogError::Io(error) => LogError::Write(error),
            other => other,
        }
    }

    pub(crate) fn io(action: &'static str, path: &Path, source: io::Error) -> LogError {
        let error = FileError { action, path: path.to_owned(), source };
        match DiskFault::classify(&error.source) {
            Some(DiskFault::OutOfDescriptors) => LogError::OutOfDescriptors(error),
            _ => LogError::Io(error),
        }
    }

    pub(crate) fn corrupt(path: &Path, reason: impl ToString) -> LogError {
        LogError::Corrupt { path: path.to_owned(), reason: reason.to_string() }
    }
}

/// The reason why a producer's batch was not appended.
#[derive(Debug, thiserror::Error)]
pub enum AppendError {
    #[error("producer {producer_id} sent sequence number {received}, but {expected} was expected")]
    OutOfOrderSequence { producer_id: i64, expected: i32, received: i32 },
    #[error("producer {producer_id} sent epoch {received}, but its current epoch is {current}")]
    StaleProducerEpoch { producer_id: i64, current: i16, received: i16 },
    #[error("producer {0} has an open transaction, but the batch is not transactional")]
    OutsideTransaction(i64),
    #[error(transparent)]
    Log(#[from] LogError),
}

/// A disk operation that failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {path:?}: {source}")]
pub struct FileError {
    /// This is the verb that the message uses for the operation, such as `read`.
    pub action: &'static str,
    pub path: PathBuf,
    pub source: io::Error,
}

impl FileError {
    /// Whether the operation was an fsync. After a failed fsync, the kernel may have dropped data.
    pub fn is_fsync(&self) -> bool {
        self.action == FSYNC_ACTION
    }
}
