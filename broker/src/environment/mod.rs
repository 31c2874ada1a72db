//! The real network, disks and limits that the broker's runtime runs on.

mod descriptors;
mod memory_limit;
mod mirror_credentials;
mod spill_file;

use std::path::Path;
use std::sync::Arc;

pub(crate) use descriptors::DescriptorLimits;
pub use memory_limit::memory_limit_bytes;
use millrace_broker_runtime::storage::{OpenedVolume, Volume};
use millrace_broker_runtime::{Environment, Error};
use millrace_disk::FileDisk;
use millrace_ids::{BrokerId, VolumeId};
use millrace_journal::LockedDirectory;
use millrace_kafka_client::TcpConnector;
use millrace_object_store::ObjectStoreConnector;
use millrace_rpc::TcpNetwork;
use millrace_runtime::{TokioRuntime, random_uuid};
pub(crate) use mirror_credentials::CredentialsDirectory;
use spill_file::UnlinkedFile;

use crate::options::Options;

/// The metadata journal may keep this many files open, and so may the volume's other small files.
const MAX_OPEN_VOLUME_FILES: usize = 4;

/// Locks the data directory, and reads the metadata image in it. This blocks.
pub(crate) fn open_volume(data_dir: &Path, broker: BrokerId) -> Result<OpenedVolume, Error> {
    let lock = LockedDirectory::acquire(data_dir)?;
    let disk = || Arc::new(FileDisk::new(MAX_OPEN_VOLUME_FILES));
    Volume::open(disk(), disk(), data_dir, Some(lock), broker, VolumeId(random_uuid()))
}

/// This must be called on the tokio runtime that is to run the broker.
pub(crate) fn of_process(options: &Options, descriptors: DescriptorLimits) -> Environment {
    Environment {
        runtime: TokioRuntime::current(),
        network: Arc::new(TcpNetwork(options.security.clone())),
        buckets: Arc::new(ObjectStoreConnector::new(options.bucket_credentials.clone())),
        source_connector: Arc::new(TcpConnector),
        log_disk: Arc::new(FileDisk::new(descriptors.log_files)),
        reserve_disk: Arc::new(FileDisk::new(1)),
        spill_file: Box::new(UnlinkedFile::in_directory(&options.data_dir)),
    }
}
