//! The errors that keep a broker from starting, or that stop it.

use std::io;
use std::path::PathBuf;

use millrace_disk::DiskFault;
use millrace_ids::BrokerId;
use millrace_log::LogError;
use millrace_metadata::DecodeError;

/// Each error prints as one whole line, with its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Journal(#[from] millrace_journal::Error),
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
    #[error("the data directory {path:?} belongs to broker {owner}, not to broker {id}")]
    OtherBroker { path: PathBuf, owner: BrokerId, id: BrokerId },
    #[error("the data directory {path:?} is corrupt: {reason}")]
    Corrupt { path: PathBuf, reason: String },
    #[error("this broker cannot read the cluster state, and may need a newer release: {0}")]
    UnreadableMetadata(DecodeError),
    #[error("{0}: run the newer release that wrote it")]
    NewerFormat(String),
    #[error("the coordinator rejected this broker: {0}")]
    Rejected(String),
    #[error("another process has registered as broker {0}")]
    Superseded(BrokerId),
    #[error("the logs could not be flushed, so the next start will recover them: {0}")]
    Unflushed(LogError),
}

impl Error {
    pub fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Io { action: action.into(), cause }
    }

    pub(crate) fn is_volume_full(&self) -> bool {
        match self {
            Error::Io { cause, .. } | Error::Journal(millrace_journal::Error::Io { cause, .. }) => {
                DiskFault::classify(cause) == Some(DiskFault::Full)
            }
            _ => false,
        }
    }
}
