//! The partition reassignments that a Kafka client requests (KIP-455).

use std::collections::BTreeSet;

use millrace_ids::BrokerId;

use super::validation::{replica_list_problem, topic_is_owned};
use crate::draft::Draft;
use crate::queries::members;
use crate::request::{AdminOutcome, AdminResult, Reason, Reassignment};

pub(crate) fn reassign_partitions(
    draft: &mut Draft,
    requests: Vec<Reassignment>,
) -> Vec<AdminResult> {
    let members = members(draft).collect();
    requests.into_iter().map(|request| reassign(draft, &members, request)).collect()
}

fn reassign(draft: &mut Draft, members: &BTreeSet<BrokerId>, request: Reassignment) -> AdminResult {
    let id = request.partition;
    let unknown = || Reason::UnknownPartition.with_message(format!("there is no partition {id}"));
    let (topic, partition) = draft.topic(id.topic).zip(draft.partition(id)).ok_or_else(unknown)?;
    let target = match request.target {
        None if partition.reassignment.is_none() => {
            let message = "the partition is not being moved";
            return Err(Reason::NoReassignmentInProgress.with_message(message));
        }
        None if partition.replication_factor() > members.len() => {
            let message = "the cluster has shrunk below the replicas that the partition had";
            return Err(Reason::InvalidAssignment.with_message(message));
        }
        None => partition.original_replicas(),
        Some(target) => {
            if let Some(problem) = replica_list_problem(members, &target) {
                let message = format!("the assignment {problem}");
                return Err(Reason::InvalidAssignment.with_message(message));
            }
            let current = partition.target_replication_factor();
            if !request.allow_replication_factor_change && target.len() != current {
                let message = format!(
                    "the replication factor would change from {current} to {}",
                    target.len()
                );
                return Err(Reason::InvalidReplicationFactor.with_message(message));
            }
            target
        }
    };
    if let Some(owner) = &topic.owner
        && topic.declared_replication_factor().is_some_and(|declared| declared != target.len())
    {
        let clause = "which declares its replicationFactor: change it there";
        return Err(topic_is_owned(topic, owner).with_clause(clause));
    }
    let sequence = draft.next_sequence();
    draft.edit_partition(id, |edit| {
        edit.reassign(target, sequence);
        edit.set_pinned(true);
    });
    Ok(AdminOutcome::default())
}
