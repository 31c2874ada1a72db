//! Chooses the brokers of new partitions.
//!
//! The goals, in order of importance: a partition's replicas are in different racks; their brokers
//! are live; their disks are healthy; each broker leads and holds an even share of the topic, and
//! then of the cluster. The second replica takes over when the leader dies, so each leader's second
//! replicas are spread over all the other brokers.

use std::collections::BTreeMap;

use millrace_ids::BrokerId;
use millrace_metadata::settings::is_internal_topic;
use millrace_metadata::{Partition, Topic};

use crate::draft::Draft;
use crate::queries::{is_live, members, partitions};

/// The replication factor of the internal topics, in a cluster that has as many brokers.
pub(crate) const INTERNAL_REPLICATION_FACTOR: u32 = 3;

/// Returns the replication factor that a partition should have in a cluster of this size.
pub(crate) fn desired_replication_factor(
    broker_count: u32,
    topic: &Topic,
    partition: &Partition,
) -> usize {
    let current = partition.target_replication_factor();
    if is_internal_topic(&topic.name) {
        let minimum = broker_count.min(INTERNAL_REPLICATION_FACTOR);
        return current.clamp(minimum as usize, broker_count as usize);
    }
    topic.declared_replication_factor().unwrap_or(current)
}

#[derive(Debug)]
pub(crate) struct ReplicaPlacer {
    brokers: Vec<UsableBroker>,
    cluster_load: Load,
    partition_count: usize,
}

#[derive(Debug)]
struct UsableBroker {
    id: BrokerId,
    rack: Option<String>,
    is_live: bool,
    is_avoided: bool,
}

#[derive(Debug, Default)]
struct Load {
    leaders: Counts<BrokerId>,
    replicas: Counts<BrokerId>,
    /// The number of partitions for each pair of a first and a second replica.
    second_replicas: Counts<(BrokerId, BrokerId)>,
}

#[derive(Debug, Default)]
struct Counts<K>(BTreeMap<K, usize>);

impl ReplicaPlacer {
    pub(crate) fn new(draft: &Draft) -> ReplicaPlacer {
        let mut placer = ReplicaPlacer::without_load(draft);
        for (_, _, partition) in partitions(draft) {
            placer.add_partition(partition.brokers());
        }
        placer
    }

    /// Returns a placer that disregards the existing partitions, because all of them are placed again.
    pub(crate) fn without_load(draft: &Draft) -> ReplicaPlacer {
        let brokers = members(draft).map(|id| UsableBroker {
            id,
            rack: draft.rack(id).map(str::to_owned),
            is_live: is_live(draft, id),
            is_avoided: draft.avoids(id),
        });
        ReplicaPlacer {
            brokers: brokers.collect(),
            cluster_load: Load::default(),
            partition_count: 0,
        }
    }

    pub(crate) fn broker_count(&self) -> usize {
        self.brokers.len()
    }

    /// Returns the number of partitions in the cluster, including those that this placer has placed.
    pub(crate) fn partition_count(&self) -> usize {
        self.partition_count
    }

    pub(crate) fn has_live_broker(&self) -> bool {
        self.brokers.iter().any(|broker| broker.is_live)
    }

    /// Counts a partition that this placer did not place.
    pub(crate) fn add_partition(&mut self, replicas: impl Iterator<Item = BrokerId>) {
        self.partition_count += 1;
        self.cluster_load.add_partition(replicas);
    }

    /// Returns the replicas of `count` more partitions for a topic that has the `existing` ones.
    ///
    /// The caller has checked that there are `replication_factor` brokers, and that one is live.
    pub(crate) fn place(
        &mut self,
        existing: &[Partition],
        count: usize,
        replication_factor: usize,
    ) -> Vec<Vec<BrokerId>> {
        let mut topic_load = Load::default();
        for partition in existing {
            topic_load.add_partition(partition.brokers());
        }
        let mut placed: Vec<Vec<&UsableBroker>> = vec![Vec::new(); count];
        // All first replicas are placed, then all second ones, and so on. The last choices are the
        // least constrained, so they even out what the first ones forced.
        for rank in 0..replication_factor {
            for chosen in &mut placed {
                let next = next_broker(&self.brokers, chosen, &topic_load, &self.cluster_load);
                let next = next.expect("the caller has checked that there are enough brokers");
                chosen.push(next);
                topic_load.add_replica(rank, chosen[0].id, next.id);
                self.cluster_load.add_replica(rank, chosen[0].id, next.id);
            }
        }
        self.partition_count += count;
        placed.iter().map(|chosen| chosen.iter().map(|broker| broker.id).collect()).collect()
    }
}

/// Returns the best broker for the next replica of a partition that has the `chosen` ones.
fn next_broker<'a>(
    brokers: &'a [UsableBroker],
    chosen: &[&UsableBroker],
    topic: &Load,
    cluster: &Load,
) -> Option<&'a UsableBroker> {
    let replica_counts = |id| (topic.replicas.get(id), cluster.replicas.get(id));
    let Some(leader) = chosen.first().map(|broker| broker.id) else {
        let leader_counts = |id| (topic.leaders.get(id), cluster.leaders.get(id));
        let live = brokers.iter().filter(|broker| broker.is_live);
        return live.min_by_key(|broker| {
            (broker.is_avoided, leader_counts(broker.id), replica_counts(broker.id))
        });
    };
    let unused = brokers.iter().filter(|broker| chosen.iter().all(|taken| taken.id != broker.id));
    unused.min_by_key(|broker| {
        let replicas_in_rack = chosen.iter().filter(|taken| taken.rack == broker.rack).count();
        let times_second = match chosen.len() {
            1 => cluster.second_replicas.get((leader, broker.id)),
            _ => 0,
        };
        // Ties go to the next id after the leader's, or else the lowest ids would win all of them.
        let is_before_leader = broker.id < leader;
        (
            replicas_in_rack,
            !broker.is_live,
            broker.is_avoided,
            times_second,
            replica_counts(broker.id),
            is_before_leader,
        )
    })
}

impl Load {
    fn add_partition(&mut self, replicas: impl Iterator<Item = BrokerId>) {
        let mut leader = None;
        for (rank, broker) in replicas.enumerate() {
            self.add_replica(rank, *leader.get_or_insert(broker), broker);
        }
    }

    fn add_replica(&mut self, rank: usize, leader: BrokerId, broker: BrokerId) {
        self.replicas.increment(broker);
        match rank {
            0 => self.leaders.increment(broker),
            1 => self.second_replicas.increment((leader, broker)),
            _ => {}
        }
    }
}

impl<K: Ord> Counts<K> {
    fn get(&self, key: K) -> usize {
        self.0.get(&key).copied().unwrap_or(0)
    }

    fn increment(&mut self, key: K) {
        *self.0.entry(key).or_default() += 1;
    }
}
