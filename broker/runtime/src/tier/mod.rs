//! Object storage: uploads, reads of evicted records, this broker's part of each backup round, and
//! the loading of restored partitions. `docs/internals/object-storage.md` describes the protocol.

mod access;
mod backup_writer;
mod cache;
mod error;
mod eviction;
mod inheritance;
mod led_partition;
mod local_reader;
mod manifest_writer;
mod orphans;
mod reader;
mod restore;
mod restored_log;
mod round;
mod search;
mod segment_writer;
mod uploader;
mod worker;

pub(crate) use access::BucketAccess;
pub use error::TierError;
pub(crate) use eviction::Evictor;
pub(crate) use led_partition::LedPartitions;
pub use reader::{RemoteBatches, RemoteCompaction, RemoteLog, RemoteRead, RemoteReader};
pub(crate) use restore::Restorer;
pub(crate) use restored_log::RestoreContext;
pub(crate) use round::BackupRounds;
pub(crate) use uploader::Uploader;
pub(crate) use worker::UploadContext;
