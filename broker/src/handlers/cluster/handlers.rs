//! The components that the cluster APIs use.

use std::sync::Arc;

use millrace_broker_runtime::coordinator::CoordinatorChannel;
use millrace_broker_runtime::replica::Replicas;
use millrace_broker_runtime::storage::{DiskHealth, FreeSpace, Volume};
use millrace_broker_runtime::{BrokerRuntime, MetadataCache};

#[derive(Debug)]
pub(crate) struct ClusterHandlers {
    pub(super) metadata: Arc<MetadataCache>,
    pub(super) coordinator: Arc<CoordinatorChannel>,
    pub(super) replicas: Arc<Replicas>,
    pub(super) volume: Arc<Volume>,
    pub(super) free_space: Arc<FreeSpace>,
    pub(super) disk_health: Arc<DiskHealth>,
}

impl ClusterHandlers {
    pub(crate) fn new(broker: &BrokerRuntime) -> ClusterHandlers {
        let foundation = &broker.foundation;
        ClusterHandlers {
            metadata: foundation.metadata.clone(),
            coordinator: foundation.coordinator.clone(),
            replicas: foundation.replicas.clone(),
            volume: foundation.volume.clone(),
            free_space: foundation.free_space.clone(),
            disk_health: foundation.disk_health.clone(),
        }
    }
}
