//! A group of the classic protocol: all members join, their leader assigns, and all sync.

mod join;
mod rebalance;
mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{MetadataSequence, Moment, Timestamp};

use crate::embedded::{CONSUMER, subscribed_topics};
use crate::step::Step;
use crate::{
    ClassicDescription, ClassicMemberDescription, ClientInfo, DelayedResponse, GroupError,
    MAX_GROUP_BYTES, MemberIdentity, Protocol, SyncRequest, SyncResponse, size,
};

#[derive(Debug)]
pub(crate) struct Classic<W> {
    pub(crate) phase: Phase,
    /// When the phase began.
    pub(crate) since: Timestamp,
    pub(crate) generation: i32,
    /// The position of the cluster state when the generation began.
    pub(crate) assigned_at: MetadataSequence,
    /// Empty in a group that has only ever kept offsets.
    pub(crate) protocol_type: String,
    pub(crate) protocol: Option<String>,
    pub(crate) leader: Option<String>,
    pub(crate) members: BTreeMap<String, Member<W>>,
    /// Ids that were given out and have not joined yet, and until when they may.
    invited: BTreeMap<String, Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    Empty,
    /// The first members wait for others until `deadline`, which each puts off, up to `limit`.
    Gathering {
        deadline: Moment,
        limit: Moment,
    },
    Joining {
        deadline: Moment,
    },
    Syncing,
    Stable,
}

#[derive(Debug)]
pub(crate) struct Member<W> {
    pub(crate) instance: Option<String>,
    pub(crate) client: ClientInfo,
    pub(crate) session_timeout: Duration,
    pub(crate) rebalance_timeout: Duration,
    pub(crate) protocols: Vec<Protocol>,
    pub(crate) assignment: Bytes,
    /// A member that waits for us sends no heartbeat, and does not expire.
    joining: Option<W>,
    syncing: Option<W>,
    heard: Moment,
    /// Until it has asked for this generation's assignment.
    sync_deadline: Option<Moment>,
}

impl<W> Classic<W> {
    pub(crate) fn new(since: Timestamp) -> Classic<W> {
        Classic {
            phase: Phase::Empty,
            since,
            generation: 0,
            assigned_at: MetadataSequence::default(),
            protocol_type: String::new(),
            protocol: None,
            leader: None,
            members: BTreeMap::new(),
            invited: BTreeMap::new(),
        }
    }

    pub(crate) fn state(&self) -> &'static str {
        match self.phase {
            Phase::Empty => "Empty",
            Phase::Gathering { .. } | Phase::Joining { .. } => "PreparingRebalance",
            Phase::Syncing => "CompletingRebalance",
            Phase::Stable => "Stable",
        }
    }

    pub(crate) fn has_invited(&self) -> bool {
        !self.invited.is_empty()
    }

    /// The memory that the members take, and the ids that were given out.
    pub(crate) fn size_bytes(&self) -> usize {
        if self.members.is_empty() && self.invited.is_empty() {
            return self.protocol_type.len();
        }
        let ids = self.members.keys().chain(self.invited.keys());
        let ids_bytes: usize = ids.map(|id| size::ITEM_BYTES + id.len()).sum();
        let members = self.members.values().map(|it| it.size_bytes() + it.assignment.len());
        size::MEMBERS_BYTES + self.protocol_type.len() + ids_bytes + members.sum::<usize>()
    }

    pub(crate) fn sync(&mut self, step: &mut Step<'_, W>, sync: SyncRequest<'_>, waiter: W) {
        let differs = |stated: Option<&str>, ours: Option<&str>| {
            stated.zip(ours).is_some_and(|(a, b)| a != b)
        };
        let assigned_bytes: usize = sync.assignments.iter().map(|(_, it)| it.len()).sum();
        let is_assigning = self.phase == Phase::Syncing && self.is_leader(sync.from.member_id);
        let checked = self.check_sender(sync.from).and_then(|()| {
            if differs(sync.protocol_type, Some(&self.protocol_type))
                || differs(sync.protocol, self.protocol.as_deref())
            {
                return Err(GroupError::InconsistentProtocol);
            } else if assigned_bytes > MAX_GROUP_BYTES {
                return Err(GroupError::InvalidRequest("the assignments take more than 48 MiB"));
            } else if is_assigning {
                let present_bytes = self.members.values().map(|it| it.assignment.len()).sum();
                step.reserve(assigned_bytes.saturating_sub(present_bytes))?;
            }
            self.check_not_joining()
        });
        if let Err(error) = checked {
            return step.answer(waiter, DelayedResponse::Sync(Err(error)));
        }
        let member = self.members.get_mut(sync.from.member_id).expect("the sender was checked");
        member.sync_deadline = None;
        if let Some(earlier) = member.syncing.replace(waiter) {
            step.answer(earlier, DelayedResponse::Sync(Err(GroupError::RebalanceInProgress)));
        }
        if is_assigning {
            let mut assignments = BTreeMap::from_iter(sync.assignments);
            for (id, member) in &mut self.members {
                member.assignment = assignments.remove(id).unwrap_or_default();
            }
            self.enter(step, Phase::Stable);
            self.store(step);
        }
        if self.phase == Phase::Stable {
            for member in self.members.values_mut() {
                let Some(waiter) = member.syncing.take() else { continue };
                member.heard = step.now;
                let synced = SyncResponse {
                    protocol_type: Some(self.protocol_type.clone()),
                    protocol: self.protocol.clone(),
                    assignment: member.assignment.clone(),
                };
                step.answer(waiter, DelayedResponse::Sync(Ok(synced)));
            }
        }
    }

    pub(crate) fn heartbeat(
        &mut self,
        now: Moment,
        from: MemberIdentity<'_>,
    ) -> Result<(), GroupError> {
        self.check_sender(from)?;
        self.hear(now, from.member_id);
        self.check_not_joining()
    }

    /// An administrator removes a static member by its instance id alone.
    pub(crate) fn leave(
        &mut self,
        step: &mut Step<'_, W>,
        leaving: &[MemberIdentity<'_>],
    ) -> Vec<Result<(), GroupError>> {
        step.has_changed_members = true;
        let mut has_lost_member = false;
        let leave_one = |from: &MemberIdentity<'_>| {
            let by_instance =
                self.holder_of(from.instance_id).filter(|_| from.member_id.is_empty());
            let id = by_instance.unwrap_or(from.member_id).to_owned();
            if self.invited.remove(&id).is_none() {
                self.check_member(&id, from.instance_id)?;
                self.remove(step, &id, "a member has left");
                has_lost_member = true;
            }
            Ok(())
        };
        let results = leaving.iter().map(leave_one).collect();
        self.advance(step, has_lost_member);
        results
    }

    pub(crate) fn check_commit(
        &mut self,
        now: Moment,
        from: MemberIdentity<'_>,
    ) -> Result<(), GroupError> {
        if from.epoch < 0 && self.phase == Phase::Empty {
            return Ok(());
        }
        self.check_sender(from)?;
        if self.phase == Phase::Syncing {
            return Err(GroupError::RebalanceInProgress);
        }
        self.hear(now, from.member_id);
        Ok(())
    }

    /// `None` unless the members are consumers whose subscriptions are known.
    pub(crate) fn subscribed_topics(&self) -> Option<BTreeSet<&str>> {
        let mut topics = BTreeSet::new();
        for member in self.members.values() {
            let protocol = self.protocol.as_deref().filter(|_| self.protocol_type == CONSUMER)?;
            topics.extend(subscribed_topics(member.metadata(protocol)).ok()?);
        }
        Some(topics)
    }

    pub(crate) fn describe(&self) -> ClassicDescription {
        let protocol = self.protocol.as_deref().filter(|_| self.phase == Phase::Stable);
        let members = self.members.iter().map(|(id, member)| ClassicMemberDescription {
            id: id.clone(),
            instance_id: member.instance.clone(),
            client: member.client.clone(),
            metadata: protocol.map(|it| member.metadata(it).clone()).unwrap_or_default(),
            assignment: member.assignment.clone(),
        });
        ClassicDescription {
            state: self.state(),
            protocol_type: self.protocol_type.clone(),
            protocol: protocol.unwrap_or_default().to_owned(),
            members: members.collect(),
        }
    }

    fn hear(&mut self, now: Moment, id: &str) {
        self.members.get_mut(id).expect("the sender was checked").heard = now;
    }

    fn check_not_joining(&self) -> Result<(), GroupError> {
        matches!(self.phase, Phase::Syncing | Phase::Stable)
            .then_some(())
            .ok_or(GroupError::RebalanceInProgress)
    }

    pub(crate) fn check_sender(&self, from: MemberIdentity<'_>) -> Result<(), GroupError> {
        self.check_member(from.member_id, from.instance_id)?;
        (from.epoch == self.generation).then_some(()).ok_or(GroupError::IllegalGeneration)
    }

    fn check_member(&self, id: &str, instance: Option<&str>) -> Result<(), GroupError> {
        match self.members.get(id) {
            Some(member) if instance.is_none() || member.instance.as_deref() == instance => Ok(()),
            _ if self.holder_of(instance).is_some() => Err(GroupError::FencedInstanceId),
            _ => Err(GroupError::UnknownMemberId),
        }
    }

    fn holder_of(&self, instance: Option<&str>) -> Option<&str> {
        let instance = Some(instance?);
        self.members.iter().find(|(_, it)| it.instance.as_deref() == instance).map(|(id, _)| &**id)
    }

    fn is_leader(&self, id: &str) -> bool {
        self.leader.as_deref() == Some(id)
    }

    fn enter(&mut self, step: &Step<'_, W>, phase: Phase) {
        (self.phase, self.since) = (phase, step.latest);
    }
}

impl<W> Member<W> {
    /// Without its id and its assignment.
    fn size_bytes(&self) -> usize {
        size::classic_member(self.instance.as_deref(), &self.client, &self.protocols)
    }

    /// One that has joined since the group chose may lack its protocol.
    pub(crate) fn metadata(&self, protocol: &str) -> &Bytes {
        &self.protocols.iter().find(|it| it.name == protocol).unwrap_or(&self.protocols[0]).metadata
    }

    /// Ends what it is waiting for.
    pub(crate) fn dismiss(&mut self, step: &mut Step<'_, W>, id: &str, error: GroupError) {
        if let Some(waiter) = self.joining.take() {
            step.refuse_join(waiter, id, error.clone());
        }
        if let Some(waiter) = self.syncing.take() {
            self.heard = step.now;
            step.answer(waiter, DelayedResponse::Sync(Err(error)));
        }
    }
}

/// Whether one of `offered` is among the protocols of each of `others`.
pub(crate) fn has_common_protocol<'a>(
    offered: &[Protocol],
    others: impl Iterator<Item = &'a [Protocol]> + Clone,
) -> bool {
    offered.iter().any(|it| is_common(&it.name, others.clone()))
}

fn is_common<'a>(name: &str, mut all: impl Iterator<Item = &'a [Protocol]>) -> bool {
    all.all(|protocols| protocols.iter().any(|it| it.name == name))
}
