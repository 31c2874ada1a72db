//! The components that the topic APIs use.

use std::sync::Arc;

use millrace_broker_runtime::coordinator::CoordinatorChannel;
use millrace_broker_runtime::replica::Replicas;
use millrace_broker_runtime::{BrokerClock, BrokerRuntime, MetadataCache};

use crate::handlers::partition_metadata::PartitionDescriber;

#[derive(Debug)]
pub(crate) struct TopicHandlers {
    pub(super) clock: Arc<BrokerClock>,
    pub(super) metadata: Arc<MetadataCache>,
    pub(super) coordinator: Arc<CoordinatorChannel>,
    pub(super) replicas: Arc<Replicas>,
    pub(super) describer: PartitionDescriber,
}

impl TopicHandlers {
    pub(crate) fn new(broker: &BrokerRuntime) -> TopicHandlers {
        TopicHandlers {
            clock: broker.foundation.clock.clone(),
            metadata: broker.foundation.metadata.clone(),
            coordinator: broker.foundation.coordinator.clone(),
            replicas: broker.foundation.replicas.clone(),
            describer: PartitionDescriber::new(broker),
        }
    }
}
