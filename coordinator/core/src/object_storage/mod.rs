//! The decisions about object storage. The caller does all I/O on the bucket, as one [`BucketJob`] at
//! a time, and passes the results back as [`BucketEvent`]s.

mod attachment;
mod elections;
mod job;
mod monitor;
mod restore_points;
mod restored_state;
mod status;

pub(crate) use elections::BucketRecords;
pub use job::{BucketEvent, BucketGoal, BucketJob, CommittedCatalog, LoadedBackup};
pub(crate) use monitor::{BootstrapSource, BucketMonitor};
pub(crate) use restore_points::report_restored;
pub(crate) use restored_state::restore;
pub use status::ObjectStorageDescription;
