//! A group that uses the consumer protocol (KIP-848). The group coordinator computes a target
//! assignment, and each member reconciles towards its own target at its own pace.

mod assignor;
mod classic_members;
mod heartbeat;
mod migration;
mod subscriptions;

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::{MetadataSequence, Moment, PartitionId, Timestamp};
use millrace_metadata::ClusterState;

use crate::reconciliation::{CurrentAssignment, MemberState, PartitionOwners};
use crate::record::{Key, StoredEpoch, Value};
use crate::update::{GroupContext, GroupUpdate};
use crate::{
    ConsumerDescription, ConsumerMemberDescription, GroupError, MemberIdentity, MemberMetadata,
    NamedPartition, OffsetAndMetadata, Partitions, size,
};
use assignor::{Assignor, Subscriber};
use subscriptions::Subscriptions;

#[derive(Debug, Default)]
pub(crate) struct ConsumerGroup {
    /// The group epoch. It increases with each change to the members, their subscriptions, the
    /// topics that they subscribe to, or the assignor that most of them request.
    ///
    /// Invariant: it never decreases.
    pub(crate) epoch: i32,
    /// The position of the cluster state when the group epoch began.
    pub(crate) assigned_at: MetadataSequence,
    /// The group epoch for which the target assignment was computed.
    pub(crate) assignment_epoch: i32,
    /// The time at which the group last became empty. Its offsets age from then, as those of a
    /// classic group do.
    pub(crate) emptied_at: Option<Timestamp>,
    /// The topics that the members' subscriptions resolve to.
    subscriptions: Subscriptions,
    /// The members, by member id.
    members: BTreeMap<String, Member>,
    /// The number of members that own each partition.
    ///
    /// Invariant: it counts exactly the partitions in the members' current assignments.
    owners: PartitionOwners,
}

#[derive(Debug, Default)]
pub(crate) struct Member {
    /// What the member has reported about itself.
    pub(crate) metadata: MemberMetadata,
    /// The partitions that the member owns, and its member epoch.
    pub(crate) current: CurrentAssignment,
    /// The partitions that the member is to own in the group's assignment epoch.
    pub(crate) target: Partitions,
    /// The time at which the member's session expires.
    session_deadline: Moment,
    /// The time by which the member must have revoked its partitions or, if it uses the classic
    /// protocol, must have sent its next JoinGroup or SyncGroup.
    rebalance_deadline: Option<Moment>,
}

impl ConsumerGroup {
    /// Rebuilds a group from its records. Every member's session starts again.
    pub(crate) fn restore(
        StoredEpoch { epoch, topics_hash, assigned_at }: StoredEpoch,
        assignment_epoch: i32,
        members: impl Iterator<Item = (String, MemberMetadata, CurrentAssignment, Partitions)>,
        context: &GroupContext<'_>,
    ) -> ConsumerGroup {
        let mut group = ConsumerGroup {
            epoch,
            assigned_at,
            assignment_epoch,
            subscriptions: Subscriptions::with_hash(topics_hash),
            ..ConsumerGroup::default()
        };
        for (id, metadata, current, target) in members {
            let is_revoking = current.state == MemberState::UnrevokedPartitions;
            let rebalance_deadline = is_revoking.then(|| context.now + metadata.rebalance_timeout);
            group.owners.restore(&current);
            let mut member =
                Member { metadata, current, target, rebalance_deadline, ..Member::default() };
            member.renew_session(context);
            group.members.insert(id, member);
        }
        group
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// Returns Kafka's name for the group's state.
    pub(crate) fn state_name(&self) -> &'static str {
        if self.is_empty() {
            return "Empty";
        }
        if self.epoch > self.assignment_epoch {
            return "Assigning";
        }
        let is_reconciled =
            |member: &Member| member.current.is_reconciled_to(self.assignment_epoch);
        if self.members.values().all(is_reconciled) { "Stable" } else { "Reconciling" }
    }

    /// Returns the estimated memory of the members.
    pub(crate) fn size_bytes(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let member_bytes = |(id, member): (&String, &Member)| {
            let Member { metadata, current, target, .. } = member;
            // A partition that a member owns is also in `owners` and in `owned_since`.
            let count = target.len() + 2 * (current.assigned.len() + current.revoking.len());
            size::consumer_member(id, metadata) + count * size::PARTITION_BYTES
        };
        size::MEMBERS_BYTES + self.members.iter().map(member_bytes).sum::<usize>()
    }

    /// Reserves the memory that the member needs beyond what it already uses, or what the static
    /// member that it replaces uses.
    fn reserve<W>(
        &self,
        update: &mut GroupUpdate<'_, W>,
        id: &str,
        metadata: &MemberMetadata,
    ) -> Result<(), GroupError> {
        let replaced = || self.members.get(self.static_member_id(metadata.instance_id.as_deref())?);
        let existing = self.members.get(id).or_else(replaced);
        let existing_bytes =
            existing.map_or(0, |member| size::consumer_member(id, &member.metadata));
        update.reserve(size::consumer_member(id, metadata).saturating_sub(existing_bytes))
    }

    /// Adds or updates a member, computes a new target assignment if one is needed, and moves the
    /// member one step towards its target. Returns whether the member's assignment has changed.
    fn reconcile<W>(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        id: &str,
        metadata: MemberMetadata,
        owned: Option<&Partitions>,
    ) -> bool {
        let is_new = !self.members.contains_key(id);
        if is_new {
            update.log_member_event(id, "a member joins");
        }
        let changes_vote = self
            .members
            .get(id)
            .is_some_and(|member| member.metadata.assignor != metadata.assignor);
        let previous_assignor = changes_vote.then(|| self.assignor());
        let member = self.members.entry(id.to_owned()).or_default();
        let has_resubscribed =
            member.metadata.topics != metadata.topics || member.metadata.regex != metadata.regex;
        if is_new || member.metadata != metadata {
            update.write(Key::MemberMetadata(id), Value::MemberMetadata(&metadata));
            member.metadata = metadata;
        }
        member.renew_session(update);
        let has_new_assignor =
            previous_assignor.is_some_and(|previous| previous != self.assignor());
        self.bump_epoch_if_changed(update, has_resubscribed || is_new || has_new_assignor);
        if self.epoch > self.assignment_epoch {
            self.assign(update);
        }

        let member = self.members.get_mut(id).expect("the member was just inserted");
        let Some(next) =
            member.current.next(self.assignment_epoch, &member.target, owned, &self.owners)
        else {
            return false;
        };
        self.owners.transfer(&member.current, &next);
        update.write(Key::CurrentAssignment(id), Value::CurrentAssignment(&next));
        member.rebalance_deadline = None;
        let has_changed = next.assigned != member.current.assigned;
        member.current = next;
        has_changed
    }

    /// Bumps the group epoch if the members have changed, or if the topics that they subscribe to
    /// have.
    fn bump_epoch_if_changed<W>(&mut self, update: &mut GroupUpdate<'_, W>, has_changed: bool) {
        let members = self.members.values().map(|member| &member.metadata);
        let have_topics_changed = self.subscriptions.refresh(update.state, members, has_changed);
        if have_topics_changed || has_changed {
            self.epoch = self.epoch.saturating_add(1);
            self.assigned_at = update.state.position().sequence;
            self.store_epoch(update);
        }
    }

    fn store_epoch<W>(&self, update: &mut GroupUpdate<'_, W>) {
        let stored = StoredEpoch {
            epoch: self.epoch,
            topics_hash: self.subscriptions.hash,
            assigned_at: self.assigned_at,
        };
        update.write(Key::GroupEpoch, Value::GroupEpoch(stored));
    }

    /// Computes and stores the target assignment for the current group epoch.
    fn assign<W>(&mut self, update: &mut GroupUpdate<'_, W>) {
        let assignor = self.assignor();
        // Sort by instance id, so that a static member's target does not depend on the member id of
        // its current process.
        let mut members = Vec::from_iter(&mut self.members);
        members.sort_by(|(_, left), (_, right)| {
            left.metadata.instance_id.cmp(&right.metadata.instance_id)
        });
        let subscribers = members.iter().map(|(_, member)| Subscriber {
            topics: self.subscriptions.topics_of(update.state, &member.metadata),
            previous_target: &member.target,
        });
        let targets = assignor.assign(update.state, &Vec::from_iter(subscribers));
        for ((id, member), target) in members.into_iter().zip(targets) {
            if member.target != target {
                update.write(Key::TargetAssignment(id), Value::TargetAssignment(&target));
                member.target = target;
            }
        }
        self.assignment_epoch = self.epoch;
        update.write(Key::AssignmentEpoch, Value::AssignmentEpoch(self.epoch));
    }

    /// Returns the assignor that most members request. A tie selects `uniform`.
    fn assignor(&self) -> Assignor {
        let votes = |assignor: Assignor| {
            let requested = self.members.values().map(|member| member.metadata.assignor.as_deref());
            requested.filter(|name| *name == Some(assignor.name())).count()
        };
        if votes(Assignor::Range) > votes(Assignor::Uniform) {
            Assignor::Range
        } else {
            Assignor::Uniform
        }
    }

    fn remove<W>(&mut self, update: &mut GroupUpdate<'_, W>, ids: &[String], reason: &str) {
        if ids.is_empty() {
            return;
        }
        for id in ids {
            let Some(member) = self.members.remove(id) else { continue };
            update.log_member_event(id, reason);
            self.owners.transfer(&member.current, &CurrentAssignment::default());
            write_member_tombstones(update, id);
        }
        if self.is_empty() {
            self.emptied_at = Some(update.latest);
        }
        // A group that has only classic members left is downgraded, and needs no new epoch.
        if !self.has_only_classic_members() {
            self.bump_epoch_if_changed(update, true);
        }
    }

    pub(crate) fn remove_all_members<W>(&mut self, update: &mut GroupUpdate<'_, W>, reason: &str) {
        self.remove(update, &Vec::from_iter(self.members.keys().cloned()), reason);
    }

    pub(crate) fn next_deadline(&self) -> Option<Moment> {
        self.members.values().map(Member::deadline).min()
    }

    pub(crate) fn handle_timer<W>(&mut self, update: &mut GroupUpdate<'_, W>) {
        let timed_out = self.members.iter().filter(|(_, member)| member.deadline() <= update.now);
        let ids = Vec::from_iter(timed_out.map(|(id, _)| id.clone()));
        self.remove(update, &ids, "a member has timed out");
    }

    /// Checks the member id and the epoch in an offset commit or an offset fetch.
    pub(crate) fn check_sender(
        &self,
        from: MemberIdentity<'_>,
        can_state_epoch: bool,
    ) -> Result<(), GroupError> {
        let member = self.member(from.member_id, None)?;
        let is_classic = member.metadata.classic.is_some();
        if !is_classic && !can_state_epoch {
            return Err(GroupError::CommitVersionTooOld);
        }
        if from.epoch == member.current.epoch {
            return Ok(());
        }
        Err(if is_classic { GroupError::IllegalGeneration } else { GroupError::StaleMemberEpoch })
    }

    /// Checks the sender of a commit. A commit may race with the heartbeat that bumps the member's
    /// epoch, so an older epoch is accepted for partitions that the member has owned ever since
    /// (KIP-1251).
    pub(crate) fn check_commit(
        &self,
        from: MemberIdentity<'_>,
        can_state_epoch: bool,
        offsets: &[(NamedPartition, OffsetAndMetadata)],
    ) -> Result<(), GroupError> {
        let current = &self.member(from.member_id, None)?.current;
        let is_owned = |((_, index), committed): &(NamedPartition, OffsetAndMetadata)| {
            committed.topic_id.is_some_and(|topic| {
                current.has_owned(PartitionId { topic, index: *index }, from.epoch)
            })
        };
        match self.check_sender(from, can_state_epoch) {
            Err(GroupError::StaleMemberEpoch)
                if !offsets.is_empty() && offsets.iter().all(is_owned) =>
            {
                Ok(())
            }
            checked => checked,
        }
    }

    pub(crate) fn subscribed_topics<'a>(&'a self, state: &'a ClusterState) -> BTreeSet<&'a str> {
        subscriptions::topic_names(state, self.members.values().map(|member| &member.metadata))
    }

    pub(crate) fn describe(&self) -> ConsumerDescription {
        let members = self.members.iter().map(|(id, member)| ConsumerMemberDescription {
            id: id.clone(),
            epoch: member.current.epoch,
            metadata: member.metadata.clone(),
            assignment: member.current.assigned.clone(),
            target_assignment: member.target.clone(),
        });
        ConsumerDescription {
            state: self.state_name(),
            epoch: self.epoch,
            assignment_epoch: self.assignment_epoch,
            assignor: self.assignor().name(),
            members: members.collect(),
        }
    }

    /// Writes a tombstone for each record of the group and its members.
    pub(crate) fn write_tombstones<W>(&self, update: &mut GroupUpdate<'_, W>) {
        for id in self.members.keys() {
            write_member_tombstones(update, id);
        }
        update.write_tombstone(Key::AssignmentEpoch);
        update.write_tombstone(Key::GroupEpoch);
    }

    /// Checks the invariants of the fields.
    pub(crate) fn check_invariants(&self) {
        let mut owners = PartitionOwners::default();
        for member in self.members.values() {
            owners.restore(&member.current);
        }
        debug_assert_eq!(
            self.owners, owners,
            "the owner counts differ from the members' assignments"
        );
    }

    fn member(&self, id: &str, instance_id: Option<&str>) -> Result<&Member, GroupError> {
        match self.members.get(id) {
            Some(member)
                if instance_id.is_none()
                    || member.metadata.instance_id.as_deref() == instance_id =>
            {
                Ok(member)
            }
            _ if self.static_member_id(instance_id).is_some() => Err(GroupError::FencedInstanceId),
            _ => Err(GroupError::UnknownMemberId),
        }
    }

    /// Returns the id of the member that has this instance id.
    fn static_member_id(&self, instance_id: Option<&str>) -> Option<&str> {
        let instance_id = instance_id?;
        let has_instance_id =
            |member: &Member| member.metadata.instance_id.as_deref() == Some(instance_id);
        let (id, _) = self.members.iter().find(|(_, member)| has_instance_id(member))?;
        Some(id)
    }
}

impl Member {
    fn renew_session(&mut self, context: &GroupContext<'_>) {
        let session_timeout = match &self.metadata.classic {
            Some((session_timeout, _)) => *session_timeout,
            None => context.settings.consumer_session_timeout,
        };
        self.session_deadline = context.now + session_timeout;
    }

    fn deadline(&self) -> Moment {
        self.rebalance_deadline
            .map_or(self.session_deadline, |deadline| deadline.min(self.session_deadline))
    }

    fn store<W>(&self, update: &mut GroupUpdate<'_, W>, id: &str) {
        update.write(Key::MemberMetadata(id), Value::MemberMetadata(&self.metadata));
        update.write(Key::TargetAssignment(id), Value::TargetAssignment(&self.target));
        update.write(Key::CurrentAssignment(id), Value::CurrentAssignment(&self.current));
    }
}

fn write_member_tombstones<W>(update: &mut GroupUpdate<'_, W>, id: &str) {
    for key in [Key::CurrentAssignment(id), Key::TargetAssignment(id), Key::MemberMetadata(id)] {
        update.write_tombstone(key);
    }
}
