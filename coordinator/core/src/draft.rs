//! The cluster state as it will be once every decision made so far is stored.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Deref;

use millrace_ids::{BrokerId, MetadataSequence, Offset, PartitionId};
use millrace_metadata::{Change, ClusterState};

use crate::broker_reports::HighWatermark;
use crate::partition_edit::PartitionEdit;
use crate::queries::{min_isr, partitions};

#[derive(Debug)]
pub(crate) struct Draft {
    state: ClusterState,
    /// The changes that `state` includes, and that no delta holds yet.
    changes: Vec<Change>,
    /// The high watermarks that the current leaders have reported. They are stored only with a
    /// leader change, so that an idle cluster writes nothing.
    high_watermarks: BTreeMap<PartitionId, Offset>,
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
        Draft {
            state: state.clone(),
            changes: Vec::new(),
            high_watermarks: BTreeMap::new(),
            avoided: BTreeSet::new(),
        }
    }

    pub(crate) fn set_avoided(&mut self, brokers: BTreeSet<BrokerId>) {
        self.avoided = brokers;
    }

    /// Returns whether this broker should lead only where no other can, because of its disk.
    pub(crate) fn avoids(&self, broker: BrokerId) -> bool {
        self.avoided.contains(&broker)
    }

    /// Panics if the change does not fit the state. The caller must first check that the cluster's
    /// format level allows [`Change::min_level`].
    pub(crate) fn apply(&mut self, change: Change) {
        if let Change::SetPartition(id, after) = &change
            && let Some(before) = self.state.partition(*id)
        {
            assert!(
                after.leader_epoch >= before.leader_epoch
                    && after.partition_epoch >= before.partition_epoch,
                "the epochs of partition {id} never decrease: from {before:?} to {after:?}"
            );
        }
        if let Change::DeleteTopic(topic) = change {
            self.high_watermarks.retain(|id, _| id.topic != topic);
        }
        self.state.apply_to_draft(&change).expect("a decision fits the state that it was made on");
        self.changes.push(change);
    }

    pub(crate) fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// Takes the changes. The caller makes a delta of them, and passes the resulting state to
    /// [`Draft::rebase`].
    pub(crate) fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.changes)
    }

    pub(crate) fn rebase(&mut self, state: &ClusterState) {
        assert!(!self.has_changes(), "a rebase must not discard a decision");
        self.state = state.clone();
    }

    /// Returns the sequence number of the delta that will hold the next change.
    pub(crate) fn next_sequence(&self) -> MetadataSequence {
        self.position().sequence.next()
    }

    /// Returns the sequence number of the delta that holds the latest change.
    pub(crate) fn latest_sequence(&self) -> MetadataSequence {
        if self.has_changes() { self.next_sequence() } else { self.position().sequence }
    }

    /// Records a reported high watermark, unless the partition's leader has changed since.
    pub(crate) fn record_high_watermark(&mut self, reported: HighWatermark) {
        let partition = self.partition(reported.partition);
        if partition.is_some_and(|partition| partition.leader_epoch == reported.leader_epoch) {
            let known = self.high_watermarks.entry(reported.partition).or_default();
            *known = reported.offset.max(*known);
        }
    }

    /// Lets `change` edit a partition, if it exists. Then elects a leader if one is needed, and
    /// increases the epochs.
    pub(crate) fn edit_partition(
        &mut self,
        id: PartitionId,
        change: impl FnOnce(&mut PartitionEdit),
    ) {
        let Some((topic, before)) = self.state.topic(id.topic).zip(self.state.partition(id)) else {
            return;
        };
        let reported = self.high_watermarks.get(&id).copied();
        let min_isr = min_isr(&self.state, topic, before);
        let mut edit = PartitionEdit::new(&self.state, &self.avoided, before, min_isr, reported);
        change(&mut edit);
        let Some(after) = edit.finish() else { return };
        if after.leader_epoch != before.leader_epoch {
            self.high_watermarks.remove(&id);
        }
        self.apply(Change::SetPartition(id, after));
    }

    /// Edits each partition that has one of `brokers` in its ISR, ELR or last known ELR.
    pub(crate) fn edit_partitions_relying_on(
        &mut self,
        brokers: &[BrokerId],
        change: impl Fn(&mut PartitionEdit),
    ) {
        let affected = partitions(&self.state).filter(|(_, _, partition)| {
            brokers.iter().any(|&broker| partition.is_election_candidate(broker))
        });
        let ids: Vec<_> = affected.map(|(_, id, _)| id).collect();
        for id in ids {
            self.edit_partition(id, &change);
        }
    }
}
