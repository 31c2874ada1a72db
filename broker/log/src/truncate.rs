//! Dropping the end of the log, or all of it. Both are durable when they return: were new batches
//! written over a cut that a crash then undid, recovery could join them to the old ones.

use millrace_ids::Offset;

use crate::cursor::Cursor;
use crate::error::LogError;
use crate::floor_file;
use crate::folder::{Folder, Name};
use crate::log::Log;
use crate::replay::replay_past_corruption;
use crate::state::State;
use crate::sync::{Durable, FlushJob, store_checkpoint};

impl Log {
    /// Drops the batches that end after `to`, so the log may end before it. Below the start, this
    /// is [`Log::truncate_fully_and_start_at`]. It blocks on the disk, and leaves what remains synced.
    ///
    /// After an error that is not fatal, the log is as it was. One of those is corruption that
    /// [`Log::plan_repair`] has yet to isolate.
    pub fn truncate(&mut self, to: Offset) -> Result<(), LogError> {
        self.folder.check_writable()?;
        if to < self.state.start {
            return self.truncate_fully_and_start_at(to);
        } else if to >= self.state.end {
            return Ok(());
        }
        self.release_saved();
        let folder = &self.folder.clone();
        if folder.durable.lock().is_checkpoint_requested() {
            // The producers must not come from an outdated checkpoint or snapshot.
            FlushJob::checkpoint(folder, &self.state).execute()?;
        }
        let corrupt = self.corrupt_ranges().into_iter().find(|range| range.contains(&to));
        let to = corrupt.map_or(to, |range| range.start);
        let (state, replay_from) = rewind(folder, &self.state, to)?;
        if let Some(from) = replay_from {
            self.require_replay(from)?;
        }
        // The checkpoint goes first. Until the cut, recovery finds the dropped batches after it.
        folder.create(&folder.path(Name::Cutting))?;
        let checkpoint = FlushJob::checkpoint(folder, &state);
        checkpoint.execute()?;
        folder.invalidate_jobs();
        cut(folder, &state).map_err(|error| folder.fail(error))?;
        folder.corruption.truncate(state.end);
        self.adopt(state);
        Ok(())
    }

    /// Empties the log, forgets its epochs and producers, and makes `start` its start and end. It
    /// blocks on the disk.
    ///
    /// After an error that is not fatal, the log is as it was.
    pub fn truncate_fully_and_start_at(&mut self, start: Offset) -> Result<(), LogError> {
        let folder = &self.folder;
        folder.check_writable()?;
        if start < Offset(0) {
            return Err(LogError::BadBatches(format!("a log cannot start at offset {start}")));
        }
        let state = State::empty_at(start);
        if start == Offset(0) && folder.list()?.is_empty() {
            return Ok(());
        }
        folder.create_dir()?;
        folder.create(&folder.path(Name::Restart(start)))?;
        folder.invalidate_jobs();
        finish_restart(folder, start).map_err(|error| folder.fail(error))?;
        folder.corruption.truncate(Offset(0));
        self.replay_from = None;
        self.adopt(state);
        Ok(())
    }

    /// Takes a state that the checkpoint holds, and the files match.
    pub(crate) fn adopt(&mut self, state: State) {
        *self.folder.durable.lock() = Durable::at(state.extent());
        self.folder.replaced.lock().clear();
        self.folder.set_start(state.start);
        self.synced = state.end;
        self.appending_to = None;
        self.state = state;
        self.state.attach(&self.folder.memory);
        self.release_saved();
    }
}

/// The state as it was after the last batch that ends at or before `to`, and the offset from
/// which it lacks what corrupt batches said.
fn rewind(
    folder: &Folder,
    current: &State,
    to: Offset,
) -> Result<(State, Option<Offset>), LogError> {
    let mut segments = current.segments[..=current.segment_after(to)].to_vec();
    let last = segments.last_mut().expect("the range is not empty");
    let (mut mark, count) = last.index.search(folder, last.id(), |mark| mark.end <= to);
    let mut index = last.index.first(count);
    let mut cursor = Cursor::new(folder, last, mark);
    let mut first_skipped = None;
    while mark.end < to {
        cursor.skip_corrupt_ranges();
        if cursor.mark() != mark {
            first_skipped.get_or_insert(mark.end);
        } else if cursor.next_batch()?.is_none_or(|(header, _)| header.end_offset() > to) {
            break;
        }
        index.record(mark, cursor.mark());
        mark = cursor.mark();
    }
    (last.tail, last.index) = (mark, index);
    if mark.position == 0 {
        last.first_append_at = None;
    }

    let mut epochs = current.epochs.clone();
    epochs.truncate(mark.end);
    let (producers, replay_from) = if current.producers.any_after(mark.end) {
        replay_past_corruption(folder, &segments, mark.end)?
    } else {
        (current.producers.clone(), None)
    };
    let mut aborted = current.aborted.clone();
    aborted.truncate(mark.end);
    let (floor, passes) = (current.floor.min(mark.end), current.passes.below(mark.end));
    let state = State {
        start: current.start,
        end: mark.end,
        segments,
        epochs,
        producers,
        floor,
        passes,
        aborted,
    };
    Ok((state, replay_from.into_iter().chain(first_skipped).min()))
}

/// Durably removes every byte that is not part of `state`. [`Name::Cutting`] must exist, so that
/// recovery does this again if the process dies first.
pub(crate) fn cut(folder: &Folder, state: &State) -> Result<(), LogError> {
    let names = folder.list()?;
    for name in names.iter().rev().filter(|name| state.excludes(**name)) {
        folder.remove(*name)?;
    }
    if let Some(last) = state.segments.last() {
        if !names.contains(&Name::Segment(last.id())) {
            // Appends go on after the range that is missing.
            folder.create(&folder.path(Name::Segment(last.id())))?;
        }
        let sizes = [
            (Name::Segment(last.id()), last.size_bytes()),
            (Name::Index(last.id()), last.index.size_bytes()),
        ];
        for (name, size_bytes) in sizes.into_iter().filter(|(name, _)| names.contains(name)) {
            let path = folder.path(name);
            folder.resize(&path, size_bytes)?;
            folder.sync(&path)?;
        }
    }
    folder.sync_dir()?;
    folder.remove(Name::Cutting)
}

/// Carries out a [`Name::Restart`], which stays until no old file can come back.
pub(crate) fn finish_restart(folder: &Folder, start: Offset) -> Result<(), LogError> {
    folder.sync_dir()?;
    folder.sync_parents()?;
    for name in folder.list()? {
        if name != Name::Restart(start) && !matches!(name, Name::Salvage(_)) {
            folder.remove(name)?;
        }
    }
    *folder.floor_file.lock() = Offset(0);
    floor_file::store(folder, start)?;
    store_checkpoint(folder, &State::empty_at(start).encode())?;
    folder.remove(Name::Restart(start))?;
    folder.sync_dir()
}
