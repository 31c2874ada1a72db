//! The components that the transaction APIs use.

use std::sync::Arc;

use millrace_broker_runtime::coordinator::CoordinatorChannel;
use millrace_broker_runtime::replica::Replicas;
use millrace_broker_runtime::transactions::{MarkerWriter, TransactionRequests};
use millrace_broker_runtime::{BrokerClock, BrokerRuntime, MetadataCache, ProducerIds};

#[derive(Debug)]
pub(crate) struct TransactionHandlers {
    pub(super) clock: Arc<BrokerClock>,
    pub(super) metadata: Arc<MetadataCache>,
    pub(super) coordinator: Arc<CoordinatorChannel>,
    pub(super) replicas: Arc<Replicas>,
    pub(super) producer_ids: Arc<ProducerIds>,
    pub(super) transactions: TransactionRequests,
    pub(super) markers: Arc<MarkerWriter>,
}

impl TransactionHandlers {
    pub(crate) fn new(broker: &BrokerRuntime) -> TransactionHandlers {
        TransactionHandlers {
            clock: broker.foundation.clock.clone(),
            metadata: broker.foundation.metadata.clone(),
            coordinator: broker.foundation.coordinator.clone(),
            replicas: broker.foundation.replicas.clone(),
            producer_ids: broker.foundation.producer_ids.clone(),
            transactions: broker.coordinators.transactions.clone(),
            markers: broker.coordinators.markers.clone(),
        }
    }
}
