//! Keeps a group from skipping records when a partition's offsets are reused after data loss.
//!
//! A committed offset from before a truncation is rewound to the truncation. Members also hold
//! positions in memory. A member that tracks leader epochs corrects its own position (KIP-320), so
//! a group is left alone unless something suggests that a position is stale. In that case its
//! members are removed, and they rejoin at the committed offsets.

use millrace_ids::{LeaderEpoch, MetadataSequence, PartitionId};
use millrace_metadata::{ClusterState, UncleanTruncation};

use crate::group::{Group, Membership};
use crate::record::StoredOffset;
use crate::update::GroupUpdate;
use crate::{NamedPartition, OffsetAndMetadata};

const REMOVAL_REASON: &str = "a member must rejoin, because its position may be past a truncation";

impl StoredOffset {
    /// Wraps an offset that is being committed now, and so takes every existing truncation into
    /// account.
    pub(crate) fn new(
        partition: &NamedPartition,
        committed: OffsetAndMetadata,
        state: &ClusterState,
    ) -> Self {
        let last = truncations(partition, &committed, state).last();
        StoredOffset { truncation_epoch: last.map(|truncation| truncation.leader_epoch), committed }
    }
}

impl<W> Group<W> {
    /// Applies the truncations that the group's offsets do not take into account yet.
    pub(crate) fn apply_truncations(&mut self, update: &mut GroupUpdate<'_, W>) {
        let state = update.state;
        let group = update.effect.group.clone();
        let assigned_at = self.membership.assigned_at();
        let mut has_stale_members = false;
        self.offsets.rewind(update, |partition, stored| {
            let StoredOffset { committed, truncation_epoch } = stored;
            let all = truncations(partition, committed, state);
            let applied_count = all
                .partition_point(|truncation| Some(truncation.leader_epoch) <= *truncation_epoch);
            let unapplied = &all[applied_count..];
            // Offsets increase along the list, so the first truncation rewinds furthest.
            let (Some(first), Some(last)) = (unapplied.first(), unapplied.last()) else {
                return false;
            };
            let is_past = committed.offset > first.offset.0;
            let lacks_epoch = committed.leader_epoch < 0;
            has_stale_members |= last.sequence > assigned_at && (is_past || lacks_epoch);
            *truncation_epoch = Some(last.leader_epoch);
            if is_past {
                let (topic, partition) = partition;
                let from = committed.offset;
                let to = first.offset.0;
                tracing::warn!(
                    group,
                    topic,
                    partition,
                    from,
                    to,
                    "rewinding an offset after a loss"
                );
                committed.offset = to;
            }
            is_past
        });
        if has_stale_members {
            self.remove_stale_members(update);
        }
    }

    /// Rewinds each offset of a commit that a member may have reached from a position before a
    /// truncation. Returns whether it rewound any, in which case the caller removes the members.
    pub(crate) fn rewind_stale(
        &self,
        offsets: &mut [(NamedPartition, OffsetAndMetadata)],
        state: &ClusterState,
    ) -> bool {
        let assigned_at = self.membership.assigned_at();
        let mut is_stale = false;
        for (partition, committed) in offsets {
            let is_skipped = |truncation: &&UncleanTruncation| {
                // The group has already passed the truncation only if its committed offset is
                // beyond it.
                let has_passed = |current: &OffsetAndMetadata| current.offset > truncation.offset.0;
                truncation.sequence > assigned_at
                    && committed.offset > truncation.offset.0
                    && LeaderEpoch(committed.leader_epoch) < truncation.leader_epoch
                    && !self.offsets.get(partition).is_some_and(has_passed)
            };
            if let Some(skipped) = truncations(partition, committed, state).iter().find(is_skipped)
            {
                committed.offset = skipped.offset.0;
                is_stale = true;
            }
        }
        is_stale
    }

    /// Removes all members. A rebalance would not be enough, because cooperative members keep their
    /// positions through a rebalance.
    pub(crate) fn remove_stale_members(&mut self, update: &mut GroupUpdate<'_, W>) {
        match &mut self.membership {
            Membership::Classic(classic) => classic.remove_all_members(update, REMOVAL_REASON),
            Membership::Consumer(consumer) => consumer.remove_all_members(update, REMOVAL_REASON),
        }
    }
}

impl<W> Membership<W> {
    /// Returns the position of the cluster state when the current generation or epoch began.
    /// Members may hold positions from before any truncation that was recorded after it.
    fn assigned_at(&self) -> MetadataSequence {
        match self {
            Membership::Classic(classic) => classic.assigned_at,
            Membership::Consumer(consumer) => consumer.assigned_at,
        }
    }
}

/// Returns the truncations of the partition that an offset belongs to, the oldest first.
fn truncations<'a>(
    (name, index): &NamedPartition,
    committed: &OffsetAndMetadata,
    state: &'a ClusterState,
) -> &'a [UncleanTruncation] {
    let topic = committed.topic_id.or_else(|| Some(state.topic_by_name(name)?.id));
    let found =
        topic.and_then(|topic| state.truncations().get(&PartitionId { topic, index: *index }));
    found.map_or(&[], Vec::as_slice)
}
