//! A replica as its clients see it.

use millrace_ids::{LeaderEpoch, Offset};
use millrace_log::Log;

use crate::ReplicaError;

/// A replica that serves, at one instant.
#[derive(Clone, Copy, Debug)]
pub struct ServingReplica<'a> {
    pub log: &'a Log,
    pub leader_epoch: LeaderEpoch,
    pub high_watermark: Offset,
    pub epoch_start_offset: Offset,
}

impl<'a> ServingReplica<'a> {
    /// It is fit only to be read from.
    pub(crate) fn of_follower(log: &'a Log, epoch: LeaderEpoch, high_watermark: Offset) -> Self {
        ServingReplica {
            log,
            leader_epoch: epoch,
            high_watermark,
            epoch_start_offset: log.end_offset(),
        }
    }

    /// Until the high watermark reaches this epoch's start, it may be lower than one that an earlier
    /// leader has shown (KIP-207).
    pub fn latest_offset(&self) -> Result<Offset, ReplicaError> {
        let settled = self.high_watermark >= self.epoch_start_offset;
        settled.then_some(self.high_watermark).ok_or(ReplicaError::OffsetNotAvailable)
    }

    /// The log start offset that clients are shown. On a full volume, retention can remove records
    /// that were never committed. The next leader may use their offsets again, so no client may
    /// move past them before the high watermark has.
    pub fn log_start_offset(&self) -> Offset {
        self.log.log_start_offset().min(self.high_watermark)
    }

    /// A new leader whose high watermark is below its log does not know yet where clients start.
    pub fn earliest_offset(&self) -> Result<Offset, ReplicaError> {
        if self.log.log_start_offset() <= self.high_watermark {
            return Ok(self.log.log_start_offset());
        }
        self.latest_offset()
    }

    /// An offset above the high watermark but within the log is valid: it is only early.
    pub fn check_offset(&self, offset: Offset) -> Result<(), ReplicaError> {
        let within = (self.log_start_offset()..=self.log.end_offset()).contains(&offset);
        within.then_some(()).ok_or(ReplicaError::OffsetOutOfRange(offset))
    }

    /// The last epoch at or before `epoch`, and where it ends, for a client that checks its
    /// position for truncation (KIP-320). The current epoch counts even before its first batch.
    pub fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        if epoch == self.leader_epoch {
            return Some((epoch, self.log.end_offset()));
        }
        let (found, end) = self.log.end_offset_for_epoch(epoch);
        (LeaderEpoch(0)..self.leader_epoch)
            .contains(&epoch)
            .then_some((found.unwrap_or(epoch), end))
    }

    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        if offset >= self.epoch_start_offset {
            Some(self.leader_epoch)
        } else {
            self.log.epoch_at(offset)
        }
    }
}
