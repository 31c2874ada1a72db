//! A group that uses the classic protocol. In each rebalance, all members send JoinGroup, their
//! leader computes the assignment, and all members fetch their part of it with SyncGroup.

mod join;
mod rebalance;
mod stored;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{MetadataSequence, Moment, Timestamp};

use crate::consumer_protocol::{CONSUMER_PROTOCOL_TYPE, subscribed_topics};
use crate::update::GroupUpdate;
use crate::{
    ClassicDescription, ClassicMemberDescription, ClientInfo, DelayedResponse, GroupError,
    MAX_GROUP_BYTES, MemberIdentity, Protocol, SyncRequest, SyncResponse, size,
};

#[derive(Debug)]
pub(crate) struct ClassicGroup<W> {
    /// The state of the group.
    ///
    /// Invariant: it changes only as [`ClassicState::can_follow`] allows.
    pub(crate) state: ClassicState,
    /// The time at which the group entered its state.
    pub(crate) state_timestamp: Timestamp,
    /// The generation, which each completed join phase increases.
    ///
    /// Invariant: it never decreases.
    pub(crate) generation: i32,
    /// The position of the cluster state when the generation began.
    pub(crate) assigned_at: MetadataSequence,
    /// The protocol type, such as `consumer`. It is empty in a group that has only ever committed
    /// offsets.
    pub(crate) protocol_type: String,
    /// The protocol that was selected for the generation.
    pub(crate) protocol: Option<String>,
    /// The member id of the leader, which computes the assignment.
    pub(crate) leader: Option<String>,
    /// The members, by member id.
    ///
    /// Invariant: it is empty in the state `Empty`, and not empty in `CompletingRebalance` and
    /// `Stable`.
    pub(crate) members: BTreeMap<String, Member<W>>,
    /// The member ids that were issued and have not joined yet (KIP-394), each with the time at
    /// which it expires.
    pending_members: BTreeMap<String, Moment>,
}

/// Kafka's states of a classic group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ClassicState {
    Empty,
    /// The first rebalance of an empty group waits for more members until `deadline`. Each new
    /// member postpones the deadline, but not beyond `limit`. Clients see this state as
    /// `PreparingRebalance`.
    InitialDelay {
        deadline: Moment,
        limit: Moment,
    },
    /// The group waits until every member has rejoined, or until `deadline`.
    PreparingRebalance {
        deadline: Moment,
    },
    /// The group waits for the leader's assignment.
    CompletingRebalance,
    Stable,
}

#[derive(Debug)]
pub(crate) struct Member<W> {
    pub(crate) instance_id: Option<String>,
    pub(crate) client: ClientInfo,
    pub(crate) session_timeout: Duration,
    pub(crate) rebalance_timeout: Duration,
    /// The protocols that the member supports, in order of preference.
    ///
    /// Invariant: there is at least one.
    pub(crate) protocols: Vec<Protocol>,
    pub(crate) assignment: Bytes,
    /// The member's JoinGroup request, while it waits for a response. A waiting member sends no
    /// heartbeats, so its session does not expire.
    ///
    /// Invariant: it is `None` unless the group is in its join phase.
    awaiting_join: Option<W>,
    /// The member's SyncGroup request, while it waits for a response.
    ///
    /// Invariant: it is `None` unless the group is in `CompletingRebalance`.
    awaiting_sync: Option<W>,
    /// The time at which the member's session was last renewed.
    last_heartbeat: Moment,
    /// The time by which the member must send SyncGroup, until it has done so in this generation.
    sync_deadline: Option<Moment>,
}

impl ClassicState {
    /// Whether the group is collecting JoinGroup requests.
    fn is_join_phase(self) -> bool {
        matches!(self, ClassicState::InitialDelay { .. } | ClassicState::PreparingRebalance { .. })
    }

    /// Whether a group may enter this state from the state `previous`.
    fn can_follow(self, previous: ClassicState) -> bool {
        match self {
            ClassicState::Empty => previous != ClassicState::Empty,
            ClassicState::InitialDelay { .. } => previous == ClassicState::Empty,
            ClassicState::PreparingRebalance { .. } => previous != ClassicState::Empty,
            ClassicState::CompletingRebalance => previous.is_join_phase(),
            ClassicState::Stable => previous == ClassicState::CompletingRebalance,
        }
    }
}

impl<W> ClassicGroup<W> {
    pub(crate) fn new(state_timestamp: Timestamp) -> ClassicGroup<W> {
        ClassicGroup {
            state: ClassicState::Empty,
            state_timestamp,
            generation: 0,
            assigned_at: MetadataSequence::default(),
            protocol_type: String::new(),
            protocol: None,
            leader: None,
            members: BTreeMap::new(),
            pending_members: BTreeMap::new(),
        }
    }

    /// Returns Kafka's name for the state.
    pub(crate) fn state_name(&self) -> &'static str {
        match self.state {
            ClassicState::Empty => "Empty",
            ClassicState::InitialDelay { .. } | ClassicState::PreparingRebalance { .. } => {
                "PreparingRebalance"
            }
            ClassicState::CompletingRebalance => "CompletingRebalance",
            ClassicState::Stable => "Stable",
        }
    }

    pub(crate) fn has_pending_members(&self) -> bool {
        !self.pending_members.is_empty()
    }

    /// Returns the estimated memory of the members and the pending member ids.
    pub(crate) fn size_bytes(&self) -> usize {
        if self.members.is_empty() && self.pending_members.is_empty() {
            return self.protocol_type.len();
        }
        let ids = self.members.keys().chain(self.pending_members.keys());
        let ids_bytes: usize = ids.map(|id| size::ITEM_BYTES + id.len()).sum();
        let members =
            self.members.values().map(|member| member.size_bytes() + member.assignment.len());
        size::MEMBERS_BYTES + self.protocol_type.len() + ids_bytes + members.sum::<usize>()
    }

    /// Handles SyncGroup. The responses wait until the leader has sent the assignment.
    pub(crate) fn sync(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        sync: SyncRequest<'_>,
        waiter: W,
    ) {
        let is_assigning =
            self.state == ClassicState::CompletingRebalance && self.is_leader(sync.from.member_id);
        if let Err(error) = self.check_sync(update, &sync, is_assigning) {
            return update.respond(waiter, DelayedResponse::Sync(Err(error)));
        }
        let member = self.members.get_mut(sync.from.member_id).expect("the sender was checked");
        member.sync_deadline = None;
        if let Some(earlier) = member.awaiting_sync.replace(waiter) {
            update.respond(earlier, DelayedResponse::Sync(Err(GroupError::RebalanceInProgress)));
        }
        if is_assigning {
            let mut assignments = BTreeMap::from_iter(sync.assignments);
            for (id, member) in &mut self.members {
                member.assignment = assignments.remove(id).unwrap_or_default();
            }
            self.transition_to(update, ClassicState::Stable);
            self.store(update);
        }
        if self.state == ClassicState::Stable {
            for member in self.members.values_mut() {
                let Some(waiter) = member.awaiting_sync.take() else { continue };
                member.last_heartbeat = update.now;
                let synced = SyncResponse {
                    protocol_type: Some(self.protocol_type.clone()),
                    protocol: self.protocol.clone(),
                    assignment: member.assignment.clone(),
                };
                update.respond(waiter, DelayedResponse::Sync(Ok(synced)));
            }
        }
    }

    /// Validates a SyncGroup request. If it brings the assignment, this also reserves the memory
    /// for that.
    fn check_sync(
        &self,
        update: &mut GroupUpdate<'_, W>,
        sync: &SyncRequest<'_>,
        is_assigning: bool,
    ) -> Result<(), GroupError> {
        self.check_sender(sync.from)?;
        let differs = |requested: Option<&str>, actual: Option<&str>| {
            requested.zip(actual).is_some_and(|(requested, actual)| requested != actual)
        };
        if differs(sync.protocol_type, Some(&self.protocol_type))
            || differs(sync.protocol, self.protocol.as_deref())
        {
            return Err(GroupError::InconsistentProtocol);
        }
        let assigned_bytes: usize =
            sync.assignments.iter().map(|(_, assignment)| assignment.len()).sum();
        if assigned_bytes > MAX_GROUP_BYTES {
            return Err(GroupError::InvalidRequest("the assignments take more than 48 MiB"));
        }
        if is_assigning {
            let current_bytes = self.members.values().map(|member| member.assignment.len()).sum();
            update.reserve(assigned_bytes.saturating_sub(current_bytes))?;
        }
        self.check_not_joining()
    }

    pub(crate) fn heartbeat(
        &mut self,
        now: Moment,
        from: MemberIdentity<'_>,
    ) -> Result<(), GroupError> {
        self.check_sender(from)?;
        self.renew_session(now, from.member_id);
        self.check_not_joining()
    }

    /// Handles LeaveGroup. An administrator can remove a static member by its instance id alone.
    pub(crate) fn leave(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        leaving: &[MemberIdentity<'_>],
    ) -> Vec<Result<(), GroupError>> {
        update.has_changed_members = true;
        let mut has_lost_member = false;
        let leave_one = |from: &MemberIdentity<'_>| {
            let by_instance =
                self.static_member_id(from.instance_id).filter(|_| from.member_id.is_empty());
            let id = by_instance.unwrap_or(from.member_id).to_owned();
            if self.pending_members.remove(&id).is_none() {
                self.check_member(&id, from.instance_id)?;
                self.remove(update, &id, "a member has left");
                has_lost_member = true;
            }
            Ok(())
        };
        let results = leaving.iter().map(leave_one).collect();
        self.advance_rebalance(update, has_lost_member);
        results
    }

    pub(crate) fn check_commit(
        &mut self,
        now: Moment,
        from: MemberIdentity<'_>,
    ) -> Result<(), GroupError> {
        if from.epoch < 0 && self.state == ClassicState::Empty {
            return Ok(());
        }
        self.check_sender(from)?;
        if self.state == ClassicState::CompletingRebalance {
            return Err(GroupError::RebalanceInProgress);
        }
        self.renew_session(now, from.member_id);
        Ok(())
    }

    /// Returns the topics that any member subscribes to, or `None` unless the members are consumers
    /// whose subscriptions are known.
    pub(crate) fn subscribed_topics(&self) -> Option<BTreeSet<&str>> {
        let mut topics = BTreeSet::new();
        for member in self.members.values() {
            let protocol = self.consumer_protocol()?;
            topics.extend(subscribed_topics(member.metadata(protocol)).ok()?);
        }
        Some(topics)
    }

    pub(crate) fn describe(&self) -> ClassicDescription {
        let protocol = self.protocol.as_deref().filter(|_| self.state == ClassicState::Stable);
        let members = self.members.iter().map(|(id, member)| ClassicMemberDescription {
            id: id.clone(),
            instance_id: member.instance_id.clone(),
            client: member.client.clone(),
            metadata: protocol
                .map(|protocol| member.metadata(protocol).clone())
                .unwrap_or_default(),
            assignment: member.assignment.clone(),
        });
        ClassicDescription {
            state: self.state_name(),
            protocol_type: self.protocol_type.clone(),
            protocol: protocol.unwrap_or_default().to_owned(),
            members: members.collect(),
        }
    }

    /// Returns the selected protocol, if there is one and the members are consumers.
    fn consumer_protocol(&self) -> Option<&str> {
        self.protocol.as_deref().filter(|_| self.protocol_type == CONSUMER_PROTOCOL_TYPE)
    }

    fn renew_session(&mut self, now: Moment, id: &str) {
        self.members.get_mut(id).expect("the sender was checked").last_heartbeat = now;
    }

    fn check_not_joining(&self) -> Result<(), GroupError> {
        match self.state {
            ClassicState::CompletingRebalance | ClassicState::Stable => Ok(()),
            _ => Err(GroupError::RebalanceInProgress),
        }
    }

    /// Checks that the sender is a member of the current generation.
    pub(crate) fn check_sender(&self, from: MemberIdentity<'_>) -> Result<(), GroupError> {
        self.check_member(from.member_id, from.instance_id)?;
        if from.epoch != self.generation {
            return Err(GroupError::IllegalGeneration);
        }
        Ok(())
    }

    fn check_member(&self, id: &str, instance_id: Option<&str>) -> Result<(), GroupError> {
        match self.members.get(id) {
            Some(member)
                if instance_id.is_none() || member.instance_id.as_deref() == instance_id =>
            {
                Ok(())
            }
            _ if self.static_member_id(instance_id).is_some() => Err(GroupError::FencedInstanceId),
            _ => Err(GroupError::UnknownMemberId),
        }
    }

    /// Returns the id of the member that has this instance id.
    fn static_member_id(&self, instance_id: Option<&str>) -> Option<&str> {
        let instance_id = instance_id?;
        let (id, _) = self
            .members
            .iter()
            .find(|(_, member)| member.instance_id.as_deref() == Some(instance_id))?;
        Some(id)
    }

    fn is_leader(&self, id: &str) -> bool {
        self.leader.as_deref() == Some(id)
    }

    fn transition_to(&mut self, update: &GroupUpdate<'_, W>, state: ClassicState) {
        assert!(state.can_follow(self.state), "a group went from {:?} to {state:?}", self.state);
        self.state = state;
        self.state_timestamp = update.latest;
    }

    /// Checks the invariants of the fields.
    pub(crate) fn check_invariants(&self) {
        match self.state {
            ClassicState::Empty => {
                debug_assert!(self.members.is_empty(), "an empty group has members")
            }
            ClassicState::CompletingRebalance | ClassicState::Stable => {
                debug_assert!(!self.members.is_empty(), "a generation has no members")
            }
            ClassicState::InitialDelay { .. } | ClassicState::PreparingRebalance { .. } => {}
        }
        for (id, member) in &self.members {
            debug_assert!(!member.protocols.is_empty(), "{id:?} has no protocol");
            debug_assert!(
                member.awaiting_join.is_none() || self.state.is_join_phase(),
                "the JoinGroup of {id:?} was left without a response"
            );
            debug_assert!(
                member.awaiting_sync.is_none() || self.state == ClassicState::CompletingRebalance,
                "the SyncGroup of {id:?} was left without a response"
            );
        }
    }
}

impl<W> Member<W> {
    /// Returns the estimated memory of the member, without its id and its assignment.
    fn size_bytes(&self) -> usize {
        size::classic_member(self.instance_id.as_deref(), &self.client, &self.protocols)
    }

    /// Returns the member's metadata for a protocol. A member that joined after the group selected
    /// the protocol may not support it, and gets the metadata of its preferred protocol.
    pub(crate) fn metadata(&self, protocol: &str) -> &Bytes {
        let supported = self.protocols.iter().find(|supported| supported.name == protocol);
        &supported.unwrap_or(&self.protocols[0]).metadata
    }

    /// Responds with `error` to the JoinGroup or SyncGroup request that the member is waiting on.
    pub(crate) fn fail_waiting_requests(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        id: &str,
        error: GroupError,
    ) {
        if let Some(waiter) = self.awaiting_join.take() {
            update.reject_join(waiter, id, error.clone());
        }
        if let Some(waiter) = self.awaiting_sync.take() {
            self.last_heartbeat = update.now;
            update.respond(waiter, DelayedResponse::Sync(Err(error)));
        }
    }
}

/// Whether one of the `offered` protocols is supported by every one of the `others`.
pub(crate) fn has_common_protocol<'a>(
    offered: &[Protocol],
    others: impl Iterator<Item = &'a [Protocol]> + Clone,
) -> bool {
    offered.iter().any(|protocol| is_supported_by_all(&protocol.name, others.clone()))
}

fn is_supported_by_all<'a>(name: &str, mut members: impl Iterator<Item = &'a [Protocol]>) -> bool {
    members.all(|protocols| protocols.iter().any(|protocol| protocol.name == name))
}
