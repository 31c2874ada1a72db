//! The one request of KIP-848, by which a member joins, reports and leaves.

use std::time::Duration;

use super::assignor::Assignor;
use super::{Consumer, Holding, Progress, erase_member, topics};
use crate::record::{Key, Value};
use crate::step::Step;
use crate::{
    ConsumerHeartbeatRequest, ConsumerHeartbeatResponse, GroupError, MAX_GROUP_ID_BYTES,
    MAX_STATEMENT_BYTES, MemberMetadata, Partitions,
};

const JOINING: i32 = 0;
const LEAVING: i32 = -1;
const AWAY: i32 = -2;

impl ConsumerHeartbeatRequest {
    /// Checks what can be without the group.
    pub fn check(&self, group: &str) -> Result<(), GroupError> {
        let is_blank = |text: &str| text.trim().is_empty();
        let fault = match self.member_epoch {
            _ if is_blank(&self.member_id) => "the member's id is empty",
            _ if is_blank(group) => "the group's id is empty",
            _ if group.len() > MAX_GROUP_ID_BYTES => "the group's id has more than 1024 bytes",
            _ if self.topics.iter().flatten().map(String::len).sum::<usize>()
                > MAX_STATEMENT_BYTES =>
            {
                "the topics' names take more than 8 MiB"
            }
            _ if self.instance_id.as_deref().is_some_and(is_blank) => "the instance id is empty",
            _ if self.rack.as_deref().is_some_and(is_blank) => "the rack is empty",
            JOINING if self.rebalance_timeout.is_none() => {
                "a joining member must state its rebalance timeout"
            }
            JOINING if self.owned_partitions.as_ref().is_none_or(|it| !it.is_empty()) => {
                "a joining member must state that it owns no partition"
            }
            JOINING if self.topics.is_none() && self.regex.is_none() => {
                "a joining member must state topics or a regular expression"
            }
            AWAY if self.instance_id.is_none() => "only a static member can leave for a while",
            ..AWAY => "the member's epoch is below -2",
            _ => {
                self.assignor.as_deref().map(Assignor::named).transpose()?;
                return self.regex.as_deref().map(topics::compile).transpose().map(drop);
            }
        };
        Err(GroupError::InvalidRequest(fault))
    }

    pub(crate) fn is_joining(&self) -> bool {
        self.member_epoch == JOINING
    }
}

impl Consumer {
    pub(crate) fn heartbeat<W>(
        &mut self,
        step: &mut Step<'_, W>,
        beat: ConsumerHeartbeatRequest,
    ) -> Result<ConsumerHeartbeatResponse, GroupError> {
        let (id, instance) = (&*beat.member_id, beat.instance_id.as_deref());
        match beat.member_epoch {
            JOINING => {}
            LEAVING | AWAY => return self.leave(step, &beat),
            _ => self
                .member(id, instance)?
                .holding
                .check_epoch(beat.member_epoch, beat.owned_partitions.as_ref())?,
        }
        let is_whole = beat.rebalance_timeout.is_some()
            && (beat.topics.is_some() || beat.regex.is_some())
            && beat.owned_partitions.is_some();
        // Such a member has lost an answer, which may have held its assignment.
        let is_behind =
            beat.member_epoch == JOINING || self.members[id].holding.epoch != beat.member_epoch;
        // A static member's new process starts from what its last one said.
        let former = if beat.member_epoch == JOINING { self.holder_of(instance) } else { None };
        let known = self.members.get(former.unwrap_or(id));
        let known = known.map(|it| it.profile.clone()).unwrap_or_default();
        let profile = MemberMetadata {
            instance_id: beat.instance_id.clone().or(known.instance_id),
            rack: beat.rack.or(known.rack),
            client: beat.client,
            topics: beat.topics.unwrap_or(known.topics),
            regex: beat.regex.unwrap_or(known.regex),
            rebalance_timeout: beat.rebalance_timeout.unwrap_or(known.rebalance_timeout),
            assignor: beat.assignor.or(known.assignor),
            classic: None,
        };
        self.reserve(step, id, &profile)?;
        if beat.member_epoch == JOINING {
            self.admit(step, id, instance, false)?;
        }
        self.topics.see_with(step.state, beat.acls);
        let has_changed = self.reconcile(step, id, profile, beat.owned_partitions.as_ref());
        let member = self.members.get_mut(id).expect("it was just reconciled");
        let holding = &member.holding;
        let revoked_by =
            || member.rebalance_end.unwrap_or(step.now + member.profile.rebalance_timeout);
        member.rebalance_end = (holding.progress == Progress::Revoking).then(revoked_by);
        let must_be_told = has_changed || is_whole || is_behind;
        Ok(ConsumerHeartbeatResponse {
            member_epoch: holding.epoch,
            heartbeat_interval: step.settings.consumer_heartbeat_interval,
            assignment: must_be_told.then(|| holding.assigned.clone()),
        })
    }

    /// Makes way for a joining member. A static one takes over what its last process held.
    pub(super) fn admit<W>(
        &mut self,
        step: &mut Step<'_, W>,
        id: &str,
        instance: Option<&str>,
        is_classic: bool,
    ) -> Result<(), GroupError> {
        let Some(former_id) = self.holder_of(instance).map(str::to_owned) else {
            let has_room = self.members.len() < step.settings.consumer_max_size;
            return (has_room || self.members.contains_key(id))
                .then_some(())
                .ok_or(GroupError::MaxSizeReached);
        };
        let former = &self.members[&former_id];
        if former_id != id
            && !is_classic
            && former.profile.classic.is_none()
            && former.holding.epoch != AWAY
        {
            return Err(GroupError::UnreleasedInstanceId);
        } else if former_id != id && self.members.contains_key(id) {
            return Err(GroupError::InvalidRequest("the member's id is another instance's"));
        }
        let mut member = self.members.remove(&former_id).expect("it holds the instance id");
        (member.holding.epoch, member.holding.previous_epoch, member.rebalance_end) =
            (JOINING, JOINING, None);
        erase_member(step, &former_id);
        member.store(step, id);
        self.members.insert(id.to_owned(), member);
        Ok(())
    }

    fn leave<W>(
        &mut self,
        step: &mut Step<'_, W>,
        beat: &ConsumerHeartbeatRequest,
    ) -> Result<ConsumerHeartbeatResponse, GroupError> {
        let id = &beat.member_id;
        self.member(id, beat.instance_id.as_deref())?;
        if beat.member_epoch == AWAY {
            let member = self.members.get_mut(id).expect("it was just found");
            let away =
                Holding { epoch: AWAY, revoking: Partitions::new(), ..member.holding.clone() };
            self.held.exchange(&member.holding, &away);
            step.write(Key::Holding(id), Value::Holding(&away));
            (member.holding, member.rebalance_end) = (away, None);
        } else {
            self.remove(step, std::slice::from_ref(id), "a member has left");
        }
        Ok(ConsumerHeartbeatResponse {
            member_epoch: beat.member_epoch,
            heartbeat_interval: Duration::ZERO,
            assignment: None,
        })
    }
}
