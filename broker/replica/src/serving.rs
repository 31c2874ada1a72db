//! The view of a replica that client requests use.

use millrace_ids::{LeaderEpoch, Offset};
use millrace_log::Log;

use crate::ReplicaError;

/// A replica that may serve clients, as it is at one instant.
#[derive(Clone, Copy, Debug)]
pub struct ServingReplica<'a> {
    pub log: &'a Log,
    /// This is the partition's current leader epoch.
    pub leader_epoch: LeaderEpoch,
    /// Consumers may read the records below this offset.
    pub high_watermark: Offset,
    /// On a leader, this was the log end offset when the leadership began. On a follower it is the
    /// current log end offset.
    pub epoch_start_offset: Offset,
}

impl<'a> ServingReplica<'a> {
    /// Creates the view of a follower, which may only be used for reads.
    pub(crate) fn for_follower(log: &'a Log, epoch: LeaderEpoch, high_watermark: Offset) -> Self {
        ServingReplica {
            log,
            leader_epoch: epoch,
            high_watermark,
            epoch_start_offset: log.end_offset(),
        }
    }

    /// Returns the high watermark, once it has reached the start of this leader epoch. Until then
    /// it may be lower than a high watermark that an earlier leader showed to clients (KIP-207).
    pub fn latest_offset(&self) -> Result<Offset, ReplicaError> {
        if self.high_watermark < self.epoch_start_offset {
            return Err(ReplicaError::OffsetNotAvailable);
        }
        Ok(self.high_watermark)
    }

    /// Returns the log start offset that clients see, which is never above the high watermark.
    ///
    /// On a full volume, retention can remove records that were never committed. The next leader
    /// may reuse their offsets, so no client may move past them before the high watermark does.
    pub fn log_start_offset(&self) -> Offset {
        self.log.log_start_offset().min(self.high_watermark)
    }

    /// Returns the earliest offset for ListOffsets. A new leader does not know it while its high
    /// watermark is below its log start offset.
    pub fn earliest_offset(&self) -> Result<Offset, ReplicaError> {
        if self.log.log_start_offset() <= self.high_watermark {
            return Ok(self.log.log_start_offset());
        }
        self.latest_offset()
    }

    /// Checks that a fetch offset is in range. An offset between the high watermark and the log end
    /// offset is valid, although its records cannot be read yet.
    pub fn check_offset(&self, offset: Offset) -> Result<(), ReplicaError> {
        if !(self.log_start_offset()..=self.log.end_offset()).contains(&offset) {
            return Err(ReplicaError::OffsetOutOfRange(offset));
        }
        Ok(())
    }

    /// Whether an offset that is in range must be read from the bucket.
    pub fn is_remote(&self, offset: Offset) -> bool {
        self.log.has_remote_history() && offset < self.log.first_stored_offset()
    }

    /// Returns the largest epoch that is not above `epoch`, and its end offset. Clients use this to
    /// detect truncation (KIP-320). The current epoch counts even before its first batch.
    pub fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> Option<(LeaderEpoch, Offset)> {
        if epoch == self.leader_epoch {
            return Some((epoch, self.log.end_offset()));
        }
        if !(LeaderEpoch(0)..self.leader_epoch).contains(&epoch) {
            return None;
        }
        let (found_epoch, end_offset) = self.log.end_offset_for_epoch(epoch);
        Some((found_epoch.unwrap_or(epoch), end_offset))
    }

    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        if offset >= self.epoch_start_offset {
            Some(self.leader_epoch)
        } else {
            self.log.epoch_at(offset)
        }
    }
}
