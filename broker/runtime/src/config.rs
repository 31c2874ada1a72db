//! What a broker's runtime is given when it starts: its environment and its configuration.

use std::net::SocketAddr;
use std::sync::Arc;

use millrace_bucket::BucketConnector;
use millrace_disk::Disk;
use millrace_ids::BrokerId;
use millrace_kafka_client::Connector;
use millrace_log::SpillFile;
use millrace_metadata::{AdvertisedListener, FormatLevel};
use millrace_rpc::Network;
use millrace_runtime::Runtime;
use millrace_tier::TierLimits;

use crate::memory::MemoryBudgets;
use crate::mirror::MirrorCredentials;

/// The most that all logs together hold beyond their checkpoints, which bounds a recovery after a crash.
pub const MAX_UNCHECKPOINTED_BYTES: u64 = 1 << 30;

/// Everything through which the runtime reaches the world, besides the volume's own small files.
#[derive(Debug)]
pub struct Environment {
    pub runtime: Arc<dyn Runtime>,
    pub network: Arc<dyn Network>,
    /// Mirrors reach their source clusters through this.
    pub source_connector: Arc<dyn Connector>,
    pub buckets: Arc<dyn BucketConnector>,
    pub log_disk: Arc<dyn Disk>,
    /// This serves only the reserve file, which must stay open when file descriptors run out.
    pub reserve_disk: Arc<dyn Disk>,
    /// This holds the producer state that does not fit in memory.
    pub spill_file: Box<dyn SpillFile>,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub id: BrokerId,
    /// Each is a `host:port`. Every address that it resolves to is tried.
    pub coordinators: Vec<String>,
    /// The listeners for Kafka clients.
    pub listeners: Vec<AdvertisedListener>,
    /// The coordinator and the other brokers dial exactly this address.
    pub peer_address: SocketAddr,
    pub rack: Option<String>,
    /// Without this, only mirrors that need no credentials can reach their sources.
    pub mirror_credentials: Option<Arc<dyn MirrorCredentials>>,
    pub memory: MemoryBudgets,
    /// Production uses [`MemoryBudgets::tier_limits`].
    pub tier: TierLimits,
    /// Production uses [`MAX_UNCHECKPOINTED_BYTES`]. The simulator's logs are far smaller.
    pub max_uncheckpointed_bytes: u64,
    /// The newest format level that this broker announces support for.
    pub max_format_level: FormatLevel,
}
