//! Giving each partition its replication factor, on brokers that stay.

use std::collections::BTreeSet;

use millrace_ids::BrokerId;
use millrace_metadata::settings::is_internal_topic;
use millrace_metadata::{ClusterState, Partition, Topic};

use super::layout::{Layout, Row};
use crate::draft::partitions;
use crate::placement::members;

pub(crate) const INTERNAL_FACTOR: u32 = 3;

/// In a cluster of `size` brokers.
pub(crate) fn wanted_factor(size: u32, topic: &Topic, partition: &Partition) -> usize {
    let present = partition.target_replication_factor();
    if is_internal_topic(&topic.name) {
        return present.clamp(size.min(INTERNAL_FACTOR) as usize, size as usize);
    }
    topic.declared_replication_factor().unwrap_or(present)
}

/// The partitions that are not even on their way to that.
pub(super) fn count(state: &ClusterState) -> usize {
    let (size, members) = (state.spec().broker_count, BTreeSet::from_iter(members(state)));
    let unmet = partitions(state).filter(|(topic, _, it)| {
        let factor = it.target_replication_factor();
        factor != wanted_factor(size, topic, it)
            || !it.brokers().take(factor).all(|it| members.contains(&it))
    });
    unmet.count()
}

pub(super) fn plan(layout: &mut Layout<'_>) {
    for at in 0..layout.rows.len() {
        let row = &layout.rows[at];
        let fits = |brokers: &[BrokerId]| {
            brokers.len() == row.factor && brokers.iter().all(|it| layout.seats.contains_key(it))
        };
        if fits(&row.brokers) {
            continue;
        }
        let undone = Some(row.partition.original_replicas()).filter(|origin| fits(origin));
        if let Some(brokers) = undone.or_else(|| mend(layout, row)) {
            layout.assign(at, brokers);
            layout.rows[at].is_required = true;
        }
    }
}

/// `None` while too few brokers have registered.
fn mend(layout: &Layout<'_>, row: &Row<'_>) -> Option<Vec<BrokerId>> {
    let mut brokers = row.brokers.clone();
    while brokers.len() > row.factor {
        let least_missed = (0..brokers.len()).max_by_key(|&rank| {
            let (broker, seat) = (brokers[rank], layout.seats.get(&brokers[rank]));
            let is_behind = !row.partition.isr.contains(&broker);
            let mates = layout.rack_mates(broker, &brokers, broker);
            (seat.is_none(), is_behind, mates, rank > 0, seat.map(|it| it.replicas))
        });
        brokers.remove(least_missed?);
    }
    for rank in 0..row.factor {
        if brokers.get(rank).is_some_and(|it| layout.seats.contains_key(it)) {
            continue;
        }
        let free = layout.seats.iter().filter(|(it, _)| !brokers.contains(it));
        let (&best, _) = free.min_by_key(|&(&it, seat)| {
            let (mates, lacks) =
                (layout.rack_mates(it, &brokers, it), row.partition.assignment(it).is_none());
            (mates, !seat.is_live, lacks, !seat.has_room(row), seat.replicas, seat.bytes)
        })?;
        match brokers.get_mut(rank) {
            Some(leaving) => *leaving = best,
            None => brokers.push(best),
        }
    }
    Some(brokers)
}
