//! Scrubbing, which reads a log only to detect corruption.

use std::sync::Arc;

use millrace_ids::Offset;

use crate::cursor::BatchCursor;
use crate::directory::LogDirectory;
use crate::durable_state::StateSummary;
use crate::epochs::LeaderEpochs;
use crate::error::LogError;
use crate::file_name::FileName;
use crate::isolation::check_next_batch;
use crate::log::Log;
use crate::segment::{Segment, Snapshot};
use crate::state::is_state_file_intact;

/// One step of scrubbing, which the caller runs outside the log's lock. The corruption that it
/// finds shows in [`Log::needs_repair`] and [`Log::wants_checkpoint`].
#[derive(Debug)]
#[must_use]
pub struct ScrubJob {
    directory: Arc<LogDirectory>,
    generation: u64,
    /// This is set for the first step over a log, which also verifies the checkpoint.
    is_first: bool,
    segment: Option<Segment>,
    epochs: LeaderEpochs,
    from: Offset,
    max_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScrubOutcome {
    /// The next step starts at this offset. It is `None` if this step started at the end of the
    /// log.
    pub next: Option<Offset>,
    /// The step verified this many bytes of batches.
    pub size_bytes: u64,
}

impl Log {
    /// Plans to verify about `max_bytes` of batches from `from` on, and the files that belong to
    /// them.
    pub fn plan_scrub(&self, from: Offset, max_bytes: u64) -> ScrubJob {
        ScrubJob {
            directory: self.directory.clone(),
            generation: self.directory.generation(),
            is_first: from <= self.state.first_stored_offset,
            segment: self.state.segments.get(self.state.segment_after(from)).cloned(),
            epochs: self.state.epochs.clone(),
            from: from.max(self.state.first_stored_offset),
            max_bytes,
        }
    }
}

impl ScrubJob {
    /// Runs the step, and blocks on the disk.
    pub fn run(self) -> Result<ScrubOutcome, LogError> {
        let result = self.scrub();
        if self.directory.is_unchanged_since(self.generation, self.from) {
            result
        } else {
            Err(LogError::Stale)
        }
    }

    fn scrub(&self) -> Result<ScrubOutcome, LogError> {
        if self.is_first {
            self.check_checkpoint()?;
        }
        let Some(segment) = self.segment.as_ref().filter(|segment| segment.size_bytes() > 0) else {
            return Ok(ScrubOutcome { next: None, size_bytes: 0 });
        };
        if self.from == segment.base_offset {
            self.check_files(segment)?;
        }
        let ranges = self.directory.corruption.ranges(segment.id());
        if let Some(known) = ranges.iter().find(|range| range.holds(self.from)) {
            return Ok(ScrubOutcome { next: Some(known.to.end_offset), size_bytes: 0 });
        }
        let below =
            ranges.iter().map(|range| range.from.end_offset).find(|&start| start > self.from);
        match self.check_batches(segment, below.unwrap_or(segment.end_offset())) {
            // The repair reads the whole segment, so the scrubber skips the rest of it.
            Err(LogError::CorruptRange { .. }) => {
                Ok(ScrubOutcome { next: Some(segment.end_offset()), size_bytes: 0 })
            }
            result => result,
        }
    }

    fn check_batches(&self, segment: &Segment, below: Offset) -> Result<ScrubOutcome, LogError> {
        let path = self.directory.path(FileName::Segment(segment.id()));
        let start = BatchCursor::seek(&self.directory, segment, self.from)?.boundary();
        // Cached pages would hide corruption on the device.
        self.directory.disk.evict(&path, start.position, self.max_bytes);
        let mut cursor = BatchCursor::new(&self.directory, segment, start);
        let mut size_bytes = 0;
        while size_bytes < self.max_bytes
            && cursor.boundary().end_offset < below
            && check_next_batch(&mut cursor, &self.epochs)?
        {
            size_bytes = cursor.boundary().position - start.position;
        }
        // Evict the pages again, so that the scrubber does not displace what clients read.
        self.directory.disk.evict(&path, start.position, size_bytes.max(1));
        Ok(ScrubOutcome { next: Some(cursor.boundary().end_offset), size_bytes })
    }

    fn check_checkpoint(&self) -> Result<(), LogError> {
        if self.directory.durable.lock().checkpoint == StateSummary::default() {
            return Ok(());
        }
        self.evict(FileName::Checkpoint)?;
        if !is_state_file_intact(&self.directory, FileName::Checkpoint)? {
            tracing::warn!(dir = ?self.directory.dir, "rewriting a corrupt checkpoint");
            self.directory.request_checkpoint();
        }
        Ok(())
    }

    fn check_files(&self, segment: &Segment) -> Result<(), LogError> {
        let directory = &self.directory;
        let id = segment.id();
        // Reads would not reveal that the file was removed, because they work for as long as it is
        // open.
        if directory.size_if_present(&directory.path(FileName::Segment(id)))?.is_none() {
            directory.corruption.suspect(id);
        }
        self.evict(FileName::Index(id))?;
        segment.index.verify(directory, id);
        self.evict(FileName::Producers(id.base_offset))?;
        if matches!(segment.snapshot, Snapshot::Saved)
            && !is_state_file_intact(directory, FileName::Producers(id.base_offset))?
        {
            directory.corruption.with(|known| known.snapshots.insert(id.base_offset));
        }
        Ok(())
    }

    fn evict(&self, name: FileName) -> Result<(), LogError> {
        let path = self.directory.path(name);
        if let Some(size_bytes @ 1..) = self.directory.size_if_present(&path)? {
            self.directory.disk.evict(&path, 0, size_bytes);
        }
        Ok(())
    }
}
