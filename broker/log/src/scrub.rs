//! Reading a log only to find out whether it is still sound.

use std::sync::Arc;

use millrace_ids::Offset;

use crate::cursor::Cursor;
use crate::epochs::Epochs;
use crate::error::LogError;
use crate::folder::{Folder, Name};
use crate::isolation::check_next_batch;
use crate::log::Log;
use crate::segment::{Segment, Snapshot};
use crate::state::{Extent, is_sound_state_file};

/// One step of scrubbing, to be run outside the log's lock. What it finds shows in
/// [`Log::needs_repair`] and [`Log::wants_checkpoint`].
#[derive(Debug)]
#[must_use]
pub struct ScrubJob {
    folder: Arc<Folder>,
    generation: u64,
    /// The first step over a log checks its checkpoint too.
    is_first: bool,
    segment: Option<Segment>,
    epochs: Epochs,
    from: Offset,
    max_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScrubOutcome {
    /// Where the next step starts. It is `None` if this step started at the log's end.
    pub next: Option<Offset>,
    pub size_bytes: u64,
}

impl Log {
    /// Plans to check about `max_bytes` of batches from `from` on, and the files that go with them.
    pub fn plan_scrub(&self, from: Offset, max_bytes: u64) -> ScrubJob {
        ScrubJob {
            folder: self.folder.clone(),
            generation: self.folder.generation(),
            is_first: from <= self.state.start,
            segment: self.state.segments.get(self.state.segment_after(from)).cloned(),
            epochs: self.state.epochs.clone(),
            from: from.max(self.state.start),
            max_bytes,
        }
    }
}

impl ScrubJob {
    /// Blocks on the disk.
    pub fn run(self) -> Result<ScrubOutcome, LogError> {
        let result = self.scrub();
        if self.folder.still_holds(self.generation, self.from) {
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
        if self.from == segment.base {
            self.check_files(segment)?;
        }
        let ranges = self.folder.corruption.ranges(segment.id());
        if let Some(known) = ranges.iter().find(|range| range.holds(self.from)) {
            return Ok(ScrubOutcome { next: Some(known.to.end), size_bytes: 0 });
        }
        let below = ranges.iter().map(|range| range.from.end).find(|&start| start > self.from);
        match self.check_batches(segment, below.unwrap_or(segment.end())) {
            // The repair reads all of this segment.
            Err(LogError::CorruptRange { .. }) => {
                Ok(ScrubOutcome { next: Some(segment.end()), size_bytes: 0 })
            }
            result => result,
        }
    }

    fn check_batches(&self, segment: &Segment, below: Offset) -> Result<ScrubOutcome, LogError> {
        let path = self.folder.path(Name::Segment(segment.id()));
        let start = Cursor::seek(&self.folder, segment, self.from)?.mark();
        // The page cache would hide what has happened on the device.
        self.folder.disk.evict(&path, start.position, self.max_bytes);
        let mut cursor = Cursor::new(&self.folder, segment, start);
        let mut size_bytes = 0;
        while size_bytes < self.max_bytes
            && cursor.mark().end < below
            && check_next_batch(&mut cursor, &self.epochs)?
        {
            size_bytes = cursor.mark().position - start.position;
        }
        // Nor should the scrubber push out what clients read.
        self.folder.disk.evict(&path, start.position, size_bytes.max(1));
        Ok(ScrubOutcome { next: Some(cursor.mark().end), size_bytes })
    }

    fn check_checkpoint(&self) -> Result<(), LogError> {
        if self.folder.durable.lock().checkpoint == Extent::default() {
            return Ok(());
        }
        self.evict(Name::Checkpoint)?;
        if !is_sound_state_file(&self.folder, Name::Checkpoint)? {
            tracing::warn!(dir = ?self.folder.dir, "writing a damaged checkpoint again");
            self.folder.request_checkpoint();
        }
        Ok(())
    }

    fn check_files(&self, segment: &Segment) -> Result<(), LogError> {
        let (folder, id) = (&self.folder, segment.id());
        // A file that was removed can still be read for as long as it is open.
        if folder.size_if_present(&folder.path(Name::Segment(id)))?.is_none() {
            folder.corruption.suspect(id);
        }
        self.evict(Name::Index(id))?;
        segment.index.verify(folder, id);
        self.evict(Name::Producers(id.base))?;
        if matches!(segment.snapshot, Snapshot::Saved)
            && !is_sound_state_file(folder, Name::Producers(id.base))?
        {
            folder.corruption.with(|findings| findings.snapshots.insert(id.base));
        }
        Ok(())
    }

    fn evict(&self, name: Name) -> Result<(), LogError> {
        let path = self.folder.path(name);
        if let Some(size_bytes @ 1..) = self.folder.size_if_present(&path)? {
            self.folder.disk.evict(&path, 0, size_bytes);
        }
        Ok(())
    }
}
