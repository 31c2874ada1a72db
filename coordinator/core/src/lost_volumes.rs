//! Volumes that an administrator has declared lost.

use std::collections::BTreeSet;

use millrace_ids::{BrokerId, VolumeId};
use millrace_metadata::{BrokerRegistration, BrokerStatus, Change, ClusterSpec, ClusterState};

use crate::draft::Draft;

/// Marks the volumes as permanently lost, and removes their replicas from every election.
pub(crate) fn declare_lost(draft: &mut Draft, volumes: &BTreeSet<VolumeId>) {
    let lost_volumes = &draft.spec().lost_volumes | volumes;
    if lost_volumes != draft.spec().lost_volumes {
        draft.apply(Change::SetSpec(ClusterSpec { lost_volumes, ..draft.spec().clone() }));
    }
    // This includes volumes that were declared lost earlier: a diverged history may still use them.
    let brokers = draft.brokers().filter(|broker| draft.is_volume_lost(broker.volume));
    let brokers: Vec<_> = brokers.cloned().collect();
    let ids: Vec<_> = brokers.iter().map(|broker| broker.id).collect();
    for broker in brokers {
        tracing::warn!(broker = %broker.id, volume = %broker.volume, "a volume is declared lost");
        draft.apply(Change::SetBroker(BrokerRegistration { status: BrokerStatus::Dead, ..broker }));
    }
    draft.edit_partitions_relying_on(&ids, |edit| {
        for &id in &ids {
            edit.remove_candidate(id);
        }
    });
}

/// Returns whether the broker's volume is lost, and the broker has not registered on another.
pub(crate) fn has_lost_volume(state: &ClusterState, broker: BrokerId) -> bool {
    state.broker(broker).is_some_and(|broker| state.is_volume_lost(broker.volume))
}

pub(crate) fn lost_volume_message(broker: BrokerId, volume: VolumeId) -> String {
    format!("the volume {volume} was declared lost: start broker {broker} on an empty one")
}
