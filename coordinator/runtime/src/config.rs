//! The settings of one coordinator process.

use std::net::SocketAddr;
use std::time::Duration;

use millrace_metadata::{ClusterSpec, FormatLevel};

use crate::bucket::BackupLimits;

#[derive(Clone, Debug)]
pub struct Config {
    /// The address at which brokers and other coordinators reach this coordinator.
    pub listen: SocketAddr,
    /// `host:port` names that resolve to every coordinator, including this one. The list is empty
    /// if there is only one coordinator.
    pub peers: Vec<String>,
    /// `host:port` names that resolve to this cluster's brokers, and to no others. The ports are
    /// ignored. A broker that they do not list is dialled only once it has asked to register.
    pub brokers: Vec<String>,
    /// The cluster's spec. With `None`, the operator supplies it.
    pub spec: Option<ClusterSpec>,
    /// How long every process must support a newer format level before the cluster moves to it.
    /// `None` means never, unless the operator supplies a delay.
    pub finalize_after: Option<Duration>,
    pub health_check_interval: Duration,
    /// The newest format level that this process supports. It bootstraps a cluster at this level if
    /// the brokers support it too, and finalizes an upgrade to it.
    pub max_format_level: FormatLevel,
    /// The number of partitions with which an internal topic is created. Production passes
    /// [`INTERNAL_TOPIC_PARTITIONS`](crate::INTERNAL_TOPIC_PARTITIONS), and the simulator fewer.
    pub internal_topic_partitions: i32,
    /// What an administrator has confirmed about object storage. It is empty if nothing.
    pub confirmation: String,
    pub backup: BackupLimits,
}
