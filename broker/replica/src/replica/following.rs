//! The inputs that concern a follower.

use millrace_ids::{LeaderEpoch, Moment, Offset, Timestamp};
use millrace_metadata::DiskCondition;

use super::{Replica, Role};
use crate::{FromLeader, ReplicaError, ReplicationSession, ServingReplica};

impl<W> Replica<W> {
    /// Access for a consumer at `offset`, which a follower may give too (KIP-392).
    pub fn serving_consumer(
        &mut self,
        epoch: Option<LeaderEpoch>,
        offset: Offset,
    ) -> Result<ServingReplica<'_>, ReplicaError> {
        let is_current = epoch.is_none_or(|epoch| epoch == self.shared.view.partition.leader_epoch);
        if !(is_current && matches!(self.role, Role::Follower(_))) {
            return self.serving(epoch);
        }
        let Role::Follower(follower) = &mut self.role else { unreachable!("it was just matched") };
        follower.serving(&mut self.shared, offset).ok_or(ReplicaError::NotLeader)
    }

    pub fn handle_leader_message(
        &mut self,
        subscription: ReplicationSession,
        message: FromLeader,
        now: Moment,
        wall: Timestamp,
    ) {
        if let Role::Follower(follower) = &mut self.role
            && follower.subscription == subscription
        {
            if let Err(error) = follower.handle_message(&mut self.shared, message, now, wall) {
                self.handle_log_error(&error);
            }
            self.plan_disk();
        }
    }

    /// Takes a message whose records the volume has no space for. What else it says still counts.
    pub fn handle_disk_full(
        &mut self,
        subscription: ReplicationSession,
        message: FromLeader,
        now: Moment,
    ) {
        if let Role::Follower(follower) = &mut self.role
            && follower.subscription == subscription
            && let FromLeader::Records { watermarks: marks, .. } = message
        {
            follower.reject_records(&mut self.shared, marks, now);
            self.plan_disk();
        }
    }

    /// While its disk is unhealthy, a follower does not rejoin an ISR that can do without it.
    pub fn handle_disk_condition(&mut self, condition: DiskCondition, now: Moment) {
        if std::mem::replace(&mut self.shared.disk_condition, condition) != condition {
            self.reconsider(now);
        }
    }

    /// The stream that carried this subscription broke, and a new one is to be started.
    pub fn handle_stream_lost(&mut self, subscription: ReplicationSession, now: Moment) {
        if matches!(&self.role, Role::Follower(follower) if follower.subscription == subscription)
            && let Some(log) = self.take_log()
        {
            self.role = Role::Idle(log);
            self.reconsider(now);
        }
    }

    /// The leader's high watermark, passed on by the coordinator.
    pub fn handle_high_watermark(&mut self, epoch: LeaderEpoch, offset: Offset) {
        if let Role::Follower(follower) = &self.role {
            follower.handle_committed(&mut self.shared, epoch, offset);
        }
    }
}
