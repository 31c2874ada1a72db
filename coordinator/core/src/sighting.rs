//! What a broker says of itself when asked.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerId, ClusterId, Incarnation, VolumeId};
use millrace_metadata::{ClusterState, MetadataPosition};

/// The answer to an inspection.
#[derive(Clone, Debug)]
pub struct BrokerInfo {
    pub broker: BrokerId,
    pub incarnation: Incarnation,
    pub address: SocketAddr,
    /// Absent if the broker does not say.
    pub volume: Option<VolumeId>,
    /// Absent on an empty volume, like `copy`.
    pub cluster: Option<ClusterId>,
    pub image_position: Option<MetadataPosition>,
    /// The copy itself, if it was asked for.
    pub snapshot: Option<Arc<ClusterState>>,
    /// The volume is not empty, but its copy was corrupt or missing.
    pub has_lost_image: bool,
    pub coordinator_lost: bool,
    /// Since its last health check.
    pub since_last_check: Duration,
}

impl BrokerInfo {
    /// Whether the volume is known to belong to some other cluster than `state`'s, or was given up.
    pub(crate) fn is_stranger(&self, state: &ClusterState) -> bool {
        state.id().zip(self.cluster).is_some_and(|(ours, theirs)| ours != theirs)
            || self.volume.is_some_and(|volume| state.is_volume_lost(volume))
    }
}
