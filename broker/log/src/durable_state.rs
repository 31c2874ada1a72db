//! How much of a log is known to be on the device.

use millrace_ids::Offset;

/// What a power failure would leave of the log. Jobs update this themselves, so it is correct even
/// if their outcomes are dropped.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DurableState {
    /// The records below this offset have been flushed.
    pub(crate) end_offset: Offset,
    /// This is the base offset of the last segment whose directory entry is durable.
    pub(crate) last_segment: Option<Offset>,
    /// This is set once the directory's own entry is durable.
    pub(crate) has_directory: bool,
    /// This is set if the last fsync of a segment was `FsyncOutcome::Unverified`. The next flush
    /// must then read its batches back too. Some of them were appended before that fsync ran but
    /// after it was planned, so it did not check them.
    pub(crate) is_unverified: bool,
    /// This summarizes the last checkpoint that was written.
    pub(crate) checkpoint: StateSummary,
    /// All files of the segments below this offset have been removed.
    pub(crate) removed_below: Offset,
    /// This counts the checkpoints that were requested explicitly, whether or not the state had
    /// changed.
    pub(crate) requests: u64,
    /// This counts the requests that a checkpoint has fulfilled.
    pub(crate) met_requests: u64,
}

impl DurableState {
    pub(crate) fn at(checkpoint: StateSummary) -> DurableState {
        DurableState {
            end_offset: checkpoint.end_offset,
            last_segment: checkpoint.last_segment,
            has_directory: true,
            is_unverified: false,
            checkpoint,
            removed_below: checkpoint.first_stored_offset,
            requests: 0,
            met_requests: 0,
        }
    }

    pub(crate) fn is_checkpoint_requested(&self) -> bool {
        self.requests > self.met_requests
    }
}

/// Enough of a log's state to tell whether the log has changed since the summary was taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct StateSummary {
    pub(crate) first_stored_offset: Offset,
    pub(crate) end_offset: Offset,
    /// This is the base offset of the active segment, if there is one.
    pub(crate) last_segment: Option<Offset>,
    pub(crate) last_segment_bytes: u64,
    pub(crate) requested_log_start_offset: Offset,
    pub(crate) has_remote_history: bool,
    pub(crate) compacted_offset: Offset,
    pub(crate) highest_version: u32,
}

impl StateSummary {
    pub(crate) fn log_start_offset(self) -> Offset {
        if self.has_remote_history {
            return self.requested_log_start_offset;
        }
        self.requested_log_start_offset.max(self.first_stored_offset)
    }

    /// Returns the first stored offset, if the records before it are in the bucket.
    pub(crate) fn local_start_offset(self) -> Option<Offset> {
        self.has_remote_history.then_some(self.first_stored_offset)
    }

    /// Returns how many bytes the active segment has gained since the `earlier` summary.
    pub(crate) fn bytes_since(self, earlier: StateSummary) -> u64 {
        let is_same = self.last_segment == earlier.last_segment;
        self.last_segment_bytes - if is_same { earlier.last_segment_bytes } else { 0 }
    }
}
