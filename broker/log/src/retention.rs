//! Removing the oldest segments, by age, by size and on request.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Offset, Timestamp};
use millrace_metadata::ClusterTime;

use crate::error::LogError;
use crate::folder::{Folder, Name};
use crate::log::{Log, is_older_than};
use crate::segment::Segment;
use crate::sync::FlushJob;

/// Replayed records carry old timestamps, and their consumers still need time to read them.
const MIN_AGE_SINCE_APPEND: Duration = Duration::from_secs(300);

/// The removal of files, to be run outside the log's lock. If it fails or is dropped, the next
/// [`Log::plan_retention`] plans it again.
#[derive(Debug)]
#[must_use]
pub struct RetentionJob {
    folder: Arc<Folder>,
    /// Records the new start, and what must outlive the batches, before any of them go.
    checkpoint: FlushJob,
    start: Offset,
}

impl Log {
    /// Hides the records below `floor`, durably once the next checkpoint is made. Their segments go
    /// with retention.
    pub fn advance_log_start_offset(&mut self, floor: Offset) {
        self.state.floor = self.state.floor.max(floor.min(self.state.end));
    }

    /// As [`Log::advance_log_start_offset`] has set it, whatever retention has done.
    pub fn requested_log_start_offset(&self) -> Offset {
        self.state.floor
    }

    /// The first offset that clients may read. Replicas copy from [`Log::first_stored_offset`] on, which is
    /// never inside a batch.
    pub fn log_start_offset(&self) -> Offset {
        self.state.floor.max(self.state.start)
    }

    /// What [`Log::log_start_offset`] would be after a power cut.
    pub fn durable_log_start_offset(&self) -> Offset {
        let checkpoint = self.folder.durable.lock().checkpoint;
        checkpoint.floor.max(checkpoint.start)
    }

    /// Dates what recovery found without a time, which cannot expire until then.
    ///
    /// While all clocks agree, it also corrects the times that were stamped by a clock that ran
    /// ahead. Those would otherwise hold up retention until that time really came.
    pub fn handle_cluster_time(&mut self, time: ClusterTime) {
        self.state.producers.date_undated(time.latest);
        let is_exact = time.earliest == time.latest;
        for segment in &mut self.state.segments {
            segment.last_append_at.get_or_insert(time.latest);
            if is_exact {
                let stamps = [&mut segment.first_append_at, &mut segment.last_append_at];
                stamps.into_iter().flatten().for_each(|stamp| *stamp = time.latest.min(*stamp));
            }
        }
        if is_exact {
            self.state.passes.limit_times(time.latest);
        }
    }

    /// Gives up the oldest segments that end at or before `below`: while they are deleted or
    /// `bytes` or more would remain, and then while they have outlived `age`. The last may go too.
    ///
    /// The start rises at once. Idle producers expire here as well. `now` is the earliest that the
    /// time can be.
    pub fn plan_retention(
        &mut self,
        age: Option<Duration>,
        bytes: Option<u64>,
        below: Offset,
        now: Timestamp,
    ) -> Option<RetentionJob> {
        self.release_saved();
        self.state.producers.expire(now);
        let mut size_bytes = self.size_bytes();
        let segments = &mut self.state.segments;
        let removable = |segment: &Segment| segment.size_bytes() > 0 && segment.end() <= below;
        let mut count = 0;
        while let Some(segment) = segments.get(count).filter(|segment| removable(segment))
            && (segment.end() <= self.state.floor
                || bytes.is_some_and(|bytes| size_bytes - segment.size_bytes() >= bytes))
        {
            size_bytes -= segment.size_bytes();
            count += 1;
        }
        while let Some(segment) = segments.get(count).filter(|segment| removable(segment))
            && age.is_some_and(|age| has_expired(segment, age, now))
        {
            count += 1;
        }
        if let Some(last) = segments.drain(..count).next_back() {
            self.state.start = last.end();
            self.state.epochs.forget_below(last.end());
            self.state.aborted.forget_below(last.end());
            self.folder.set_start(last.end());
        }

        let start = self.state.start;
        let removed_below = self.folder.durable.lock().removed_below;
        (removed_below < start).then(|| RetentionJob {
            folder: self.folder.clone(),
            checkpoint: FlushJob::checkpoint(&self.folder, &self.state),
            start,
        })
    }
}

fn has_expired(segment: &Segment, age: Duration, now: Timestamp) -> bool {
    let is_old = |time: Option<_>, age| time.is_some_and(|then| is_older_than(age, then, now));
    is_old(segment.newest(), age) && is_old(segment.last_append_at, age.min(MIN_AGE_SINCE_APPEND))
}

impl RetentionJob {
    /// Blocks on the disk.
    pub fn run(self) -> Result<(), LogError> {
        let folder = &self.folder;
        let mut expired = folder.list()?;
        expired.retain(|name| name.segment().is_some_and(|base| base < self.start));
        match self.checkpoint.execute() {
            // A full disk needs retention most. Indexes can be rebuilt, so they make room.
            Err(LogError::Write(_)) => {
                let mut indexes = expired.iter().filter(|name| matches!(name, Name::Index(_)));
                indexes.try_for_each(|name| folder.remove(*name))?;
                self.checkpoint.execute()?;
            }
            result => result?,
        }
        // These removals need no sync: recovery repeats any that a crash undoes.
        expired.into_iter().try_for_each(|name| folder.remove(name))?;
        folder.durable.lock().removed_below = self.start;
        Ok(())
    }
}
