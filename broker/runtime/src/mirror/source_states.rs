//! Whether each partition that this broker copies agrees with the source, or why it does not.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::PartitionId;
pub(super) use millrace_rpc::proto::inspect_mirror_response::partition::SourceState;
use parking_lot::Mutex;

#[derive(Debug, Default)]
pub(super) struct SourceStates(Mutex<BTreeMap<PartitionId, SourceState>>);

impl SourceStates {
    pub(super) fn get(&self, partition: PartitionId) -> Option<SourceState> {
        self.0.lock().get(&partition).cloned()
    }

    /// A partition that has diverged keeps that state.
    pub(super) fn set(&self, partition: PartitionId, state: SourceState) {
        let mut states = self.0.lock();
        if !matches!(states.get(&partition), Some(SourceState::Diverged(_))) {
            states.insert(partition, state);
        }
    }

    pub(super) fn retain(&self, led: &BTreeSet<PartitionId>) {
        self.0.lock().retain(|partition, _| led.contains(partition));
    }
}
