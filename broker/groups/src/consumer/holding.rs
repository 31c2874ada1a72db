//! What a member holds, and its next step. No partition is given to one member before the last has
//! said that it has let go, or has been removed.

use std::collections::BTreeMap;

use millrace_ids::PartitionId;

use crate::{GroupError, Partitions};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Holding {
    pub(crate) epoch: i32,
    pub(crate) previous_epoch: i32,
    pub(crate) progress: Progress,
    pub(crate) assigned: Partitions,
    pub(crate) revoking: Partitions,
    /// The epoch since which it has held each. It is not stored: what is absent counts from `epoch`.
    pub(crate) since: BTreeMap<PartitionId, i32>,
}

/// The discriminants are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Progress {
    #[default]
    Settled = 0,
    Revoking = 1,
    /// Others still hold some of its target.
    Awaiting = 2,
}

/// How many members hold each partition. More than one can only come of a classic assignor.
#[derive(Debug, Default)]
pub(super) struct Held(BTreeMap<PartitionId, u32>);

impl Holding {
    pub(super) fn is_at(&self, assignment_epoch: i32) -> bool {
        (self.progress, self.epoch) == (Progress::Settled, assignment_epoch)
    }

    /// The epoch before will do, from a member that missed our answer and holds nothing too many.
    pub(super) fn check_epoch(
        &self,
        stated: i32,
        owned: Option<&Partitions>,
    ) -> Result<(), GroupError> {
        let has_missed_answer = stated < self.epoch
            && stated == self.previous_epoch
            && owned.is_some_and(|owned| owned.is_subset(&self.assigned));
        let fenced = GroupError::FencedMemberEpoch { stated, current: self.epoch };
        (stated == self.epoch || has_missed_answer).then_some(()).ok_or(fenced)
    }

    /// `None` if nothing changes. A member that does not say what it owns may own anything it had.
    pub(super) fn next(
        &self,
        assignment_epoch: i32,
        target: &Partitions,
        owned: Option<&Partitions>,
        held: &Held,
    ) -> Option<Holding> {
        let owns_any = |these: &Partitions| {
            !these.is_empty() && owned.is_none_or(|owned| !owned.is_disjoint(these))
        };
        if self.is_at(assignment_epoch) || owns_any(&self.revoking) {
            return None;
        }
        let (mut assigned, revoking): (Partitions, _) =
            self.assigned.iter().partition(|it| target.contains(it));
        let next = if owns_any(&revoking) {
            // Each round of revoking has an epoch, so that a late report cannot end the next.
            let epoch = self.epoch.max(0) + i32::from(self.progress == Progress::Revoking);
            Holding {
                epoch,
                previous_epoch: self.epoch,
                progress: Progress::Revoking,
                assigned,
                revoking,
                since: BTreeMap::new(),
            }
        } else {
            assigned.extend(
                target.iter().filter(|it| !held.contains(it) || self.revoking.contains(it)),
            );
            let progress = if assigned == *target { Progress::Settled } else { Progress::Awaiting };
            Holding {
                epoch: assignment_epoch,
                previous_epoch: self.epoch,
                progress,
                assigned,
                revoking: Partitions::new(),
                since: BTreeMap::new(),
            }
        };
        let is_same = (next.epoch, next.progress, &next.assigned, &next.revoking)
            == (self.epoch, self.progress, &self.assigned, &self.revoking);
        let kept = next.all().filter(|it| self.epoch > 0 && self.assigned.contains(it));
        let since = kept.map(|it| (it, *self.since.get(&it).unwrap_or(&self.epoch))).collect();
        (!is_same).then_some(Holding { since, ..next })
    }

    /// Whether it has held the partition ever since an earlier epoch (KIP-1251).
    pub(super) fn has_held(&self, partition: PartitionId, since: i32) -> bool {
        self.since.get(&partition).is_some_and(|&first| (first..self.epoch).contains(&since))
    }

    fn all(&self) -> impl Iterator<Item = PartitionId> {
        self.assigned.iter().chain(&self.revoking).copied()
    }
}

impl Held {
    pub(super) fn contains(&self, partition: &PartitionId) -> bool {
        self.0.contains_key(partition)
    }

    pub(super) fn exchange(&mut self, before: &Holding, after: &Holding) {
        after.all().for_each(|partition| *self.0.entry(partition).or_default() += 1);
        for partition in before.all() {
            if let Some(count @ 2..) = self.0.remove(&partition) {
                self.0.insert(partition, count - 1);
            }
        }
    }
}
