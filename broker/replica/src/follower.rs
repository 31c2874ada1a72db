//! The follower role. A follower first truncates whatever diverges from the leader's log, and then
//! replicates that log.

use bytes::Bytes;
use millrace_ids::{BrokerId, LeaderEpoch, Moment, Offset, PartitionEpoch, Timestamp};
use millrace_log::{Log, LogError};
use millrace_metadata::DiskCondition;

use crate::disk_job::{RETRY_BACKOFF, Truncation};
use crate::shared_state::SharedState;
use crate::{
    Effect, Follow, FollowerState, FromLeader, LeaderWatermarks, ReplicationSession,
    ServingReplica, StreamKind,
};

/// A follower during one replication session. Each new session gets a new `Follower`.
#[derive(Debug)]
pub(crate) struct Follower {
    /// The log only grows during a session, because a truncation ends the session.
    pub(crate) log: Log,
    /// The session is with this broker.
    leader: BrokerId,
    /// Messages that name any other session are ignored.
    pub(crate) session: ReplicationSession,
    /// The session runs on this kind of stream.
    stream_kind: StreamKind,
    /// The partition had this epoch when the session started.
    partition_epoch: PartitionEpoch,
    /// If this is set, the session replicates the log but does not ask to join the ISR.
    stays_out_of_isr: bool,
    /// This is the highest offset that the follower has acknowledged in this session.
    ///
    /// Invariant: it never decreases, and never exceeds the log end offset.
    acked_offset: Offset,
    /// This is the state that the follower last reported to the leader.
    follower_state: FollowerState,
    /// This is set once a consumer has fetched from the follower in this session (KIP-392).
    has_readers: bool,
    /// The phase decides whether the follower accepts messages from the leader.
    phase: Phase,
}

#[derive(Debug)]
enum Phase {
    /// The leader has not yet confirmed that the local log is a prefix of the leader's log.
    AwaitingDivergenceCheck,
    /// The local log is a prefix of the leader's log, and the follower appends what the leader
    /// sends.
    Replicating,
    /// The local log diverges, and the truncation waits for other disk work to finish.
    AwaitingTruncation(Truncation),
    /// The follower could not store records and has left the session. It starts a new session at
    /// this time.
    PausedUntil(Moment),
}

impl Follower {
    pub(crate) fn new<W>(shared: &mut SharedState<W>, log: Log, leader: BrokerId) -> Follower {
        shared.last_session_number += 1;
        shared.caught_up_offset = None;
        shared.tiered_offset = Offset(0);
        let partition = &shared.view.partition;
        let partition_epoch = partition.partition_epoch;
        let stays_out_of_isr = stays_out_of_isr(shared);
        let session = ReplicationSession {
            leader_epoch: partition.leader_epoch,
            number: shared.last_session_number,
        };
        let acked_offset = shared.ackable_offset(&log);
        let follower_state = follower_state(&log, false);
        let follow = Follow {
            session,
            // A leader never adds a follower to the ISR that reports an outdated partition epoch.
            partition_epoch: if stays_out_of_isr {
                PartitionEpoch::default()
            } else {
                partition_epoch
            },
            last_epoch: log.last_epoch(),
            end_offset: log.end_offset(),
            acked_offset,
            purged_offset: Some(log.purged_offset()),
            follower_state,
        };
        let stream_kind = stream_kind(shared);
        shared.emit(Effect::Follow(leader, stream_kind, follow));
        Follower {
            log,
            leader,
            session,
            stream_kind,
            partition_epoch,
            stays_out_of_isr,
            acked_offset,
            follower_state,
            has_readers: false,
            phase: Phase::AwaitingDivergenceCheck,
        }
    }

    /// Ends the session, and returns the log.
    pub(crate) fn leave<W>(self, shared: &mut SharedState<W>) -> Log {
        self.wake_consumers(shared);
        shared.emit(Effect::EndSession(self.session, shared.view.partition.leader_epoch));
        self.log
    }

    /// Whether a new session must replace this one.
    ///
    /// Outside the ISR, every change to the partition requires a new session. The leader adds a
    /// follower to the ISR only on the basis of a position that was reported after the last change.
    pub(crate) fn is_outdated<W>(&self, shared: &SharedState<W>, now: Moment) -> bool {
        let partition = &shared.view.partition;
        partition.leader != Some(self.leader)
            || partition.leader_epoch != self.session.leader_epoch
            || stream_kind(shared) != self.stream_kind
            || stays_out_of_isr(shared) != self.stays_out_of_isr
            || (self.stream_kind == StreamKind::CatchUp
                && partition.partition_epoch != self.partition_epoch)
            || matches!(self.phase, Phase::PausedUntil(until) if until <= now)
    }

    pub(crate) fn handle_message<W>(
        &mut self,
        shared: &mut SharedState<W>,
        message: FromLeader,
        now: Moment,
        wall_time: Timestamp,
    ) -> Result<(), LogError> {
        if !self.is_session_open() {
            return Ok(());
        }
        match message {
            FromLeader::Records { watermarks, batches } => {
                if !batches.is_empty()
                    && let Err(error) = self.append(&batches, watermarks, wall_time)
                {
                    match error {
                        LogError::Write(_) => self.reject_records(shared, watermarks, now),
                        _ => self.pause(shared, now),
                    }
                    return Err(error);
                }
                self.handle_watermarks(shared, watermarks);
                self.acknowledge(shared);
            }
            FromLeader::Diverged { epoch, end_offset: leader_end_offset } => {
                let (_, local_end_offset) = self.log.end_offset_for_epoch(epoch);
                let offset = leader_end_offset.min(local_end_offset);
                // A log keeps the records in the bucket even if it keeps none on its volume.
                let first_offset = self.log.log_start_offset().min(self.log.first_stored_offset());
                let keeps_records = first_offset < offset
                    && (self.log.first_stored_offset()..self.log.end_offset()).contains(&offset);
                let truncation = if keeps_records {
                    Truncation::To(offset)
                } else if self.log.has_remote_history() {
                    // An empty log at `offset` would take the records before it for deleted.
                    Truncation::FullyAndStartAt(Offset(0))
                } else {
                    Truncation::FullyAndStartAt(offset)
                };
                self.phase = Phase::AwaitingTruncation(truncation);
            }
            FromLeader::TruncateFullyAndStartAt(offset) => {
                // The log may have the last intact copy of a batch that the leader still serves.
                let overlaps_leader =
                    self.log.last_epoch().is_some() && offset < self.log.end_offset();
                let truncation = if overlaps_leader {
                    Truncation::SalvageAndStartAt(offset)
                } else {
                    Truncation::FullyAndStartAt(offset)
                };
                self.phase = Phase::AwaitingTruncation(truncation);
            }
            FromLeader::TruncateFullyAndStartAfter(history) => {
                let truncation = Truncation::FullyAndStartAfter(Box::new(history));
                self.phase = Phase::AwaitingTruncation(truncation);
            }
        }
        Ok(())
    }

    /// Appends the leader's batches. Batches from below the leader's purged offset lack the same
    /// tombstones as the leader's log, so the follower adopts that offset first.
    fn append(
        &mut self,
        batches: &Bytes,
        watermarks: LeaderWatermarks,
        wall_time: Timestamp,
    ) -> Result<(), LogError> {
        let end_offset = self.log.end_offset();
        let purged_offset = self.log.purged_offset();
        if end_offset < purged_offset.max(watermarks.purged_offset) {
            // After an unclean leader election, the old offset may lie beyond what is committed.
            let still_valid = purged_offset.min(watermarks.high_watermark.max(end_offset));
            self.log.set_purged_offset(still_valid.max(watermarks.purged_offset));
        }
        self.log.append_replicated(batches, wall_time)
    }

    /// Pauses the follower because it cannot store the records, but still applies the watermarks
    /// that came with them. Retention, DeleteRecords and compaction depend on those watermarks, and
    /// nothing else can free disk space.
    pub(crate) fn reject_records<W>(
        &mut self,
        shared: &mut SharedState<W>,
        watermarks: LeaderWatermarks,
        now: Moment,
    ) {
        if self.is_session_open() {
            self.handle_watermarks(shared, watermarks);
            self.pause(shared, now);
        }
    }

    /// Applies the leader's watermarks. The leader sends them only to a follower whose log does not
    /// diverge, so they also end the divergence check.
    fn handle_watermarks<W>(&mut self, shared: &mut SharedState<W>, watermarks: LeaderWatermarks) {
        self.phase = Phase::Replicating;
        if self.log.end_offset() >= watermarks.high_watermark {
            shared.caught_up_offset.get_or_insert(watermarks.high_watermark);
        }
        self.handle_high_watermark(shared, self.session.leader_epoch, watermarks.high_watermark);
        if watermarks.log_start_offset > self.log.log_start_offset() {
            self.log
                .advance_log_start_offset(watermarks.log_start_offset.min(shared.high_watermark));
            self.wake_consumers(shared);
        }
        shared.min_compacted_offset = watermarks.compacted_offset;
        shared.tiered_offset = watermarks.tiered_offset;
        shared.tiered_epoch = self.session.leader_epoch;
    }

    /// Raises the high watermark. A follower never truncates to its high watermark (KIP-101).
    ///
    /// The offset is ignored until the divergence check has passed, because the local records below
    /// it may differ from the committed ones.
    pub(crate) fn handle_high_watermark<W>(
        &self,
        shared: &mut SharedState<W>,
        epoch: LeaderEpoch,
        offset: Offset,
    ) {
        let offset = offset.min(self.log.end_offset());
        if matches!(self.phase, Phase::Replicating)
            && epoch == self.session.leader_epoch
            && offset > shared.high_watermark
        {
            shared.high_watermark = offset;
            self.wake_consumers(shared);
        }
    }

    /// Returns access for a consumer, if this follower is in the ISR and its log contains `offset`.
    ///
    /// Only the leader may report that an offset is out of range, because that error makes a
    /// consumer skip or repeat records.
    pub(crate) fn serving<W>(
        &mut self,
        shared: &mut SharedState<W>,
        offset: Offset,
    ) -> Option<ServingReplica<'_>> {
        let start_offset = self.log.log_start_offset().max(self.log.first_stored_offset());
        let has_offset = (start_offset..=self.log.end_offset()).contains(&offset);
        let is_in_isr = self.stream_kind == StreamKind::InSync;
        if !has_offset || !is_in_isr || !matches!(self.phase, Phase::Replicating) {
            return None;
        }
        self.has_readers = true;
        self.acknowledge(shared);
        Some(ServingReplica::for_follower(
            &self.log,
            self.session.leader_epoch,
            shared.high_watermark,
        ))
    }

    fn wake_consumers<W>(&self, shared: &mut SharedState<W>) {
        if self.has_readers {
            shared.emit(Effect::ReadableRangeChanged);
        }
    }

    /// Sends an acknowledgement, if the follower has anything new to report.
    pub(crate) fn acknowledge<W>(&mut self, shared: &mut SharedState<W>) {
        let ackable_offset = shared.ackable_offset(&self.log);
        let follower_state = follower_state(&self.log, self.has_readers);
        let has_changed =
            ackable_offset > self.acked_offset || follower_state != self.follower_state;
        if !has_changed || !matches!(self.phase, Phase::Replicating) {
            return;
        }
        self.acked_offset = self.acked_offset.max(ackable_offset);
        self.follower_state = follower_state;
        shared.emit(Effect::Ack(self.session, self.acked_offset, follower_state));
    }

    fn is_session_open(&self) -> bool {
        matches!(self.phase, Phase::AwaitingDivergenceCheck | Phase::Replicating)
    }

    /// Leaves the session, so that the leader stops sending records that this follower cannot
    /// store.
    fn pause<W>(&mut self, shared: &mut SharedState<W>, now: Moment) {
        if self.is_session_open() {
            shared.emit(Effect::EndSession(self.session, shared.view.partition.leader_epoch));
            self.phase = Phase::PausedUntil(now + RETRY_BACKOFF);
            self.schedule_resume(shared);
        }
    }

    pub(crate) fn schedule_resume<W>(&self, shared: &mut SharedState<W>) {
        if let Phase::PausedUntil(until) = self.phase {
            shared.wake_by(until);
        }
    }

    pub(crate) fn pending_truncation(&self) -> Option<Truncation> {
        match &self.phase {
            Phase::AwaitingTruncation(truncation) => Some(truncation.clone()),
            _ => None,
        }
    }

    pub(crate) fn check_invariants<W>(&self, shared: &SharedState<W>) {
        assert_eq!(
            self.session.leader_epoch, shared.view.partition.leader_epoch,
            "a follower's session belongs to another leader epoch than its view"
        );
        assert!(
            self.acked_offset <= self.log.end_offset(),
            "a follower has acknowledged offset {}, which is beyond its log end offset {}",
            self.acked_offset,
            self.log.end_offset()
        );
    }
}

fn follower_state(log: &Log, has_readers: bool) -> FollowerState {
    FollowerState {
        log_start_offset: log.durable_log_start_offset(),
        compacted_offset: log.durable_compacted_offset(),
        first_stored_offset: if log.has_remote_history() {
            log.first_stored_offset()
        } else {
            Offset(0)
        },
        has_readers,
    }
}

/// Whether the follower should not ask to join the ISR. While its disk is unhealthy and the ISR is
/// large enough without it, the coordinator would remove it again at once.
fn stays_out_of_isr<W>(shared: &SharedState<W>) -> bool {
    shared.disk_condition != DiskCondition::Healthy
        && stream_kind(shared) == StreamKind::CatchUp
        && shared.check_min_isr().is_ok()
}

fn stream_kind<W>(shared: &SharedState<W>) -> StreamKind {
    if shared.view.partition.isr.contains(&shared.local_broker) {
        StreamKind::InSync
    } else {
        StreamKind::CatchUp
    }
}
