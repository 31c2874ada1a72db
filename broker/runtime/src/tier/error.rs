//! The errors of work in the bucket.

use millrace_backup::envelope::FormatError;
use millrace_bucket::BucketError;
use millrace_ids::Offset;
use millrace_log::LogError;
use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason};
use millrace_replica::ReplicaError;

pub(super) const STALL_REMEDY: &str = "Put the partition's objects back, or give up its history with \
                            DeleteRecords up to the earliest local offset";

#[derive(Clone, Debug, thiserror::Error)]
pub enum TierError {
    #[error(transparent)]
    Bucket(#[from] BucketError),
    /// Something is missing from the bucket, or corrupt. The records from `resume_offset` on are
    /// elsewhere, if that is known.
    #[error("{cause}")]
    Damaged { cause: String, resume_offset: Option<Offset> },
    #[error("the object {0:?} cannot be read, because {1}")]
    NewerFormat(String, FormatError),
    /// The manifest says that the records below this offset are deleted.
    #[error("the records below offset {0} are deleted")]
    Deleted(Offset),
    /// The replica's role, its log or the cluster's bucket has changed, or the volume has failed.
    /// The bucket is not at fault.
    #[error("{0}")]
    Interrupted(String),
}

impl TierError {
    pub(super) fn damaged(cause: impl Into<String>) -> TierError {
        TierError::Damaged { cause: cause.into(), resume_offset: None }
    }

    /// Classifies the failure to download an object that must exist.
    pub(super) fn of_download(key: &str, error: BucketError) -> TierError {
        match error {
            BucketError::NotFound => TierError::damaged(format!("the object {key:?} is missing")),
            error => TierError::Bucket(error),
        }
    }

    pub(super) fn of_format(key: &str, error: FormatError) -> TierError {
        match error {
            FormatError::Corrupt => TierError::damaged(format!("the object {key:?} is corrupt")),
            FormatError::NewerVersion(_) => TierError::NewerFormat(key.to_owned(), error),
        }
    }

    /// Notes that the damaged object has no records from `offset` on.
    pub(super) fn ending_at(self, offset: Offset) -> TierError {
        match self {
            TierError::Damaged { cause, .. } => {
                TierError::Damaged { cause, resume_offset: Some(offset) }
            }
            other => other,
        }
    }

    /// Whether the bucket is known to have no intact copy, so that waiting does not help.
    pub(crate) fn is_final(&self) -> bool {
        matches!(self, TierError::Damaged { .. } | TierError::Deleted(_))
    }

    /// Describes the error for the cluster's status, if it belongs there. `action` completes "cannot".
    pub(super) fn to_problem(&self, action: &str) -> Option<ObjectStorageProblem> {
        let reason = match self {
            TierError::Bucket(error) => return Some(error.to_problem(action)),
            TierError::Damaged { .. } => ProblemReason::ObjectDamaged,
            TierError::NewerFormat(..) => ProblemReason::BucketMisconfigured,
            TierError::Deleted(_) | TierError::Interrupted(_) => return None,
        };
        Some(ObjectStorageProblem::new(reason, format!("cannot {action}: {self}")))
    }
}

impl From<ReplicaError> for TierError {
    fn from(error: ReplicaError) -> TierError {
        TierError::Interrupted(error.to_string())
    }
}

impl From<LogError> for TierError {
    fn from(error: LogError) -> TierError {
        TierError::Interrupted(error.to_string())
    }
}
