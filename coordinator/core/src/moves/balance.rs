//! Plans the moves that balance the brokers.
//!
//! The goals, in order: a partition's replicas are in different racks; the brokers have the same
//! number of replicas; the same number of bytes; the same number of leaders in each topic; and the
//! same number of leaders overall. Each change strictly improves its own goal and worsens no earlier
//! goal, so balancing comes to an end.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use millrace_ids::BrokerId;

use super::layout::{BrokerLoad, Layout, PartitionPlan};

/// Two counts may differ by one, or by the larger count divided by this.
const COUNT_TOLERANCE_DIVISOR: u64 = 20;
/// Two brokers' bytes may differ by [`MIN_GAP_BYTES`], or by the larger size divided by this.
const BYTES_TOLERANCE_DIVISOR: u64 = 5;
/// The size of a segment, which retention deletes all at once.
const MIN_GAP_BYTES: u64 = 1 << 30;
/// A swap is worth its copying only if it narrows a gap by more than the gap divided by this.
const MIN_GAIN_DIVISOR: u64 = 10;
const MAX_SWAP_ATTEMPTS: usize = 64;

pub(super) fn plan(layout: &mut Layout<'_>) {
    separate_racks(layout);
    balance_count(layout, |load| load.replicas, |plan| &plan.replicas, give_up_replica);
    balance_bytes(layout);
    balance_leaders_of_each_topic(layout);
    balance_count(layout, |load| load.leaders, |plan| &plan.replicas[..1], give_up_leadership);
}

fn separate_racks(layout: &mut Layout<'_>) {
    let racks = || layout.brokers.values().map(|load| load.rack);
    if racks().min() == racks().max() {
        return;
    }
    for index in 0..layout.partitions.len() {
        for rank in (0..layout.partitions[index].replicas.len()).rev() {
            let replicas = &layout.partitions[index].replicas;
            let from = replicas[rank];
            let in_rack = |broker| layout.count_in_rack(broker, replicas, from);
            if in_rack(from) == 0 {
                continue;
            }
            let best = destinations(layout, index, from)
                .filter(|&(to, _)| in_rack(to) < in_rack(from))
                .min_by_key(|&(to, load)| (in_rack(to), load.replicas));
            if let Some((to, _)) = best {
                layout.move_replica(index, from, to);
            }
        }
    }
}

/// Balances one count. The broker with the highest `count` tries to `give_up` one of the partitions
/// that count towards it, until the counts are even or no broker can give anything up.
fn balance_count(
    layout: &mut Layout<'_>,
    count: fn(&BrokerLoad<'_>) -> u64,
    counted_brokers: for<'r> fn(&'r PartitionPlan<'_>) -> &'r [BrokerId],
    give_up: fn(&mut Layout<'_>, usize, BrokerId),
) {
    let mut candidates = BTreeMap::<BrokerId, Vec<usize>>::new();
    for (index, plan) in layout.partitions.iter().enumerate() {
        for &broker in counted_brokers(plan) {
            if layout.brokers.contains_key(&broker) {
                candidates.entry(broker).or_default().push(index);
            }
        }
    }
    let broker_count = candidates.len();
    for (broker_rank, indexes) in candidates.values_mut().enumerate() {
        interleave_topics(layout, indexes, broker_rank, broker_count);
    }
    while let Some((&from, indexes)) =
        candidates.iter_mut().max_by_key(|(broker, _)| count(&layout.brokers[broker]))
    {
        let lowest = layout.brokers.values().map(count).min().unwrap_or(0);
        if !is_uneven(count(&layout.brokers[&from]), lowest) {
            return;
        }
        let Some(index) = indexes.pop() else {
            candidates.remove(&from);
            continue;
        };
        if counted_brokers(&layout.partitions[index]).contains(&from) {
            give_up(layout, index, from);
        }
    }
}

/// Orders one broker's partitions so that any prefix takes from each topic in proportion. Each
/// broker starts at another partition, or else they would compete for the same destinations.
fn interleave_topics(
    layout: &Layout<'_>,
    indexes: &mut Vec<usize>,
    broker_rank: usize,
    broker_count: usize,
) {
    let topic_of = |index: usize| layout.partitions[index].id.topic;
    let mut positioned = Vec::new();
    for topic in indexes.chunk_by_mut(|&first, &second| topic_of(first) == topic_of(second)) {
        let count = topic.len();
        topic.rotate_left(count * broker_rank / broker_count);
        // A topic's partitions get evenly spaced positions, as fixed-point fractions of one range.
        for (rank, &index) in (0u64..).zip(&*topic) {
            positioned.push((((2 * rank + 1) << 32) / count as u64, index));
        }
    }
    positioned.sort_unstable();
    *indexes = positioned.into_iter().map(|(_, index)| index).collect();
}

fn give_up_replica(layout: &mut Layout<'_>, index: usize, from: BrokerId) {
    let best =
        destinations(layout, index, from).min_by_key(|(_, load)| (load.replicas, load.bytes));
    if let Some((to, load)) = best
        && is_uneven(layout.brokers[&from].replicas, load.replicas)
    {
        layout.move_replica(index, from, to);
    }
}

/// Without this step, all of a broker's leaders might belong to idle topics.
fn balance_leaders_of_each_topic(layout: &mut Layout<'_>) {
    for index in 0..layout.partitions.len() {
        let topic = layout.partitions[index].id.topic;
        change_preferred_leader(layout, index, |from, to| {
            is_uneven(from.leaders_of(topic), to.leaders_of(topic))
        });
    }
}

fn give_up_leadership(layout: &mut Layout<'_>, index: usize, _: BrokerId) {
    let topic = layout.partitions[index].id.topic;
    change_preferred_leader(layout, index, |from, to| {
        is_uneven(from.leaders, to.leaders) && from.leaders_of(topic) > to.leaders_of(topic)
    });
}

/// Makes another replica the preferred leader, if `is_improvement` holds for its broker.
fn change_preferred_leader(
    layout: &mut Layout<'_>,
    index: usize,
    is_improvement: impl Fn(&BrokerLoad<'_>, &BrokerLoad<'_>) -> bool,
) {
    let plan = &layout.partitions[index];
    if !is_movable(plan) {
        return;
    }
    let Some(from) = layout.brokers.get(&plan.replicas[0]) else { return };
    let best = (plan.replicas.iter().enumerate())
        .filter_map(|(rank, broker)| Some((rank, layout.brokers.get(broker)?)))
        .filter(|(_, to)| is_improvement(from, to))
        .min_by_key(|(_, to)| (to.leaders_of(plan.id.topic), to.leaders));
    if let Some((rank, _)) = best {
        let mut replicas = plan.replicas.clone();
        replicas.swap(0, rank);
        layout.assign(index, replicas);
    }
}

/// Narrows the widest gaps in bytes, by swapping a large replica for a small one.
fn balance_bytes(layout: &mut Layout<'_>) {
    let mut exhausted_pairs = Vec::new();
    for _ in 0..MAX_SWAP_ATTEMPTS {
        let brokers = &layout.brokers;
        let pairs = brokers.iter().flat_map(|from| brokers.iter().map(move |to| (from, to)));
        let gaps = pairs.filter_map(|((&from, fuller), (&to, emptier))| {
            let gap_bytes = fuller.bytes.checked_sub(emptier.bytes)?;
            let is_wide = gap_bytes > MIN_GAP_BYTES.max(fuller.bytes / BYTES_TOLERANCE_DIVISOR);
            (is_wide && !exhausted_pairs.contains(&(from, to))).then_some((gap_bytes, from, to))
        });
        let Some((gap_bytes, from, to)) = gaps.max() else { return };
        let Some((given, taken)) = best_swap(layout, from, to, gap_bytes) else {
            exhausted_pairs.push((from, to));
            continue;
        };
        layout.move_replica(given, from, to);
        if let Some(taken) = taken {
            layout.move_replica(taken, to, from);
        }
    }
}

/// Returns the partition that `from` gives to `to`, and the partition that it takes in return. It
/// takes none if it has more replicas than `to`.
fn best_swap(
    layout: &Layout<'_>,
    from: BrokerId,
    to: BrokerId,
    gap_bytes: u64,
) -> Option<(usize, Option<usize>)> {
    let movable = |from, to| {
        (layout.partitions.iter().enumerate())
            .filter(move |(_, plan)| {
                plan.replicas.contains(&from) && may_move(layout, plan, from, to)
            })
            .map(|(index, plan)| (plan.size_bytes, index))
    };
    let (taken_bytes, taken) = if layout.brokers[&from].replicas > layout.brokers[&to].replicas {
        (0, None)
    } else {
        let (size_bytes, index) = movable(to, from).min()?;
        (size_bytes, Some(index))
    };
    let gains = movable(from, to).map(|(size_bytes, index)| {
        let net_bytes = size_bytes.saturating_sub(taken_bytes);
        let new_gap_bytes = gap_bytes.abs_diff(net_bytes.saturating_mul(2));
        (gap_bytes.saturating_sub(new_gap_bytes), Reverse(size_bytes), index)
    });
    let (gain_bytes, _, given) = gains.max()?;
    let is_worthwhile = gain_bytes > gap_bytes / MIN_GAIN_DIVISOR && gain_bytes > taken_bytes;
    is_worthwhile.then_some((given, taken))
}

/// Returns the brokers to which a partition's replica on `from` may move.
fn destinations<'l, 'a>(
    layout: &'l Layout<'a>,
    index: usize,
    from: BrokerId,
) -> impl Iterator<Item = (BrokerId, &'l BrokerLoad<'a>)> {
    let brokers = layout.brokers.iter().map(|(&broker, load)| (broker, load));
    brokers.filter(move |&(to, _)| may_move(layout, &layout.partitions[index], from, to))
}

fn may_move(layout: &Layout<'_>, plan: &PartitionPlan<'_>, from: BrokerId, to: BrokerId) -> bool {
    let in_rack = |broker| layout.count_in_rack(broker, &plan.replicas, from);
    is_movable(plan)
        && !plan.replicas.contains(&to)
        && layout.brokers[&to].has_space(plan)
        && in_rack(to) <= in_rack(from)
}

/// A move that has begun is not redirected, because that would waste what it has copied.
fn is_movable(plan: &PartitionPlan<'_>) -> bool {
    !plan.current.is_pinned && plan.current.reassignment.is_none()
}

fn is_uneven(higher: u64, lower: u64) -> bool {
    higher.saturating_sub(lower) > (higher / COUNT_TOLERANCE_DIVISOR).max(1)
}
