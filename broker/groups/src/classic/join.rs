//! Taking a member in.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::{Classic, Member, Phase, has_common_protocol};
use crate::embedded::{CONSUMER, subscribed_topics};
use crate::step::Step;
use crate::{DelayedResponse, GroupError, JoinRequest, MAX_GROUP_BYTES, Protocol, size};

/// Of a client's or an instance's id, at the start of a member's.
const MAX_PREFIX_BYTES: usize = 255;
/// Ids that were given out and not yet used. Each is kept for a session.
const MAX_INVITED: usize = 5000;

impl<W> Classic<W> {
    pub(crate) fn join(&mut self, step: &mut Step<'_, W>, join: JoinRequest, waiter: W) {
        if let Err(error) = self.admit(step, &join).and_then(|()| self.reserve(step, &join)) {
            let id = if error == GroupError::MaxSizeReached { "" } else { &join.member_id };
            return step.refuse_join(waiter, id, error);
        }
        if self.members.contains_key(&join.member_id) {
            return self.rejoin(step, join, waiter);
        } else if self.invited.remove(&join.member_id).is_some() {
            return self.add(step, join.member_id.clone(), join, waiter);
        }
        let prefix = join.instance_id.as_deref().unwrap_or(&join.client.id);
        let id =
            format!("{}-{}", &prefix[..prefix.floor_char_boundary(MAX_PREFIX_BYTES)], join.nonce);
        match self.holder_of(join.instance_id.as_deref()).map(str::to_owned) {
            Some(former) => self.succeed(step, &former, id, join, waiter),
            None if join.instance_id.is_none() && join.requires_known_member_id => {
                if self.invited.len() >= MAX_INVITED {
                    return step.refuse_join(waiter, "", GroupError::MaxSizeReached);
                }
                step.refuse_join(waiter, &id, GroupError::MemberIdRequired);
                self.invited.insert(id, step.now + join.session_timeout);
            }
            None => self.add(step, id, join, waiter),
        }
    }

    fn admit(&self, step: &Step<'_, W>, join: &JoinRequest) -> Result<(), GroupError> {
        let instance = join.instance_id.as_deref();
        let is_known =
            self.members.contains_key(&join.member_id) || self.holder_of(instance).is_some();
        let theirs = self.members.values().map(|member| &member.protocols[..]);
        let is_same_type = match self.phase {
            Phase::Empty => !join.protocol_type.is_empty(),
            _ => join.protocol_type == self.protocol_type,
        };
        let others = self.members.iter().filter(|(id, it)| {
            **id != join.member_id && (instance.is_none() || it.instance.as_deref() != instance)
        });
        let size_bytes: usize = others.map(|(_, it)| Protocol::size_bytes(&it.protocols)).sum();
        let is_too_large = size_bytes + Protocol::size_bytes(&join.protocols) > MAX_GROUP_BYTES;
        if is_too_large || (!is_known && self.members.len() >= step.settings.classic_max_size) {
            Err(GroupError::MaxSizeReached)
        } else if !is_same_type || !has_common_protocol(&join.protocols, theirs) {
            Err(GroupError::InconsistentProtocol)
        } else if join.member_id.is_empty()
            || (instance.is_none() && self.invited.contains_key(&join.member_id))
        {
            Ok(())
        } else {
            self.check_member(&join.member_id, instance)
        }
    }

    /// Takes from the budget what the member needs beyond what it, or its last process, has.
    fn reserve(&self, step: &mut Step<'_, W>, join: &JoinRequest) -> Result<(), GroupError> {
        let instance = join.instance_id.as_deref();
        let present = self.members.get(self.holder_of(instance).unwrap_or(&join.member_id));
        let needed_bytes = size::classic_member(instance, &join.client, &join.protocols);
        step.reserve(needed_bytes.saturating_sub(present.map_or(0, Member::size_bytes)))
    }

    fn add(&mut self, step: &mut Step<'_, W>, id: String, join: JoinRequest, waiter: W) {
        let deadline = step.now + step.settings.classic_initial_rebalance_delay;
        match self.phase {
            Phase::Empty => {
                let limit = deadline.max(step.now + join.rebalance_timeout);
                self.enter(step, Phase::Gathering { deadline, limit });
            }
            Phase::Gathering { limit, .. } => {
                self.phase = Phase::Gathering { deadline: deadline.min(limit), limit };
            }
            _ => {}
        }
        step.note(&id, "a member joins");
        self.protocol_type = join.protocol_type;
        self.leader.get_or_insert_with(|| id.clone());
        let member = Member {
            instance: join.instance_id,
            client: join.client,
            session_timeout: join.session_timeout,
            rebalance_timeout: join.rebalance_timeout,
            protocols: join.protocols,
            assignment: Bytes::new(),
            joining: Some(waiter),
            syncing: None,
            heard: step.now,
            sync_deadline: None,
        };
        self.members.insert(id, member);
        self.advance(step, true);
    }

    /// A member with nothing new to say may only have lost its answer. A stable group's leader
    /// rejoins in order to assign anew.
    fn rejoin(&mut self, step: &mut Step<'_, W>, join: JoinRequest, waiter: W) {
        let id = join.member_id.clone();
        let is_repeat = self.members[&id].protocols == join.protocols
            && (self.phase == Phase::Syncing
                || (self.phase == Phase::Stable && !self.is_leader(&id)));
        if is_repeat {
            self.hear(step.now, &id);
            return step.answer(waiter, DelayedResponse::Join(id.clone(), Ok(self.joined(&id))));
        }
        self.update(step, &id, join).joining = Some(waiter);
        self.advance(step, true);
    }

    /// A static member's new process takes over from the old, and if it can, unnoticed (KIP-345).
    fn succeed(
        &mut self,
        step: &mut Step<'_, W>,
        former: &str,
        id: String,
        join: JoinRequest,
        waiter: W,
    ) {
        let mut member = self.members.remove(former).expect("it holds the instance id");
        member.dismiss(step, former, GroupError::FencedInstanceId);
        member.client = join.client.clone();
        let (has_same_topics, can_skip) =
            (self.is_same_subscription(&member, &join), join.can_skip_assignment);
        self.members.insert(id.clone(), member);
        let former_leader = self.leader.clone();
        if self.is_leader(former) {
            self.leader = Some(id.clone());
        }
        self.update(step, &id, join);
        if self.phase != Phase::Stable
            || self.choose_protocol() != self.protocol
            || !has_same_topics
        {
            self.members.get_mut(&id).expect("it was just put in").joining = Some(waiter);
            return self.advance(step, true);
        }
        self.store(step);
        let mut joined = self.joined(&id);
        if can_skip {
            joined.skip_assignment = self.is_leader(&id);
        } else {
            // It would assign if it knew that it leads, and nobody would take the assignment.
            (joined.leader, joined.members) = (former_leader.unwrap_or_default(), Vec::new());
        }
        step.answer(waiter, DelayedResponse::Join(id, Ok(joined)));
    }

    /// A consumer that restarts with other topics would otherwise never be given their partitions.
    fn is_same_subscription(&self, member: &Member<W>, join: &JoinRequest) -> bool {
        let Some(protocol) = self.protocol.as_deref().filter(|_| self.protocol_type == CONSUMER)
        else {
            return true;
        };
        let topics = |metadata| subscribed_topics(metadata).ok().map(BTreeSet::from_iter);
        let offered = join.protocols.iter().find(|it| it.name == protocol);
        offered.is_some_and(|it| topics(&it.metadata) == topics(member.metadata(protocol)))
    }

    fn update(&mut self, step: &mut Step<'_, W>, id: &str, join: JoinRequest) -> &mut Member<W> {
        let member = self.members.get_mut(id).expect("the caller has found it");
        member.dismiss(step, id, GroupError::RebalanceInProgress);
        (member.session_timeout, member.rebalance_timeout) =
            (join.session_timeout, join.rebalance_timeout);
        (member.protocols, member.heard) = (join.protocols, step.now);
        member
    }
}
