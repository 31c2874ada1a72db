//! The follower's role: agreeing with the leader's log, and then copying it.

use millrace_ids::{BrokerId, LeaderEpoch, Moment, Offset, PartitionEpoch, Timestamp};
use millrace_log::{Log, LogError};
use millrace_metadata::DiskCondition;

use crate::disk::{RETRY_PAUSE, Truncation};
use crate::replica::Shared;
use crate::{
    Effect, Follow, FollowerState, FromLeader, LeaderWatermarks, ReplicationSession,
    ServingReplica, StreamKind,
};

#[derive(Debug)]
pub(crate) struct Follower {
    pub(crate) log: Log,
    leader: BrokerId,
    pub(crate) subscription: ReplicationSession,
    lane: StreamKind,
    partition_epoch: PartitionEpoch,
    /// This subscription copies the log, but does not ask to join the ISR.
    stays_out: bool,
    acked: Offset,
    /// As the leader last heard it.
    standing: FollowerState,
    has_readers: bool,
    phase: Phase,
}

#[derive(Clone, Copy, Debug)]
enum Phase {
    /// The leader has not said yet whether our log agrees with its own.
    Asking,
    Copying,
    /// It does not, and the disk is busy with something else.
    Cutting(Truncation),
    PausedUntil(Moment),
}

impl Follower {
    pub(crate) fn new<W>(shared: &mut Shared<W>, log: Log, leader: BrokerId) -> Follower {
        shared.subscriptions += 1;
        shared.caught_up_at = None;
        let (partition, stays_out) = (&shared.view.partition, stays_out(shared));
        let partition_epoch = partition.partition_epoch;
        let follow = Follow {
            session: ReplicationSession {
                leader_epoch: partition.leader_epoch,
                number: shared.subscriptions,
            },
            // A leader admits no follower that states an outdated epoch.
            partition_epoch: if stays_out { PartitionEpoch::default() } else { partition_epoch },
            last_epoch: log.last_epoch(),
            end_offset: log.end_offset(),
            acked_offset: shared.acknowledgeable(&log),
            follower_state: standing(&log, false),
        };
        let Follow { session: subscription, acked_offset: acked, follower_state: standing, .. } =
            follow;
        let lane = lane(shared);
        shared.emit(Effect::Follow(leader, lane, follow));
        Follower {
            log,
            leader,
            subscription,
            lane,
            partition_epoch,
            stays_out,
            acked,
            standing,
            has_readers: false,
            phase: Phase::Asking,
        }
    }

    pub(crate) fn leave<W>(self, shared: &mut Shared<W>) -> Log {
        self.wake_readers(shared);
        shared.emit(Effect::Leave(self.subscription, shared.view.partition.leader_epoch));
        self.log
    }

    /// Whether this subscription has to make way for a new one. Out of sync, every change to the
    /// partition calls for one, since the leader admits only a position stated after the last.
    pub(crate) fn is_outdated<W>(&self, shared: &Shared<W>, now: Moment) -> bool {
        let partition = &shared.view.partition;
        partition.leader != Some(self.leader)
            || partition.leader_epoch != self.subscription.leader_epoch
            || lane(shared) != self.lane
            || stays_out(shared) != self.stays_out
            || (self.lane == StreamKind::CatchUp
                && partition.partition_epoch != self.partition_epoch)
            || matches!(self.phase, Phase::PausedUntil(until) if until <= now)
    }

    pub(crate) fn handle_message<W>(
        &mut self,
        shared: &mut Shared<W>,
        message: FromLeader,
        now: Moment,
        wall: Timestamp,
    ) -> Result<(), LogError> {
        if !matches!(self.phase, Phase::Asking | Phase::Copying) {
            return Ok(());
        }
        match message {
            FromLeader::Records { watermarks: marks, batches } => {
                if !batches.is_empty()
                    && let Err(error) = self.log.append_replicated(&batches, wall)
                {
                    match error {
                        LogError::Write(_) => self.reject_records(shared, marks, now),
                        _ => self.pause(shared, now),
                    }
                    return Err(error);
                }
                self.handle_marks(shared, marks);
                self.acknowledge(shared);
            }
            FromLeader::Diverged { epoch, end_offset: end } => {
                let to = end.min(self.log.end_offset_for_epoch(epoch).1);
                let keeps_some = self.log.first_stored_offset() < to && to < self.log.end_offset();
                self.phase = Phase::Cutting(if keeps_some {
                    Truncation::Truncate(to)
                } else {
                    Truncation::RestartAt(to)
                });
            }
            FromLeader::RestartAt(start) => {
                self.phase = Phase::Cutting(Truncation::RestartAt(start))
            }
        }
        Ok(())
    }

    /// Pauses, because the records cannot be stored. Retention, deletion and compaction go by the
    /// marks that came with them, and only those can free the space.
    pub(crate) fn reject_records<W>(
        &mut self,
        shared: &mut Shared<W>,
        marks: LeaderWatermarks,
        now: Moment,
    ) {
        if matches!(self.phase, Phase::Asking | Phase::Copying) {
            self.handle_marks(shared, marks);
            self.pause(shared, now);
        }
    }

    /// The leader sends marks only to a follower whose log agrees with its own.
    fn handle_marks<W>(&mut self, shared: &mut Shared<W>, marks: LeaderWatermarks) {
        self.phase = Phase::Copying;
        if self.log.end_offset() >= marks.high_watermark {
            shared.caught_up_at.get_or_insert(marks.high_watermark);
        }
        self.handle_committed(shared, self.subscription.leader_epoch, marks.high_watermark);
        if marks.log_start_offset > self.log.log_start_offset() {
            self.log.advance_log_start_offset(marks.log_start_offset.min(shared.high_watermark));
            self.wake_readers(shared);
        }
        shared.compacted_everywhere = marks.compacted_offset;
    }

    /// Raises the high watermark, which is never a point to truncate to (KIP-101). Until our log is
    /// known to agree, the records below `offset` may be others than the committed ones.
    pub(crate) fn handle_committed<W>(
        &self,
        shared: &mut Shared<W>,
        epoch: LeaderEpoch,
        offset: Offset,
    ) {
        let offset = offset.min(self.log.end_offset());
        if matches!(self.phase, Phase::Copying)
            && epoch == self.subscription.leader_epoch
            && offset > shared.high_watermark
        {
            shared.high_watermark = offset;
            self.wake_readers(shared);
        }
    }

    /// `None` unless it is in sync and holds `offset`. Only the leader can say that an offset is out
    /// of range, which makes a consumer skip or repeat records.
    pub(crate) fn serving<W>(
        &mut self,
        shared: &mut Shared<W>,
        offset: Offset,
    ) -> Option<ServingReplica<'_>> {
        let holds = (self.log.log_start_offset()..=self.log.end_offset()).contains(&offset);
        if !(holds && self.lane == StreamKind::InSync && matches!(self.phase, Phase::Copying)) {
            return None;
        }
        self.has_readers = true;
        self.acknowledge(shared);
        Some(ServingReplica::of_follower(
            &self.log,
            self.subscription.leader_epoch,
            shared.high_watermark,
        ))
    }

    fn wake_readers<W>(&self, shared: &mut Shared<W>) {
        if self.has_readers {
            shared.emit(Effect::ReadableRangeChanged);
        }
    }

    pub(crate) fn acknowledge<W>(&mut self, shared: &mut Shared<W>) {
        let held = shared.acknowledgeable(&self.log);
        let standing = standing(&self.log, self.has_readers);
        if matches!(self.phase, Phase::Copying) && (held > self.acked || standing != self.standing)
        {
            (self.acked, self.standing) = (held.max(self.acked), standing);
            shared.emit(Effect::Ack(self.subscription, self.acked, standing));
        }
    }

    /// Ends the subscription, or the leader would go on sending what we cannot keep.
    fn pause<W>(&mut self, shared: &mut Shared<W>, now: Moment) {
        if matches!(self.phase, Phase::Asking | Phase::Copying) {
            shared.emit(Effect::Leave(self.subscription, shared.view.partition.leader_epoch));
            self.phase = Phase::PausedUntil(now + RETRY_PAUSE);
            self.arm(shared);
        }
    }

    pub(crate) fn arm<W>(&self, shared: &mut Shared<W>) {
        if let Phase::PausedUntil(until) = self.phase {
            shared.wake_by(until);
        }
    }

    pub(crate) fn due_cut(&self) -> Option<Truncation> {
        if let Phase::Cutting(cut) = self.phase { Some(cut) } else { None }
    }
}

fn standing(log: &Log, has_readers: bool) -> FollowerState {
    FollowerState {
        log_start_offset: log.durable_log_start_offset(),
        compacted_offset: log.durable_compacted_offset(),
        has_readers,
    }
}

/// The coordinator would take such a replica out of the ISR again at once.
fn stays_out<W>(shared: &Shared<W>) -> bool {
    shared.disk_condition != DiskCondition::Healthy
        && lane(shared) == StreamKind::CatchUp
        && shared.check_enough_in_sync().is_ok()
}

fn lane<W>(shared: &Shared<W>) -> StreamKind {
    if shared.view.partition.isr.contains(&shared.me) {
        StreamKind::InSync
    } else {
        StreamKind::CatchUp
    }
}
