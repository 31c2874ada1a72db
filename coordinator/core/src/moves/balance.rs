//! Evening the brokers out: racks, then the number of replicas, then bytes, then the leaders of
//! each topic, and of all.
//!
//! Each change makes its own measure strictly better and none before it worse, so it comes to rest.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use millrace_ids::BrokerId;

use super::layout::{Layout, Row, Seat};

/// Counts may differ by one, or by this part of the larger.
const COUNT_TOLERANCE: u64 = 20;
/// Bytes may differ by a segment, which retention deletes at once, or by this part of the larger.
const BYTES_TOLERANCE: u64 = 5;
const MIN_GAP_BYTES: u64 = 1 << 30;
/// A trade must close this part of a gap to be worth its copying.
const MIN_GAIN: u64 = 10;
const MAX_TRADE_ATTEMPTS: usize = 64;

pub(super) fn plan(layout: &mut Layout<'_>) {
    separate_racks(layout);
    level(layout, |seat| seat.replicas, |row| &row.brokers, shed_replica);
    trade_bytes(layout);
    spread_leaders_of_topics(layout);
    level(layout, |seat| seat.leaders, |row| &row.brokers[..1], shed_leader);
}

fn separate_racks(layout: &mut Layout<'_>) {
    let racks = || layout.seats.values().map(|seat| seat.rack);
    if racks().min() == racks().max() {
        return;
    }
    for at in 0..layout.rows.len() {
        for rank in (0..layout.rows[at].brokers.len()).rev() {
            let row = &layout.rows[at];
            let from = row.brokers[rank];
            let mates = |it| layout.rack_mates(it, &row.brokers, from);
            let better = destinations(layout, at, from).filter(|&(it, _)| mates(it) < mates(from));
            if mates(from) > 0
                && let Some((to, _)) = better.min_by_key(|&(it, seat)| (mates(it), seat.replicas))
            {
                layout.replace(at, from, to);
            }
        }
    }
}

/// Has the broker with the most `count` shed one of the rows that it `holds`, until none can.
fn level(
    layout: &mut Layout<'_>,
    count: fn(&Seat<'_>) -> u64,
    holds: for<'r> fn(&'r Row<'_>) -> &'r [BrokerId],
    shed: fn(&mut Layout<'_>, usize, BrokerId),
) {
    let mut offers = BTreeMap::<BrokerId, Vec<usize>>::new();
    for (at, row) in layout.rows.iter().enumerate() {
        let holders = holds(row).iter().filter(|it| layout.seats.contains_key(it));
        holders.for_each(|&broker| offers.entry(broker).or_default().push(at));
    }
    let holders = offers.len();
    for (nth, rows) in offers.values_mut().enumerate() {
        interleave(layout, rows, (nth, holders));
    }
    while let Some((&from, rows)) = offers.iter_mut().max_by_key(|(it, _)| count(&layout.seats[it]))
    {
        let least = layout.seats.values().map(count).min().unwrap_or(0);
        if !is_uneven(count(&layout.seats[&from]), least) {
            return;
        }
        match rows.pop() {
            Some(at) if holds(&layout.rows[at]).contains(&from) => shed(layout, at, from),
            Some(_) => {}
            None => _ = offers.remove(&from),
        }
    }
}

/// Into an order that takes from each topic in proportion, wherever one stops. Each of the
/// `holders` starts at another partition, or they would compete for the same destinations.
fn interleave(layout: &Layout<'_>, rows: &mut Vec<usize>, (nth, holders): (usize, usize)) {
    let mut placed = Vec::new();
    for topic in rows.chunk_by_mut(|&a, &b| layout.rows[a].id.topic == layout.rows[b].id.topic) {
        let count = topic.len();
        topic.rotate_left(count * nth / holders);
        placed.extend(
            (0u64..).zip(&*topic).map(|(rank, &at)| (((2 * rank + 1) << 32) / count as u64, at)),
        );
    }
    placed.sort_unstable();
    *rows = placed.into_iter().map(|(_, at)| at).collect();
}

fn shed_replica(layout: &mut Layout<'_>, at: usize, from: BrokerId) {
    let best = destinations(layout, at, from).min_by_key(|(_, seat)| (seat.replicas, seat.bytes));
    if let Some((to, _)) =
        best.filter(|(_, it)| is_uneven(layout.seats[&from].replicas, it.replicas))
    {
        layout.replace(at, from, to);
    }
}

/// Otherwise a broker's share of the leaders might all be of idle topics.
fn spread_leaders_of_topics(layout: &mut Layout<'_>) {
    for at in 0..layout.rows.len() {
        let topic = layout.rows[at].id.topic;
        pass_leadership(layout, at, |from, to| {
            is_uneven(from.leaders_of(topic), to.leaders_of(topic))
        });
    }
}

fn shed_leader(layout: &mut Layout<'_>, at: usize, _: BrokerId) {
    let topic = layout.rows[at].id.topic;
    pass_leadership(layout, at, |from, to| {
        is_uneven(from.leaders, to.leaders) && from.leaders_of(topic) > to.leaders_of(topic)
    });
}

fn pass_leadership(
    layout: &mut Layout<'_>,
    at: usize,
    is_better: impl Fn(&Seat<'_>, &Seat<'_>) -> bool,
) {
    let (row, seats) = (&layout.rows[at], &layout.seats);
    let Some(from) = seats.get(&row.brokers[0]).filter(|_| is_free(row)) else { return };
    let others =
        row.brokers.iter().enumerate().filter_map(|(rank, it)| Some((rank, seats.get(it)?)));
    let better = others.filter(|(_, to)| is_better(from, to));
    if let Some((rank, _)) = better.min_by_key(|(_, to)| (to.leaders_of(row.id.topic), to.leaders))
    {
        let mut brokers = row.brokers.clone();
        brokers.swap(0, rank);
        layout.assign(at, brokers);
    }
}

fn trade_bytes(layout: &mut Layout<'_>) {
    let mut barren = Vec::new();
    for _ in 0..MAX_TRADE_ATTEMPTS {
        let pairs = layout
            .seats
            .iter()
            .flat_map(|full| layout.seats.iter().map(move |empty| (full, empty)));
        let gaps = pairs.filter_map(|((&from, full), (&to, empty))| {
            let gap_bytes = full.bytes.checked_sub(empty.bytes)?;
            let is_wide = gap_bytes > MIN_GAP_BYTES.max(full.bytes / BYTES_TOLERANCE);
            (is_wide && !barren.contains(&(from, to))).then_some((gap_bytes, from, to))
        });
        let Some((gap_bytes, from, to)) = gaps.max() else { return };
        match best_trade(layout, from, to, gap_bytes) {
            Some((given, taken)) => {
                layout.replace(given, from, to);
                taken.into_iter().for_each(|at| layout.replace(at, to, from));
            }
            None => barren.push((from, to)),
        }
    }
}

/// A row for `from` to give, and the one that it takes in return unless it has a replica to spare.
fn best_trade(
    layout: &Layout<'_>,
    from: BrokerId,
    to: BrokerId,
    gap_bytes: u64,
) -> Option<(usize, Option<usize>)> {
    let offers = |from, to| {
        let rows =
            layout.rows.iter().enumerate().filter(move |(_, row)| row.brokers.contains(&from));
        rows.filter(move |(_, row)| may_move(layout, row, from, to))
            .map(|(at, row)| (row.size_bytes, at))
    };
    let has_spare = layout.seats[&from].replicas > layout.seats[&to].replicas;
    let (taken_bytes, taken) = match has_spare {
        true => (0, None),
        false => offers(to, from).min().map(|(size_bytes, at)| (size_bytes, Some(at)))?,
    };
    let gains = offers(from, to).map(|(size_bytes, at)| {
        let left_bytes =
            gap_bytes.abs_diff(size_bytes.saturating_sub(taken_bytes).saturating_mul(2));
        (gap_bytes.saturating_sub(left_bytes), Reverse(size_bytes), at)
    });
    let (gain_bytes, _, given) = gains.max()?;
    (gain_bytes > gap_bytes / MIN_GAIN && gain_bytes > taken_bytes).then_some((given, taken))
}

fn destinations<'l, 'a>(
    layout: &'l Layout<'a>,
    at: usize,
    from: BrokerId,
) -> impl Iterator<Item = (BrokerId, &'l Seat<'a>)> {
    let seats = layout.seats.iter().map(|(&broker, seat)| (broker, seat));
    seats.filter(move |&(to, _)| may_move(layout, &layout.rows[at], from, to))
}

fn may_move(layout: &Layout<'_>, row: &Row<'_>, from: BrokerId, to: BrokerId) -> bool {
    let mates = |it| layout.rack_mates(it, &row.brokers, from);
    is_free(row)
        && !row.brokers.contains(&to)
        && layout.seats[&to].has_room(row)
        && mates(to) <= mates(from)
}

/// Redirecting a move that has begun would waste what it has copied.
fn is_free(row: &Row<'_>) -> bool {
    !row.partition.is_pinned && row.partition.reassignment.is_none()
}

fn is_uneven(more: u64, fewer: u64) -> bool {
    more.saturating_sub(fewer) > (more / COUNT_TOLERANCE).max(1)
}
