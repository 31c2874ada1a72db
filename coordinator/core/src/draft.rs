//! The state as it will be once every decision made so far is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use millrace_ids::{BrokerId, MetadataSequence, Offset, PartitionId};
use millrace_metadata::settings::TopicSettings;
use millrace_metadata::{BrokerStatus, Change, ClusterState, Partition, Topic};

use crate::HighWatermark;
use crate::election::Edit;

#[derive(Debug)]
pub(crate) struct Draft {
    state: ClusterState,
    changes: Vec<Change>,
    /// Committed offsets that the present leaders reported. They are stored only with a leader
    /// change, so that a quiet cluster writes nothing.
    reported: BTreeMap<PartitionId, Offset>,
    /// The brokers whose disks are unhealthy or have only just recovered. This is never stored.
    avoided: BTreeSet<BrokerId>,
}

impl Deref for Draft {
    type Target = ClusterState;

    fn deref(&self) -> &ClusterState {
        &self.state
    }
}

impl Draft {
    pub(crate) fn new(state: &ClusterState) -> Draft {
        let (changes, reported, avoided) = Default::default();
        Draft { state: state.clone(), changes, reported, avoided }
    }

    pub(crate) fn set_avoided(&mut self, brokers: BTreeSet<BrokerId>) {
        self.avoided = brokers;
    }

    /// Whether this broker should lead only where no other can, because of its disk.
    pub(crate) fn avoids(&self, broker: BrokerId) -> bool {
        self.avoided.contains(&broker)
    }

    pub(crate) fn change(&mut self, change: Change) {
        if let Change::DeleteTopic(topic) = change {
            self.reported.retain(|id, _| id.topic != topic);
        }
        self.state.apply_to_draft(&change).expect("a decision fits the state that it was made on");
        self.changes.push(change);
    }

    pub(crate) fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// The caller makes a delta of them, and passes its result to [`Draft::rebase`].
    pub(crate) fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    pub(crate) fn rebase(&mut self, state: &ClusterState) {
        self.state = state.clone();
    }

    /// Of the delta that the next change will be in.
    pub(crate) fn next_sequence(&self) -> MetadataSequence {
        self.position().sequence.next()
    }

    /// Of the delta that holds the latest change.
    pub(crate) fn latest_sequence(&self) -> MetadataSequence {
        if self.has_changes() { self.next_sequence() } else { self.position().sequence }
    }

    pub(crate) fn note_committed(
        &mut self,
        HighWatermark { partition, leader_epoch, offset }: HighWatermark,
    ) {
        if self.partition(partition).is_some_and(|p| p.leader_epoch == leader_epoch) {
            let reported = self.reported.entry(partition).or_default();
            *reported = offset.max(*reported);
        }
    }

    /// Lets `decide` change a partition, if it exists, and then restores the rules of elections.
    pub(crate) fn edit(&mut self, id: PartitionId, decide: impl FnOnce(&mut Edit)) {
        let Some((topic, before)) = self.state.topic(id.topic).zip(self.state.partition(id)) else {
            return;
        };
        let reported = self.reported.get(&id).copied();
        let mut edit = Edit::new(self, before, min_in_sync(&self.state, topic, before), reported);
        decide(&mut edit);
        if let Some(after) = edit.finish() {
            if after.leader_epoch != before.leader_epoch {
                self.reported.remove(&id);
            }
            self.change(Change::SetPartition(id, after));
        }
    }

    /// Edits each partition that has one of `brokers` in sync, eligible or last known.
    pub(crate) fn edit_involving(&mut self, brokers: &[BrokerId], decide: impl Fn(&mut Edit)) {
        let involves =
            |p: &Partition| brokers.iter().any(|&broker| p.is_election_candidate(broker));
        let involved = partitions(&self.state).filter(|(_, _, p)| involves(p));
        for id in involved.map(|(_, id, _)| id).collect::<Vec<_>>() {
            self.edit(id, &decide);
        }
    }
}

pub(crate) fn partitions(
    state: &ClusterState,
) -> impl Iterator<Item = (&Topic, PartitionId, &Partition)> {
    state.topics().flat_map(|topic| topic.partitions_by_id().map(move |(id, p)| (&**topic, id, p)))
}

pub(crate) fn is_live(state: &ClusterState, broker: BrokerId) -> bool {
    state.broker(broker).is_some_and(|broker| broker.status == BrokerStatus::Live)
}

pub(crate) fn min_in_sync(state: &ClusterState, topic: &Topic, partition: &Partition) -> usize {
    TopicSettings::resolve(&state.spec().config, &topic.config, partition.replication_factor())
        .min_isr
}

/// A partition as its owner knows it.
pub(crate) fn label(topic: &Topic, id: PartitionId) -> String {
    format!("partition {} of {:?}", id.index, topic.name)
}
