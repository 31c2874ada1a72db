//! Dropping the end of the log, or all of it. Both are durable when they return: were new batches
//! written over a cut that a crash then undid, recovery could join them to the old ones.

use millrace_cluster::Offset;
use millrace_wire::batch::Marker;

use crate::cursor::Cursor;
use crate::error::LogError;
use crate::folder::{Folder, Name};
use crate::log::Log;
use crate::producers::Producers;
use crate::segment::{Segment, Snapshot};
use crate::state::State;
use crate::sync::{Durable, SyncJob, store_checkpoint};

impl Log {
    /// Drops the batches that end after `to`, so the log may end before it. Below the start, this
    /// is [`Log::restart_at`]. It blocks on the disk, and leaves what remains synced.
    ///
    /// After an error that is not fatal, the log is as it was.
    pub fn truncate(&mut self, to: Offset) -> Result<(), LogError> {
        self.folder.check_writable()?;
        if to < self.state.start {
            return self.restart_at(to);
        } else if to >= self.state.end {
            return Ok(());
        }
        self.release_saved();
        let folder = &self.folder;
        let state = rewind(folder, &self.state, to)?;
        // The checkpoint goes first. Until the cut, recovery finds the dropped batches after it.
        folder.create(&folder.path(Name::Cutting))?;
        let checkpoint = SyncJob::checkpoint(folder, &state);
        checkpoint.execute()?;
        folder.invalidate_jobs();
        cut(folder, &state).map_err(|error| folder.fail(error))?;
        self.adopt(state);
        Ok(())
    }

    /// Empties the log, forgets its epochs and producers, and makes `start` its start and end. It
    /// blocks on the disk.
    ///
    /// After an error that is not fatal, the log is as it was.
    pub fn restart_at(&mut self, start: Offset) -> Result<(), LogError> {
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
        self.release_saved();
    }
}

/// The state as it was after the last batch that ends at or before `to`.
fn rewind(folder: &Folder, current: &State, to: Offset) -> Result<State, LogError> {
    let mut segments = current.segments[..=current.segment_after(to)].to_vec();
    let last = segments.last_mut().expect("the range is not empty");
    let (mut mark, count) = last.index.search(folder, last.id(), |mark| mark.end <= to);
    let mut index = last.index.first(count);
    let mut cursor = Cursor::new(folder, last, mark);
    while cursor.peek()?.is_some_and(|header| header.end_offset() <= to) {
        cursor.next_batch()?;
        index.record(mark, cursor.mark());
        mark = cursor.mark();
    }
    (last.tail, last.index) = (mark, index);
    if mark.position == 0 {
        last.first_append_at = None;
    }

    let mut epochs = current.epochs.clone();
    epochs.truncate(mark.end);
    let producers = if current.producers.any_after(mark.end) {
        replay_producers(folder, &segments, mark.end)?
    } else {
        current.producers.clone()
    };
    let aborted = current.aborted.iter().copied().filter(|it| it.marker < mark.end).collect();
    let (floor, passes) = (current.floor.min(mark.end), current.passes.below(mark.end));
    Ok(State {
        start: current.start,
        end: mark.end,
        segments,
        epochs,
        producers,
        floor,
        passes,
        aborted,
    })
}

fn replay_producers(
    folder: &Folder,
    segments: &[Segment],
    end: Offset,
) -> Result<Producers, LogError> {
    let (mut producers, from) = last_snapshot(folder, segments, end)?;
    for segment in segments.iter().filter(|segment| segment.end() > from) {
        let mut cursor = Cursor::seek(folder, segment, from)?;
        while cursor.peek()?.is_some_and(|header| header.end_offset() <= end)
            && let Some((header, batch)) = cursor.next_batch()?
        {
            producers.record(&header, None);
            if let Some(marker) = Marker::read(&header, batch) {
                producers.note_coordinator(marker.producer_id, marker.coordinator_epoch);
            }
        }
    }
    Ok(producers)
}

/// The latest intact record of the producers at or before `end`, and its offset.
fn last_snapshot(
    folder: &Folder,
    segments: &[Segment],
    end: Offset,
) -> Result<(Producers, Offset), LogError> {
    let checked = folder.durable.lock().checkpoint;
    let mut failure = None;
    for segment in segments.iter().rev() {
        // The file may be a later checkpoint, which failed at its last step.
        if checked.last_segment == Some(segment.base)
            && checked.end <= end
            && let Ok(checkpoint) = State::load(folder)
            && checkpoint.extent() == checked
        {
            return Ok((checkpoint.producers, checkpoint.end));
        }
        match load_snapshot(folder, segment) {
            Ok(producers) => return Ok((producers, segment.base)),
            Err(error @ LogError::Corrupt { .. }) => {
                tracing::warn!(%error, "looking for an earlier producer snapshot");
                failure = Some(error);
            }
            Err(error) => return Err(error),
        }
    }
    Err(failure.expect("there is a segment"))
}

fn load_snapshot(folder: &Folder, segment: &Segment) -> Result<Producers, LogError> {
    let path = folder.path(Name::Producers(segment.base));
    let producers = match &segment.snapshot {
        Snapshot::NoProducers => return Ok(Producers::default()),
        Snapshot::Unsaved(bytes) => Producers::from_snapshot(bytes),
        Snapshot::Saved => Producers::from_snapshot(&folder.load(&path)?),
    };
    producers.map_err(|error| LogError::corrupt(&path, error))
}

/// Durably removes every byte that is not part of `state`. [`Name::Cutting`] must exist, so that
/// recovery does this again if the process dies first.
pub(crate) fn cut(folder: &Folder, state: &State) -> Result<(), LogError> {
    let names = folder.list()?;
    for name in names.iter().rev().filter(|name| state.excludes(**name)) {
        folder.remove(*name)?;
    }
    if let Some(last) = state.segments.last() {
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
    for name in folder.list()?.into_iter().filter(|name| *name != Name::Restart(start)) {
        folder.remove(name)?;
    }
    store_checkpoint(folder, &State::empty_at(start).encode())?;
    folder.remove(Name::Restart(start))?;
    folder.sync_dir()
}
