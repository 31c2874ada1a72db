//! Reconciliation: how a member's current assignment moves towards its target. A member is given a
//! partition only after the previous owner has acknowledged its revocation, or has been removed.

use std::collections::BTreeMap;

use millrace_ids::PartitionId;

use crate::{GroupError, Partitions};

/// The partitions that one member owns, and the state of its reconciliation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct CurrentAssignment {
    /// The member epoch. It is reset when a member joins again, and negative while a static member
    /// has left temporarily.
    pub(crate) epoch: i32,
    /// The member epoch before the last change, which a member that missed a response still sends.
    pub(crate) previous_epoch: i32,
    pub(crate) state: MemberState,
    /// The partitions that the member may consume.
    pub(crate) assigned: Partitions,
    /// The partitions that the member has been told to revoke. It owns them until it acknowledges
    /// that.
    pub(crate) revoking: Partitions,
    /// The member epoch since which the member has owned each partition, which Kafka calls the
    /// assignment epoch. A partition without an entry has been owned since `epoch`.
    pub(crate) owned_since: BTreeMap<PartitionId, i32>,
}

/// The state of a member's reconciliation. The discriminants are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum MemberState {
    /// The member has reached the target of its epoch.
    #[default]
    Stable = 0,
    /// The member must revoke partitions before it can move to the next epoch.
    UnrevokedPartitions = 1,
    /// Other members still own some partitions of the member's target.
    UnreleasedPartitions = 2,
}

/// The number of members that own each partition.
///
/// Invariant: reconciliation never gives a partition a second owner. A partition can have several
/// owners only because a classic leader or the stored records assigned it so.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct PartitionOwners(BTreeMap<PartitionId, u32>);

impl CurrentAssignment {
    /// Whether the member has reached its target for `assignment_epoch`.
    pub(crate) fn is_reconciled_to(&self, assignment_epoch: i32) -> bool {
        self.state == MemberState::Stable && self.epoch == assignment_epoch
    }

    /// Checks the epoch in a heartbeat. The previous epoch is accepted from a member that missed a
    /// response, if it owns only partitions that are still assigned to it.
    pub(crate) fn check_epoch(
        &self,
        stated: i32,
        owned: Option<&Partitions>,
    ) -> Result<(), GroupError> {
        let has_missed_response = stated < self.epoch
            && stated == self.previous_epoch
            && owned.is_some_and(|owned| owned.is_subset(&self.assigned));
        if stated != self.epoch && !has_missed_response {
            return Err(GroupError::FencedMemberEpoch { stated, current: self.epoch });
        }
        Ok(())
    }

    /// Returns the member's next step towards `target`, or `None` if nothing changes. `owned` is
    /// what the member reports to own. A member that does not report may still own anything that it
    /// had.
    pub(crate) fn next(
        &self,
        assignment_epoch: i32,
        target: &Partitions,
        owned: Option<&Partitions>,
        owners: &PartitionOwners,
    ) -> Option<CurrentAssignment> {
        let owns_any = |partitions: &Partitions| {
            !partitions.is_empty() && owned.is_none_or(|owned| !owned.is_disjoint(partitions))
        };
        if self.is_reconciled_to(assignment_epoch) || owns_any(&self.revoking) {
            return None;
        }
        let (mut assigned, revoking): (Partitions, _) =
            self.assigned.iter().partition(|partition| target.contains(partition));
        let next = if owns_any(&revoking) {
            // A delayed acknowledgement of an earlier round cannot end this one, because it still
            // lists the partitions that are now being revoked.
            CurrentAssignment {
                epoch: self.epoch.max(0),
                previous_epoch: self.epoch,
                state: MemberState::UnrevokedPartitions,
                assigned,
                revoking,
                owned_since: BTreeMap::new(),
            }
        } else {
            let is_free = |partition: &&PartitionId| {
                !owners.contains(partition) || self.revoking.contains(partition)
            };
            assigned.extend(target.iter().filter(is_free));
            let state = if assigned == *target {
                MemberState::Stable
            } else {
                MemberState::UnreleasedPartitions
            };
            CurrentAssignment {
                epoch: assignment_epoch,
                previous_epoch: self.epoch,
                state,
                assigned,
                revoking: Partitions::new(),
                owned_since: BTreeMap::new(),
            }
        };
        let is_unchanged = next.epoch == self.epoch
            && next.state == self.state
            && next.assigned == self.assigned
            && next.revoking == self.revoking;
        if is_unchanged {
            return None;
        }
        let kept = next
            .owned_partitions()
            .filter(|partition| self.epoch > 0 && self.assigned.contains(partition));
        let owned_since = kept.map(|partition| (partition, self.first_epoch(partition))).collect();
        Some(CurrentAssignment { owned_since, ..next })
    }

    /// Returns the member epoch since which the member has owned one of its partitions.
    pub(crate) fn first_epoch(&self, partition: PartitionId) -> i32 {
        self.owned_since.get(&partition).copied().unwrap_or(self.epoch)
    }

    /// Whether the member has owned the partition continuously since the earlier member epoch
    /// `epoch` (KIP-1251).
    pub(crate) fn has_owned(&self, partition: PartitionId, epoch: i32) -> bool {
        self.owns(&partition) && (self.first_epoch(partition)..self.epoch).contains(&epoch)
    }

    fn owns(&self, partition: &PartitionId) -> bool {
        self.assigned.contains(partition) || self.revoking.contains(partition)
    }

    fn owned_partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.assigned.iter().chain(&self.revoking).copied()
    }
}

impl PartitionOwners {
    pub(crate) fn contains(&self, partition: &PartitionId) -> bool {
        self.0.contains_key(partition)
    }

    /// Counts the partitions of a member that is restored from records or from a classic group.
    /// Other members may own them too.
    pub(crate) fn restore(&mut self, assignment: &CurrentAssignment) {
        for partition in assignment.owned_partitions() {
            *self.0.entry(partition).or_default() += 1;
        }
    }

    /// Records that a member's assignment changes from `before` to `after`.
    pub(crate) fn transfer(&mut self, before: &CurrentAssignment, after: &CurrentAssignment) {
        for partition in after.owned_partitions() {
            let count = self.0.entry(partition).or_default();
            assert!(*count == 0 || before.owns(&partition), "{partition} would get a second owner");
            *count += 1;
        }
        for partition in before.owned_partitions() {
            let count = self.0.get_mut(&partition).expect("every owned partition is counted");
            *count -= 1;
            if *count == 0 {
                self.0.remove(&partition);
            }
        }
    }
}
