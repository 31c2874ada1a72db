//! Keeping a group from skipping records when a partition's offsets are used again after a loss.
//!
//! Offsets from before a truncation are rewound to it. Members also hold positions in memory. One
//! that tracks leader epochs corrects its own (KIP-320), so a group is left alone while nothing
//! suggests otherwise. If something does, its members are removed, and rejoin at the committed offsets.

use millrace_ids::{LeaderEpoch, MetadataSequence, PartitionId};
use millrace_metadata::{ClusterState, UncleanTruncation};

use crate::group::{Group, Members};
use crate::offsets::StoredOffset;
use crate::step::Step;
use crate::{NamedPartition, OffsetAndMetadata};

const WHY_REMOVED: &str = "a member must rejoin, because its position may be past a truncation";

impl StoredOffset {
    /// An offset that is committed now takes every truncation so far into account.
    pub(crate) fn new(
        partition: &NamedPartition,
        committed: OffsetAndMetadata,
        state: &ClusterState,
    ) -> Self {
        let last = truncations(partition, &committed, state).last();
        StoredOffset { truncation_epoch: last.map(|it| it.leader_epoch), committed }
    }
}

impl<W> Group<W> {
    /// Applies the truncations that the group's offsets do not take into account yet.
    pub(crate) fn apply_truncations(&mut self, step: &mut Step<'_, W>) {
        let (state, group, assigned_at) =
            (step.state, step.effect.group.clone(), self.members.assigned_at());
        let mut has_stale_members = false;
        self.offsets.rewind(step, |partition, stored| {
            let StoredOffset { committed, truncation_epoch } = stored;
            let all = truncations(partition, committed, state);
            let new = &all[all.partition_point(|it| Some(it.leader_epoch) <= *truncation_epoch)..];
            // Offsets increase along the list, so the first truncation reaches furthest back.
            let (Some(first), Some(last)) = (new.first(), new.last()) else { return false };
            let is_past = committed.offset > first.offset.0;
            let lacks_epoch = committed.leader_epoch < 0;
            has_stale_members |= last.sequence > assigned_at && (is_past || lacks_epoch);
            *truncation_epoch = Some(last.leader_epoch);
            if is_past {
                let ((topic, partition), from, to) = (partition, committed.offset, first.offset.0);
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
            self.remove_stale_members(step);
        }
    }

    /// Rewinds each offset that a member may have reached from a position before a truncation.
    /// Returns whether there was one, in which case the caller removes the members.
    pub(crate) fn rewind_stale(
        &self,
        offsets: &mut [(NamedPartition, OffsetAndMetadata)],
        state: &ClusterState,
    ) -> bool {
        let (assigned_at, mut is_stale) = (self.members.assigned_at(), false);
        for (partition, committed) in offsets {
            let is_jumped = |truncation: &&UncleanTruncation| {
                // The group passed the truncation earlier only if it has read on from there.
                let has_passed = |present: &OffsetAndMetadata| present.offset > truncation.offset.0;
                truncation.sequence > assigned_at
                    && committed.offset > truncation.offset.0
                    && LeaderEpoch(committed.leader_epoch) < truncation.leader_epoch
                    && !self.offsets.get(partition).is_some_and(has_passed)
            };
            if let Some(jumped) = truncations(partition, committed, state).iter().find(is_jumped) {
                (committed.offset, is_stale) = (jumped.offset.0, true);
            }
        }
        is_stale
    }

    /// A rebalance would not do: cooperative members keep their positions through one.
    pub(crate) fn remove_stale_members(&mut self, step: &mut Step<'_, W>) {
        match &mut self.members {
            Members::Classic(classic) => classic.remove_everyone(step, WHY_REMOVED),
            Members::Consumer(consumer) => consumer.remove_everyone(step, WHY_REMOVED),
        }
    }
}

impl<W> Members<W> {
    /// Members may hold positions from before every truncation that was recorded after this.
    fn assigned_at(&self) -> MetadataSequence {
        match self {
            Members::Classic(classic) => classic.assigned_at,
            Members::Consumer(consumer) => consumer.assigned_at,
        }
    }
}

/// The truncations of the partition that an offset is for, the oldest first.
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
