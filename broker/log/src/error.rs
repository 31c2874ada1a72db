//! What can go wrong, sorted by what the caller should do about it.

use std::io;
use std::path::{Path, PathBuf};

use millrace_disk::DiskFault;
use millrace_ids::Offset;

/// A failure of the log. See [`LogError::is_fatal`].
#[derive(Debug, thiserror::Error)]
pub enum LogError {
    /// The disk refused a write, as a full one does. The log is as it was, and may be tried again.
    #[error("{0}")]
    Write(FileError),
    /// The process is out of file descriptors. Nothing is harmed, and it may be tried again.
    #[error("{0}")]
    OutOfDescriptors(FileError),
    /// The batches given cannot follow this log. Nothing changed.
    #[error("the batches cannot be appended: {0}")]
    BadBatches(String),
    /// Truncation, retention or compaction overtook the job. Plan it again.
    #[error("the records were removed while they were being read")]
    Stale,
    /// Something that was once stored whole no longer is.
    #[error("{path:?} is damaged: {reason}")]
    Corrupt { path: PathBuf, reason: String },
    /// Some batches cannot be read. The rest of the log stays in use while they are repaired.
    #[error("{path:?} is corrupt at offset {offset}: {reason}")]
    CorruptRange { path: PathBuf, offset: Offset, reason: String },
    /// A later release wrote this file. It is not corrupt, and must be left as it is.
    #[error("{path:?} has a newer format: {reason}")]
    NewerFormat { path: PathBuf, reason: String },
    /// A sync or a read failed, so what the disk holds is unknown.
    #[error("{0}")]
    Io(FileError),
}

impl LogError {
    /// Whether this copy of the partition must stop serving.
    pub fn is_fatal(&self) -> bool {
        matches!(self, LogError::Corrupt { .. } | LogError::Io(_))
    }

    /// The fault behind a failed call to the disk, whether or not it was fatal to the log.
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

/// Why a producer's batch was not appended.
#[derive(Debug, thiserror::Error)]
pub enum AppendError {
    #[error("producer {producer_id} sent sequence number {received} where {expected} is due")]
    OutOfOrderSequence { producer_id: i64, expected: i32, received: i32 },
    #[error("producer {producer_id} sent epoch {received}, but has moved on to {current}")]
    StaleProducerEpoch { producer_id: i64, current: i16, received: i16 },
    #[error("producer {0} has a transaction open, and the batch is not part of it")]
    OutsideTransaction(i64),
    #[error(transparent)]
    Log(#[from] LogError),
}

/// A call to the disk that failed.
#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {path:?}: {source}")]
pub struct FileError {
    pub action: &'static str,
    pub path: PathBuf,
    pub source: io::Error,
}
