//! The rebalance of a classic group, which leads from one generation to the next.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_ids::Moment;

use super::{ClassicGroup, ClassicState, Member, is_supported_by_all};
use crate::update::GroupUpdate;
use crate::{DelayedResponse, GroupError, JoinResponse};

impl<W> ClassicGroup<W> {
    pub(crate) fn next_deadline(&self) -> Option<Moment> {
        let join_deadline = match self.state {
            ClassicState::InitialDelay { deadline, .. }
            | ClassicState::PreparingRebalance { deadline } => Some(deadline),
            _ => None,
        };
        let members = self.members.values().filter_map(Member::deadline);
        members.chain(self.pending_members.values().copied()).chain(join_deadline).min()
    }

    pub(crate) fn handle_timer(&mut self, update: &mut GroupUpdate<'_, W>) {
        let now = update.now;
        self.pending_members.retain(|_, deadline| *deadline > now);
        let has_lost_member = self.remove_members_if(update, "a member has timed out", |member| {
            member.deadline().is_some_and(|deadline| deadline <= now)
        });
        self.advance_rebalance(update, has_lost_member);
    }

    /// Starts a rebalance if the members have changed, and completes the join phase if every member
    /// has joined or the deadline has passed.
    pub(crate) fn advance_rebalance(&mut self, update: &mut GroupUpdate<'_, W>, has_changed: bool) {
        if has_changed
            && matches!(self.state, ClassicState::CompletingRebalance | ClassicState::Stable)
        {
            for member in self.members.values_mut() {
                member.sync_deadline = None;
                if let Some(waiter) = member.awaiting_sync.take() {
                    member.last_heartbeat = update.now;
                    update.respond(
                        waiter,
                        DelayedResponse::Sync(Err(GroupError::RebalanceInProgress)),
                    );
                }
            }
            let deadline = update.now + self.rebalance_timeout();
            self.transition_to(update, ClassicState::PreparingRebalance { deadline });
        }
        let have_all_joined = || {
            self.pending_members.is_empty()
                && self.members.values().all(|member| member.awaiting_join.is_some())
        };
        match self.state {
            ClassicState::InitialDelay { deadline, .. } if deadline <= update.now => {
                self.complete_join(update)
            }
            ClassicState::PreparingRebalance { deadline }
                if deadline <= update.now || have_all_joined() =>
            {
                self.complete_join(update)
            }
            _ => {}
        }
    }

    /// Completes the join phase: starts the next generation and responds to every JoinGroup.
    fn complete_join(&mut self, update: &mut GroupUpdate<'_, W>) {
        // A static member stays in the group until its session expires.
        self.remove_members_if(update, "a member did not rejoin in time", |member| {
            member.awaiting_join.is_none() && member.instance_id.is_none()
        });
        let has_joined =
            |id: &String| self.members.get(id).is_some_and(|member| member.awaiting_join.is_some());
        let leader =
            self.leader.iter().chain(self.members.keys()).find(|id| has_joined(id)).cloned();
        let deadline = update.now + self.rebalance_timeout();
        if leader.is_none() && !self.members.is_empty() {
            // Only static members that have not rejoined are left, and none of them can lead. Wait
            // for another rebalance timeout.
            self.state = ClassicState::PreparingRebalance {
                deadline: deadline.max(update.now + Duration::from_secs(1)),
            };
            return;
        }
        self.protocol = self.select_protocol();
        self.leader = leader;
        self.generation = self.generation.saturating_add(1);
        self.assigned_at = update.state.position().sequence;
        if self.members.is_empty() {
            self.transition_to(update, ClassicState::Empty);
            return self.store(update);
        }
        self.transition_to(update, ClassicState::CompletingRebalance);
        let mut waiters = Vec::new();
        for (id, member) in &mut self.members {
            member.sync_deadline = Some(deadline);
            if let Some(waiter) = member.awaiting_join.take() {
                member.last_heartbeat = update.now;
                waiters.push((id.clone(), waiter));
            }
        }
        for (id, waiter) in waiters {
            let response = self.join_response(&id);
            update.respond(waiter, DelayedResponse::Join(id, Ok(response)));
        }
    }

    pub(super) fn join_response(&self, id: &str) -> JoinResponse {
        let protocol = self.protocol.clone().unwrap_or_default();
        let mut members = Vec::new();
        if self.is_leader(id) {
            for (id, member) in &self.members {
                members.push((
                    id.clone(),
                    member.instance_id.clone(),
                    member.metadata(&protocol).clone(),
                ));
            }
        }
        JoinResponse {
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            leader: self.leader.clone().unwrap_or_default(),
            members,
            protocol,
            skip_assignment: false,
        }
    }

    /// Selects the group's protocol. Each member votes for the protocol that it prefers among those
    /// that all members support. The leader's preference breaks a tie.
    pub(crate) fn select_protocol(&self) -> Option<String> {
        let all = self.members.values().map(|member| &member.protocols[..]);
        let leader = self.leader.as_ref().and_then(|id| self.members.get(id));
        let first = leader.or(self.members.values().next())?;
        let candidates = first.protocols.iter().map(|protocol| &*protocol.name);
        let common: Vec<&str> =
            candidates.filter(|name| is_supported_by_all(name, all.clone())).collect();
        let mut votes = BTreeMap::<&str, usize>::new();
        for protocols in all {
            if let Some(preferred) =
                protocols.iter().find(|protocol| common.contains(&&*protocol.name))
            {
                *votes.entry(&preferred.name).or_default() += 1;
            }
        }
        // `max_by_key` returns the last maximum, so the reversal makes the leader's first choice
        // win.
        common.into_iter().rev().max_by_key(|name| votes.get(name)).map(str::to_owned)
    }

    pub(super) fn remove(&mut self, update: &mut GroupUpdate<'_, W>, id: &str, reason: &str) {
        update.log_member_event(id, reason);
        self.leader.take_if(|leader| leader == id);
        if let Some(mut member) = self.members.remove(id) {
            member.fail_waiting_requests(update, "", GroupError::UnknownMemberId);
        }
    }

    /// Removes all members. The group is stored as empty at once, so that a failover cannot restore
    /// a member.
    pub(crate) fn remove_all_members(&mut self, update: &mut GroupUpdate<'_, W>, reason: &str) {
        if self.remove_members_if(update, reason, |_| true) {
            self.complete_join(update);
        }
    }

    /// Removes the members for which `should_remove` holds. Returns whether there were any.
    fn remove_members_if(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        reason: &str,
        should_remove: impl Fn(&Member<W>) -> bool,
    ) -> bool {
        let removed = self
            .members
            .iter()
            .filter(|(_, member)| should_remove(member))
            .map(|(id, _)| id.clone());
        let removed: Vec<String> = removed.collect();
        for id in &removed {
            self.remove(update, id, reason);
        }
        !removed.is_empty()
    }

    fn rebalance_timeout(&self) -> Duration {
        self.members.values().map(|member| member.rebalance_timeout).max().unwrap_or_default()
    }
}

impl<W> Member<W> {
    /// Returns the time at which the member is removed, or `None` while it waits for a response.
    fn deadline(&self) -> Option<Moment> {
        if self.awaiting_join.is_some() || self.awaiting_sync.is_some() {
            return None;
        }
        let session_deadline = self.last_heartbeat + self.session_timeout;
        Some(self.sync_deadline.map_or(session_deadline, |deadline| deadline.min(session_deadline)))
    }
}
