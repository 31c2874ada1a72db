//! Truncating the end of the log, or the whole log.
//!
//! A truncation is durable when it returns. Otherwise a crash could undo it after new batches had
//! been written, and recovery could join those batches to the truncated ones.

use millrace_ids::Offset;

use crate::cursor::BatchCursor;
use crate::directory::LogDirectory;
use crate::durable_state::DurableState;
use crate::error::LogError;
use crate::file_name::FileName;
use crate::flush::{FlushJob, store_checkpoint};
use crate::log::{Log, PurgedOffset};
use crate::replay::replay_past_corruption;
use crate::start_offset_file;
use crate::state::LogState;

impl Log {
    /// Removes the batches that end after `to`, so the log may then end before `to`. If `to` is
    /// below the first stored offset, this is [`Log::truncate_fully_and_start_at`]. It blocks on
    /// the disk, and flushes the records that remain.
    ///
    /// After a non-fatal error the log is unchanged. One such error is corruption that
    /// [`Log::plan_repair`] has not isolated yet.
    pub fn truncate(&mut self, to: Offset) -> Result<(), LogError> {
        self.directory.check_writable()?;
        if to < self.state.first_stored_offset {
            // An empty log at `to` would take the records before it for deleted.
            let start = if self.state.has_remote_history { Offset(0) } else { to };
            return self.truncate_fully_and_start_at(start);
        }
        if to >= self.state.end_offset {
            return Ok(());
        }
        self.release_saved();
        let directory = &self.directory.clone();
        if directory.durable.lock().is_checkpoint_requested() {
            // The producer state must not be replayed from an outdated checkpoint or snapshot.
            FlushJob::checkpoint(directory, &self.state).execute()?;
        }
        let corrupt = self.corrupt_ranges().into_iter().find(|range| range.contains(&to));
        let to = corrupt.map_or(to, |range| range.start);
        let (state, replay_from) = rewind(directory, &self.state, to)?;
        if let Some(from) = replay_from {
            self.require_replay(from)?;
        }
        // The checkpoint is written first. Until the files are truncated, recovery finds the
        // removed batches after it, as an unflushed tail.
        directory.create(&directory.path(FileName::Truncating))?;
        let checkpoint = FlushJob::checkpoint(directory, &state);
        checkpoint.execute()?;
        directory.invalidate_jobs();
        truncate_files(directory, &state).map_err(|error| directory.fail(error))?;
        directory.corruption.truncate(state.end_offset);
        self.adopt(state);
        Ok(())
    }

    /// Empties the log, forgets its epochs and producers, and makes `start` its start and end
    /// offset. It blocks on the disk.
    ///
    /// After a non-fatal error the log is unchanged.
    pub fn truncate_fully_and_start_at(&mut self, start: Offset) -> Result<(), LogError> {
        let directory = &self.directory;
        directory.check_writable()?;
        if start < Offset(0) {
            return Err(LogError::BadBatches(format!("a log cannot start at offset {start}")));
        }
        let state = LogState::empty_at(start);
        if start == Offset(0) && directory.list()?.is_empty() {
            self.purged = PurgedOffset::default();
            return Ok(());
        }
        directory.create_dir()?;
        directory.create(&directory.path(FileName::Restart(start)))?;
        directory.invalidate_jobs();
        finish_restart(directory, start).map_err(|error| directory.fail(error))?;
        directory.corruption.truncate(Offset(0));
        self.replay_from = None;
        self.purged = PurgedOffset::default();
        self.adopt(state);
        Ok(())
    }

    /// Replaces the log's state with one that the checkpoint holds and that the files match.
    pub(crate) fn adopt(&mut self, state: LogState) {
        *self.directory.durable.lock() = DurableState::at(state.summary());
        self.directory.replaced.lock().clear();
        self.directory.set_start(state.first_stored_offset);
        self.flushed_offset = state.end_offset;
        self.appending_to = None;
        self.state = state;
        self.state.attach(&self.directory.memory);
        self.release_saved();
        self.check_invariants();
    }
}

/// Returns the state as it was after the last batch that ends at or before `to`. If corrupt batches
/// were skipped, it also returns the offset from which the producer state must be replayed.
fn rewind(
    directory: &LogDirectory,
    current: &LogState,
    to: Offset,
) -> Result<(LogState, Option<Offset>), LogError> {
    let mut segments = current.segments[..=current.segment_after(to)].to_vec();
    let last = segments.last_mut().expect("the range is not empty");
    let (mut boundary, count) =
        last.index.search(directory, last.id(), |boundary| boundary.end_offset <= to);
    let mut index = last.index.first(count);
    let mut cursor = BatchCursor::new(directory, last, boundary);
    let mut first_skipped = None;
    while boundary.end_offset < to {
        cursor.skip_corrupt_ranges();
        if cursor.boundary() != boundary {
            first_skipped.get_or_insert(boundary.end_offset);
        } else if cursor.next_batch()?.is_none_or(|(header, _)| header.end_offset() > to) {
            break;
        }
        index.record(boundary, cursor.boundary());
        boundary = cursor.boundary();
    }
    last.tail = boundary;
    last.index = index;
    if boundary.position == 0 {
        last.first_append_at = None;
    }

    let mut epochs = current.epochs.clone();
    epochs.truncate(boundary.end_offset);
    let (producers, replay_from) = if current.producers.any_after(boundary.end_offset) {
        replay_past_corruption(directory, &segments, boundary.end_offset)?
    } else {
        (current.producers.clone(), None)
    };
    let mut aborted = current.aborted.clone();
    aborted.truncate(boundary.end_offset);
    let state = LogState {
        first_stored_offset: current.first_stored_offset,
        end_offset: boundary.end_offset,
        segments,
        epochs,
        producers,
        requested_log_start_offset: current.requested_log_start_offset.min(boundary.end_offset),
        has_remote_history: current.has_remote_history,
        remote_newest_timestamp: current.remote_newest_timestamp,
        history: current.history.below(boundary.end_offset),
        aborted,
    };
    Ok((state, replay_from.into_iter().chain(first_skipped).min()))
}

/// Durably removes every byte that is not part of `state`. The [`FileName::Truncating`] file must exist,
/// so that recovery repeats this if the process dies first.
pub(crate) fn truncate_files(directory: &LogDirectory, state: &LogState) -> Result<(), LogError> {
    let names = directory.list()?;
    for name in names.iter().rev().filter(|name| state.is_leftover(**name)) {
        directory.remove(*name)?;
    }
    if let Some(last) = state.segments.last() {
        if !names.contains(&FileName::Segment(last.id())) {
            // The active segment needs a file, because appends continue after its missing range.
            directory.create(&directory.path(FileName::Segment(last.id())))?;
        }
        let sizes = [
            (FileName::Segment(last.id()), last.size_bytes()),
            (FileName::Index(last.id()), last.index.size_bytes()),
        ];
        for (name, size_bytes) in sizes.into_iter().filter(|(name, _)| names.contains(name)) {
            let path = directory.path(name);
            directory.resize(&path, size_bytes)?;
            directory.fsync(&path)?;
        }
    }
    directory.fsync_dir()?;
    directory.remove(FileName::Truncating)
}

/// Empties the log as a [`FileName::Restart`] file demands. That file is removed only when no old file
/// can reappear after a crash.
pub(crate) fn finish_restart(directory: &LogDirectory, start: Offset) -> Result<(), LogError> {
    directory.fsync_dir()?;
    directory.fsync_parents()?;
    for name in directory.list()? {
        if name != FileName::Restart(start) && !matches!(name, FileName::Salvage(_)) {
            directory.remove(name)?;
        }
    }
    *directory.start_offset_file.lock() = Offset(0);
    start_offset_file::store(directory, start)?;
    store_checkpoint(directory, &LogState::empty_at(start).encode())?;
    directory.remove(FileName::Restart(start))?;
    directory.fsync_dir()
}
