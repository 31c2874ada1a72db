//! Choosing the brokers of new partitions.
//!
//! In order of importance: a partition's replicas are in different racks; they are live; their
//! disks are healthy; each broker leads and holds an even share of the topic, and then of the
//! cluster. The second replica takes over when the first dies, so each leader's second choices are
//! spread over all the others.

use std::collections::BTreeMap;

use millrace_ids::BrokerId;
use millrace_metadata::{ClusterSpec, ClusterState};

use crate::draft::{Draft, is_live, partitions};

/// The brokers that take new replicas: the declared number of them, lowest ids first.
pub(crate) fn members(state: &ClusterState) -> impl Iterator<Item = BrokerId> {
    let ClusterSpec { broker_count: size, has_ordinals, .. } = *state.spec();
    let ids = state.brokers().map(|broker| broker.id).take(size as usize);
    ids.filter(move |id| !has_ordinals || id.0.unsigned_abs() < size)
}

#[derive(Debug)]
pub(crate) struct Placer {
    seats: Vec<Seat>,
    /// Of the whole cluster.
    load: Load,
    /// In the cluster, those placed here included.
    pub(crate) partitions: usize,
}

#[derive(Debug)]
struct Seat {
    broker: BrokerId,
    rack: Option<String>,
    is_live: bool,
    is_avoided: bool,
}

#[derive(Debug, Default)]
struct Load {
    leaders: Tally<BrokerId>,
    replicas: Tally<BrokerId>,
    /// By first and second replica.
    seconds: Tally<(BrokerId, BrokerId)>,
}

#[derive(Debug, Default)]
struct Tally<K>(BTreeMap<K, usize>);

impl Placer {
    pub(crate) fn new(state: &Draft) -> Placer {
        let seat = |broker| Seat {
            broker,
            rack: state.rack(broker).map(str::to_owned),
            is_live: is_live(state, broker),
            is_avoided: state.avoids(broker),
        };
        let seats = members(state).map(seat).collect();
        let mut placer = Placer { seats, load: Load::default(), partitions: 0 };
        for (_, _, partition) in partitions(state) {
            placer.count(partition.brokers());
        }
        placer
    }

    pub(crate) fn brokers(&self) -> usize {
        self.seats.len()
    }

    pub(crate) fn has_live_broker(&self) -> bool {
        self.seats.iter().any(|seat| seat.is_live)
    }

    /// Counts a partition that was placed by other means.
    pub(crate) fn count(&mut self, replicas: impl Iterator<Item = BrokerId>) {
        self.partitions += 1;
        self.load.add_all(replicas);
    }

    /// The replicas of `count` more partitions of a topic that has the `existing` ones.
    ///
    /// There must be `factor` brokers, and one of them live.
    pub(crate) fn place(
        &mut self,
        existing: impl Iterator<Item = impl Iterator<Item = BrokerId>>,
        count: usize,
        factor: usize,
    ) -> Vec<Vec<BrokerId>> {
        let mut topic = Load::default();
        existing.for_each(|replicas| topic.add_all(replicas));
        let mut placed: Vec<Vec<&Seat>> = vec![Vec::new(); count];
        // Rank by rank, so that the last and freest choices even out what the first ones forced.
        for _ in 0..factor {
            for chosen in &mut placed {
                let seat = next_seat(&self.seats, chosen, &topic, &self.load);
                let seat = seat.expect("the caller checked that there are enough brokers");
                for load in [&mut topic, &mut self.load] {
                    load.add(chosen.len(), chosen.first().unwrap_or(&seat).broker, seat.broker);
                }
                chosen.push(seat);
            }
        }
        self.partitions += count;
        placed.iter().map(|chosen| chosen.iter().map(|seat| seat.broker).collect()).collect()
    }
}

fn next_seat<'a>(
    seats: &'a [Seat],
    chosen: &[&Seat],
    topic: &Load,
    cluster: &Load,
) -> Option<&'a Seat> {
    let held = |b| (topic.replicas.get(b), cluster.replicas.get(b));
    let Some(leader) = chosen.first().map(|seat| seat.broker) else {
        let led = |b| (topic.leaders.get(b), cluster.leaders.get(b));
        let live = seats.iter().filter(|seat| seat.is_live);
        return live.min_by_key(|seat| (seat.is_avoided, led(seat.broker), held(seat.broker)));
    };
    let free = seats.iter().filter(|seat| chosen.iter().all(|taken| taken.broker != seat.broker));
    free.min_by_key(|seat| {
        let in_rack = chosen.iter().filter(|taken| taken.rack == seat.rack).count();
        let seconded = cluster.seconds.get((leader, seat.broker));
        let as_second = if chosen.len() == 1 { seconded } else { 0 };
        // Ties go round from the leader, or the lowest ids would collect them all.
        (
            in_rack,
            !seat.is_live,
            seat.is_avoided,
            as_second,
            held(seat.broker),
            seat.broker < leader,
        )
    })
}

impl Load {
    fn add_all(&mut self, replicas: impl Iterator<Item = BrokerId>) {
        let mut leader = None;
        for (rank, broker) in replicas.enumerate() {
            self.add(rank, *leader.get_or_insert(broker), broker);
        }
    }

    fn add(&mut self, rank: usize, leader: BrokerId, broker: BrokerId) {
        self.replicas.add(broker);
        match rank {
            0 => self.leaders.add(broker),
            1 => self.seconds.add((leader, broker)),
            _ => {}
        }
    }
}

impl<K: Ord> Tally<K> {
    fn get(&self, key: K) -> usize {
        self.0.get(&key).copied().unwrap_or(0)
    }

    fn add(&mut self, key: K) {
        *self.0.entry(key).or_default() += 1;
    }
}
