//! Removing the oldest segments: by age, by size, and after DeleteRecords.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Offset, Timestamp};
use millrace_metadata::ClusterTime;

use crate::age::is_older_than;
use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::file_name::FileName;
use crate::flush::FlushJob;
use crate::log::Log;
use crate::segment::Segment;
use crate::state::LogState;

/// A segment does not expire by time until its last append is this old, or `retention.ms` old if
/// that is shorter. Replayed records carry old timestamps, and their consumers still need time to
/// read them.
const MIN_AGE_SINCE_APPEND: Duration = Duration::from_secs(300);

/// The removal of expired files, which the caller runs outside the log's lock. If the job fails or
/// is dropped, the next [`Log::plan_retention`] plans it again.
#[derive(Debug)]
#[must_use]
pub struct RetentionJob {
    directory: Arc<LogDirectory>,
    /// This checkpoint is written before any file is removed. It stores the new start, and the
    /// state that must outlive the batches.
    checkpoint: FlushJob,
    /// The job removes the segments below this offset.
    start: Offset,
}

impl Log {
    /// Hides the records below `offset`, as DeleteRecords does. The change is durable after the
    /// next checkpoint. Retention removes the segments later.
    pub fn advance_log_start_offset(&mut self, offset: Offset) {
        self.state.requested_log_start_offset =
            self.state.requested_log_start_offset.max(offset.min(self.state.end_offset));
        self.state.has_remote_history &=
            self.state.requested_log_start_offset < self.state.first_stored_offset;
    }

    /// Returns the offset that [`Log::advance_log_start_offset`] has set, regardless of what
    /// retention has removed.
    pub fn requested_log_start_offset(&self) -> Offset {
        self.state.requested_log_start_offset
    }

    /// Returns the first offset that clients may read. It may lie inside a batch, so followers copy
    /// from [`Log::first_stored_offset`] instead. It is below that offset only if the log
    /// [has remote history](Log::has_remote_history).
    pub fn log_start_offset(&self) -> Offset {
        self.state.log_start_offset()
    }

    /// Returns what [`Log::log_start_offset`] would be after a power failure.
    pub fn durable_log_start_offset(&self) -> Offset {
        self.directory.durable.lock().checkpoint.log_start_offset()
    }

    /// Gives a time to the segments and producers that recovery found without one. They cannot
    /// expire until they have one.
    ///
    /// While all clocks agree, this also lowers the times that a clock stamped when it ran ahead.
    /// Those would otherwise delay retention until that time really came.
    pub fn handle_cluster_time(&mut self, time: ClusterTime) {
        self.state.producers.set_missing_times(time.latest);
        let is_exact = time.earliest == time.latest;
        for segment in &mut self.state.segments {
            segment.last_append_at.get_or_insert(time.latest);
            if is_exact {
                let stamps = [&mut segment.first_append_at, &mut segment.last_append_at];
                stamps.into_iter().flatten().for_each(|stamp| *stamp = time.latest.min(*stamp));
            }
        }
        if is_exact {
            self.state.history.limit_times(time.latest);
        }
    }

    /// Drops the oldest segments that end at or before `below`. It first drops segments while their
    /// records are deleted or at least `bytes` would remain, and then while they are older than
    /// `age`. The active segment may be dropped too. A segment expires only together with all older
    /// records in the bucket, so a volume is freed even without a leader or a reachable bucket.
    ///
    /// The log start offset advances at once, and the returned job removes the files. Idle
    /// producers also expire here. `now` must be the earliest that the cluster's time can be.
    pub fn plan_retention(
        &mut self,
        age: Option<Duration>,
        bytes: Option<u64>,
        below: Offset,
        now: Timestamp,
    ) -> Option<RetentionJob> {
        self.release_saved();
        self.state.producers.expire(now);
        let LogState { has_remote_history, remote_newest_timestamp, .. } = self.state;
        let is_history_expired = |age: &Duration| {
            remote_newest_timestamp.is_some_and(|newest| is_older_than(*age, newest, now))
        };
        let has_excess_bytes = || self.count_expired(None, bytes, below, now) > 0;
        let age =
            age.filter(|age| !has_remote_history || is_history_expired(age) || has_excess_bytes());
        let count = self.count_expired(age, bytes, below, now);
        self.state.has_remote_history &= count == 0;
        self.state.drop_segments(count, &self.directory);
        self.check_invariants();

        let start = self.state.first_stored_offset;
        let removed_below = self.directory.durable.lock().removed_below;
        (removed_below < start).then(|| RetentionJob {
            directory: self.directory.clone(),
            checkpoint: FlushJob::checkpoint(&self.directory, &self.state),
            start,
        })
    }

    /// Returns the offset up to which these limits would drop segments, like [`Log::plan_retention`].
    pub fn expired_offset(
        &self,
        age: Option<Duration>,
        bytes: Option<u64>,
        below: Offset,
        now: Timestamp,
    ) -> Offset {
        let expired = &self.state.segments[..self.count_expired(age, bytes, below, now)];
        expired.last().map_or(self.state.first_stored_offset, Segment::end_offset)
    }

    fn count_expired(
        &self,
        age: Option<Duration>,
        bytes: Option<u64>,
        below: Offset,
        now: Timestamp,
    ) -> usize {
        let mut size_bytes = self.size_bytes();
        let segments = &self.state.segments;
        let is_removable =
            |segment: &&Segment| segment.size_bytes() > 0 && segment.end_offset() <= below;
        let mut count = 0;
        while let Some(segment) = segments.get(count).filter(is_removable)
            && (segment.end_offset() <= self.state.requested_log_start_offset
                || bytes.is_some_and(|bytes| size_bytes - segment.size_bytes() >= bytes))
        {
            size_bytes -= segment.size_bytes();
            count += 1;
        }
        while let Some(segment) = segments.get(count).filter(is_removable)
            && age.is_some_and(|age| {
                has_expired(segment.newest_timestamp(), segment.last_append_at, age, now)
            })
        {
            count += 1;
        }
        count
    }
}

/// Whether records have outlived a retention of `age`, given their newest timestamp and the time
/// at which the last of them was appended.
pub fn has_expired(
    newest_timestamp: Option<Timestamp>,
    last_append_at: Option<Timestamp>,
    age: Duration,
    now: Timestamp,
) -> bool {
    let is_old = |time: Option<_>, age| time.is_some_and(|then| is_older_than(age, then, now));
    is_old(newest_timestamp, age) && is_old(last_append_at, age.min(MIN_AGE_SINCE_APPEND))
}

impl RetentionJob {
    /// Runs the job, and blocks on the disk.
    pub fn run(self) -> Result<(), LogError> {
        let directory = &self.directory;
        let mut expired = directory.list()?;
        expired.retain(|name| name.segment().is_some_and(|base_offset| base_offset < self.start));
        match self.checkpoint.execute() {
            // A full disk needs retention most. The expired indexes can be rebuilt, so remove them
            // first to make space for the checkpoint.
            Err(LogError::Write(_)) => {
                let mut indexes = expired.iter().filter(|name| matches!(name, FileName::Index(_)));
                indexes.try_for_each(|name| directory.remove(*name))?;
                self.checkpoint.execute()?;
            }
            result => result?,
        }
        // These removals need no fsync, because recovery repeats any that a crash undoes.
        expired.into_iter().try_for_each(|name| directory.remove(name))?;
        directory.durable.lock().removed_below = self.start;
        Ok(())
    }
}
