//! Flushing records, and writing checkpoints.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use millrace_disk::FsyncOutcome;
use millrace_ids::Offset;

use crate::boundary::BatchBoundary;
use crate::cursor::BatchCursor;
use crate::directory::LogDirectory;
use crate::durable_state::{DurableState, StateSummary};
use crate::error::LogError;
use crate::file_name::FileName;
use crate::flipped_bit::undo_flipped_bit;
use crate::index::Index;
use crate::isolation::SuspectFile;
use crate::log::Log;
use crate::producers::StateFile;
use crate::remote_history;
use crate::segment::{Segment, Snapshot};
use crate::start_offset_file;
use crate::state::LogState;

/// The log asks for a checkpoint once recovery would have to scan this many bytes.
const MAX_BYTES_SINCE_CHECKPOINT: u64 = 256 << 20;

/// What a flush makes durable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlushDepth {
    /// All records, with as few fsyncs as possible. That is usually one.
    Records,
    /// The indexes, leader epochs and producer state as well, so that [`Log::open`] has nothing to
    /// scan.
    Checkpoint,
}

/// A flush, which the caller runs outside the log's lock. Dropping it without running it is
/// harmless.
#[derive(Debug)]
#[must_use]
pub struct FlushJob {
    directory: Arc<LogDirectory>,
    generation: u64,
    /// The flush makes the log durable as it was when this summary was taken.
    summary: StateSummary,
    /// These segments have something to write or to fsync. They are in offset order.
    segments: Vec<Segment>,
    /// The job writes this checkpoint, if there is one.
    checkpoint: Option<StateFile>,
    /// The job rebuilds the indexes of the segments with these base offsets.
    corrupt_indexes: BTreeSet<Offset>,
    /// The job removes these files once the checkpoint no longer names them.
    replaced: BTreeSet<FileName>,
    /// This many checkpoints had been requested when the job was planned.
    requests: u64,
}

/// The outcome of a [`FlushJob`], for [`Log::finish_flush`].
#[derive(Debug)]
#[must_use]
pub struct FlushOutcome {
    generation: u64,
    end_offset: Offset,
}

impl LogDirectory {
    /// Requests a checkpoint even if the state is unchanged, because the stored one is corrupt or
    /// outdated.
    pub(crate) fn request_checkpoint(&self) {
        self.durable.lock().requests += 1;
    }

    /// Fsyncs a segment outside a [`FlushJob`]. If the fsync is unverified, the next job reads its
    /// batches back.
    pub(crate) fn fsync_outside_flush(&self, path: &Path) -> Result<(), LogError> {
        let outcome = self.fsync(path)?;
        self.durable.lock().is_unverified |= outcome == FsyncOutcome::Unverified;
        Ok(())
    }

    /// Returns the corrupt indexes that can be rebuilt now. An index is rebuilt from its segment,
    /// so it waits until that segment is repaired.
    fn indexes_to_rebuild(&self, state: &LogState) -> BTreeSet<Offset> {
        let mut corrupt = self.corrupt_indexes.lock().clone();
        corrupt.retain(|&base_offset| {
            let segment = state.segment_at(base_offset).map(|index| &state.segments[index]);
            segment.is_none_or(|segment| self.corruption.of(segment.id()).is_none())
        });
        corrupt
    }
}

impl Log {
    /// Returns the offset below which all records are known to survive a power failure.
    pub fn flushed_offset(&self) -> Offset {
        self.flushed_offset
    }

    /// Whether a checkpoint is due: a segment has rolled, records were deleted or compacted,
    /// recovery would be slow, or an index must be rebuilt. Each rolled segment uses a little more
    /// memory until the checkpoint is written.
    pub fn wants_checkpoint(&self) -> bool {
        let current = self.state.summary();
        let durable = *self.directory.durable.lock();
        let stored = durable.checkpoint;
        let has_rolled =
            current.last_segment != stored.last_segment && self.state.segments.len() > 1;
        let has_deleted = current.requested_log_start_offset != stored.requested_log_start_offset;
        let has_compacted = current.compacted_offset != stored.compacted_offset
            || current.highest_version != stored.highest_version;
        has_rolled
            || has_deleted
            || has_compacted
            || current.bytes_since(stored) >= MAX_BYTES_SINCE_CHECKPOINT
            || durable.is_checkpoint_requested()
            || !self.directory.indexes_to_rebuild(&self.state).is_empty()
    }

    /// Returns how many bytes of the active segment [`Log::open`] would have to scan.
    pub fn bytes_since_checkpoint(&self) -> u64 {
        self.state.summary().bytes_since(self.directory.durable.lock().checkpoint)
    }

    /// Plans to flush everything that has been appended so far. Returns `None` if there is nothing
    /// to do.
    pub fn plan_flush(&self, depth: FlushDepth) -> Option<FlushJob> {
        let durable = *self.directory.durable.lock();
        let is_checkpoint_outdated = self.state.summary() != durable.checkpoint
            || durable.is_checkpoint_requested()
            || !self.directory.indexes_to_rebuild(&self.state).is_empty();
        // If retention has dropped unflushed segments, recovery could not get past them from the
        // old checkpoint.
        let has_dropped_unflushed = durable.end_offset < self.state.first_stored_offset;
        if is_checkpoint_outdated && (depth == FlushDepth::Checkpoint || has_dropped_unflushed) {
            return Some(FlushJob::checkpoint(&self.directory, &self.state));
        }
        (self.flushed_offset < self.state.end_offset)
            .then(|| FlushJob::records(&self.directory, &self.state))
    }

    /// Applies the outcome of a [`FlushJob`].
    pub fn finish_flush(&mut self, outcome: FlushOutcome) {
        if outcome.generation == self.directory.generation() {
            self.flushed_offset = self.flushed_offset.max(outcome.end_offset);
        }
        self.release_saved();
        self.check_invariants();
    }

    /// Frees the memory of the index entries and producer snapshots that the last checkpoint wrote.
    pub(crate) fn release_saved(&mut self) {
        let checkpoint = self.directory.durable.lock().checkpoint;
        let is_saved =
            |segment: &&mut Segment| Some(segment.base_offset) <= checkpoint.last_segment;
        for segment in self.state.segments.iter_mut().take_while(is_saved) {
            segment.index.release(checkpoint.end_offset);
            if let Snapshot::Unsaved(_) = segment.snapshot {
                segment.snapshot = Snapshot::Saved;
            }
        }
    }
}

impl FlushJob {
    fn records(directory: &Arc<LogDirectory>, state: &LogState) -> FlushJob {
        let first = state.segment_after(directory.durable.lock().end_offset);
        FlushJob {
            directory: directory.clone(),
            generation: directory.generation(),
            summary: state.summary(),
            segments: state.segments[first..].to_vec(),
            checkpoint: None,
            corrupt_indexes: BTreeSet::new(),
            replaced: BTreeSet::new(),
            requests: 0,
        }
    }

    pub(crate) fn checkpoint(directory: &Arc<LogDirectory>, state: &LogState) -> FlushJob {
        let DurableState { checkpoint: stored, requests, .. } = *directory.durable.lock();
        let corrupt_indexes = directory.indexes_to_rebuild(state);
        let is_involved = |segment: &&Segment| {
            segment.end_offset() > stored.end_offset
                || Some(segment.base_offset) > stored.last_segment
                || corrupt_indexes.contains(&segment.base_offset)
        };
        FlushJob {
            directory: directory.clone(),
            generation: directory.generation(),
            summary: state.summary(),
            segments: state.segments.iter().filter(is_involved).cloned().collect(),
            checkpoint: Some(state.encode()),
            corrupt_indexes,
            replaced: directory.replaced.lock().clone(),
            requests,
        }
    }

    /// Runs the flush, and blocks on the disk. After a failed fsync the log rejects every change,
    /// including later flushes.
    pub fn run(self) -> Result<FlushOutcome, LogError> {
        self.execute()?;
        Ok(FlushOutcome { generation: self.generation, end_offset: self.summary.end_offset })
    }

    pub(crate) fn execute(&self) -> Result<(), LogError> {
        let directory = &self.directory;
        directory.check_writable()?;
        let durable = *directory.durable.lock();
        self.flush_records(durable)?;
        let mut has_new_files = self.summary.last_segment > durable.last_segment;
        if self.checkpoint.is_some() {
            for segment in &self.segments {
                has_new_files |= self.save_index(segment)? | self.save_snapshot(segment)?;
            }
        }
        if has_new_files {
            directory.fsync_dir()?;
        }
        if !durable.has_directory {
            directory.fsync_parents()?;
        }
        if let Some(checkpoint) = &self.checkpoint {
            store_checkpoint(directory, checkpoint)?;
            self.save_log_start_offset(durable.checkpoint)?;
            let local_start_offset = self.summary.local_start_offset();
            if local_start_offset != durable.checkpoint.local_start_offset() {
                remote_history::store_local_start(directory, local_start_offset)?;
            }
            let mut durable = directory.durable.lock();
            durable.checkpoint = self.summary;
            durable.met_requests = self.requests;
            drop(durable);
            directory
                .corrupt_indexes
                .lock()
                .retain(|base_offset| !self.corrupt_indexes.contains(base_offset));
        }
        let mut durable = directory.durable.lock();
        durable.end_offset = self.summary.end_offset;
        durable.last_segment = self.summary.last_segment;
        durable.has_directory = true;
        drop(durable);
        // These removals need neither an fsync nor a retry, because recovery removes any file that
        // is left.
        directory.replaced.lock().retain(|name| !self.replaced.contains(name));
        self.replaced.iter().for_each(|name| _ = directory.remove(*name));
        Ok(())
    }

    fn flush_records(&self, durable: DurableState) -> Result<(), LogError> {
        let directory = &self.directory;
        let mut is_any_unverified = false;
        for segment in
            self.segments.iter().filter(|segment| segment.end_offset() > durable.end_offset)
        {
            let path = directory.path(FileName::Segment(segment.id()));
            let is_unverified = directory.fsync(&path)? == FsyncOutcome::Unverified;
            is_any_unverified |= is_unverified;
            // Record this at once. If the job fails later on, the disk will not report it again.
            directory.durable.lock().is_unverified |= is_unverified;
            if is_unverified || durable.is_unverified {
                read_back_appended(directory, segment, durable.end_offset).map_err(|error| {
                    if error.is_fatal() { directory.fail(error) } else { error }
                })?;
            }
        }
        if self.summary.end_offset > durable.end_offset {
            directory.durable.lock().is_unverified = is_any_unverified;
        }
        Ok(())
    }

    /// Updates the file that repeats the log start offset.
    ///
    /// A failure to update it is ignored, because a full volume must still be able to free space.
    /// The next checkpoint tries again. Only a change by DeleteRecords is fsynced, because
    /// retention would repeat its deletions after a crash.
    fn save_log_start_offset(&self, before: StateSummary) -> Result<(), LogError> {
        let stored = start_offset_file::store(&self.directory, self.summary.log_start_offset());
        if stored.is_ok()
            && self.summary.requested_log_start_offset != before.requested_log_start_offset
        {
            self.directory.fsync_dir()?;
        }
        Ok(())
    }

    /// Writes the segment's index, and returns whether the segment has an index file.
    fn save_index(&self, segment: &Segment) -> Result<bool, LogError> {
        if segment.index.count() == 0 {
            return Ok(false);
        }
        let path = self.directory.path(FileName::Index(segment.id()));
        let mut rebuilt = None;
        if self.corrupt_indexes.contains(&segment.base_offset) {
            tracing::warn!(?path, "rebuilding a corrupt index");
            rebuilt = rebuild_index(&self.directory, segment)?;
        }
        rebuilt.as_ref().unwrap_or(&segment.index).write(&self.directory, segment.id())?;
        // The index is not read back. A lost entry fails its checksum, and the index is then
        // rebuilt.
        self.directory.fsync(&path)?;
        Ok(true)
    }

    /// Writes the segment's producer snapshot if it is unsaved, and returns whether it wrote a
    /// file.
    fn save_snapshot(&self, segment: &Segment) -> Result<bool, LogError> {
        let Snapshot::Unsaved(file) = &segment.snapshot else { return Ok(false) };
        file.store(
            &self.directory,
            &self.directory.path(FileName::Producers(segment.base_offset)),
        )?;
        Ok(true)
    }
}

/// Replaces the checkpoint atomically. Everything that it names must already be durable.
pub(crate) fn store_checkpoint(
    directory: &LogDirectory,
    checkpoint: &StateFile,
) -> Result<(), LogError> {
    let next = directory.path(FileName::NextCheckpoint);
    let path = directory.path(FileName::Checkpoint);
    checkpoint.store(directory, &next)?;
    directory
        .disk
        .rename(&next, &path)
        .map_err(|error| LogError::write("replace", &path, error))?;
    directory.fsync_dir()
}

/// Reads and verifies the segment's batches from `from` on.
pub(crate) fn read_back(
    directory: &LogDirectory,
    segment: &Segment,
    from: Offset,
) -> Result<(), LogError> {
    let mut cursor = BatchCursor::seek(directory, segment, from)?;
    while cursor.next_batch()?.is_some() {}
    Ok(())
}

/// Reads back the batches from `from` on, and fails if a write has not reached the device. Any
/// other corruption is left for a repair.
fn read_back_appended(
    directory: &LogDirectory,
    segment: &Segment,
    from: Offset,
) -> Result<(), LogError> {
    let (boundary, _) =
        segment.index.search(directory, segment.id(), |boundary| boundary.end_offset <= from);
    let mut cursor = BatchCursor::new(directory, segment, boundary);
    loop {
        cursor.skip_corrupt_ranges();
        match cursor.next_batch() {
            Ok(Some(_)) => continue,
            Ok(None) => return Ok(()),
            Err(LogError::CorruptRange { .. }) => {}
            Err(error) => return Err(error),
        }
        let file = SuspectFile::of(directory, segment)?;
        let start = cursor.boundary();
        let next = file.next_batch(start, |header| header.end_offset() <= segment.end_offset())?;
        let end = next.map_or(segment.tail, |next| next.start_boundary(start));
        let stored = file.read(start.position, (end.position - start.position) as usize)?;
        let is_flipped = stored
            .is_some_and(|bytes| !undo_flipped_bit(&bytes, start.end_offset, None).is_empty());
        let is_unwritten = file.size_bytes() < end.position
            || (!is_flipped && file.looks_unwritten(start.position, end.position)?);
        if is_unwritten && end.end_offset > from {
            let problem = format_args!("offset {} does not read back as written", start.end_offset);
            return Err(LogError::corrupt(
                &directory.path(FileName::Segment(segment.id())),
                problem,
            ));
        }
        cursor = BatchCursor::new(directory, segment, end);
    }
}

/// Rebuilds a segment's index from its batches. Returns `None` if the batches are corrupt too.
fn rebuild_index(directory: &LogDirectory, segment: &Segment) -> Result<Option<Index>, LogError> {
    let mut index = Index::default();
    let mut before = BatchBoundary::start(segment.base_offset);
    let mut cursor = BatchCursor::new(directory, segment, before);
    loop {
        match cursor.next_batch() {
            Ok(Some(_)) => index.record(before, cursor.boundary()),
            Ok(None) => return Ok(Some(index)),
            Err(LogError::CorruptRange { .. }) => return Ok(None),
            Err(error) => return Err(error),
        }
        before = cursor.boundary();
    }
}
