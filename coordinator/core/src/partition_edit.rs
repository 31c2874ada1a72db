//! Changes to one partition's leader, ISR, ELR and last known ELR (KIP-966).
//!
//! Everything rests on one fact: while the ISR is smaller than `min.insync.replicas`, the high
//! watermark does not advance. So a replica whose removal takes the ISR below that minimum still
//! holds every committed record. It stays in the ELR until the ISR is back at the minimum, or until
//! the replica's own log may have lost records.

use std::collections::BTreeSet;

use millrace_ids::{BrokerId, MetadataSequence, Offset};
use millrace_metadata::object_storage::RestorePoint;
use millrace_metadata::{ClusterState, OngoingReassignment, Partition, ReplicaAssignment};

use crate::queries::is_live;

/// A change in progress. Its steps may leave the partition without a leader, and
/// [`PartitionEdit::finish`] then elects one.
pub(crate) struct PartitionEdit<'a> {
    state: &'a ClusterState,
    /// The brokers that are elected only if no other can be.
    avoided: &'a BTreeSet<BrokerId>,
    before: &'a Partition,
    after: Partition,
    min_isr: usize,
    /// The highest high watermark that is known, whether it is stored or was only reported.
    high_watermark: Offset,
    /// The leader was removed, so the leader epoch ends even if the same broker is elected again.
    has_lost_leader: bool,
    must_bump_epoch: bool,
}

impl<'a> PartitionEdit<'a> {
    pub(crate) fn new(
        state: &'a ClusterState,
        avoided: &'a BTreeSet<BrokerId>,
        before: &'a Partition,
        min_isr: usize,
        reported_high_watermark: Option<Offset>,
    ) -> PartitionEdit<'a> {
        let reported = reported_high_watermark.unwrap_or_default();
        PartitionEdit {
            state,
            avoided,
            before,
            after: before.clone(),
            min_isr,
            high_watermark: before.known_high_watermark.max(reported),
            has_lost_leader: false,
            must_bump_epoch: false,
        }
    }

    /// Moves a replica whose log is intact from the ISR to the ELR.
    pub(crate) fn remove_from_isr(&mut self, broker: BrokerId) {
        if remove(&mut self.after.isr, broker) {
            self.after.elr.push(broker);
        }
        if self.after.leader == Some(broker) {
            self.after.leader = None;
            self.has_lost_leader = true;
        }
    }

    /// Moves a replica whose log may have lost its tail from the ISR or ELR to the last known ELR.
    pub(crate) fn mark_unclean(&mut self, broker: BrokerId) {
        self.remove_from_isr(broker);
        if remove(&mut self.after.elr, broker) {
            self.after.last_known_elr.push(broker);
        }
    }

    /// Removes a replica whose log is gone from the ISR, the ELR and the last known ELR.
    pub(crate) fn remove_candidate(&mut self, broker: BrokerId) {
        self.mark_unclean(broker);
        remove(&mut self.after.last_known_elr, broker);
    }

    /// Makes a replica a candidate again, because its broker is back on the volume that has its log.
    pub(crate) fn restore_candidate(&mut self, broker: BrokerId, is_log_complete: bool) {
        assert!(self.before.leader.is_none(), "a leader may have committed records since");
        self.remove_candidate(broker);
        if is_log_complete {
            self.after.elr.push(broker);
        } else {
            self.after.last_known_elr.push(broker);
        }
    }

    /// Empties the ELR, because a new `min.insync.replicas` may let the high watermark advance
    /// without its members. They move to the last known ELR, or else a partition without a leader
    /// would be left with no candidate.
    pub(crate) fn clear_elr(&mut self) {
        self.after.last_known_elr.append(&mut self.after.elr);
    }

    /// Replaces the ISR. `members` must include the leader.
    pub(crate) fn set_isr(&mut self, members: &[BrokerId]) {
        let Partition { isr, elr, last_known_elr, .. } = &mut self.after;
        elr.append(isr);
        isr.extend(members);
        elr.retain(|broker| !members.contains(broker));
        last_known_elr.retain(|broker| !members.contains(broker));
    }

    /// Makes a broker the leader. A broker from outside the ISR starts an ISR of its own, because
    /// the others may hold uncommitted records that it lacks, or lack some that it holds.
    pub(crate) fn elect(&mut self, broker: BrokerId) {
        if !self.after.isr.contains(&broker) {
            self.set_isr(&[broker]);
        }
        self.after.leader = Some(broker);
    }

    /// Elects a broker that may lack committed records, and whose log ends at `end_offset`.
    ///
    /// Two diverged histories may have given one leader epoch to two leaders, whose logs would then
    /// look identical. So after a fork the other replicas start empty, with the delta `sequence`.
    pub(crate) fn elect_by_log(
        &mut self,
        broker: BrokerId,
        end_offset: Offset,
        sequence: MetadataSequence,
    ) {
        if self.before.has_forked_history {
            for other in self.before.brokers().filter(|&other| other != broker) {
                self.reset_replica(other, sequence);
                self.remove_candidate(other);
            }
        }
        self.elect(broker);
        self.high_watermark = self.high_watermark.min(end_offset);
        self.after.has_forked_history = false;
    }

    /// Empties the ELR and the last known ELR, because an administrator has accepted the loss of
    /// whatever only their members hold.
    pub(crate) fn remove_candidates_outside_isr(&mut self) {
        self.after.elr.clear();
        self.after.last_known_elr.clear();
    }

    /// Makes the broker discard its log and start an empty one when it applies the delta `sequence`.
    pub(crate) fn reset_replica(&mut self, broker: BrokerId, sequence: MetadataSequence) {
        for replica in self.after.replicas.iter_mut().filter(|replica| replica.broker == broker) {
            replica.assigned_at = sequence;
        }
    }

    /// Starts a reassignment, or redirects the one in progress. New replicas start with the delta
    /// `sequence`.
    pub(crate) fn reassign(&mut self, target: Vec<BrokerId>, sequence: MetadataSequence) {
        let after = &mut self.after;
        let assign = |&broker| {
            after.assignment(broker).unwrap_or(ReplicaAssignment { broker, assigned_at: sequence })
        };
        let leaving = after.replicas.iter().filter(|replica| !target.contains(&replica.broker));
        after.replicas = target.iter().map(assign).chain(leaving.copied()).collect();
        after.reassignment = Some(Box::new(OngoingReassignment {
            original_replicas: self.before.original_replicas(),
            target_replicas: target,
        }));
    }

    /// Makes the leader load records from the bucket before it serves, or ends that.
    pub(crate) fn set_restore_point(&mut self, point: Option<RestorePoint>) {
        if let Some(point) = point {
            self.high_watermark = Offset(point.end_offset);
        }
        self.after.restore_point = point.map(Box::new);
    }

    pub(crate) fn set_pinned(&mut self, is_pinned: bool) {
        self.after.is_pinned = is_pinned;
    }

    /// Increases the partition epoch even if nothing else changes.
    pub(crate) fn bump_partition_epoch(&mut self) {
        self.must_bump_epoch = true;
    }

    /// Returns the partition with its epochs increased, or `None` if nothing has changed.
    pub(crate) fn finish(mut self) -> Option<Partition> {
        if self.after.leader.is_none()
            && let Some(broker) = self.best_candidate()
        {
            self.elect(broker);
        }
        let PartitionEdit { before, mut after, .. } = self;
        if after.isr.len() >= self.min_isr {
            after.elr.clear();
            after.last_known_elr.clear();
        }
        advance_reassignment(&mut after);
        // Each list keeps only assigned replicas, in the order of their assignment.
        let Partition { replicas, isr, elr, last_known_elr, .. } = &mut after;
        for list in [isr, elr, last_known_elr] {
            let brokers = replicas.iter().map(|replica| replica.broker);
            *list = brokers.filter(|broker| list.contains(broker)).collect();
        }
        if self.has_lost_leader || after.leader != before.leader {
            after.leader_epoch = before.leader_epoch.next();
            after.known_high_watermark = self.high_watermark;
        }
        if !self.must_bump_epoch && after == *before {
            return None;
        }
        after.partition_epoch = before.partition_epoch.next();
        // `before` comes from the store, so only a violation that this edit introduced is our bug.
        if let Some(invariant) = violated_invariant(&after) {
            assert!(
                violated_invariant(before).is_some(),
                "{invariant}: an edit turned {before:?} into {after:?}"
            );
        }
        Some(after)
    }

    /// Returns the first live member of the ISR, or else of the ELR, preferring a healthy disk.
    fn best_candidate(&self) -> Option<BrokerId> {
        let best_of = |list: &[BrokerId]| {
            let listed = self.after.brokers().filter(|broker| list.contains(broker));
            let live = listed.filter(|&broker| is_live(self.state, broker));
            live.min_by_key(|broker| self.avoided.contains(broker))
        };
        best_of(&self.after.isr).or_else(|| best_of(&self.after.elr))
    }
}

/// Drops the replicas that a reassignment no longer needs, and ends the reassignment once it is
/// complete.
///
/// An election candidate is dropped only when every target replica is in the ISR, and so holds all
/// committed records whatever `min.insync.replicas` is.
fn advance_reassignment(partition: &mut Partition) {
    let Some(reassignment) = partition.reassignment.as_deref().cloned() else { return };
    let OngoingReassignment { original_replicas: original, target_replicas: target } = reassignment;
    // Without a leader, any log may turn out to be the best.
    let is_dispensable =
        |broker| partition.leader.is_some() && !partition.is_election_candidate(broker);
    let is_in_isr = |broker| partition.isr.contains(broker);
    let is_complete = target.iter().all(is_in_isr)
        || (target.len() == original.len()
            && target.iter().all(|broker| original.contains(broker) || is_in_isr(broker))
            && partition
                .brokers()
                .all(|broker| target.contains(&broker) || is_dispensable(broker)));
    let stays = |&ReplicaAssignment { broker, .. }: &ReplicaAssignment| {
        let is_abandoned = is_dispensable(broker) && !original.contains(&broker);
        target.contains(&broker) || !(is_complete || is_abandoned)
    };
    let replicas = partition.replicas.iter().copied().filter(stays).collect();
    if is_complete {
        if partition.leader.is_some_and(|leader| !target.contains(&leader)) {
            partition.leader = target.first().copied();
        }
        partition.reassignment = None;
    }
    partition.replicas = replicas;
}

/// Returns a new partition. At least one of its replicas must be on a live broker.
///
/// The other replicas start outside the ISR. If the live ones are fewer than `min_isr`, nothing can
/// be committed, so an empty log holds every committed record and the others start in the ELR.
/// Otherwise records are committed without them, and they must catch up like any other follower.
pub(crate) fn new_partition(
    state: &ClusterState,
    replicas: Vec<ReplicaAssignment>,
    min_isr: usize,
) -> Partition {
    let brokers = replicas.iter().map(|replica| replica.broker);
    let (isr, mut elr): (Vec<_>, Vec<_>) = brokers.partition(|&broker| is_live(state, broker));
    if isr.len() >= min_isr {
        elr.clear();
    }
    let leader = *isr.first().expect("a new partition has a replica on a live broker");
    let partition = Partition { replicas, leader: Some(leader), isr, elr, ..Partition::default() };
    assert_eq!(violated_invariant(&partition), None, "in the new {partition:?}");
    partition
}

/// Returns the first invariant of a partition that does not hold.
fn violated_invariant(partition: &Partition) -> Option<&'static str> {
    let Partition { leader, isr, elr, last_known_elr, reassignment, .. } = partition;
    let candidates = || isr.iter().chain(elr).chain(last_known_elr).copied();
    let is_assigned = |broker| partition.assignment(broker).is_some();
    if has_duplicate(partition.brokers()) {
        return Some("a broker has at most one replica of a partition");
    }
    if leader.is_some_and(|leader| !isr.contains(&leader)) {
        return Some("the leader is in the ISR");
    }
    if !candidates().all(is_assigned) {
        return Some("the ISR, the ELR and the last known ELR are within the replicas");
    }
    if has_duplicate(candidates()) {
        return Some("the ISR, the ELR and the last known ELR are disjoint");
    }
    let OngoingReassignment { original_replicas, target_replicas } = reassignment.as_deref()?;
    if has_duplicate(original_replicas.iter().copied())
        || has_duplicate(target_replicas.iter().copied())
    {
        return Some("a reassignment names each broker once");
    }
    if !target_replicas.iter().copied().all(is_assigned) {
        return Some("the target replicas of a reassignment are assigned");
    }
    None
}

fn has_duplicate(mut brokers: impl Iterator<Item = BrokerId>) -> bool {
    let mut seen = BTreeSet::new();
    brokers.any(|broker| !seen.insert(broker))
}

/// Removes a broker from a list, and returns whether the list contained it.
fn remove(list: &mut Vec<BrokerId>, broker: BrokerId) -> bool {
    let length = list.len();
    list.retain(|&other| other != broker);
    list.len() < length
}
