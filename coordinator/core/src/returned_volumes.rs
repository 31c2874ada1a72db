//! Restores the replicas of a broker that comes back on a volume which had been replaced.
//!
//! When a broker registers on another volume, its replicas leave every ISR, ELR and last known ELR,
//! and the cluster state forgets the old volume. If the old volume returns, its own metadata image
//! shows the role that each of its replicas last had. Every election increases the leader epoch, so
//! the epoch shows whether a partition has had another leader since. If it has not, nothing was
//! committed without the replica, and the replica is as good a candidate as it was.

use std::collections::BTreeMap;
use std::sync::Arc;

use millrace_ids::{BrokerEpoch, BrokerId, Incarnation, PartitionId};
use millrace_metadata::{BrokerRegistration, ClusterState, Partition};

use crate::broker_info::BrokerInfo;
use crate::draft::Draft;
use crate::queries::partitions;
use crate::request::RegistrationRequest;

/// The metadata images of returning volumes. Each is fetched before its broker is admitted, because
/// the first push overwrites it.
#[derive(Debug, Default)]
pub(crate) struct ReturnedVolumes {
    /// At most one process for each registered broker, with its image once that has arrived.
    images: BTreeMap<BrokerId, (Incarnation, Option<Arc<ClusterState>>)>,
}

impl ReturnedVolumes {
    /// Returns the image of this process. If it has not arrived, the caller must inspect the broker.
    pub(crate) fn take_image(&mut self, broker: &BrokerRegistration) -> Option<Arc<ClusterState>> {
        if let Some((incarnation, Some(image))) = self.images.remove(&broker.id)
            && incarnation == broker.incarnation
        {
            return Some(image);
        }
        self.images.insert(broker.id, (broker.incarnation, None));
        None
    }

    pub(crate) fn handle_broker_info(&mut self, info: &BrokerInfo) {
        if let Some((incarnation, image)) = self.images.get_mut(&info.broker)
            && *incarnation == info.incarnation
            && info.snapshot.is_some()
        {
            image.clone_from(&info.snapshot);
        }
    }
}

/// Returns whether a registering broker's volume may bring back a replica that an offline partition
/// has stopped counting on.
pub(crate) fn may_restore_replicas(state: &ClusterState, request: &RegistrationRequest) -> bool {
    let BrokerRegistration { id, volume, .. } = request.broker;
    let Some(registered) = state.broker(id) else { return false };
    if request.image_position.is_none() {
        return false;
    }
    partitions(state).any(|(_, _, partition)| {
        // An old snapshot has the id of its volume. So if the snapshot came back first, and left the
        // partition with no candidate, the real volume arrives under the registered id.
        let has_no_candidate = partition.elr.is_empty() && partition.last_known_elr.is_empty();
        partition.leader.is_none()
            && partition.assignment(id).is_some()
            && (registered.volume != volume || has_no_candidate)
    })
}

/// Restores the replicas of a broker that has just been admitted on a volume with this `image`.
///
/// After a clean shutdown a replica rejoins the ELR, and is elected with no loss. Otherwise it
/// rejoins the last known ELR, as after any crash. Returns the partitions of the second kind.
pub(crate) fn restore_replicas(
    draft: &mut Draft,
    broker: BrokerId,
    image: &ClusterState,
    clean_shutdown_epoch: Option<BrokerEpoch>,
) -> Vec<PartitionId> {
    let Some((registered, last_process)) = draft.broker(broker).zip(image.broker(broker)) else {
        return Vec::new();
    };
    if last_process.volume != registered.volume || !draft.descends_from(image.position()) {
        return Vec::new();
    }
    let was_clean = clean_shutdown_epoch == Some(last_process.epoch);
    let restorable = partitions(draft).filter_map(|(_, id, current)| {
        Some((id, last_role(broker, image.partition(id)?, current)?))
    });
    let restorable: Vec<_> = restorable.collect();
    if restorable.is_empty() {
        return Vec::new();
    }
    tracing::info!(
        %broker,
        volume = %last_process.volume,
        was_clean,
        restored_replicas = restorable.len(),
        "a broker has returned to a volume that was replaced"
    );
    let mut unverified = Vec::new();
    for (id, role) in restorable {
        let is_log_complete = was_clean && role == Role::HeldAllCommittedRecords;
        draft.edit_partition(id, |edit| edit.restore_candidate(broker, is_log_complete));
        if !is_log_complete {
            unverified.push(id);
        }
    }
    unverified
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    /// The replica was the last leader, or was in the ELR after the last leader had gone.
    HeldAllCommittedRecords,
    LastKnownElr,
}

/// Returns the role of the broker's replica when the partition lost its last leader, if the
/// partition as the volume last saw it, `in_image`, proves that role.
fn last_role(broker: BrokerId, in_image: &Partition, current: &Partition) -> Option<Role> {
    if current.leader.is_some()
        || current.has_forked_history
        || current.is_election_candidate(broker)
        || current.assignment(broker)? != in_image.assignment(broker)?
    {
        return None;
    }
    if let Some(leader) = in_image.leader {
        // A follower's image proves nothing: the leader may have removed it from the ISR later.
        let was_last_leader =
            leader == broker && in_image.leader_epoch.next() == current.leader_epoch;
        return was_last_leader.then_some(Role::HeldAllCommittedRecords);
    }
    if in_image.leader_epoch != current.leader_epoch {
        None
    } else if in_image.elr.contains(&broker) {
        Some(Role::HeldAllCommittedRecords)
    } else if in_image.last_known_elr.contains(&broker) {
        Some(Role::LastKnownElr)
    } else {
        None
    }
}
