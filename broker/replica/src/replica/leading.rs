//! The replica's inputs that concern the leader role.

use millrace_ids::{BrokerEpoch, BrokerId, LeaderEpoch, Moment, Offset, Timestamp};
use millrace_log::{AppendError, AppendInfo};

use super::{Replica, Role};
use crate::leader::Leader;
use crate::shared_state::SharedState;
use crate::{
    Effect, Follow, FollowerState, IsrChange, MirrorFetch, Outgoing, Produce, ReplicaError,
    ReplicationSession, ServingReplica,
};

impl<W> Replica<W> {
    /// Returns the log and the offsets that a client's request needs, if this replica leads. The
    /// client may state the leader epoch that it knows (KIP-320).
    pub fn serving(&self, epoch: Option<LeaderEpoch>) -> Result<ServingReplica<'_>, ReplicaError> {
        let current = self.shared.view.partition.leader_epoch;
        match (&self.role, epoch) {
            (_, Some(epoch)) if epoch < current => Err(ReplicaError::FencedLeaderEpoch),
            (_, Some(epoch)) if epoch > current => Err(ReplicaError::UnknownLeaderEpoch),
            (Role::Leader(leader), _) => leader.serving(&self.shared),
            _ => Err(ReplicaError::NotLeader),
        }
    }

    pub fn handle_produce(
        &mut self,
        produce: Produce<W>,
        now: Moment,
        wall_time: Timestamp,
    ) -> Result<AppendInfo, ReplicaError> {
        self.with_leader(|leader, shared| leader.handle_produce(shared, produce, now, wall_time))
    }

    /// Appends the batches that a mirror has fetched. They are committed like any other batches.
    pub fn handle_mirror_fetch(
        &mut self,
        fetch: MirrorFetch,
        now: Moment,
        wall_time: Timestamp,
    ) -> Result<(), ReplicaError> {
        self.with_leader(|leader, shared| leader.handle_mirror_fetch(shared, fetch, now, wall_time))
    }

    /// Deletes the records that the source has deleted, as far as they are committed in this
    /// cluster.
    pub fn handle_source_start(&mut self, start: Offset, now: Moment) -> Result<(), ReplicaError> {
        self.with_leader(|leader, shared| {
            leader.follow_source_start(shared, start, now);
            Ok(())
        })
    }

    /// Aborts the transactions that the source left open, and returns their number. Every leader of
    /// a promoted partition must do this, because the previous leader's markers may not have been
    /// committed.
    pub fn handle_promoted(
        &mut self,
        now: Moment,
        wall_time: Timestamp,
    ) -> Result<i64, ReplicaError> {
        self.with_leader(|leader, shared| {
            leader.abort_mirrored_transactions(shared, now, wall_time)
        })
    }

    /// Deletes the records below an offset, or all committed records, and returns the new log start
    /// offset. The waiter completes once every replica in the ISR has stored that offset durably.
    pub fn handle_delete_records(
        &mut self,
        below: Option<Offset>,
        waiter: W,
        deadline: Moment,
        now: Moment,
    ) -> Result<Offset, ReplicaError> {
        self.with_leader(|leader, shared| {
            leader.handle_delete_records(shared, below, waiter, deadline, now)
        })
    }

    /// Runs `change` if this replica leads, and then handles any log error and disk work that
    /// result.
    fn with_leader<T>(
        &mut self,
        change: impl FnOnce(&mut Leader<W>, &mut SharedState<W>) -> Result<T, ReplicaError>,
    ) -> Result<T, ReplicaError> {
        let Role::Leader(leader) = &mut self.role else { return Err(ReplicaError::NotLeader) };
        let result = change(leader, &mut self.shared);
        if let Err(ReplicaError::Append(AppendError::Log(error))) = &result {
            self.handle_log_error(error);
        }
        self.schedule_disk_job();
        result
    }

    /// Returns the followers in the ISR that could serve a consumer at `offset` (KIP-392).
    pub fn read_replica_candidates(&self, offset: Offset) -> Vec<BrokerId> {
        let Role::Leader(leader) = &self.role else { return Vec::new() };
        leader.read_replica_candidates(&self.shared, offset)
    }

    /// Whether the high watermark waits for this follower. Such a follower must not be throttled.
    pub fn is_in_maximal_isr(&self, follower: BrokerId) -> bool {
        let Role::Leader(leader) = &self.role else { return false };
        leader.maximal_isr_followers(&self.shared).any(|progress| progress.broker == follower)
    }

    pub fn unsent_records(&self, follower: BrokerId) -> i64 {
        if let Role::Leader(leader) = &self.role { leader.unsent_records(follower) } else { 0 }
    }

    pub fn check_min_isr(&self) -> Result<(), ReplicaError> {
        self.shared.check_min_isr()
    }

    /// Starts a follower's session, and returns whether it was accepted. A session is rejected if
    /// this replica does not lead in its epoch, or not yet. The caller may offer it again after the
    /// next partition view.
    pub fn handle_follow(
        &mut self,
        from: (BrokerId, BrokerEpoch),
        follow: Follow,
        now: Moment,
    ) -> bool {
        self.handle_peer_epoch(follow.session.leader_epoch, now);
        match &mut self.role {
            Role::Leader(leader) if leader.epoch == follow.session.leader_epoch => {
                leader.handle_follow(&mut self.shared, from, follow, now)
            }
            _ => false,
        }
    }

    pub fn handle_ack(
        &mut self,
        from: (BrokerId, BrokerEpoch),
        session: ReplicationSession,
        (offset, follower_state): (Offset, FollowerState),
        now: Moment,
    ) {
        if let Role::Leader(leader) = &mut self.role
            && let Some((follower, log)) = leader.follower_in_session(from, session)
        {
            follower.handle_ack(offset, follower_state, log.end_offset(), now);
            leader.advance(&mut self.shared, now);
        }
    }

    /// Ends a session, because the follower left it or its stream broke.
    pub fn handle_session_ended(
        &mut self,
        from: (BrokerId, BrokerEpoch),
        session: ReplicationSession,
        now: Moment,
    ) {
        if let Role::Leader(leader) = &mut self.role
            && let Some((follower, _)) = leader.follower_in_session(from, session)
        {
            follower.disconnect();
            leader.advance(&mut self.shared, now);
        }
    }

    /// Records a leader epoch that another broker knows. A newer epoch than the view's ends this
    /// replica's role.
    pub fn handle_peer_epoch(&mut self, epoch: LeaderEpoch, now: Moment) {
        if epoch > self.highest_epoch_seen.max(self.shared.view.partition.leader_epoch) {
            self.highest_epoch_seen = epoch;
            self.update_role(now);
        }
    }

    pub fn poll_send(
        &mut self,
        to: (BrokerId, BrokerEpoch),
        session: ReplicationSession,
    ) -> Option<Outgoing> {
        let Role::Leader(leader) = &mut self.role else { return None };
        let watermarks = leader.watermarks(&self.shared, to.0);
        let (follower, log) = leader.follower_in_session(to, session)?;
        follower.poll_send(log, watermarks)
    }

    /// Records that the batches up to `end` have been read and are about to be sent.
    ///
    /// If this returns `false`, the caller must not send them: the session ended during the read,
    /// and the log may have been truncated.
    pub fn handle_sent(
        &mut self,
        to: (BrokerId, BrokerEpoch),
        session: ReplicationSession,
        end: Offset,
    ) -> bool {
        let Role::Leader(leader) = &mut self.role else { return false };
        let Some((follower, log)) = leader.follower_in_session(to, session) else { return false };
        if follower.handle_sent(end, log.end_offset()) {
            self.shared.emit(Effect::SendToFollower(to.0, session));
        }
        true
    }

    pub fn pending_isr_change(&self) -> Option<&IsrChange> {
        if let Role::Leader(leader) = &self.role {
            leader.pending_isr_change.as_ref()
        } else {
            None
        }
    }
}
