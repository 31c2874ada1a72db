//! The part of a replica's state that all its roles use.

use std::collections::VecDeque;

use millrace_ids::{BrokerId, LeaderEpoch, Moment, Offset, PartitionId};
use millrace_log::Log;
use millrace_metadata::DiskCondition;

use crate::{Effect, PartitionView, ReplicaError, ReplicationSession};

/// The state that a replica keeps across changes of role.
#[derive(Debug)]
pub(crate) struct SharedState<W> {
    /// The replica belongs to this partition.
    pub(crate) id: PartitionId,
    /// The replica runs on this broker.
    pub(crate) local_broker: BrokerId,
    /// This is the latest view that the caller has passed in.
    pub(crate) view: PartitionView,
    /// The records below this offset are known to be committed.
    ///
    /// Invariant: it never exceeds the log end offset. It decreases only if a truncation or a
    /// rebuild leaves the log shorter.
    pub(crate) high_watermark: Offset,
    /// Every assigned replica has compacted its log up to this offset, so the tombstones below it
    /// may be removed.
    pub(crate) min_compacted_offset: Offset,
    /// The bucket is confirmed to have this log's records below this offset.
    ///
    /// Invariant: it is reset whenever the log may have diverged from the one that was uploaded, and
    /// whenever the topic's use of the bucket changes.
    pub(crate) tiered_offset: Offset,
    /// The tiered offset comes from the leader of this epoch.
    pub(crate) tiered_epoch: LeaderEpoch,
    /// This is set while the broker cannot reach the coordinator.
    pub(crate) is_coordinator_lost: bool,
    /// This is the health of the volume, which all replicas on this broker share.
    pub(crate) disk_condition: DiskCondition,
    /// This is the number of the last session that the replica started as a follower.
    ///
    /// Invariant: it only increases.
    pub(crate) last_session_number: u64,
    /// This was the leader's high watermark when the follower first reached it in the current
    /// session.
    pub(crate) caught_up_offset: Option<Offset>,
    /// This is the earliest time for which an [`Effect::Timer`] is outstanding.
    timer: Option<Moment>,
    /// These effects wait for [`Replica::poll_effect`](crate::Replica::poll_effect).
    effects: VecDeque<Effect<W>>,
}

impl<W> SharedState<W> {
    pub(crate) fn new(id: PartitionId, local_broker: BrokerId, view: PartitionView) -> Self {
        let last_session_number =
            view.partition.assignment(local_broker).map_or(0, ReplicationSession::first_number);
        SharedState {
            id,
            local_broker,
            view,
            high_watermark: Offset(0),
            min_compacted_offset: Offset(0),
            tiered_offset: Offset(0),
            tiered_epoch: LeaderEpoch(0),
            is_coordinator_lost: false,
            disk_condition: DiskCondition::Healthy,
            last_session_number,
            caught_up_offset: None,
            timer: None,
            effects: VecDeque::new(),
        }
    }

    pub(crate) fn poll_effect(&mut self) -> Option<Effect<W>> {
        self.effects.pop_front()
    }

    /// Forgets the outstanding timer if it has fired by `now`.
    pub(crate) fn handle_timer(&mut self, now: Moment) {
        self.timer.take_if(|deadline| *deadline <= now);
    }

    pub(crate) fn emit(&mut self, effect: Effect<W>) {
        self.effects.push_back(effect);
    }

    /// Makes sure that a timer fires at `deadline` or earlier. One timer serves all deadlines, so
    /// whatever is woken too early must call this again.
    pub(crate) fn wake_by(&mut self, deadline: Moment) {
        if self.timer.is_none_or(|armed| deadline < armed) {
            self.timer = Some(deadline);
            self.emit(Effect::Timer(deadline));
        }
    }

    /// Returns the offset up to which this replica may acknowledge its own log.
    pub(crate) fn ackable_offset(&self, log: &Log) -> Offset {
        // A reassignment ends by deleting a replica that was flushed long ago, so the new replica
        // must be flushed before it counts.
        let must_flush = self.view.partition.is_new_replica_catching_up(self.local_broker)
            && self.caught_up_offset.is_none_or(|offset| log.flushed_offset() < offset);
        if self.view.settings.flush_every_write || must_flush {
            log.flushed_offset()
        } else {
            log.end_offset()
        }
    }

    /// Whether an acknowledgement waits for a flush. The new replica of a reassignment flushes only
    /// once, when it has caught up.
    pub(crate) fn wants_flush(&self, log: &Log) -> bool {
        self.ackable_offset(log) < log.end_offset()
            && (self.view.settings.flush_every_write || self.caught_up_offset.is_some())
    }

    /// Returns the offset below which a replica needs no records on its volume.
    pub(crate) fn evictable_offset(&self) -> Offset {
        if self.view.may_evict() { self.tiered_offset.min(self.high_watermark) } else { Offset(0) }
    }

    pub(crate) fn check_min_isr(&self) -> Result<(), ReplicaError> {
        let isr_size = self.view.partition.isr.len();
        let min_isr = self.view.settings.min_isr;
        if isr_size < min_isr {
            return Err(ReplicaError::NotEnoughReplicas { isr_size, min_isr });
        }
        Ok(())
    }
}
