//! The leader role: appending records, advancing the high watermark, and requesting changes to the
//! in-sync replica set (ISR).

use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{BrokerEpoch, BrokerId, LeaderEpoch, Moment, Offset, Timestamp};
use millrace_kafka_wire::batch::{self, CheckedBatch};
use millrace_log::{AppendError, AppendInfo, Log};
use millrace_metadata::BrokerStatus;
use millrace_metadata::object_storage::Tiering;

use crate::progress::{FollowerProgress, JOINING_WINDOW, LeaderLog};
use crate::shared_state::SharedState;
use crate::waiters::Waiters;
use crate::{
    Effect, Follow, FollowerState, IsrChange, LeaderWatermarks, ReplicaError, ReplicationSession,
    ServingReplica,
};

/// A timer that is late by less than this never counts as a stall of the broker, however low
/// `replica.lag.time.max.ms` is.
const MIN_STALL: Duration = Duration::from_secs(1);

/// A leader during one leader epoch.
#[derive(Debug)]
pub(crate) struct Leader<W> {
    /// The log end offset never decreases while the replica leads.
    pub(crate) log: Log,
    /// The replica leads in this epoch.
    ///
    /// Invariant: it equals the leader epoch of the partition view.
    pub(crate) epoch: LeaderEpoch,
    /// This was the log end offset when the leadership began. Every record that an earlier leader
    /// committed is below it.
    ///
    /// Invariant: it never exceeds the log end offset.
    pub(crate) epoch_start_offset: Offset,
    /// This was the log start offset when the leadership began. It may be the only trace of an
    /// earlier DeleteRecords request.
    inherited_log_start_offset: Offset,
    /// The bucket holds no record that a tombstone below this offset has deleted.
    pub(crate) remote_compacted_offset: Offset,
    /// This is the value of the last [`Effect::HighWatermark`].
    ///
    /// Invariant: it equals the replica's high watermark, and never decreases.
    published_high_watermark: Offset,
    /// The leader tracks the progress of every other assigned replica.
    ///
    /// Invariant: no broker appears twice, and the leader itself does not appear.
    followers: Vec<FollowerProgress>,
    /// The leader last checked its followers' lag at this time.
    ///
    /// Invariant: it never decreases, although a caller that has waited for a hung disk passes the
    /// time from before its wait.
    lag_checked_at: Moment,
    /// This ISR change has been sent to the coordinator. It stays pending until the partition epoch
    /// changes.
    pub(crate) pending_isr_change: Option<IsrChange>,
    /// These requests wait for the high watermark to reach their offset.
    awaiting_commit: Waiters<W>,
    /// These `acks=1` requests wait until the leader itself can acknowledge their offset. That
    /// takes a flush only if the topic flushes every write.
    awaiting_flush: Waiters<W>,
    /// These DeleteRecords requests wait until the whole ISR has stored their log start offset.
    awaiting_deletion: Waiters<W>,
}

/// One batch of a Produce request.
#[derive(Debug)]
pub struct Produce<W> {
    pub batch: CheckedBatch,
    pub acks: Acks<W>,
    /// At this time a request that still waits fails with [`ReplicaError::TimedOut`].
    pub deadline: Moment,
}

/// What a producer waits for. If the append succeeds, exactly one [`Effect::Respond`] returns the
/// `W`.
#[derive(Debug)]
pub enum Acks<W> {
    None,
    Leader(W),
    All(W),
}

impl<W> Leader<W> {
    pub(crate) fn new(shared: &mut SharedState<W>, mut log: Log, now: Moment) -> Leader<W> {
        let partition = &shared.view.partition;
        let epoch = partition.leader_epoch;
        let end_offset = log.end_offset();
        // An unclean leader election can choose an unfinished copy. The records that it appends
        // lack no tombstones, and a follower that lags behind them must keep its log.
        if log.purged_offset() > end_offset {
            log.set_purged_offset(end_offset);
        }
        // DeleteRecords removes only committed records, so its offset is a lower bound for the high
        // watermark, and so does eviction. The log start offset is not one, because retention on a full volume may also
        // remove uncommitted records.
        shared.high_watermark = shared
            .high_watermark
            .max(partition.known_high_watermark)
            .max(if log.has_remote_history() { log.first_stored_offset() } else { Offset(0) })
            .clamp(log.requested_log_start_offset(), end_offset);
        shared.emit(Effect::HighWatermark(epoch, shared.high_watermark));
        // An election that compares logs follows an epoch without a leader. After it, the bucket may
        // have other records than this log.
        if shared.tiered_epoch.next() != epoch {
            shared.tiered_offset = Offset(0);
        }
        shared.tiered_epoch = epoch;
        let mut leader = Leader {
            inherited_log_start_offset: log.log_start_offset(),
            log,
            epoch,
            epoch_start_offset: end_offset,
            remote_compacted_offset: Offset(0),
            published_high_watermark: shared.high_watermark,
            followers: Vec::new(),
            lag_checked_at: now,
            pending_isr_change: None,
            awaiting_commit: Waiters::new(),
            awaiting_flush: Waiters::new(),
            awaiting_deletion: Waiters::new(),
        };
        leader.handle_view(shared, now);
        leader
    }

    /// Ends the leadership, and returns the log. The outcome of the waiting requests is unknown, so
    /// their clients must retry with the next leader.
    pub(crate) fn resign(mut self, shared: &mut SharedState<W>) -> Log {
        let queues =
            [&mut self.awaiting_commit, &mut self.awaiting_flush, &mut self.awaiting_deletion];
        for waiter in queues.into_iter().flat_map(Waiters::take_all) {
            shared.emit(Effect::Respond(waiter, Err(ReplicaError::NotLeader)));
        }
        shared.emit(Effect::Resigned);
        self.log
    }

    pub(crate) fn serving(
        &self,
        shared: &SharedState<W>,
    ) -> Result<ServingReplica<'_>, ReplicaError> {
        if shared.is_coordinator_lost && self.is_isolated(shared) {
            return Err(ReplicaError::NotLeader);
        }
        Ok(ServingReplica {
            log: &self.log,
            leader_epoch: self.epoch,
            epoch_start_offset: self.epoch_start_offset,
            high_watermark: shared.high_watermark,
        })
    }

    /// Whether other replicas could be elected, and none of them is connected to this leader.
    fn is_isolated(&self, shared: &SharedState<W>) -> bool {
        let partition = &shared.view.partition;
        let could_lead = |id| partition.isr.contains(id) || partition.elr.contains(id);
        let mut candidates =
            self.followers.iter().filter(|follower| could_lead(&follower.broker)).peekable();
        candidates.peek().is_some() && !candidates.any(FollowerProgress::is_connected)
    }

    /// Applies a new partition view that has the same leader epoch.
    pub(crate) fn handle_view(&mut self, shared: &mut SharedState<W>, now: Moment) {
        let partition = &shared.view.partition;
        self.pending_isr_change
            .take_if(|change| change.partition_epoch != partition.partition_epoch);
        self.followers.retain(|follower| partition.assignment(follower.broker).is_some());
        for broker in partition.brokers().filter(|&broker| broker != shared.local_broker) {
            if !self.followers.iter().any(|follower| follower.broker == broker) {
                self.followers.push(FollowerProgress::new(broker, self.log.end_offset(), now));
            }
        }
        self.advance(shared, now);
        if shared.check_min_isr().is_err() {
            for waiter in self.awaiting_commit.take_all() {
                shared
                    .emit(Effect::Respond(waiter, Err(ReplicaError::NotEnoughReplicasAfterAppend)));
            }
        }
    }

    pub(crate) fn handle_produce(
        &mut self,
        shared: &mut SharedState<W>,
        Produce { batch, acks, deadline }: Produce<W>,
        now: Moment,
        wall_time: Timestamp,
    ) -> Result<AppendInfo, ReplicaError> {
        self.serving(shared)?;
        if shared.view.is_mirrored {
            return Err(ReplicaError::Mirrored);
        }
        if matches!(acks, Acks::All(_)) {
            shared.check_min_isr()?;
        }
        let appended = self.log.append(batch, self.epoch, wall_time)?;
        let AppendInfo { base_offset, end_offset, .. } = appended;
        let is_duplicate = appended.bytes.is_none();
        if let Some(bytes) = appended.bytes.clone() {
            shared.emit(Effect::Appended { base_offset, end_offset, bytes });
            self.notify_followers_of_append(shared, now);
        }
        match acks {
            Acks::None => {}
            Acks::Leader(waiter) if !is_duplicate => {
                self.awaiting_flush.push(end_offset, deadline, waiter)
            }
            Acks::Leader(waiter) | Acks::All(waiter) => {
                self.awaiting_commit.push(end_offset, deadline, waiter);
            }
        }
        shared.wake_by(deadline);
        self.advance(shared, now);
        Ok(appended)
    }

    /// Appends batches that already have their offsets and this leader's epoch.
    pub(crate) fn append_with_offsets(
        &mut self,
        shared: &mut SharedState<W>,
        batches: &Bytes,
        now: Moment,
        wall_time: Timestamp,
    ) -> Result<(), ReplicaError> {
        let mut base_offset = self.log.end_offset();
        self.log.append_replicated(batches, wall_time).map_err(AppendError::Log)?;
        for (header, batch) in batch::batches(batches).flatten() {
            // Each range starts where the previous batch ends, because a read inside an offset gap
            // returns the batch after the gap.
            let end_offset = header.end_offset();
            let bytes = batches.slice_ref(batch);
            shared.emit(Effect::Appended { base_offset, end_offset, bytes });
            base_offset = end_offset;
        }
        self.notify_followers_of_append(shared, now);
        self.advance(shared, now);
        Ok(())
    }

    fn notify_followers_of_append(&mut self, shared: &mut SharedState<W>, now: Moment) {
        for follower in &mut self.followers {
            follower.record_append(self.log.end_offset(), now.max(self.lag_checked_at));
            if let Some(session) = follower.request_send() {
                shared.emit(Effect::SendToFollower(follower.broker, session));
            }
        }
    }

    /// Deletes the records below an offset. `None` stands for the high watermark.
    pub(crate) fn handle_delete_records(
        &mut self,
        shared: &mut SharedState<W>,
        below: Option<Offset>,
        waiter: W,
        deadline: Moment,
        now: Moment,
    ) -> Result<Offset, ReplicaError> {
        let high_watermark = self.serving(shared)?.high_watermark;
        let below = below.unwrap_or(high_watermark);
        if !(Offset(0)..=high_watermark).contains(&below) {
            return Err(ReplicaError::OffsetOutOfRange(below));
        }
        self.log.advance_log_start_offset(below);
        self.awaiting_deletion.push(below, deadline, waiter);
        shared.wake_by(deadline);
        self.advance(shared, now);
        Ok(self.log.log_start_offset().min(high_watermark))
    }

    /// Returns the followers in the ISR that could serve a consumer at `offset`.
    pub(crate) fn read_replica_candidates(
        &self,
        shared: &SharedState<W>,
        offset: Offset,
    ) -> Vec<BrokerId> {
        let has_offset = |follower: &FollowerProgress| {
            let FollowerState { log_start_offset, first_stored_offset, .. } =
                follower.follower_state;
            let start_offset = log_start_offset.max(first_stored_offset);
            follower
                .acked_offset
                .is_some_and(|acked_offset| (start_offset..=acked_offset).contains(&offset))
        };
        self.followers
            .iter()
            .filter(|follower| shared.view.partition.isr.contains(&follower.broker))
            .filter(|follower| follower.is_connected() && has_offset(follower))
            .map(|follower| follower.broker)
            .collect()
    }

    /// Returns the watermarks to send to this follower.
    pub(crate) fn watermarks(
        &self,
        shared: &SharedState<W>,
        follower: BrokerId,
    ) -> LeaderWatermarks {
        // A follower in the ISR has missed no DeleteRecords request. It is not told what the
        // leader's retention has removed, which saves it a checkpoint.
        let log_start_offset = if shared.view.partition.isr.contains(&follower) {
            self.log.requested_log_start_offset()
        } else {
            self.log_start_offset_to_join_isr()
        };
        // A follower with remote history applies no retention of its own.
        let expired_offset = match shared.view.tiering {
            Tiering::Off => Offset(0),
            _ => self.log.log_start_offset().min(shared.high_watermark),
        };
        LeaderWatermarks {
            high_watermark: shared.high_watermark,
            log_start_offset: log_start_offset.max(expired_offset),
            tiered_offset: shared.evictable_offset(),
            compacted_offset: shared.min_compacted_offset,
            purged_offset: self.log.purged_offset(),
        }
    }

    /// The log start offset that a follower must have stored before it joins the ISR. It is not the
    /// leader's current log start offset, because retention could keep that ahead of a slow
    /// follower for ever.
    fn log_start_offset_to_join_isr(&self) -> Offset {
        self.log.requested_log_start_offset().max(self.inherited_log_start_offset)
    }

    /// Starts a follower's session, and returns whether the session was accepted.
    pub(crate) fn handle_follow(
        &mut self,
        shared: &mut SharedState<W>,
        (broker, epoch): (BrokerId, BrokerEpoch),
        follow: Follow,
        now: Moment,
    ) -> bool {
        if shared.view.brokers.get(&broker).is_some_and(|registered| registered.epoch > epoch) {
            return false;
        }
        // The session must belong to the assignment that this leader knows. The progress of a newer
        // assignment's session would be dropped together with the old assignment.
        let assignment = shared.view.partition.assignment(broker);
        if !assignment.is_some_and(|assignment| follow.session.belongs_to(assignment)) {
            return false;
        }
        let follower = self.followers.iter_mut().find(|follower| follower.broker == broker);
        let log = LeaderLog { log: &self.log, tiered_offset: shared.evictable_offset() };
        if !follower.is_some_and(|follower| follower.start_session(epoch, follow, log, now)) {
            return false;
        }
        shared.emit(Effect::SendToFollower(broker, follow.session));
        self.advance(shared, now);
        true
    }

    /// Returns the follower's progress and the log, if this is the follower's open session.
    pub(crate) fn follower_in_session(
        &mut self,
        (broker, epoch): (BrokerId, BrokerEpoch),
        session: ReplicationSession,
    ) -> Option<(&mut FollowerProgress, &Log)> {
        let follower = self.followers.iter_mut().find(|follower| follower.broker == broker)?;
        if !follower.is_in_session(epoch, session) {
            return None;
        }
        Some((follower, &self.log))
    }

    pub(crate) fn handle_timer(&mut self, shared: &mut SharedState<W>, now: Moment) {
        for waiters in
            [&mut self.awaiting_commit, &mut self.awaiting_flush, &mut self.awaiting_deletion]
        {
            for waiter in waiters.take_expired(now) {
                shared.emit(Effect::Respond(waiter, Err(ReplicaError::TimedOut)));
            }
            if let Some(deadline) = waiters.next_deadline() {
                shared.wake_by(deadline);
            }
        }
        self.advance(shared, now);
    }

    /// Reacts to any change of state: reviews the ISR, advances the high watermark, completes
    /// waiting requests, and tells the followers about new watermarks.
    pub(crate) fn advance(&mut self, shared: &mut SharedState<W>, now: Moment) {
        self.discount_own_stall(shared, now);
        self.maybe_change_isr(shared, now);
        let ackable_offset = shared.ackable_offset(&self.log);
        self.maybe_advance_high_watermark(shared, ackable_offset);
        self.complete_waiters(shared, ackable_offset);

        // The minimum covers every assigned replica, not only the ISR. A replica that is offline
        // still holds the records that a tombstone deletes.
        // The same goes for the bucket, from which a restore would bring them back.
        let bucket =
            (shared.view.tiering == Tiering::Active).then_some(self.remote_compacted_offset);
        let followers = self.followers.iter();
        let compacted =
            followers.map(|follower| follower.follower_state.compacted_offset).chain(bucket);
        shared.min_compacted_offset = match shared.view.settings.compaction {
            Some(_) => compacted.fold(self.log.durable_compacted_offset(), Offset::min),
            None => Offset(0),
        };
        for index in 0..self.followers.len() {
            let broker = self.followers[index].broker;
            let watermarks = self.watermarks(shared, broker);
            if let Some(session) = self.followers[index].request_send_of_watermarks(watermarks) {
                shared.emit(Effect::SendToFollower(broker, session));
            }
        }
    }

    fn maybe_advance_high_watermark(
        &mut self,
        shared: &mut SharedState<W>,
        ackable_offset: Offset,
    ) {
        let replicated =
            self.min_over_isr(shared, ackable_offset, |follower| follower.acked_offset);
        let Some(replicated_offset) = replicated else { return };
        if replicated_offset > shared.high_watermark {
            shared.high_watermark = replicated_offset;
            self.published_high_watermark = replicated_offset;
            shared.emit(Effect::HighWatermark(self.epoch, replicated_offset));
        }
    }

    fn complete_waiters(&mut self, shared: &mut SharedState<W>, ackable_offset: Offset) {
        let low_watermark =
            self.min_over_isr(shared, self.log.durable_log_start_offset(), |follower| {
                Some(follower.follower_state.log_start_offset)
            });
        let committed = self.awaiting_commit.take_reached(shared.high_watermark);
        let flushed = self.awaiting_flush.take_reached(ackable_offset);
        let deleted = self.awaiting_deletion.take_reached(low_watermark.unwrap_or(Offset(-1)));
        for waiter in committed.chain(flushed).chain(deleted) {
            shared.emit(Effect::Respond(waiter, Ok(())));
        }
    }

    /// Returns the minimum of an offset over the leader and the maximal ISR. It is `None` if the
    /// ISR is below its minimum size, or if a follower's offset is unknown.
    fn min_over_isr(
        &self,
        shared: &SharedState<W>,
        leader_offset: Offset,
        offset_of: impl Fn(&FollowerProgress) -> Option<Offset>,
    ) -> Option<Offset> {
        shared.check_min_isr().ok()?;
        let mut min_offset = leader_offset;
        for follower in self.maximal_isr_followers(shared) {
            min_offset = min_offset.min(offset_of(follower)?);
        }
        Some(min_offset)
    }

    pub(crate) fn unsent_records(&self, broker: BrokerId) -> i64 {
        let follower = self.followers.iter().find(|follower| follower.broker == broker);
        match follower.and_then(FollowerProgress::sent_offset) {
            Some(sent_offset) => self.log.end_offset().0 - sent_offset.0,
            None => 0,
        }
    }

    /// Returns the followers that the high watermark waits for: those in the ISR, those that a
    /// pending ISR change may already have added, and those that are about to join.
    pub(crate) fn maximal_isr_followers(
        &self,
        shared: &SharedState<W>,
    ) -> impl Iterator<Item = &FollowerProgress> {
        let proposed = self.pending_isr_change.as_ref().map_or(&[][..], |change| &change.isr);
        self.followers.iter().filter(|follower| {
            shared.view.partition.isr.contains(&follower.broker)
                || proposed.iter().any(|&(broker, _)| broker == follower.broker)
                || follower.is_joining
        })
    }

    /// Subtracts a stall of this broker from the lag of the followers in the ISR.
    ///
    /// While such a follower lags, a timer triggers a check well within [`stall_threshold`]. A longer
    /// gap between two checks therefore means that this broker stalled, for example on a hung disk,
    /// and could neither send records nor read acknowledgements.
    fn discount_own_stall(&mut self, shared: &SharedState<W>, now: Moment) {
        let gap = now.since(self.lag_checked_at);
        self.lag_checked_at = self.lag_checked_at.max(now);
        if gap <= stall_threshold(shared) {
            return;
        }
        for follower in &mut self.followers {
            if shared.view.partition.isr.contains(&follower.broker) {
                follower.discount_stall(gap, now);
            }
        }
    }

    /// Requests an ISR change that removes the lagging followers and adds those that have caught up.
    fn maybe_change_isr(&mut self, shared: &mut SharedState<W>, now: Moment) {
        let required_start_offset = self.log_start_offset_to_join_isr();
        let required_end_offset = shared.high_watermark.max(self.epoch_start_offset);
        let max_lag = shared.view.settings.replica_lag_time_max;
        // These are the brokers that should either leave or join the ISR.
        let mut changed = Vec::new();
        for follower in &mut self.followers {
            let view = &shared.view;
            let is_in_isr = view.partition.isr.contains(&follower.broker);
            let may_join = !is_in_isr
                && view.brokers.get(&follower.broker).is_some_and(|broker| {
                    broker.status == BrokerStatus::Live
                        && follower.is_current(broker.epoch, view.partition.partition_epoch)
                });
            let lag_limit = if is_in_isr { max_lag } else { JOINING_WINDOW };
            let overdue_at = follower.overdue_at(lag_limit);
            let is_overdue = overdue_at.is_some_and(|deadline| deadline <= now);
            // A follower can reach a high watermark that is not advancing, and still lag behind
            // the log end. It does not join, because it would be removed again at once.
            let keeps_up = follower.overdue_at(max_lag).is_none_or(|deadline| deadline > now);
            let is_caught_up = follower.acked_offset >= Some(required_end_offset)
                && follower.follower_state.log_start_offset >= required_start_offset;
            follower.is_joining &= may_join && !is_overdue;
            if (is_in_isr && is_overdue) || (may_join && is_caught_up && keeps_up) {
                changed.push(follower.broker);
            }
            if let Some(deadline) = overdue_at
                && !is_overdue
                && (is_in_isr || follower.is_joining)
            {
                shared.wake_by(deadline.min(now + stall_threshold(shared) / 2));
            }
        }
        if changed.is_empty() || self.pending_isr_change.is_some() {
            return;
        }
        let view = &shared.view;
        let isr = view
            .partition
            .brokers()
            .filter(|broker| view.partition.isr.contains(broker) != changed.contains(broker))
            .filter_map(|broker| Some((broker, view.brokers.get(&broker)?.epoch)))
            .collect();
        let partition_epoch = view.partition.partition_epoch;
        self.pending_isr_change =
            Some(IsrChange { leader_epoch: self.epoch, partition_epoch, isr });
        shared.emit(Effect::AlterPartition);
    }

    /// The ISR comes from the coordinator, so nothing about its members is asserted here.
    pub(crate) fn check_invariants(&self, shared: &SharedState<W>) {
        assert_eq!(
            self.epoch, shared.view.partition.leader_epoch,
            "a leader has another leader epoch than its view"
        );
        assert_eq!(
            shared.high_watermark, self.published_high_watermark,
            "a leader's high watermark has changed other than by advancing"
        );
        assert!(
            self.epoch_start_offset <= self.log.end_offset(),
            "a leader's log has been truncated"
        );
        debug_assert!(
            self.followers.iter().enumerate().all(|(index, follower)| {
                let earlier = &self.followers[..index];
                follower.broker != shared.local_broker
                    && earlier.iter().all(|other| other.broker != follower.broker)
            }),
            "a leader tracks itself as a follower, or tracks a follower twice"
        );
        debug_assert!(
            self.awaiting_commit.is_sorted()
                && self.awaiting_flush.is_sorted()
                && self.awaiting_deletion.is_sorted(),
            "a leader's waiting requests are not in offset order"
        );
    }
}

/// A gap between two lag checks that is longer than this counts as a stall of this broker.
fn stall_threshold<W>(shared: &SharedState<W>) -> Duration {
    (shared.view.settings.replica_lag_time_max / 2).max(MIN_STALL)
}
