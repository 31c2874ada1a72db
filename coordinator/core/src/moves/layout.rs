//! Where every replica would be after the moves that have begun, and those planned so far.

use std::collections::BTreeMap;

use millrace_ids::{BrokerId, PartitionId, TopicId};
use millrace_metadata::{ClusterState, Partition};

use super::sizes::Sizes;
use super::wanted_factor;
use crate::draft::{is_live, partitions};
use crate::placement::members;

pub(super) struct Layout<'a> {
    /// Of the members only.
    pub(super) seats: BTreeMap<BrokerId, Seat<'a>>,
    pub(super) rows: Vec<Row<'a>>,
}

#[derive(Default)]
pub(super) struct Seat<'a> {
    pub(super) rack: Option<&'a str>,
    pub(super) is_live: bool,
    pub(super) replicas: u64,
    /// The partitions that prefer it as their leader.
    pub(super) leaders: u64,
    topic_leaders: BTreeMap<TopicId, u64>,
    pub(super) bytes: u64,
    room_bytes: u64,
}

pub(super) struct Row<'a> {
    pub(super) id: PartitionId,
    pub(super) partition: &'a Partition,
    pub(super) factor: usize,
    pub(super) size_bytes: u64,
    /// Changed only through [`Layout::assign`].
    pub(super) brokers: Vec<BrokerId>,
    pub(super) is_required: bool,
}

/// One partition's planned move.
#[derive(Debug)]
pub(super) struct Step {
    pub(super) id: PartitionId,
    pub(super) from: Vec<BrokerId>,
    pub(super) to: Vec<BrokerId>,
    pub(super) is_required: bool,
}

impl<'a> Layout<'a> {
    pub(super) fn new(state: &'a ClusterState, sizes: &Sizes) -> Layout<'a> {
        let seat = |broker| {
            let (rack, is_live, room_bytes) =
                (state.rack(broker), is_live(state, broker), sizes.room_bytes(broker));
            (broker, Seat { rack, is_live, room_bytes, ..Seat::default() })
        };
        let mut layout = Layout { seats: members(state).map(seat).collect(), rows: Vec::new() };
        for (topic, id, partition) in partitions(state) {
            let (factor, size_bytes) = (
                wanted_factor(state.spec().broker_count, topic, partition),
                sizes.of(id, partition),
            );
            let brokers = Vec::new();
            layout.rows.push(Row {
                id,
                partition,
                factor,
                size_bytes,
                brokers,
                is_required: false,
            });
            layout.assign(layout.rows.len() - 1, partition.target_replicas());
        }
        layout
    }

    pub(super) fn assign(&mut self, at: usize, brokers: Vec<BrokerId>) {
        let row = &mut self.rows[at];
        for (rank, broker) in row.brokers.iter().enumerate() {
            if let Some(seat) = self.seats.get_mut(broker) {
                seat.replicas -= 1;
                if rank == 0 {
                    seat.leaders -= 1;
                    *seat.topic_leaders.entry(row.id.topic).or_default() -= 1;
                }
                seat.bytes -= row.size_bytes;
            }
        }
        for (rank, broker) in brokers.iter().enumerate() {
            if let Some(seat) = self.seats.get_mut(broker) {
                seat.replicas += 1;
                if rank == 0 {
                    seat.leaders += 1;
                    *seat.topic_leaders.entry(row.id.topic).or_default() += 1;
                }
                seat.bytes += row.size_bytes;
                if !row.brokers.contains(broker) && row.partition.assignment(*broker).is_none() {
                    seat.room_bytes = seat.room_bytes.saturating_sub(row.size_bytes);
                }
            }
        }
        row.brokers = brokers;
    }

    /// The newcomer takes the other's place in the order.
    pub(super) fn replace(&mut self, at: usize, from: BrokerId, to: BrokerId) {
        let brokers = self.rows[at].brokers.iter().map(|&it| if it == from { to } else { it });
        self.assign(at, brokers.collect());
    }

    /// How many of `brokers`, other than `except`, are in the rack of `broker`.
    pub(super) fn rack_mates(
        &self,
        broker: BrokerId,
        brokers: &[BrokerId],
        except: BrokerId,
    ) -> usize {
        let rack = |it| self.seats.get(&it).map(|seat| seat.rack);
        brokers.iter().filter(|&&it| it != except && rack(it) == rack(broker)).count()
    }

    /// Those that are required first.
    pub(super) fn into_steps(self) -> Vec<Step> {
        let steps = self.rows.into_iter().filter_map(|row| {
            let (from, to) = (row.partition.target_replicas(), row.brokers);
            (from != to).then_some(Step { id: row.id, from, to, is_required: row.is_required })
        });
        let mut steps: Vec<_> = steps.collect();
        steps.sort_by_key(|step| !step.is_required);
        steps
    }
}

impl Seat<'_> {
    pub(super) fn leaders_of(&self, topic: TopicId) -> u64 {
        self.topic_leaders.get(&topic).copied().unwrap_or(0)
    }

    pub(super) fn has_room(&self, row: &Row<'_>) -> bool {
        row.size_bytes <= self.room_bytes
    }
}

impl Step {
    /// The brokers that would have to copy the partition.
    pub(super) fn added(&self, partition: &Partition) -> impl Iterator<Item = BrokerId> {
        self.to.iter().copied().filter(|&it| partition.assignment(it).is_none())
    }
}
