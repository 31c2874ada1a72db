//! JoinGroup: adding a member to a classic group, and letting a known member rejoin.

use std::collections::BTreeSet;

use bytes::Bytes;

use super::{ClassicGroup, ClassicState, Member, has_common_protocol};
use crate::consumer_protocol::subscribed_topics;
use crate::update::GroupUpdate;
use crate::{DelayedResponse, GroupError, JoinRequest, MAX_GROUP_BYTES, Protocol, size};

/// A member id starts with the instance id or the client id, which is truncated to this length.
const MAX_PREFIX_BYTES: usize = 255;
/// The limit on member ids that were issued and have not joined yet. Each is kept for one session
/// timeout.
const MAX_PENDING_MEMBERS: usize = 5000;

impl<W> ClassicGroup<W> {
    pub(crate) fn join(&mut self, update: &mut GroupUpdate<'_, W>, join: JoinRequest, waiter: W) {
        let admitted = self.check_join(update, &join).and_then(|()| self.reserve(update, &join));
        if let Err(error) = admitted {
            let id = if error == GroupError::MaxSizeReached { "" } else { &join.member_id };
            return update.reject_join(waiter, id, error);
        }
        if self.members.contains_key(&join.member_id) {
            return self.rejoin(update, join, waiter);
        }
        if self.pending_members.remove(&join.member_id).is_some() {
            return self.add_member(update, join.member_id.clone(), join, waiter);
        }
        let prefix = join.instance_id.as_deref().unwrap_or(&join.client.id);
        let prefix = &prefix[..prefix.floor_char_boundary(MAX_PREFIX_BYTES)];
        let id = format!("{prefix}-{}", join.nonce);
        match self.static_member_id(join.instance_id.as_deref()).map(str::to_owned) {
            Some(previous_id) => self.replace_static_member(update, &previous_id, id, join, waiter),
            None if join.instance_id.is_none() && join.requires_known_member_id => {
                if self.pending_members.len() >= MAX_PENDING_MEMBERS {
                    return update.reject_join(waiter, "", GroupError::MaxSizeReached);
                }
                update.reject_join(waiter, &id, GroupError::MemberIdRequired);
                self.pending_members.insert(id, update.now + join.session_timeout);
            }
            None => self.add_member(update, id, join, waiter),
        }
    }

    /// Checks that the group has room for the member, that the member shares a protocol with the
    /// group, and that its member id is valid.
    fn check_join(
        &self,
        update: &GroupUpdate<'_, W>,
        join: &JoinRequest,
    ) -> Result<(), GroupError> {
        let instance_id = join.instance_id.as_deref();
        let is_known = self.members.contains_key(&join.member_id)
            || self.static_member_id(instance_id).is_some();
        let members_protocols = self.members.values().map(|member| &member.protocols[..]);
        let is_same_type = match self.state {
            ClassicState::Empty => !join.protocol_type.is_empty(),
            _ => join.protocol_type == self.protocol_type,
        };
        let others = self.members.iter().filter(|(id, member)| {
            **id != join.member_id
                && (instance_id.is_none() || member.instance_id.as_deref() != instance_id)
        });
        let size_bytes: usize =
            others.map(|(_, member)| Protocol::size_bytes(&member.protocols)).sum();
        let is_too_large = size_bytes + Protocol::size_bytes(&join.protocols) > MAX_GROUP_BYTES;
        if is_too_large || (!is_known && self.members.len() >= update.settings.classic_max_size) {
            return Err(GroupError::MaxSizeReached);
        }
        if !is_same_type || !has_common_protocol(&join.protocols, members_protocols) {
            return Err(GroupError::InconsistentProtocol);
        }
        let is_pending =
            instance_id.is_none() && self.pending_members.contains_key(&join.member_id);
        if join.member_id.is_empty() || is_pending {
            return Ok(());
        }
        self.check_member(&join.member_id, instance_id)
    }

    /// Reserves the memory that the member needs beyond what it already uses, or what the static
    /// member that it replaces uses.
    fn reserve(
        &self,
        update: &mut GroupUpdate<'_, W>,
        join: &JoinRequest,
    ) -> Result<(), GroupError> {
        let instance_id = join.instance_id.as_deref();
        let current =
            self.members.get(self.static_member_id(instance_id).unwrap_or(&join.member_id));
        let needed_bytes = size::classic_member(instance_id, &join.client, &join.protocols);
        update.reserve(needed_bytes.saturating_sub(current.map_or(0, Member::size_bytes)))
    }

    fn add_member(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        id: String,
        join: JoinRequest,
        waiter: W,
    ) {
        let deadline = update.now + update.settings.classic_initial_rebalance_delay;
        match self.state {
            ClassicState::Empty => {
                let limit = deadline.max(update.now + join.rebalance_timeout);
                self.transition_to(update, ClassicState::InitialDelay { deadline, limit });
            }
            ClassicState::InitialDelay { limit, .. } => {
                self.state = ClassicState::InitialDelay { deadline: deadline.min(limit), limit };
            }
            _ => {}
        }
        update.log_member_event(&id, "a member joins");
        self.protocol_type = join.protocol_type;
        self.leader.get_or_insert_with(|| id.clone());
        let member = Member {
            instance_id: join.instance_id,
            client: join.client,
            session_timeout: join.session_timeout,
            rebalance_timeout: join.rebalance_timeout,
            protocols: join.protocols,
            assignment: Bytes::new(),
            awaiting_join: Some(waiter),
            awaiting_sync: None,
            last_heartbeat: update.now,
            sync_deadline: None,
        };
        self.members.insert(id, member);
        self.advance_rebalance(update, true);
    }

    /// Handles JoinGroup from a current member. If the member's protocols are unchanged, it may
    /// only have missed its response, and gets that again. The exception is the leader of a stable
    /// group, which rejoins in order to trigger a rebalance.
    fn rejoin(&mut self, update: &mut GroupUpdate<'_, W>, join: JoinRequest, waiter: W) {
        let id = join.member_id.clone();
        let is_retry = self.members[&id].protocols == join.protocols
            && (self.state == ClassicState::CompletingRebalance
                || (self.state == ClassicState::Stable && !self.is_leader(&id)));
        if is_retry {
            self.renew_session(update.now, &id);
            let response = self.join_response(&id);
            return update.respond(waiter, DelayedResponse::Join(id, Ok(response)));
        }
        self.update_member(update, &id, join).awaiting_join = Some(waiter);
        self.advance_rebalance(update, true);
    }

    /// Replaces a static member with its restarted process, without a rebalance if possible
    /// (KIP-345).
    fn replace_static_member(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        previous_id: &str,
        id: String,
        join: JoinRequest,
        waiter: W,
    ) {
        let mut member =
            self.members.remove(previous_id).expect("the member was found by its instance id");
        member.fail_waiting_requests(update, previous_id, GroupError::FencedInstanceId);
        member.client = join.client.clone();
        let has_same_topics = self.is_same_subscription(&member, &join);
        let can_skip_assignment = join.can_skip_assignment;
        self.members.insert(id.clone(), member);
        let previous_leader = self.leader.clone();
        if self.is_leader(previous_id) {
            self.leader = Some(id.clone());
        }
        self.update_member(update, &id, join);
        if self.state != ClassicState::Stable
            || self.select_protocol() != self.protocol
            || !has_same_topics
        {
            let member = self.members.get_mut(&id).expect("the member was just inserted");
            member.awaiting_join = Some(waiter);
            return self.advance_rebalance(update, true);
        }
        self.store(update);
        let mut response = self.join_response(&id);
        if can_skip_assignment {
            response.skip_assignment = self.is_leader(&id);
        } else {
            // If the member knew that it is the leader, it would compute an assignment that a
            // stable group would ignore. So the response names the previous leader.
            response.leader = previous_leader.unwrap_or_default();
            response.members = Vec::new();
        }
        update.respond(waiter, DelayedResponse::Join(id, Ok(response)));
    }

    /// Whether a restarted static member subscribes to the same topics as before. If it does not,
    /// the group must rebalance, or the member would never get the partitions of its new topics.
    fn is_same_subscription(&self, member: &Member<W>, join: &JoinRequest) -> bool {
        let Some(protocol) = self.consumer_protocol() else { return true };
        let topics = |metadata| subscribed_topics(metadata).ok().map(BTreeSet::from_iter);
        let offered = join.protocols.iter().find(|offered| offered.name == protocol);
        offered
            .is_some_and(|offered| topics(&offered.metadata) == topics(member.metadata(protocol)))
    }

    /// Takes the timeouts and protocols of a known member from its JoinGroup request.
    fn update_member(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        id: &str,
        join: JoinRequest,
    ) -> &mut Member<W> {
        let member = self.members.get_mut(id).expect("the caller has found the member");
        member.fail_waiting_requests(update, id, GroupError::RebalanceInProgress);
        member.session_timeout = join.session_timeout;
        member.rebalance_timeout = join.rebalance_timeout;
        member.protocols = join.protocols;
        member.last_heartbeat = update.now;
        member
    }
}
