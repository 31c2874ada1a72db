//! The components that the group APIs use.

use std::sync::Arc;

use millrace_broker_runtime::groups::GroupCoordinators;
use millrace_broker_runtime::transactions::TransactionVerifier;
use millrace_broker_runtime::{BrokerClock, BrokerRuntime, MetadataCache};
use millrace_runtime::Runtime;
use uuid::Uuid;

use crate::metrics::RequestMetrics;

#[derive(Debug)]
pub(crate) struct GroupHandlers {
    pub(super) runtime: Arc<dyn Runtime>,
    pub(super) clock: Arc<BrokerClock>,
    pub(super) metadata: Arc<MetadataCache>,
    pub(super) groups: Arc<GroupCoordinators>,
    pub(super) verifier: Arc<TransactionVerifier>,
    pub(super) metrics: Arc<RequestMetrics>,
}

impl GroupHandlers {
    pub(crate) fn new(broker: &BrokerRuntime, metrics: Arc<RequestMetrics>) -> GroupHandlers {
        GroupHandlers {
            runtime: broker.foundation.supervisor.runtime().clone(),
            clock: broker.foundation.clock.clone(),
            metadata: broker.foundation.metadata.clone(),
            groups: broker.coordinators.groups.clone(),
            verifier: broker.coordinators.verifier.clone(),
            metrics,
        }
    }

    /// Returns the random part of a new member id.
    pub(super) fn member_id_nonce(&self) -> String {
        Uuid::from_u128(self.runtime.random_uuid()).to_string()
    }
}
