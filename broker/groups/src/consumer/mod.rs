//! A group of KIP-848: the broker assigns, and each member moves to its target at its own pace.

mod assignor;
mod classic_members;
mod heartbeat;
mod holding;
mod migration;
mod topics;

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::{MetadataSequence, Moment, PartitionId, Timestamp};
use millrace_metadata::ClusterState;

pub(crate) use holding::{Holding, Progress};

use crate::record::{Key, StoredEpoch, Value};
use crate::step::{GroupContext, Step};
use crate::{
    ConsumerDescription, ConsumerMemberDescription, GroupError, MemberIdentity, MemberMetadata,
    NamedPartition, OffsetAndMetadata, Partitions, size,
};
use assignor::Assignor;
use holding::Held;
use topics::Topics;

#[derive(Debug, Default)]
pub(crate) struct Consumer {
    /// Rises with each change to the members, their subscriptions or their topics.
    pub(crate) epoch: i32,
    /// The position of the cluster state when the epoch began.
    pub(crate) assigned_at: MetadataSequence,
    /// The epoch that the targets are for.
    pub(crate) assignment_epoch: i32,
    /// When it last lost its last member. Its offsets age from then, as a classic group's do.
    pub(crate) emptied_at: Option<Timestamp>,
    topics: Topics,
    members: BTreeMap<String, Member>,
    held: Held,
}

#[derive(Debug, Default)]
pub(crate) struct Member {
    pub(crate) profile: MemberMetadata,
    pub(crate) holding: Holding,
    pub(crate) target: Partitions,
    session_end: Moment,
    /// By when it must have given up its partitions; or, if it is classic, joined or synced.
    rebalance_end: Option<Moment>,
}

impl Consumer {
    /// Every session starts anew.
    pub(crate) fn restore(
        StoredEpoch { epoch, topics_hash, assigned_at }: StoredEpoch,
        assignment_epoch: i32,
        members: impl Iterator<Item = (String, MemberMetadata, Holding, Partitions)>,
        surroundings: &GroupContext<'_>,
    ) -> Consumer {
        let mut group = Consumer {
            epoch,
            assigned_at,
            assignment_epoch,
            topics: Topics::with_hash(topics_hash),
            ..Consumer::default()
        };
        for (id, profile, holding, target) in members {
            let is_revoking = holding.progress == Progress::Revoking;
            let rebalance_end = is_revoking.then(|| surroundings.now + profile.rebalance_timeout);
            group.held.exchange(&Holding::default(), &holding);
            let mut member =
                Member { profile, holding, target, rebalance_end, ..Member::default() };
            member.hear(surroundings);
            group.members.insert(id, member);
        }
        group
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub(crate) fn state(&self) -> &'static str {
        match self.members.values() {
            _ if self.is_empty() => "Empty",
            _ if self.epoch > self.assignment_epoch => "Assigning",
            all if all.clone().all(|it| it.holding.is_at(self.assignment_epoch)) => "Stable",
            _ => "Reconciling",
        }
    }

    /// The memory that the members take.
    pub(crate) fn size_bytes(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let member_bytes = |(id, member): (&String, &Member)| {
            let Member { profile, holding, target, .. } = member;
            // A partition that a member holds is also in `held`, and in its holding's `since`.
            let count = target.len() + 2 * (holding.assigned.len() + holding.revoking.len());
            size::consumer_member(id, profile) + count * size::PARTITION_BYTES
        };
        size::MEMBERS_BYTES + self.members.iter().map(member_bytes).sum::<usize>()
    }

    /// Takes from the budget what the member needs beyond what it, or its last process, has.
    fn reserve<W>(
        &self,
        step: &mut Step<'_, W>,
        id: &str,
        profile: &MemberMetadata,
    ) -> Result<(), GroupError> {
        let former = || self.members.get(self.holder_of(profile.instance_id.as_deref())?);
        let present = self.members.get(id).or_else(former);
        let present_bytes = present.map_or(0, |it| size::consumer_member(id, &it.profile));
        step.reserve(size::consumer_member(id, profile).saturating_sub(present_bytes))
    }

    /// Takes in what a member says of itself, and moves it towards its target. Returns whether its
    /// assignment has changed.
    fn reconcile<W>(
        &mut self,
        step: &mut Step<'_, W>,
        id: &str,
        profile: MemberMetadata,
        owned: Option<&Partitions>,
    ) -> bool {
        let is_new = !self.members.contains_key(id);
        if is_new {
            step.note(id, "a member joins");
        }
        let member = self.members.entry(id.to_owned()).or_default();
        let has_resubscribed =
            (&member.profile.topics, &member.profile.regex) != (&profile.topics, &profile.regex);
        if is_new || member.profile != profile {
            step.write(Key::Profile(id), Value::Profile(&profile));
            member.profile = profile;
        }
        member.hear(step);
        self.review_topics(step, has_resubscribed || is_new);
        if self.epoch > self.assignment_epoch {
            self.assign(step);
        }

        let member = self.members.get_mut(id).expect("it was just put in");
        let Some(next) =
            member.holding.next(self.assignment_epoch, &member.target, owned, &self.held)
        else {
            return false;
        };
        self.held.exchange(&member.holding, &next);
        step.write(Key::Holding(id), Value::Holding(&next));
        member.rebalance_end = None;
        std::mem::replace(&mut member.holding, next).assigned != member.holding.assigned
    }

    /// Starts an epoch if the members have changed, or what they subscribe to.
    fn review_topics<W>(&mut self, step: &mut Step<'_, W>, has_changed: bool) {
        let profiles = self.members.values().map(|member| &member.profile);
        if self.topics.refresh(step.state, profiles, has_changed) || has_changed {
            self.epoch = self.epoch.saturating_add(1);
            self.assigned_at = step.state.position().sequence;
            self.store_epoch(step);
        }
    }

    fn store_epoch<W>(&self, step: &mut Step<'_, W>) {
        let (epoch, topics_hash, assigned_at) = (self.epoch, self.topics.hash, self.assigned_at);
        step.write(Key::Epoch, Value::Epoch(StoredEpoch { epoch, topics_hash, assigned_at }));
    }

    fn assign<W>(&mut self, step: &mut Step<'_, W>) {
        let assignor = self.assignor();
        // A static member's place must not depend on the id of its present process.
        let mut members = Vec::from_iter(&mut self.members);
        members.sort_by(|(_, a), (_, b)| a.profile.instance_id.cmp(&b.profile.instance_id));
        let wishes =
            members.iter().map(|(_, it)| (self.topics.of(step.state, &it.profile), &it.target));
        let targets = assignor.assign(step.state, &wishes.collect::<Vec<_>>());
        for ((id, member), target) in members.into_iter().zip(targets) {
            if member.target != target {
                step.write(Key::Target(id), Value::Target(&target));
                member.target = target;
            }
        }
        self.assignment_epoch = self.epoch;
        step.write(Key::AssignmentEpoch, Value::AssignmentEpoch(self.epoch));
    }

    /// The one that most members ask for.
    fn assignor(&self) -> Assignor {
        let votes = |it: Assignor| {
            self.members
                .values()
                .filter(|member| member.profile.assignor.as_deref() == Some(it.name()))
                .count()
        };
        if votes(Assignor::Range) > votes(Assignor::Uniform) {
            Assignor::Range
        } else {
            Assignor::Uniform
        }
    }

    fn remove<W>(&mut self, step: &mut Step<'_, W>, ids: &[String], why: &str) {
        for (id, member) in ids.iter().filter_map(|id| Some((id, self.members.remove(id)?))) {
            step.note(id, why);
            self.held.exchange(&member.holding, &Holding::default());
            erase_member(step, id);
        }
        if self.is_empty() && !ids.is_empty() {
            self.emptied_at = Some(step.latest);
        }
        if !ids.is_empty() && !self.has_only_classic_members() {
            self.review_topics(step, true);
        }
    }

    pub(crate) fn remove_everyone<W>(&mut self, step: &mut Step<'_, W>, why: &str) {
        self.remove(step, &Vec::from_iter(self.members.keys().cloned()), why);
    }

    pub(crate) fn next_deadline(&self) -> Option<Moment> {
        self.members.values().map(Member::deadline).min()
    }

    pub(crate) fn handle_timer<W>(&mut self, step: &mut Step<'_, W>) {
        let late = self.members.iter().filter(|(_, member)| member.deadline() <= step.now);
        self.remove(
            step,
            &Vec::from_iter(late.map(|(id, _)| id.clone())),
            "a member has timed out",
        );
    }

    /// Of a commit or a fetch of offsets.
    pub(crate) fn check_sender(
        &self,
        from: MemberIdentity<'_>,
        can_state_epoch: bool,
    ) -> Result<(), GroupError> {
        let member = self.member(from.member_id, None)?;
        match (member.profile.classic.is_some(), from.epoch == member.holding.epoch) {
            (false, _) if !can_state_epoch => Err(GroupError::CommitVersionTooOld),
            (_, true) => Ok(()),
            (true, false) => Err(GroupError::IllegalGeneration),
            (false, false) => Err(GroupError::StaleMemberEpoch),
        }
    }

    /// A commit may cross the heartbeat that raises its member's epoch (KIP-1251).
    pub(crate) fn check_commit(
        &self,
        from: MemberIdentity<'_>,
        can_state_epoch: bool,
        offsets: &[(NamedPartition, OffsetAndMetadata)],
    ) -> Result<(), GroupError> {
        let holding = &self.member(from.member_id, None)?.holding;
        let is_held = |((_, index), it): &(NamedPartition, OffsetAndMetadata)| {
            it.topic_id.is_some_and(|topic| {
                holding.has_held(PartitionId { topic, index: *index }, from.epoch)
            })
        };
        match self.check_sender(from, can_state_epoch) {
            Err(GroupError::StaleMemberEpoch)
                if !offsets.is_empty() && offsets.iter().all(is_held) =>
            {
                Ok(())
            }
            checked => checked,
        }
    }

    pub(crate) fn subscribed_topics<'a>(&'a self, state: &'a ClusterState) -> BTreeSet<&'a str> {
        topics::names(state, self.members.values().map(|member| &member.profile))
    }

    pub(crate) fn describe(&self) -> ConsumerDescription {
        let members = self.members.iter().map(|(id, member)| ConsumerMemberDescription {
            id: id.clone(),
            epoch: member.holding.epoch,
            metadata: member.profile.clone(),
            assignment: member.holding.assigned.clone(),
            target_assignment: member.target.clone(),
        });
        ConsumerDescription {
            state: self.state(),
            epoch: self.epoch,
            assignment_epoch: self.assignment_epoch,
            assignor: self.assignor().name(),
            members: members.collect(),
        }
    }

    pub(crate) fn erase<W>(&self, step: &mut Step<'_, W>) {
        self.members.keys().for_each(|id| erase_member(step, id));
        step.erase(Key::AssignmentEpoch);
        step.erase(Key::Epoch);
    }

    fn member(&self, id: &str, instance: Option<&str>) -> Result<&Member, GroupError> {
        match self.members.get(id) {
            Some(member)
                if instance.is_none() || member.profile.instance_id.as_deref() == instance =>
            {
                Ok(member)
            }
            _ if self.holder_of(instance).is_some() => Err(GroupError::FencedInstanceId),
            _ => Err(GroupError::UnknownMemberId),
        }
    }

    fn holder_of(&self, instance: Option<&str>) -> Option<&str> {
        let instance = Some(instance?);
        let mut members = self.members.iter();
        members.find(|(_, it)| it.profile.instance_id.as_deref() == instance).map(|(id, _)| &**id)
    }
}

impl Member {
    fn hear(&mut self, surroundings: &GroupContext<'_>) {
        let own = self.profile.classic.as_ref().map(|(session_timeout, _)| *session_timeout);
        self.session_end =
            surroundings.now + own.unwrap_or(surroundings.settings.consumer_session_timeout);
    }

    fn deadline(&self) -> Moment {
        self.rebalance_end.map_or(self.session_end, |end| end.min(self.session_end))
    }

    fn store<W>(&self, step: &mut Step<'_, W>, id: &str) {
        step.write(Key::Profile(id), Value::Profile(&self.profile));
        step.write(Key::Target(id), Value::Target(&self.target));
        step.write(Key::Holding(id), Value::Holding(&self.holding));
    }
}

fn erase_member<W>(step: &mut Step<'_, W>, id: &str) {
    [Key::Holding(id), Key::Target(id), Key::Profile(id)]
        .into_iter()
        .for_each(|key| step.erase(key));
}
