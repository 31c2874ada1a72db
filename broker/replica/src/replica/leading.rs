//! The inputs that concern a leader.

use millrace_ids::{BrokerEpoch, BrokerId, LeaderEpoch, Moment, Offset, Timestamp};
use millrace_log::{AppendError, AppendInfo};

use super::{Replica, Role, Shared};
use crate::leader::Leader;
use crate::{
    Effect, Follow, FollowerState, IsrChange, MirrorFetch, Outgoing, Produce, ReplicaError,
    ReplicationSession, ServingReplica,
};

impl<W> Replica<W> {
    /// Access for a client, which may state the leader epoch that it knows (KIP-320).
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
        wall: Timestamp,
    ) -> Result<AppendInfo, ReplicaError> {
        self.lead(|leader, shared| leader.handle_produce(shared, produce, now, wall))
    }

    /// Appends what a mirror has fetched. The batches commit as any others do.
    pub fn handle_mirror_fetch(
        &mut self,
        copied: MirrorFetch,
        now: Moment,
        wall: Timestamp,
    ) -> Result<(), ReplicaError> {
        self.lead(|leader, shared| leader.handle_copied(shared, copied, now, wall))
    }

    /// Hides what the source has deleted, as far as it is committed here.
    pub fn handle_source_start(&mut self, start: Offset, now: Moment) -> Result<(), ReplicaError> {
        self.lead(|leader, shared| {
            leader.follow_start(shared, start, now);
            Ok(())
        })
    }

    /// Aborts the transactions that the source left open, and returns their number. Each leader of a
    /// promoted partition must, since the markers of the one before may not have been committed.
    pub fn handle_promoted(&mut self, now: Moment, wall: Timestamp) -> Result<i64, ReplicaError> {
        self.lead(|leader, shared| leader.abort_foreign(shared, now, wall))
    }

    /// Hides the records below an offset, or all that are committed, and returns the new floor. The
    /// waiter is answered once every in-sync replica has done so durably.
    pub fn handle_delete_records(
        &mut self,
        below: Option<Offset>,
        waiter: W,
        deadline: Moment,
        now: Moment,
    ) -> Result<Offset, ReplicaError> {
        self.lead(|leader, shared| leader.handle_delete(shared, below, waiter, deadline, now))
    }

    fn lead<T>(
        &mut self,
        change: impl FnOnce(&mut Leader<W>, &mut Shared<W>) -> Result<T, ReplicaError>,
    ) -> Result<T, ReplicaError> {
        let Role::Leader(leader) = &mut self.role else { return Err(ReplicaError::NotLeader) };
        let result = change(leader, &mut self.shared);
        if let Err(ReplicaError::Append(AppendError::Log(error))) = &result {
            self.handle_log_error(error);
        }
        self.plan_disk();
        result
    }

    /// The in-sync followers that could serve a consumer at `offset` (KIP-392).
    pub fn read_replica_candidates(&self, offset: Offset) -> Vec<BrokerId> {
        let Role::Leader(leader) = &self.role else { return Vec::new() };
        leader.holders(&self.shared, offset)
    }

    /// Whether commits wait for this follower, which must then not be throttled.
    pub fn is_in_maximal_isr(&self, follower: BrokerId) -> bool {
        matches!(&self.role, Role::Leader(leader) if leader.awaited(&self.shared).any(|it| it.broker == follower))
    }

    pub fn unsent_records(&self, follower: BrokerId) -> i64 {
        if let Role::Leader(leader) = &self.role { leader.unsent_records(follower) } else { 0 }
    }

    pub fn check_min_isr(&self) -> Result<(), ReplicaError> {
        self.shared.check_enough_in_sync()
    }

    /// Returns whether the subscription began. If not, this replica does not lead in that epoch, or
    /// not yet; the caller may offer it again after the next view.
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
        subscription: ReplicationSession,
        (offset, standing): (Offset, FollowerState),
        now: Moment,
    ) {
        if let Role::Leader(leader) = &mut self.role
            && let Some((follower, log)) = leader.subscriber(from, subscription)
        {
            follower.handle_ack(offset, standing, log.end_offset(), now);
            leader.advance(&mut self.shared, now);
        }
    }

    /// The follower left, or its stream broke.
    pub fn handle_session_ended(
        &mut self,
        from: (BrokerId, BrokerEpoch),
        subscription: ReplicationSession,
        now: Moment,
    ) {
        if let Role::Leader(leader) = &mut self.role
            && let Some((follower, _)) = leader.subscriber(from, subscription)
        {
            follower.disconnect();
            leader.advance(&mut self.shared, now);
        }
    }

    /// Another broker knows this leader epoch.
    pub fn handle_peer_epoch(&mut self, epoch: LeaderEpoch, now: Moment) {
        if epoch > self.highest_epoch_seen.max(self.shared.view.partition.leader_epoch) {
            self.highest_epoch_seen = epoch;
            self.reconsider(now);
        }
    }

    pub fn poll_send(
        &mut self,
        to: (BrokerId, BrokerEpoch),
        subscription: ReplicationSession,
    ) -> Option<Outgoing> {
        let Role::Leader(leader) = &mut self.role else { return None };
        let marks = leader.marks(&self.shared, to.0);
        let (follower, log) = leader.subscriber(to, subscription)?;
        follower.poll_send(log, marks)
    }

    /// The batches up to `end` are read and about to be sent. Returns `false` if they must not be:
    /// the subscription ended while they were being read, and the log may have been cut.
    pub fn handle_sent(
        &mut self,
        to: (BrokerId, BrokerEpoch),
        subscription: ReplicationSession,
        end: Offset,
    ) -> bool {
        let Role::Leader(leader) = &mut self.role else { return false };
        let Some((follower, log)) = leader.subscriber(to, subscription) else { return false };
        if follower.handle_sent(end, log.end_offset()) {
            self.shared.emit(Effect::SendToFollower(to.0, subscription));
        }
        true
    }

    pub fn pending_isr_change(&self) -> Option<&IsrChange> {
        if let Role::Leader(leader) = &self.role { leader.proposal.as_ref() } else { None }
    }
}
