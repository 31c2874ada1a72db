//! The requests that a registered broker makes about itself and its replicas.

use std::collections::BTreeSet;

use millrace_ids::{BrokerId, PartitionId};
use millrace_metadata::{BrokerStatus, ClusterState, Partition};

use crate::draft::Draft;
use crate::fencing::set_broker_status;
use crate::lost_volumes::lost_volume_message;
use crate::queries::is_live;
use crate::request::{BrokerIdentity, IsrChange, Rejection, Response};

/// Applies a leader's ISR changes (AlterPartition, KIP-497). A change for an old epoch is ignored.
pub(crate) fn alter_partition(
    draft: &mut Draft,
    sender: BrokerIdentity,
    changes: &[IsrChange],
) -> Result<Response, Rejection> {
    check_sender(draft, sender)?;
    for change in changes {
        let Some(partition) = draft.partition(change.partition) else { continue };
        if partition.leader != Some(sender.broker)
            || partition.leader_epoch != change.leader_epoch
            || partition.partition_epoch != change.partition_epoch
        {
            continue;
        }
        let isr = validated_isr(draft, partition, sender.broker, change);
        draft.edit_partition(change.partition, |edit| {
            // A rejection increases the epoch too, so that a delayed duplicate cannot be applied.
            edit.bump_partition_epoch();
            if let Some(isr) = isr {
                edit.set_isr(&isr);
            }
        });
    }
    Ok(Response::Done)
}

/// Returns the requested ISR if it is valid. Its members must be live (KIP-841), and must be the
/// very processes that the leader has heard from (KIP-903).
fn validated_isr(
    state: &ClusterState,
    partition: &Partition,
    leader: BrokerId,
    change: &IsrChange,
) -> Option<Vec<BrokerId>> {
    let mut isr = Vec::new();
    for &(id, epoch) in &change.isr {
        let is_current = is_live(state, id) && state.broker(id)?.epoch == epoch;
        if !is_current || partition.assignment(id).is_none() || isr.contains(&id) {
            return None;
        }
        isr.push(id);
    }
    isr.contains(&leader).then_some(isr)
}

/// Handles replicas that are offline with a disk error.
pub(crate) fn report_failed_replicas(
    draft: &mut Draft,
    sender: BrokerIdentity,
    partitions: Vec<PartitionId>,
) -> Result<Response, Rejection> {
    check_sender(draft, sender)?;
    for id in BTreeSet::from_iter(partitions) {
        if draft.partition(id).is_none_or(|partition| partition.assignment(sender.broker).is_none())
        {
            continue;
        }
        draft.edit_partition(id, |edit| {
            // The new epoch invalidates any pending request to add the replica to the ISR.
            edit.bump_partition_epoch();
            edit.mark_unclean(sender.broker);
        });
        // If another replica leads, the failed replica discards its log.
        if draft.partition(id).is_some_and(|partition| partition.leader.is_some()) {
            draft.edit_partition(id, |edit| edit.remove_candidate(sender.broker));
        }
    }
    Ok(Response::Done)
}

/// Begins a controlled shutdown, which moves leadership off the broker.
pub(crate) fn begin_shutdown(
    draft: &mut Draft,
    sender: BrokerIdentity,
) -> Result<Response, Rejection> {
    if check_sender(draft, sender)? != BrokerStatus::Stopping {
        set_broker_status(draft, &[sender.broker], BrokerStatus::Stopping);
    }
    Ok(Response::Done)
}

/// Checks that a request comes from the registered process of a broker, and returns its status.
pub(crate) fn check_sender(
    state: &ClusterState,
    sender: BrokerIdentity,
) -> Result<BrokerStatus, Rejection> {
    let BrokerIdentity { cluster, broker, epoch } = sender;
    if state.id() != Some(cluster) {
        let message = format!("this is not the coordinator of cluster {cluster}");
        return Err(Rejection::Permanent(message));
    }
    match state.broker(broker) {
        Some(registered) if registered.epoch == epoch => {
            if state.is_volume_lost(registered.volume) {
                return Err(Rejection::Permanent(lost_volume_message(broker, registered.volume)));
            }
            Ok(registered.status)
        }
        Some(registered) if registered.epoch > epoch => Err(Rejection::Permanent(format!(
            "broker {broker} has registered again since epoch {epoch}"
        ))),
        // The store is out of date. A recovery begins when this broker shows its metadata image.
        _ => Err(Rejection::Retriable(format!("epoch {epoch} of broker {broker} is unknown"))),
    }
}
