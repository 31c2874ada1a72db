//! The leader's role: appending, committing, and keeping the in-sync set honest.

use std::mem;
use std::time::Duration;

use bytes::Bytes;
use millrace_ids::{BrokerEpoch, BrokerId, LeaderEpoch, Moment, Offset, Timestamp};
use millrace_kafka_wire::batch::{self, CheckedBatch};
use millrace_log::{AppendError, AppendInfo, Log};
use millrace_metadata::BrokerStatus;

use crate::progress::{JOINING_WINDOW, Progress};
use crate::replica::Shared;
use crate::waiters::Waiters;
use crate::{
    Effect, Follow, IsrChange, LeaderWatermarks, ReplicaError, ReplicationSession, ServingReplica,
};

/// A shorter delay of a timer is ordinary, however low `replica.lag.time.max.ms` is set.
const MIN_STALL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Leader<W> {
    pub(crate) log: Log,
    pub(crate) epoch: LeaderEpoch,
    /// Where the log ended when this leadership began. All that was ever committed is below it.
    epoch_start: Offset,
    /// Our floor when it began, which may be the only trace of an earlier deletion.
    inherited_floor: Offset,
    followers: Vec<Progress>,
    /// When the followers' lag was last looked at. It never goes back, although a caller that has
    /// waited for a hung disk brings the time from before its wait.
    reviewed_at: Moment,
    pub(crate) proposal: Option<IsrChange>,
    awaiting_commit: Waiters<W>,
    awaiting_sync: Waiters<W>,
    awaiting_deletion: Waiters<W>,
}

#[derive(Debug)]
pub struct Produce<W> {
    pub batch: CheckedBatch,
    pub acks: Acks<W>,
    /// When a waiter is told that the outcome is unknown.
    pub deadline: Moment,
}

/// What a producer waits for. A `W` comes back in one [`Effect::Respond`] if the append succeeds.
#[derive(Debug)]
pub enum Acks<W> {
    None,
    Leader(W),
    All(W),
}

impl<W> Leader<W> {
    pub(crate) fn new(shared: &mut Shared<W>, log: Log, now: Moment) -> Leader<W> {
        let partition = &shared.view.partition;
        let (epoch, end) = (partition.leader_epoch, log.end_offset());
        // DeleteRecords removes only what was committed. Retention on a full volume may remove more.
        shared.high_watermark = shared
            .high_watermark
            .max(partition.known_high_watermark)
            .clamp(log.requested_log_start_offset(), end);
        shared.emit(Effect::HighWatermark(epoch, shared.high_watermark));
        let mut leader = Leader {
            inherited_floor: log.log_start_offset(),
            log,
            epoch,
            epoch_start: end,
            followers: Vec::new(),
            reviewed_at: now,
            proposal: None,
            awaiting_commit: Waiters::new(),
            awaiting_sync: Waiters::new(),
            awaiting_deletion: Waiters::new(),
        };
        leader.handle_view(shared, now);
        leader
    }

    /// The outcome of what still waits is unknown, so its producers must retry elsewhere.
    pub(crate) fn resign(mut self, shared: &mut Shared<W>) -> Log {
        let all = [&mut self.awaiting_commit, &mut self.awaiting_sync, &mut self.awaiting_deletion];
        for waiter in all.into_iter().flat_map(Waiters::take_all) {
            shared.emit(Effect::Respond(waiter, Err(ReplicaError::NotLeader)));
        }
        shared.emit(Effect::Resigned);
        self.log
    }

    pub(crate) fn serving(&self, shared: &Shared<W>) -> Result<ServingReplica<'_>, ReplicaError> {
        if shared.coordinator_lost && self.is_cut_off(shared) {
            return Err(ReplicaError::NotLeader);
        }
        let (log, epoch, epoch_start) = (&self.log, self.epoch, self.epoch_start);
        Ok(ServingReplica {
            log,
            leader_epoch: epoch,
            epoch_start_offset: epoch_start,
            high_watermark: shared.high_watermark,
        })
    }

    /// Whether others could lead, and none of them is in touch.
    fn is_cut_off(&self, shared: &Shared<W>) -> bool {
        let partition = &shared.view.partition;
        let could_lead = |id| partition.isr.contains(id) || partition.elr.contains(id);
        let mut rivals = self.followers.iter().filter(|f| could_lead(&f.broker)).peekable();
        rivals.peek().is_some() && !rivals.any(Progress::is_connected)
    }

    /// A new view within the same leader epoch.
    pub(crate) fn handle_view(&mut self, shared: &mut Shared<W>, now: Moment) {
        let partition = &shared.view.partition;
        self.proposal.take_if(|open| open.partition_epoch != partition.partition_epoch);
        self.followers.retain(|follower| partition.assignment(follower.broker).is_some());
        for broker in partition.brokers().filter(|&broker| broker != shared.me) {
            if !self.followers.iter().any(|follower| follower.broker == broker) {
                self.followers.push(Progress::new(broker, self.log.end_offset(), now));
            }
        }
        self.advance(shared, now);
        if shared.check_enough_in_sync().is_err() {
            for waiter in self.awaiting_commit.take_all() {
                shared
                    .emit(Effect::Respond(waiter, Err(ReplicaError::NotEnoughReplicasAfterAppend)));
            }
        }
    }

    pub(crate) fn handle_produce(
        &mut self,
        shared: &mut Shared<W>,
        Produce { batch, acks, deadline }: Produce<W>,
        now: Moment,
        wall: Timestamp,
    ) -> Result<AppendInfo, ReplicaError> {
        self.serving(shared)?;
        if shared.view.is_mirrored {
            return Err(ReplicaError::Mirrored);
        } else if matches!(acks, Acks::All(_)) {
            shared.check_enough_in_sync()?;
        }
        let appended = self.log.append(batch, self.epoch, wall)?;
        let (base, end) = (appended.base_offset, appended.end_offset);
        let is_duplicate = appended.bytes.is_none();
        if let Some(bytes) = appended.bytes.clone() {
            shared.emit(Effect::Appended { base_offset: base, end_offset: end, bytes });
            self.announce_append(shared, now);
        }
        match acks {
            Acks::None => {}
            Acks::Leader(waiter) if !is_duplicate => self.awaiting_sync.push(end, deadline, waiter),
            Acks::Leader(waiter) | Acks::All(waiter) => {
                self.awaiting_commit.push(end, deadline, waiter);
            }
        }
        shared.wake_by(deadline);
        self.advance(shared, now);
        Ok(appended)
    }

    /// Appends batches that have their offsets and this epoch already.
    pub(crate) fn append_placed(
        &mut self,
        shared: &mut Shared<W>,
        batches: &Bytes,
        now: Moment,
        wall: Timestamp,
    ) -> Result<(), ReplicaError> {
        let mut base = self.log.end_offset();
        self.log.append_replicated(batches, wall).map_err(AppendError::Log)?;
        for (header, batch) in batch::batches(batches).flatten() {
            // From the end before it: a read within a gap is given the batch that follows.
            let (end, bytes) = (header.end_offset(), batches.slice_ref(batch));
            shared.emit(Effect::Appended {
                base_offset: mem::replace(&mut base, end),
                end_offset: end,
                bytes,
            });
        }
        self.announce_append(shared, now);
        self.advance(shared, now);
        Ok(())
    }

    fn announce_append(&mut self, shared: &mut Shared<W>, now: Moment) {
        for follower in &mut self.followers {
            follower.note_append(self.log.end_offset(), now.max(self.reviewed_at));
            if let Some(subscription) = follower.announce() {
                shared.emit(Effect::SendToFollower(follower.broker, subscription));
            }
        }
    }

    /// `None` deletes all that is committed.
    pub(crate) fn handle_delete(
        &mut self,
        shared: &mut Shared<W>,
        below: Option<Offset>,
        waiter: W,
        deadline: Moment,
        now: Moment,
    ) -> Result<Offset, ReplicaError> {
        let committed = self.serving(shared)?.high_watermark;
        let below = below.unwrap_or(committed);
        if !(Offset(0)..=committed).contains(&below) {
            return Err(ReplicaError::OffsetOutOfRange(below));
        }
        self.log.advance_log_start_offset(below);
        self.awaiting_deletion.push(below, deadline, waiter);
        shared.wake_by(deadline);
        self.advance(shared, now);
        Ok(self.log.log_start_offset().min(committed))
    }

    /// The in-sync followers that could serve a consumer at `offset`.
    pub(crate) fn holders(&self, shared: &Shared<W>, offset: Offset) -> Vec<BrokerId> {
        let holders = self.followers.iter().filter(|it| {
            shared.view.partition.isr.contains(&it.broker)
                && it.is_connected()
                && it
                    .acked
                    .is_some_and(|acked| (it.standing.log_start_offset..=acked).contains(&offset))
        });
        holders.map(|follower| follower.broker).collect()
    }

    pub(crate) fn marks(&self, shared: &Shared<W>, follower: BrokerId) -> LeaderWatermarks {
        // A member has missed no deletion, and is spared a checkpoint for what retention took.
        let is_member = shared.view.partition.isr.contains(&follower);
        LeaderWatermarks {
            high_watermark: shared.high_watermark,
            log_start_offset: if is_member {
                self.log.requested_log_start_offset()
            } else {
                self.floor_to_join()
            },
            compacted_offset: shared.compacted_everywhere,
        }
    }

    /// Not our present floor, which retention could keep ahead of a slow follower for ever.
    fn floor_to_join(&self) -> Offset {
        self.log.requested_log_start_offset().max(self.inherited_floor)
    }

    pub(crate) fn handle_follow(
        &mut self,
        shared: &mut Shared<W>,
        (broker, epoch): (BrokerId, BrokerEpoch),
        follow: Follow,
        now: Moment,
    ) -> bool {
        if shared.view.brokers.get(&broker).is_some_and(|registered| registered.epoch > epoch) {
            return false;
        }
        // One of a later assignment would be forgotten along with the one that we know.
        if !shared.view.partition.assignment(broker).is_some_and(|it| follow.session.is_of(it)) {
            return false;
        }
        let follower = self.followers.iter_mut().find(|follower| follower.broker == broker);
        if !follower.is_some_and(|follower| follower.subscribe(epoch, follow, &self.log, now)) {
            return false;
        }
        shared.emit(Effect::SendToFollower(broker, follow.session));
        self.advance(shared, now);
        true
    }

    /// The follower behind this subscription, if it is the latest, and the log.
    pub(crate) fn subscriber(
        &mut self,
        (broker, epoch): (BrokerId, BrokerEpoch),
        subscription: ReplicationSession,
    ) -> Option<(&mut Progress, &Log)> {
        let follower = self.followers.iter_mut().find(|follower| follower.broker == broker)?;
        follower.is_subscribed(epoch, subscription).then_some((follower, &self.log))
    }

    pub(crate) fn handle_timer(&mut self, shared: &mut Shared<W>, now: Moment) {
        for waiters in
            [&mut self.awaiting_commit, &mut self.awaiting_sync, &mut self.awaiting_deletion]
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

    /// Draws the consequences of whatever has changed.
    pub(crate) fn advance(&mut self, shared: &mut Shared<W>, now: Moment) {
        self.excuse_own_stall(shared, now);
        self.review_in_sync(shared, now);
        let held = shared.acknowledgeable(&self.log);
        let replicated = self.least(shared, held, |follower| follower.acked);
        let committed = replicated.unwrap_or_default();
        if committed > shared.high_watermark {
            shared.high_watermark = committed;
            shared.emit(Effect::HighWatermark(self.epoch, committed));
        }
        let deleted = self.least(shared, self.log.durable_log_start_offset(), |it| {
            Some(it.standing.log_start_offset)
        });
        let committed = self.awaiting_commit.take_reached(shared.high_watermark);
        let deleted = self.awaiting_deletion.take_reached(deleted.unwrap_or(Offset(-1)));
        for waiter in committed.chain(self.awaiting_sync.take_reached(held)).chain(deleted) {
            shared.emit(Effect::Respond(waiter, Ok(())));
        }
        // Of every assigned replica: one that is away still holds what a tombstone deletes.
        let compacted = self.followers.iter().map(|follower| follower.standing.compacted_offset);
        shared.compacted_everywhere = match shared.view.settings.compaction {
            Some(_) => compacted.fold(self.log.durable_compacted_offset(), Offset::min),
            None => Offset(0),
        };
        for at in 0..self.followers.len() {
            let broker = self.followers[at].broker;
            let marks = self.marks(shared, broker);
            if let Some(subscription) = self.followers[at].announce_marks(marks) {
                shared.emit(Effect::SendToFollower(broker, subscription));
            }
        }
    }

    /// The least `offset` among the replicas that are, or may already have become, in sync.
    fn least(
        &self,
        shared: &Shared<W>,
        own: Offset,
        offset: impl Fn(&Progress) -> Option<Offset>,
    ) -> Option<Offset> {
        shared.check_enough_in_sync().ok()?;
        self.awaited(shared).try_fold(own, |least, follower| Some(least.min(offset(follower)?)))
    }

    pub(crate) fn unsent_records(&self, follower: BrokerId) -> i64 {
        let sent = self.followers.iter().find(|it| it.broker == follower).and_then(Progress::sent);
        sent.map_or(0, |sent| self.log.end_offset().0 - sent.0)
    }

    /// The followers that a commit waits for.
    pub(crate) fn awaited(&self, shared: &Shared<W>) -> impl Iterator<Item = &Progress> {
        let proposed = self.proposal.as_ref().map_or(&[][..], |open| &open.isr);
        self.followers.iter().filter(|follower| {
            shared.view.partition.isr.contains(&follower.broker)
                || proposed.iter().any(|&(broker, _)| broker == follower.broker)
                || follower.joining
        })
    }

    /// While a member of the ISR is behind, a timer brings a review well within [`stall_after`]. A
    /// longer gap means that this broker stood still, as on a hung disk, and could neither send
    /// records nor read acknowledgements. That time is not the followers' lag.
    fn excuse_own_stall(&mut self, shared: &Shared<W>, now: Moment) {
        let gap = now.since(self.reviewed_at);
        self.reviewed_at = self.reviewed_at.max(now);
        if gap > stall_after(shared) {
            let in_sync = &shared.view.partition.isr;
            let members = self.followers.iter_mut().filter(|it| in_sync.contains(&it.broker));
            members.for_each(|member| member.excuse(gap, now));
        }
    }

    /// Proposes to drop the followers that lag and add those that have caught up.
    fn review_in_sync(&mut self, shared: &mut Shared<W>, now: Moment) {
        let (mut changes, floor) = (Vec::new(), self.floor_to_join());
        for follower in &mut self.followers {
            let view = &shared.view;
            let is_member = view.partition.isr.contains(&follower.broker);
            let may_join = !is_member
                && view.brokers.get(&follower.broker).is_some_and(|broker| {
                    broker.status == BrokerStatus::Live
                        && follower.is_current(broker.epoch, view.partition.partition_epoch)
                });
            let limit = if is_member { view.settings.replica_lag_time_max } else { JOINING_WINDOW };
            let overdue_at = follower.overdue_at(limit);
            let is_overdue = overdue_at.is_some_and(|at| at <= now);
            // One that would be dropped again at once stays out, though it may have reached a high
            // watermark that stands still.
            let keeps_up =
                follower.overdue_at(view.settings.replica_lag_time_max).is_none_or(|at| at > now);
            let has_all = follower.acked >= Some(shared.high_watermark.max(self.epoch_start))
                && follower.standing.log_start_offset >= floor;
            follower.joining &= may_join && !is_overdue;
            if (is_member && is_overdue) || (may_join && has_all && keeps_up) {
                changes.push(follower.broker);
            }
            if let Some(at) = overdue_at.filter(|_| !is_overdue && (is_member || follower.joining))
            {
                shared.wake_by(at.min(now + stall_after(shared) / 2));
            }
        }
        if changes.is_empty() || self.proposal.is_some() {
            return;
        }
        let view = &shared.view;
        let in_sync = view
            .partition
            .brokers()
            .filter(|broker| view.partition.isr.contains(broker) != changes.contains(broker))
            .filter_map(|broker| Some((broker, view.brokers.get(&broker)?.epoch)))
            .collect();
        let partition_epoch = view.partition.partition_epoch;
        self.proposal = Some(IsrChange { leader_epoch: self.epoch, partition_epoch, isr: in_sync });
        shared.emit(Effect::AlterPartition);
    }
}

fn stall_after<W>(shared: &Shared<W>) -> Duration {
    (shared.view.settings.replica_lag_time_max / 2).max(MIN_STALL)
}
