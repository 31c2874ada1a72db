//! Moves that a Kafka client asks for (KIP-455).

use std::collections::BTreeSet;

use millrace_ids::BrokerId;

use super::new_topics::fault_of_replicas;
use super::topics::owned;
use crate::draft::Draft;
use crate::placement::members;
use crate::{AdminOutcome, AdminResult, Reason, Reassignment};

pub(super) fn reassign_all(draft: &mut Draft, all: Vec<Reassignment>) -> Vec<AdminResult> {
    let members = members(draft).collect();
    all.into_iter().map(|asked| reassign(draft, &members, asked)).collect()
}

fn reassign(draft: &mut Draft, members: &BTreeSet<BrokerId>, asked: Reassignment) -> AdminResult {
    let id = asked.partition;
    let unknown = || Reason::UnknownPartition.because(format!("there is no partition {id}"));
    let (topic, partition) = draft.topic(id.topic).zip(draft.partition(id)).ok_or_else(unknown)?;
    let target = match asked.target {
        None if partition.reassignment.is_none() => {
            return Err(
                Reason::NoReassignmentInProgress.because("the partition is not being moved")
            );
        }
        None if partition.replication_factor() > members.len() => {
            let message = "the cluster has shrunk below the replicas that the partition had";
            return Err(Reason::InvalidAssignment.because(message));
        }
        None => partition.original_replicas(),
        Some(target) => {
            let (from, to) = (partition.target_replication_factor(), target.len());
            if let Some(fault) = fault_of_replicas(members, &target) {
                return Err(Reason::InvalidAssignment.because(format!("the assignment {fault}")));
            } else if !asked.allow_replication_factor_change && from != to {
                let message = format!("the replication factor would change from {from} to {to}");
                return Err(Reason::InvalidReplicationFactor.because(message));
            }
            target
        }
    };
    if let Some(owner) = &topic.owner
        && topic.declared_replication_factor().is_some_and(|declared| declared != target.len())
    {
        return Err(
            owned(topic, owner).and("which declares its replicationFactor: change it there")
        );
    }
    let since = draft.next_sequence();
    draft.edit(id, |edit| {
        edit.move_to(target, since);
        edit.set_pinned(true);
    });
    Ok(AdminOutcome::default())
}
