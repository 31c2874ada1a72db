//! What a broker reports about itself when a coordinator inspects it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerId, ClusterId, Incarnation, VolumeId};
use millrace_metadata::{ClusterState, MetadataPosition};

use crate::queries::predates_restore;

/// A broker's response to an `Inspect` request.
#[derive(Clone, Debug)]
pub struct BrokerInfo {
    pub broker: BrokerId,
    pub incarnation: Incarnation,
    pub address: SocketAddr,
    /// `None` if the broker does not report its volume.
    pub volume: Option<VolumeId>,
    /// `None` if the volume has no metadata image.
    pub cluster: Option<ClusterId>,
    /// `None` if the volume has no metadata image.
    pub image_position: Option<MetadataPosition>,
    /// The metadata image itself, if the request asked for it.
    pub snapshot: Option<Arc<ClusterState>>,
    /// The volume is not empty, but its metadata image was corrupt or missing.
    pub has_lost_image: bool,
    /// The broker has stopped receiving health checks from the active coordinator.
    pub coordinator_lost: bool,
    pub since_last_check: Duration,
}

impl BrokerInfo {
    /// Returns whether the volume belongs to another cluster than `state` or to the time before its
    /// restore, or was declared lost.
    pub(crate) fn has_unusable_volume(&self, state: &ClusterState) -> bool {
        state.id().zip(self.cluster).is_some_and(|(ours, theirs)| ours != theirs)
            || self.volume.is_some_and(|volume| state.is_volume_lost(volume))
            || self.image_position.is_some_and(|image| predates_restore(state, image))
    }
}
