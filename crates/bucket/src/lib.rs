//! The [`Bucket`] trait, through which brokers and coordinators reach object storage.
//!
//! Production implements the trait in `millrace_object_store`, and the simulator on top of
//! [`MemoryBucket`]. Callers use a [`BucketClient`], which adds timeouts and counts the requests.

mod client;
mod memory;

use std::fmt::Debug;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
pub use client::{BucketClient, BucketMetrics};
use futures::future::BoxFuture;
use futures::stream::BoxStream;
pub use memory::MemoryBucket;
use millrace_metadata::object_storage::{BucketLocation, ObjectStorageProblem, ProblemReason};

pub type BucketResult<T> = Result<T, BucketError>;

/// The objects below one URL. Keys are relative to that URL, and their parts are separated by `/`.
///
/// Reads and listings show every write that has completed. A write that fails, for whatever reason,
/// may have taken effect, or may still do so.
pub trait Bucket: Debug + Send + Sync + 'static {
    /// Reads a whole object, or a range of it that is not empty. A range that extends beyond the
    /// object's end returns fewer bytes, or [`BucketError::NotFound`] if it has none.
    fn get<'a>(
        &'a self,
        key: &'a str,
        range: Option<Range<u64>>,
    ) -> BoxFuture<'a, BucketResult<Object>>;

    /// Atomically and durably stores the concatenation of `parts`, and returns the new version.
    fn put<'a>(
        &'a self,
        key: &'a str,
        parts: Vec<Bytes>,
        condition: Condition,
    ) -> BoxFuture<'a, BucketResult<Version>>;

    /// Deletes objects. Those that do not exist count as deleted.
    fn delete(&self, keys: Vec<String>) -> BoxFuture<'_, BucketResult<()>>;

    /// Lists the keys of all objects at any depth below `directory`, in no particular order.
    fn list<'a>(&'a self, directory: &'a str) -> BoxStream<'a, BucketResult<String>>;

    /// Lists the names of the directories that are directly below `directory`.
    fn list_directories<'a>(
        &'a self,
        directory: &'a str,
    ) -> BoxFuture<'a, BucketResult<Vec<String>>>;
}

/// Opens buckets with a process's own credentials.
pub trait BucketConnector: Debug + Send + Sync + 'static {
    /// This does no I/O. A wrong location and missing credentials are errors of each request, so that
    /// the bucket starts to work once they are corrected.
    fn connect(&self, location: &BucketLocation) -> Arc<dyn Bucket>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Object {
    pub bytes: Bytes,
    pub version: Version,
}

/// Identifies the contents of an object at one time. Stores use one of the two fields, or both.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Version {
    pub e_tag: Option<String>,
    pub version: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    /// The key has a random part, so no other writer uses it.
    None,
    Absent,
    /// The object exists, and has this version.
    Unchanged(Version),
}

impl Condition {
    /// Returns the condition for replacing an object that was last seen at this version, or missing.
    pub fn replacing(version: Option<Version>) -> Condition {
        version.map_or(Condition::Absent, Condition::Unchanged)
    }
}

/// The texts reach logs and status conditions, so they never hold a credential. They also leave out
/// request ids and durations, so that one cause always gives one text.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BucketError {
    /// The bucket exists, and the object does not.
    #[error("the object does not exist")]
    NotFound,
    #[error("another write has changed the object")]
    ConditionFailed,
    /// The credentials are missing, wrong or expired, or they lack a permission.
    #[error("access is denied: {0}")]
    AccessDenied(String),
    /// The bucket does not exist, or its endpoint, region or certificate is wrong.
    #[error("{0}")]
    Misconfigured(String),
    /// The store is unreachable, throttles, or has failed. A retry may succeed.
    #[error("{0}")]
    Unavailable(String),
}

impl BucketError {
    /// Describes the error for the cluster's status. `action` completes "cannot".
    pub fn to_problem(&self, action: &str) -> ObjectStorageProblem {
        let reason = match self {
            BucketError::AccessDenied(_) => ProblemReason::BucketAccessDenied,
            BucketError::Misconfigured(_) => ProblemReason::BucketMisconfigured,
            BucketError::NotFound => ProblemReason::ObjectDamaged,
            BucketError::ConditionFailed | BucketError::Unavailable(_) => {
                ProblemReason::BucketUnavailable
            }
        };
        ObjectStorageProblem::new(reason, format!("cannot {action}: {self}"))
    }
}
