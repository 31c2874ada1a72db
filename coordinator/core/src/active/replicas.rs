//! What a registered broker asks about its replicas.

use std::collections::BTreeSet;

use millrace_ids::{BrokerId, PartitionId};
use millrace_metadata::{BrokerStatus, ClusterState, Partition};

use super::fencing::set_status;
use crate::draft::{Draft, is_live};
use crate::{BrokerIdentity, IsrChange, Rejection, Response, lost};

/// KIP-497: a leader's proposals for its in-sync sets.
pub(super) fn propose(
    draft: &mut Draft,
    from: BrokerIdentity,
    proposals: &[IsrChange],
) -> Result<Response, Rejection> {
    status_of(draft, from)?;
    for proposal in proposals {
        let current = draft.partition(proposal.partition).filter(|partition| {
            (partition.leader, partition.leader_epoch, partition.partition_epoch)
                == (Some(from.broker), proposal.leader_epoch, proposal.partition_epoch)
        });
        let Some(partition) = current else { continue };
        let members = acceptable(draft, partition, from.broker, proposal);
        draft.edit(proposal.partition, |edit| {
            // A refusal raises the epoch too, so that a delayed copy cannot be accepted later.
            edit.touch();
            if let Some(members) = members {
                edit.set_in_sync(&members);
            }
        });
    }
    Ok(Response::Done)
}

/// KIP-841: only live brokers join. KIP-903: and only the process that the leader heard from.
fn acceptable(
    state: &ClusterState,
    partition: &Partition,
    leader: BrokerId,
    proposal: &IsrChange,
) -> Option<Vec<BrokerId>> {
    let mut members = Vec::new();
    for &(id, epoch) in &proposal.isr {
        let is_fit = is_live(state, id) && state.broker(id)?.epoch == epoch;
        if !is_fit || partition.assignment(id).is_none() || members.contains(&id) {
            return None;
        }
        members.push(id);
    }
    members.contains(&leader).then_some(members)
}

pub(super) fn fail(
    draft: &mut Draft,
    from: BrokerIdentity,
    partitions: Vec<PartitionId>,
) -> Result<Response, Rejection> {
    status_of(draft, from)?;
    for id in BTreeSet::from_iter(partitions) {
        if draft.partition(id).is_some_and(|p| p.assignment(from.broker).is_some()) {
            draft.edit(id, |edit| {
                // Ends any open proposal to add the replica.
                edit.touch();
                edit.distrust(from.broker);
            });
            // With a leader elsewhere it discards its log.
            if draft.partition(id).is_some_and(|partition| partition.leader.is_some()) {
                draft.edit(id, |edit| edit.forget(from.broker));
            }
        }
    }
    Ok(Response::Done)
}

pub(super) fn begin_shutdown(
    draft: &mut Draft,
    from: BrokerIdentity,
) -> Result<Response, Rejection> {
    if status_of(draft, from)? != BrokerStatus::Stopping {
        set_status(draft, &[from.broker], BrokerStatus::Stopping);
    }
    Ok(Response::Done)
}

pub(super) fn status_of(
    state: &ClusterState,
    member: BrokerIdentity,
) -> Result<BrokerStatus, Rejection> {
    let BrokerIdentity { cluster, broker, epoch } = member;
    match state.broker(broker) {
        _ if state.id() != Some(cluster) => {
            Err(Rejection::Permanent(format!("this is not the coordinator of cluster {cluster}")))
        }
        Some(known) if known.epoch == epoch && state.is_volume_lost(known.volume) => {
            Err(Rejection::Permanent(lost::refusal(broker, known.volume)))
        }
        Some(known) if known.epoch == epoch => Ok(known.status),
        Some(known) if known.epoch > epoch => Err(Rejection::Permanent(format!(
            "broker {broker} has registered again since epoch {epoch}"
        ))),
        // The store is behind, and recovery begins when this broker shows its copy.
        _ => Err(Rejection::Retriable(format!("epoch {epoch} of broker {broker} is unknown"))),
    }
}
