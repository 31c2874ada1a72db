//! The components that the config APIs use.

use std::sync::Arc;

use millrace_broker_runtime::coordinator::CoordinatorChannel;
use millrace_broker_runtime::{BrokerRuntime, MetadataCache};

#[derive(Debug)]
pub(crate) struct ConfigHandlers {
    pub(super) metadata: Arc<MetadataCache>,
    pub(super) coordinator: Arc<CoordinatorChannel>,
}

impl ConfigHandlers {
    pub(crate) fn new(broker: &BrokerRuntime) -> ConfigHandlers {
        ConfigHandlers {
            metadata: broker.foundation.metadata.clone(),
            coordinator: broker.foundation.coordinator.clone(),
        }
    }
}
