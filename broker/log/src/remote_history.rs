//! Evicting the segments that a bucket has. Their records stay part of the log, so its log start
//! offset is then below its first stored offset.

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_ids::{Offset, Timestamp};

use crate::cursor::BatchCursor;
use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::file_name::FileName;
use crate::log::Log;
use crate::segment::Segment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentSummary {
    pub end_offset: Offset,
    pub size_bytes: u64,
    pub last_append_at: Option<Timestamp>,
}

/// A search for the position of an offset in its segment, which the caller runs outside the log's lock.
#[derive(Debug)]
#[must_use]
pub struct PositionJob {
    directory: Arc<LogDirectory>,
    generation: u64,
    segment: Segment,
    offset: Offset,
}

impl Log {
    /// Whether only the bucket has the records from the log start offset up to the first stored offset.
    pub fn has_remote_history(&self) -> bool {
        self.state.has_remote_history
    }

    /// Drops the segments that end at or before `below`, which the bucket must have. The next
    /// [`Log::plan_retention`] removes their files, and the same rules apply as for that call.
    pub fn evict(&mut self, below: Offset) {
        let state = &mut self.state;
        let is_evictable =
            |segment: &&Segment| segment.size_bytes() > 0 && segment.end_offset() <= below;
        let count = state.segments.iter().take_while(is_evictable).count();
        let log_start_offset = state.log_start_offset();
        if let Some(last) = state.segments[..count].last()
            && last.end_offset() > log_start_offset
        {
            state.remote_newest_timestamp = state.newest_timestamp_below(last.end_offset());
            state.requested_log_start_offset = log_start_offset;
            state.has_remote_history = true;
            state.drop_segments(count, &self.directory);
        }
        self.check_invariants();
    }

    /// Describes the segments, the oldest first. The last is the active segment.
    pub fn segments(&self) -> impl DoubleEndedIterator<Item = SegmentSummary> {
        self.state.segments.iter().map(|segment| SegmentSummary {
            end_offset: segment.end_offset(),
            size_bytes: segment.size_bytes(),
            last_append_at: segment.last_append_at,
        })
    }

    /// Returns the size of the segments that end after `offset`.
    pub fn size_of_segments_after(&self, offset: Offset) -> u64 {
        let segments = &self.state.segments[self.state.segment_after(offset)..];
        segments.iter().map(Segment::size_bytes).sum()
    }

    /// Plans to find how many of those bytes precede `offset`. Returns `None` if none do.
    pub fn plan_position(&self, offset: Offset) -> Option<PositionJob> {
        let segment = self.state.segments.get(self.state.segment_after(offset))?;
        (segment.base_offset < offset).then(|| PositionJob {
            directory: self.directory.clone(),
            generation: self.directory.generation(),
            segment: segment.clone(),
            offset,
        })
    }
}

impl PositionJob {
    /// Runs the search, and blocks on the disk.
    pub fn run(self) -> Result<u64, LogError> {
        let cursor = BatchCursor::seek(&self.directory, &self.segment, self.offset);
        if !self.directory.is_unchanged_since(self.generation, self.offset) {
            return Err(LogError::Stale);
        }
        Ok(cursor?.boundary().position)
    }
}

/// Returns the offset that the [`FileName::LocalStart`] file states, if there is one.
pub(crate) fn load_local_start(names: &BTreeSet<FileName>) -> Option<Offset> {
    names.iter().rev().find_map(|name| match name {
        FileName::LocalStart(offset) => Some(*offset),
        _ => None,
    })
}

/// Durably renames, creates or removes that file. No evicted segment may be removed before this has
/// succeeded, or a rebuilt checkpoint would take its records for deleted.
pub(crate) fn store_local_start(
    directory: &LogDirectory,
    offset: Option<Offset>,
) -> Result<(), LogError> {
    let stored = load_local_start(&directory.list()?).map(FileName::LocalStart);
    match (stored, offset.map(|offset| directory.path(FileName::LocalStart(offset)))) {
        (Some(stored), Some(path)) => {
            let renamed = directory.disk.rename(&directory.path(stored), &path);
            renamed.map_err(|error| LogError::write("replace", &path, error))?;
        }
        (None, Some(path)) => directory.create(&path)?,
        (Some(stored), None) => directory.remove(stored)?,
        (None, None) => return Ok(()),
    }
    directory.fsync_dir()
}
