//! From one generation to the next.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_ids::Moment;

use super::{Classic, Member, Phase, is_common};
use crate::step::Step;
use crate::{DelayedResponse, GroupError, JoinResponse};

impl<W> Classic<W> {
    pub(crate) fn next_deadline(&self) -> Option<Moment> {
        let own = match self.phase {
            Phase::Gathering { deadline, .. } | Phase::Joining { deadline } => Some(deadline),
            _ => None,
        };
        let members = self.members.values().filter_map(Member::deadline);
        members.chain(self.invited.values().copied()).chain(own).min()
    }

    pub(crate) fn handle_timer(&mut self, step: &mut Step<'_, W>) {
        let now = step.now;
        self.invited.retain(|_, until| *until > now);
        let has_lost_member = self.remove_all(step, "a member has timed out", |it| {
            it.deadline().is_some_and(|at| at <= now)
        });
        self.advance(step, has_lost_member);
    }

    /// Starts a rebalance if the members have changed, and ends its joining if that is due.
    pub(crate) fn advance(&mut self, step: &mut Step<'_, W>, has_changed: bool) {
        if has_changed && matches!(self.phase, Phase::Syncing | Phase::Stable) {
            for member in self.members.values_mut() {
                member.sync_deadline = None;
                if let Some(waiter) = member.syncing.take() {
                    member.heard = step.now;
                    step.answer(
                        waiter,
                        DelayedResponse::Sync(Err(GroupError::RebalanceInProgress)),
                    );
                }
            }
            self.enter(step, Phase::Joining { deadline: step.now + self.rebalance_timeout() });
        }
        let has_all =
            || self.invited.is_empty() && self.members.values().all(|it| it.joining.is_some());
        match self.phase {
            Phase::Gathering { deadline, .. } if deadline <= step.now => self.end_joining(step),
            Phase::Joining { deadline } if deadline <= step.now || has_all() => {
                self.end_joining(step)
            }
            _ => {}
        }
    }

    fn end_joining(&mut self, step: &mut Step<'_, W>) {
        // A static member keeps its place until its session ends.
        self.remove_all(step, "a member did not rejoin in time", |it| {
            it.joining.is_none() && it.instance.is_none()
        });
        let has_joined = |id: &String| self.members.get(id).is_some_and(|it| it.joining.is_some());
        let leader =
            self.leader.iter().chain(self.members.keys()).find(|id| has_joined(id)).cloned();
        let deadline = step.now + self.rebalance_timeout();
        if leader.is_none() && !self.members.is_empty() {
            self.phase =
                Phase::Joining { deadline: deadline.max(step.now + Duration::from_secs(1)) };
            return;
        }
        (self.leader, self.protocol) = (leader, self.choose_protocol());
        self.generation = self.generation.saturating_add(1);
        self.assigned_at = step.state.position().sequence;
        if self.members.is_empty() {
            self.enter(step, Phase::Empty);
            return self.store(step);
        }
        self.enter(step, Phase::Syncing);
        let mut waiters = Vec::new();
        for (id, member) in &mut self.members {
            member.sync_deadline = Some(deadline);
            if let Some(waiter) = member.joining.take() {
                member.heard = step.now;
                waiters.push((id.clone(), waiter));
            }
        }
        for (id, waiter) in waiters {
            let joined = self.joined(&id);
            step.answer(waiter, DelayedResponse::Join(id, Ok(joined)));
        }
    }

    pub(super) fn joined(&self, id: &str) -> JoinResponse {
        let protocol = self.protocol.clone().unwrap_or_default();
        let shown = self.is_leader(id).then_some(&self.members).into_iter().flatten();
        JoinResponse {
            generation: self.generation,
            protocol_type: self.protocol_type.clone(),
            leader: self.leader.clone().unwrap_or_default(),
            members: shown
                .map(|(id, it)| (id.clone(), it.instance.clone(), it.metadata(&protocol).clone()))
                .collect(),
            protocol,
            skip_assignment: false,
        }
    }

    /// Each member votes for its favourite among those that all have. The leader's wins a tie.
    pub(crate) fn choose_protocol(&self) -> Option<String> {
        let all = self.members.values().map(|member| &member.protocols[..]);
        let leader = self.leader.as_ref().and_then(|id| self.members.get(id));
        let candidates =
            leader.or(self.members.values().next())?.protocols.iter().map(|it| &*it.name);
        let common: Vec<&str> = candidates.filter(|name| is_common(name, all.clone())).collect();
        let mut votes = BTreeMap::<&str, usize>::new();
        for favourite in all.filter_map(|its| its.iter().find(|it| common.contains(&&*it.name))) {
            *votes.entry(&favourite.name).or_default() += 1;
        }
        common.into_iter().rev().max_by_key(|name| votes.get(name)).map(str::to_owned)
    }

    pub(super) fn remove(&mut self, step: &mut Step<'_, W>, id: &str, why: &str) {
        step.note(id, why);
        self.leader.take_if(|leader| leader == id);
        if let Some(mut member) = self.members.remove(id) {
            member.dismiss(step, "", GroupError::UnknownMemberId);
        }
    }

    /// The group is stored as empty at once, so that no failover brings a member back.
    pub(crate) fn remove_everyone(&mut self, step: &mut Step<'_, W>, why: &str) {
        if self.remove_all(step, why, |_| true) {
            self.end_joining(step);
        }
    }

    fn remove_all(
        &mut self,
        step: &mut Step<'_, W>,
        why: &str,
        is_gone: impl Fn(&Member<W>) -> bool,
    ) -> bool {
        let gone = self.members.iter().filter(|(_, it)| is_gone(it)).map(|(id, _)| id.clone());
        let gone: Vec<String> = gone.collect();
        gone.iter().for_each(|id| self.remove(step, id, why));
        !gone.is_empty()
    }

    fn rebalance_timeout(&self) -> Duration {
        self.members.values().map(|member| member.rebalance_timeout).max().unwrap_or_default()
    }
}

impl<W> Member<W> {
    fn deadline(&self) -> Option<Moment> {
        let session_end = self.heard + self.session_timeout;
        let is_waiting = self.joining.is_some() || self.syncing.is_some();
        (!is_waiting).then(|| self.sync_deadline.map_or(session_end, |at| at.min(session_end)))
    }
}
