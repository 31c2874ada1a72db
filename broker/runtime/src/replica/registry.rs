//! Looks up the replicas that this broker has open.

use std::sync::Arc;

use indexmap::IndexMap;
use millrace_ids::PartitionId;
use parking_lot::RwLock;

use super::local_replica::LocalReplica;

#[derive(Debug, Default)]
pub struct Replicas(RwLock<IndexMap<PartitionId, Arc<LocalReplica>>>);

impl Replicas {
    pub fn get(&self, partition: PartitionId) -> Option<Arc<LocalReplica>> {
        self.0.read().get(&partition).cloned()
    }

    pub fn all(&self) -> Vec<Arc<LocalReplica>> {
        self.0.read().values().cloned().collect()
    }

    pub(crate) fn insert(&self, replica: Arc<LocalReplica>) {
        self.0.write().insert(replica.id(), replica);
    }

    /// Removes the replicas for which `is_unwanted` holds, and returns them.
    pub(crate) fn remove_if(
        &self,
        is_unwanted: impl Fn(&LocalReplica) -> bool,
    ) -> Vec<Arc<LocalReplica>> {
        let mut replicas = self.0.write();
        replicas
            .extract_if(.., |_, replica| is_unwanted(replica))
            .map(|(_, replica)| replica)
            .collect()
    }
}
