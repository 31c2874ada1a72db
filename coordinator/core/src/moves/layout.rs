//! A model of where every replica will be after the moves that have begun or are planned so far.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::{BrokerId, PartitionId, TopicId};
use millrace_metadata::{ClusterState, Partition};

use super::disk_usage::DiskUsages;
use crate::placement::desired_replication_factor;
use crate::queries::{is_live, members, partitions};

pub(super) struct Layout<'a> {
    /// The cluster's members. A broker that is being scaled away has no entry.
    pub(super) brokers: BTreeMap<BrokerId, BrokerLoad<'a>>,
    /// All partitions, grouped by topic.
    pub(super) partitions: Vec<PartitionPlan<'a>>,
}

#[derive(Default)]
pub(super) struct BrokerLoad<'a> {
    pub(super) rack: Option<&'a str>,
    pub(super) is_live: bool,
    pub(super) replicas: u64,
    /// The number of partitions whose preferred leader is this broker.
    pub(super) leaders: u64,
    leaders_by_topic: BTreeMap<TopicId, u64>,
    pub(super) bytes: u64,
    available_bytes: u64,
}

pub(super) struct PartitionPlan<'a> {
    pub(super) id: PartitionId,
    pub(super) current: &'a Partition,
    /// The replication factor that the partition should have.
    pub(super) replication_factor: usize,
    pub(super) size_bytes: u64,
    /// The planned replicas. Only [`Layout::assign`] changes them, since it also updates the loads.
    pub(super) replicas: Vec<BrokerId>,
    /// The spec requires the move. Other moves only balance the brokers.
    pub(super) is_required: bool,
}

#[derive(Debug)]
pub(super) struct PlannedMove {
    pub(super) id: PartitionId,
    pub(super) from: Vec<BrokerId>,
    pub(super) to: Vec<BrokerId>,
    pub(super) is_required: bool,
}

impl<'a> Layout<'a> {
    pub(super) fn new(state: &'a ClusterState, usages: &DiskUsages) -> Layout<'a> {
        let brokers = members(state).map(|broker| {
            let load = BrokerLoad {
                rack: state.rack(broker),
                is_live: is_live(state, broker),
                available_bytes: usages.available_bytes(broker),
                ..BrokerLoad::default()
            };
            (broker, load)
        });
        let mut layout = Layout { brokers: brokers.collect(), partitions: Vec::new() };
        let broker_count = state.spec().broker_count;
        for (topic, id, partition) in partitions(state) {
            layout.partitions.push(PartitionPlan {
                id,
                current: partition,
                replication_factor: desired_replication_factor(broker_count, topic, partition),
                size_bytes: usages.partition_size(id, partition),
                replicas: Vec::new(),
                is_required: false,
            });
            layout.assign(layout.partitions.len() - 1, partition.target_replicas());
        }
        layout
    }

    /// Sets the planned replicas of the partition at `index`, and updates the brokers' loads.
    pub(super) fn assign(&mut self, index: usize, replicas: Vec<BrokerId>) {
        let plan = &mut self.partitions[index];
        for (rank, broker) in plan.replicas.iter().enumerate() {
            let Some(load) = self.brokers.get_mut(broker) else { continue };
            load.replicas -= 1;
            load.bytes -= plan.size_bytes;
            if rank == 0 {
                load.leaders -= 1;
                *load.leaders_by_topic.entry(plan.id.topic).or_default() -= 1;
            }
        }
        for (rank, broker) in replicas.iter().enumerate() {
            let Some(load) = self.brokers.get_mut(broker) else { continue };
            load.replicas += 1;
            load.bytes += plan.size_bytes;
            if rank == 0 {
                load.leaders += 1;
                *load.leaders_by_topic.entry(plan.id.topic).or_default() += 1;
            }
            if !plan.replicas.contains(broker) && plan.current.assignment(*broker).is_none() {
                load.available_bytes = load.available_bytes.saturating_sub(plan.size_bytes);
            }
        }
        plan.replicas = replicas;
    }

    /// Moves one replica to another broker, which takes the same place in the order of replicas.
    pub(super) fn move_replica(&mut self, index: usize, from: BrokerId, to: BrokerId) {
        let replicas = &self.partitions[index].replicas;
        assert!(!replicas.contains(&to), "a replica moves only to a broker that has none");
        let moved = replicas.iter().map(|&broker| if broker == from { to } else { broker });
        self.assign(index, moved.collect());
    }

    /// Counts the `replicas` other than `except` that are in the rack of `broker`.
    pub(super) fn count_in_rack(
        &self,
        broker: BrokerId,
        replicas: &[BrokerId],
        except: BrokerId,
    ) -> usize {
        let rack = |broker| self.brokers.get(&broker).map(|load| load.rack);
        replicas.iter().filter(|&&other| other != except && rack(other) == rack(broker)).count()
    }

    /// Returns the planned moves, with the required ones first.
    pub(super) fn into_moves(self) -> Vec<PlannedMove> {
        let mut moves = Vec::new();
        for plan in self.partitions {
            let from = plan.current.target_replicas();
            if from == plan.replicas {
                continue;
            }
            debug_assert!(
                !are_distinct(&from) || are_distinct(&plan.replicas),
                "a plan puts no two replicas on one broker"
            );
            let PartitionPlan { id, replicas: to, is_required, .. } = plan;
            moves.push(PlannedMove { id, from, to, is_required });
        }
        moves.sort_by_key(|planned| !planned.is_required);
        moves
    }
}

impl BrokerLoad<'_> {
    pub(super) fn leaders_of(&self, topic: TopicId) -> u64 {
        self.leaders_by_topic.get(&topic).copied().unwrap_or(0)
    }

    pub(super) fn has_space(&self, plan: &PartitionPlan<'_>) -> bool {
        plan.size_bytes <= self.available_bytes
    }
}

impl PlannedMove {
    /// Returns the brokers that will have to copy the partition.
    pub(super) fn added_brokers(&self, partition: &Partition) -> impl Iterator<Item = BrokerId> {
        self.to.iter().copied().filter(|&broker| partition.assignment(broker).is_none())
    }
}

fn are_distinct(brokers: &[BrokerId]) -> bool {
    BTreeSet::from_iter(brokers).len() == brokers.len()
}
