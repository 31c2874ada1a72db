//! Volumes that the owner has declared lost.

use std::collections::BTreeSet;

use millrace_ids::{BrokerId, VolumeId};
use millrace_metadata::{BrokerRegistration, BrokerStatus, Change, ClusterSpec, ClusterState};

use crate::draft::Draft;

/// Marks the volumes as lost for good, and stops counting on their replicas.
pub(crate) fn give_up(draft: &mut Draft, volumes: &BTreeSet<VolumeId>) {
    let lost_volumes = &draft.spec().lost_volumes | volumes;
    if lost_volumes != draft.spec().lost_volumes {
        draft.change(Change::SetSpec(ClusterSpec { lost_volumes, ..draft.spec().clone() }));
    }
    // Those lost before as well: another line of history may have gone on trusting them.
    let brokers: Vec<_> =
        draft.brokers().filter(|it| draft.is_volume_lost(it.volume)).cloned().collect();
    let ids: Vec<_> = brokers.iter().map(|broker| broker.id).collect();
    for broker in brokers {
        tracing::warn!(broker = %broker.id, volume = %broker.volume, "a volume is declared lost");
        draft
            .change(Change::SetBroker(BrokerRegistration { status: BrokerStatus::Dead, ..broker }));
    }
    draft.edit_involving(&ids, |edit| ids.iter().for_each(|&id| edit.forget(id)));
}

/// Whether the broker's volume is lost, and it has not been given another.
pub(crate) fn has_lost_volume(state: &ClusterState, broker: BrokerId) -> bool {
    state.broker(broker).is_some_and(|broker| state.is_volume_lost(broker.volume))
}

pub(crate) fn refusal(broker: BrokerId, volume: VolumeId) -> String {
    format!("the volume {volume} was declared lost: start broker {broker} on an empty one")
}
