//! ConsumerGroupHeartbeat, the one request of KIP-848. A member uses it to join, to report its
//! state and to leave.

use std::time::Duration;

use super::assignor::Assignor;
use super::{ConsumerGroup, subscriptions, write_member_tombstones};
use crate::reconciliation::{CurrentAssignment, MemberState};
use crate::record::{Key, Value};
use crate::update::{GroupContext, GroupUpdate};
use crate::{
    ConsumerHeartbeatRequest, ConsumerHeartbeatResponse, GroupError, MAX_GROUP_ID_BYTES,
    MAX_REQUEST_DATA_BYTES, MemberMetadata, Partitions,
};

/// The member epoch with which a member joins.
const JOIN_EPOCH: i32 = 0;
/// The member epoch with which a member leaves.
const LEAVE_EPOCH: i32 = -1;
/// The member epoch with which a static member leaves temporarily, and keeps its assignment.
const STATIC_LEAVE_EPOCH: i32 = -2;

/// The delay of a response that would otherwise overtake the application. librdkafka 2.16 does not
/// cope with these two orders of events:
///
/// - A consumer leaves while two rebalance callbacks are queued, and the response arrives between
///   them. The second callback, and with it `close()`, then waits for ever.
/// - A consumer unsubscribes after it has been told to revoke partitions, and before it has polled.
///   Its next subscription after another such call is never sent, or is sent as an incomplete join.
const RACE_DELAY: Duration = Duration::from_millis(25);

impl ConsumerHeartbeatRequest {
    /// Performs the checks that do not need the group's state.
    pub fn check(&self, group: &str) -> Result<(), GroupError> {
        if self.is_joining() && self.rebalance_timeout.is_none() && self.owned_partitions.is_none()
        {
            return Err(GroupError::IncompleteJoin);
        }
        if let Some(reason) = self.invalid_field(group) {
            return Err(GroupError::InvalidRequest(reason));
        }
        if let Some(name) = &self.assignor {
            Assignor::named(name)?;
        }
        if let Some(regex) = &self.regex {
            subscriptions::compile(regex)?;
        }
        Ok(())
    }

    /// Returns a message about the first invalid field, if there is one.
    fn invalid_field(&self, group: &str) -> Option<&'static str> {
        let is_blank = |text: &str| text.trim().is_empty();
        let topics_bytes: usize = self.topics.iter().flatten().map(String::len).sum();
        let owns_nothing = self.owned_partitions.as_ref().is_some_and(Partitions::is_empty);
        let reason = match self.member_epoch {
            _ if is_blank(&self.member_id) => "the member id is empty",
            _ if is_blank(group) => "the group id is empty",
            _ if group.len() > MAX_GROUP_ID_BYTES => "the group id has more than 1024 bytes",
            _ if topics_bytes > MAX_REQUEST_DATA_BYTES => "the topic names take more than 8 MiB",
            _ if self.instance_id.as_deref().is_some_and(is_blank) => "the instance id is empty",
            _ if self.rack.as_deref().is_some_and(is_blank) => "the rack is empty",
            JOIN_EPOCH if self.rebalance_timeout.is_none() => {
                "a joining member must send its rebalance timeout"
            }
            JOIN_EPOCH if !owns_nothing => {
                "a joining member must send an empty list of owned partitions"
            }
            JOIN_EPOCH if self.topics.is_none() && self.regex.is_none() => {
                "a joining member must subscribe to topics or to a regular expression"
            }
            STATIC_LEAVE_EPOCH if self.instance_id.is_none() => {
                "only a static member can leave temporarily"
            }
            ..STATIC_LEAVE_EPOCH => "the member epoch is below -2",
            _ => return None,
        };
        Some(reason)
    }

    pub(crate) fn is_joining(&self) -> bool {
        self.member_epoch == JOIN_EPOCH
    }
}

impl ConsumerGroup {
    pub(crate) fn heartbeat<W>(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        request: ConsumerHeartbeatRequest,
    ) -> Result<ConsumerHeartbeatResponse, GroupError> {
        let id = &*request.member_id;
        let instance_id = request.instance_id.as_deref();
        match request.member_epoch {
            JOIN_EPOCH => {}
            LEAVE_EPOCH | STATIC_LEAVE_EPOCH => return self.leave(update, &request),
            epoch => {
                let member = self.member(id, instance_id)?;
                member.current.check_epoch(epoch, request.owned_partitions.as_ref())?;
            }
        }
        let is_full_request = request.rebalance_timeout.is_some()
            && (request.topics.is_some() || request.regex.is_some())
            && request.owned_partitions.is_some();
        // A member whose epoch is behind has missed a response, which may have held its assignment.
        let is_behind = request.member_epoch == JOIN_EPOCH
            || self.members[id].current.epoch != request.member_epoch;
        // A restarted static member starts with the metadata of the member that it replaces.
        let replaced = if request.member_epoch == JOIN_EPOCH {
            self.static_member_id(instance_id)
        } else {
            None
        };
        let known = self.members.get(replaced.unwrap_or(id));
        let known = known.map(|member| member.metadata.clone()).unwrap_or_default();
        let resubscribes = request.topics.as_ref().is_some_and(|topics| *topics != known.topics)
            || request.regex.as_ref().is_some_and(|regex| *regex != known.regex);
        let metadata = MemberMetadata {
            instance_id: request.instance_id.clone().or(known.instance_id),
            rack: request.rack.or(known.rack),
            client: request.client,
            topics: request.topics.unwrap_or(known.topics),
            regex: request.regex.unwrap_or(known.regex),
            rebalance_timeout: request.rebalance_timeout.unwrap_or(known.rebalance_timeout),
            assignor: request.assignor.or(known.assignor),
            classic: None,
        };
        self.reserve(update, id, &metadata)?;
        if request.member_epoch == JOIN_EPOCH {
            self.admit(update, id, instance_id, false)?;
        }
        self.subscriptions.set_acls(update.state, request.acls);
        let has_changed = self.reconcile(update, id, metadata, request.owned_partitions.as_ref());
        let member = self.members.get_mut(id).expect("the member was just reconciled");
        let current = &member.current;
        let must_revoke = current.state == MemberState::UnrevokedPartitions;
        if must_revoke {
            member.rebalance_deadline.get_or_insert(update.now + member.metadata.rebalance_timeout);
        } else {
            member.rebalance_deadline = None;
        }
        let sends_assignment = has_changed || is_full_request || is_behind;
        Ok(ConsumerHeartbeatResponse {
            member_epoch: current.epoch,
            heartbeat_interval: update.settings.consumer_heartbeat_interval,
            assignment: sends_assignment.then(|| current.assigned.clone()),
            delay: (resubscribes && must_revoke).then(|| race_delay(update)),
        })
    }

    /// Checks that a member may join. A static member takes over the assignment of the member that
    /// has its instance id.
    pub(super) fn admit<W>(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        id: &str,
        instance_id: Option<&str>,
        is_classic: bool,
    ) -> Result<(), GroupError> {
        let Some(replaced_id) = self.static_member_id(instance_id).map(str::to_owned) else {
            let has_room = self.members.len() < update.settings.consumer_max_size;
            if !has_room && !self.members.contains_key(id) {
                return Err(GroupError::MaxSizeReached);
            }
            return Ok(());
        };
        let replaced = &self.members[&replaced_id];
        if replaced_id != id {
            // Under the classic protocol, a static member never announces that it leaves.
            let may_replace = is_classic
                || replaced.metadata.classic.is_some()
                || replaced.current.epoch == STATIC_LEAVE_EPOCH;
            if !may_replace {
                return Err(GroupError::UnreleasedInstanceId);
            }
            if self.members.contains_key(id) {
                return Err(GroupError::InvalidRequest(
                    "the member id belongs to another instance",
                ));
            }
        }
        let mut member =
            self.members.remove(&replaced_id).expect("the member was found by its instance id");
        member.current.epoch = JOIN_EPOCH;
        member.current.previous_epoch = JOIN_EPOCH;
        member.rebalance_deadline = None;
        write_member_tombstones(update, &replaced_id);
        member.store(update, id);
        self.members.insert(id.to_owned(), member);
        Ok(())
    }

    fn leave<W>(
        &mut self,
        update: &mut GroupUpdate<'_, W>,
        request: &ConsumerHeartbeatRequest,
    ) -> Result<ConsumerHeartbeatResponse, GroupError> {
        let id = &request.member_id;
        self.member(id, request.instance_id.as_deref())?;
        if request.member_epoch == STATIC_LEAVE_EPOCH {
            let member = self.members.get_mut(id).expect("the member was just found");
            let after_leaving = CurrentAssignment {
                epoch: STATIC_LEAVE_EPOCH,
                revoking: Partitions::new(),
                ..member.current.clone()
            };
            self.owners.transfer(&member.current, &after_leaving);
            update.write(Key::CurrentAssignment(id), Value::CurrentAssignment(&after_leaving));
            member.current = after_leaving;
            member.rebalance_deadline = None;
        } else {
            self.remove(update, std::slice::from_ref(id), "a member has left");
        }
        Ok(ConsumerHeartbeatResponse {
            member_epoch: request.member_epoch,
            heartbeat_interval: Duration::ZERO,
            assignment: None,
            delay: Some(race_delay(update)),
        })
    }
}

/// librdkafka takes the heartbeat interval as the timeout of each heartbeat.
fn race_delay(context: &GroupContext<'_>) -> Duration {
    RACE_DELAY.min(context.settings.consumer_heartbeat_interval / 2)
}
