//! The replica's inputs that concern the follower role.

use millrace_ids::{LeaderEpoch, Moment, Offset, Timestamp};
use millrace_metadata::DiskCondition;

use super::{Replica, Role};
use crate::{FromLeader, ReplicaError, ReplicationSession, ServingReplica};

impl<W> Replica<W> {
    /// Returns access for a consumer that fetches at `offset`. A follower may serve it too
    /// (KIP-392).
    pub fn serving_consumer(
        &mut self,
        epoch: Option<LeaderEpoch>,
        offset: Offset,
    ) -> Result<ServingReplica<'_>, ReplicaError> {
        let is_current = epoch.is_none_or(|epoch| epoch == self.shared.view.partition.leader_epoch);
        if !(is_current && matches!(self.role, Role::Follower(_))) {
            return self.serving(epoch);
        }
        let Role::Follower(follower) = &mut self.role else {
            unreachable!("the role was just checked")
        };
        follower.serving(&mut self.shared, offset).ok_or(ReplicaError::NotLeader)
    }

    pub fn handle_leader_message(
        &mut self,
        session: ReplicationSession,
        message: FromLeader,
        now: Moment,
        wall_time: Timestamp,
    ) {
        if let Role::Follower(follower) = &mut self.role
            && follower.session == session
        {
            if let Err(error) = follower.handle_message(&mut self.shared, message, now, wall_time) {
                self.handle_log_error(&error);
            }
            self.schedule_disk_job();
        }
    }

    /// Handles a message whose records do not fit on the volume. The records are dropped, but the
    /// message's watermarks still apply.
    pub fn handle_disk_full(
        &mut self,
        session: ReplicationSession,
        message: FromLeader,
        now: Moment,
    ) {
        if let Role::Follower(follower) = &mut self.role
            && follower.session == session
            && let FromLeader::Records { watermarks, .. } = message
        {
            follower.reject_records(&mut self.shared, watermarks, now);
            self.schedule_disk_job();
        }
    }

    /// Records the health of the volume. While the volume is unhealthy, a follower does not rejoin
    /// an ISR that is large enough without it.
    pub fn handle_disk_condition(&mut self, condition: DiskCondition, now: Moment) {
        if std::mem::replace(&mut self.shared.disk_condition, condition) != condition {
            self.update_role(now);
        }
    }

    /// Starts a new session, because the stream that carried this session has broken.
    pub fn handle_stream_lost(&mut self, session: ReplicationSession, now: Moment) {
        if matches!(&self.role, Role::Follower(follower) if follower.session == session)
            && let Some(log) = self.take_log()
        {
            self.role = Role::Idle(log);
            self.update_role(now);
        }
    }

    /// Applies the leader's high watermark, which the coordinator has relayed.
    pub fn handle_high_watermark(&mut self, epoch: LeaderEpoch, offset: Offset) {
        if let Role::Follower(follower) = &self.role {
            follower.handle_high_watermark(&mut self.shared, epoch, offset);
        }
    }
}
