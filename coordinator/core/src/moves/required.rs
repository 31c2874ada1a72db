//! Plans the moves that give each partition its replication factor, on brokers that are not being
//! scaled away.

use std::collections::BTreeSet;

use millrace_ids::BrokerId;
use millrace_metadata::ClusterState;

use super::layout::{Layout, PartitionPlan};
use crate::placement::desired_replication_factor;
use crate::queries::{members, partitions};

/// Counts the partitions that need such a move, and have not begun it.
pub(super) fn count(state: &ClusterState) -> usize {
    let broker_count = state.spec().broker_count;
    let members: BTreeSet<_> = members(state).collect();
    let misplaced = partitions(state).filter(|(topic, _, partition)| {
        // During a reassignment, the target replicas come first.
        let factor = partition.target_replication_factor();
        factor != desired_replication_factor(broker_count, topic, partition)
            || !partition.brokers().take(factor).all(|broker| members.contains(&broker))
    });
    misplaced.count()
}

pub(super) fn plan(layout: &mut Layout<'_>) {
    for index in 0..layout.partitions.len() {
        let plan = &layout.partitions[index];
        let is_valid = |replicas: &[BrokerId]| {
            replicas.len() == plan.replication_factor
                && replicas.iter().all(|broker| layout.brokers.contains_key(broker))
        };
        if is_valid(&plan.replicas) {
            continue;
        }
        // Cancelling a move in progress copies nothing, so that is tried first.
        let original = plan.current.original_replicas();
        let replicas =
            if is_valid(&original) { Some(original) } else { fix_replicas(layout, plan) };
        if let Some(replicas) = replicas {
            layout.assign(index, replicas);
            layout.partitions[index].is_required = true;
        }
    }
}

/// Removes surplus replicas, replaces those on leaving brokers, and adds missing ones. Returns
/// `None` while too few brokers have registered.
fn fix_replicas(layout: &Layout<'_>, plan: &PartitionPlan<'_>) -> Option<Vec<BrokerId>> {
    let mut replicas = plan.replicas.clone();
    while replicas.len() > plan.replication_factor {
        let least_useful = (0..replicas.len()).max_by_key(|&rank| {
            let broker = replicas[rank];
            let load = layout.brokers.get(&broker);
            let is_leaving = load.is_none();
            let is_out_of_sync = !plan.current.isr.contains(&broker);
            let in_same_rack = layout.count_in_rack(broker, &replicas, broker);
            (is_leaving, is_out_of_sync, in_same_rack, rank > 0, load.map(|load| load.replicas))
        });
        replicas.remove(least_useful?);
    }
    for rank in 0..plan.replication_factor {
        if replicas.get(rank).is_some_and(|broker| layout.brokers.contains_key(broker)) {
            continue;
        }
        let unused = layout.brokers.iter().filter(|(broker, _)| !replicas.contains(broker));
        let (&best, _) = unused.min_by_key(|&(&broker, load)| {
            let in_same_rack = layout.count_in_rack(broker, &replicas, broker);
            let must_copy = plan.current.assignment(broker).is_none();
            (
                in_same_rack,
                !load.is_live,
                must_copy,
                !load.has_space(plan),
                load.replicas,
                load.bytes,
            )
        })?;
        match replicas.get_mut(rank) {
            Some(leaving) => *leaving = best,
            None => replicas.push(best),
        }
    }
    Some(replicas)
}
