//! The broker: the Kafka protocol, replication streams and the data volume.
//!
//! This is the tokio layer around the state machines of replicas, groups and transactions.
//! It carries out their effects and decides nothing about who leads. It knows nothing of Kubernetes.

mod api;
mod capacity;
mod certificate_expiry;
mod checkpoints;
mod clock;
mod compaction;
mod control;
mod disk;
mod disk_health;
mod hang_up;
mod hanging_transactions;
mod hosted;
mod hosting;
mod lag;
mod listener;
mod memory;
mod metrics;
mod mirror;
mod node;
mod peers;
mod repair;
mod replication;
mod server;
mod shards;
mod tail;
mod timers;
mod volume;

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

pub use listener::{Advertise, Authentication, ListenerOptions};
pub use memory::memory_limit_bytes;
use millrace_ids::BrokerId;
use millrace_rpc::{BindError, Security, SecurityError};
pub use server::Broker;

#[derive(Clone, Debug)]
pub struct Options {
    pub id: BrokerId,
    /// `host:port`; every address that each resolves to is tried.
    pub coordinators: Vec<String>,
    /// For Kafka clients. At least one.
    pub listeners: Vec<ListenerOptions>,
    /// For the other brokers and the coordinator, which dial exactly this address.
    pub peer_listen: SocketAddr,
    pub data_dir: PathBuf,
    pub rack: Option<String>,
    /// The memory that this broker may use. `None` takes the limit of the process's container.
    pub memory_limit_bytes: Option<u64>,
    pub metrics_listen: Option<SocketAddr>,
    pub security: Security,
    /// The folder of the files with which mirrors authenticate to their sources.
    pub mirror_credentials: Option<PathBuf>,
}

/// Why a broker did not start, or stopped by itself. Each prints as one whole line.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error(transparent)]
    Journal(#[from] millrace_journal::Error),
    #[error("the listener {name:?}: {cause}")]
    Listener { name: String, cause: SecurityError },
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
    #[error("the data folder {path:?} belongs to broker {owner}, not to broker {id}")]
    OtherBroker { path: PathBuf, owner: BrokerId, id: BrokerId },
    #[error("the data folder {path:?} is damaged: {reason}")]
    Corrupt { path: PathBuf, reason: String },
    #[error("this broker cannot read the cluster state, and may need a newer release: {0}")]
    UnreadableState(millrace_metadata::DecodeError),
    #[error("{0}: run the newer release that wrote it")]
    NewerFormat(String),
    #[error("the coordinator refused this broker: {0}")]
    Rejected(String),
    #[error("another process has registered as broker {0}")]
    Superseded(BrokerId),
    #[error("the logs could not be synced, so the next start will recover them: {0}")]
    Unflushed(millrace_log::LogError),
}

impl Error {
    fn io(action: impl Into<String>) -> impl FnOnce(io::Error) -> Error {
        move |cause| Error::Io { action: action.into(), cause }
    }
}
