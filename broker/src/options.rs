//! What a broker is started with.

use std::net::SocketAddr;
use std::path::PathBuf;

use millrace_ids::BrokerId;
use millrace_metadata::{Address, PLAIN_LISTENER};
use millrace_rpc::Security;

#[derive(Clone, Debug)]
pub struct Options {
    pub id: BrokerId,
    /// Each is a `host:port`. Every address that it resolves to is tried.
    pub coordinators: Vec<String>,
    /// The listeners for Kafka clients. There must be at least one.
    pub listeners: Vec<ListenerOptions>,
    /// The coordinator and the other brokers dial exactly this address.
    pub peer_listen: SocketAddr,
    pub data_dir: PathBuf,
    pub rack: Option<String>,
    /// The memory that this broker may use. `None` takes the limit of the process's container.
    pub memory_limit_bytes: Option<u64>,
    pub metrics_listen: Option<SocketAddr>,
    pub security: Security,
    /// The directory of the files with which mirrors authenticate to their sources.
    pub mirror_credentials: Option<PathBuf>,
    /// The directory that may hold a file with the bucket's credentials.
    pub bucket_credentials: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListenerOptions {
    pub name: String,
    pub listen: SocketAddr,
    pub advertise: Advertise,
    /// The directory that holds `tls.crt` and `tls.key`.
    pub tls: Option<PathBuf>,
    pub authentication: Authentication,
}

/// The address that clients are told to connect to.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Advertise {
    BoundAddress,
    Explicit(Address),
    /// The listener has no address until the cluster's spec declares one.
    FromSpec,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Authentication {
    None,
    /// A listener with TLS also offers PLAIN.
    Scram,
    /// With `only_declared`, a certificate must also be one of its user's in the metadata image.
    MutualTls {
        client_ca: PathBuf,
        only_declared: bool,
    },
}

impl ListenerOptions {
    pub fn plain(listen: SocketAddr, advertise: Advertise) -> ListenerOptions {
        let name = PLAIN_LISTENER.to_owned();
        ListenerOptions { name, listen, advertise, tls: None, authentication: Authentication::None }
    }
}
