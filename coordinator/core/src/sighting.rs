//! What a broker says of itself when asked.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_cluster::{BrokerId, ClusterId, ClusterState, Incarnation, Position};

/// The answer to an inspection.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub broker: BrokerId,
    pub incarnation: Incarnation,
    pub address: SocketAddr,
    /// Absent on an empty volume, like `copy`.
    pub cluster: Option<ClusterId>,
    pub copy: Option<Position>,
    /// The copy itself, if it was asked for.
    pub snapshot: Option<Arc<ClusterState>>,
    pub coordinator_lost: bool,
    /// Since its last health check.
    pub silence: Duration,
}

/// Whether a volume that names `cluster` is known to belong to some other cluster than `state`'s.
pub(crate) fn is_stranger(state: &ClusterState, cluster: Option<ClusterId>) -> bool {
    state.id().zip(cluster).is_some_and(|(ours, theirs)| ours != theirs)
}
