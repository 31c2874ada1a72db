//! Opening a log: the checkpoint is believed, and only what follows it is read. Without a sound
//! checkpoint, everything is read.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use millrace_disk::Disk;
use millrace_ids::Offset;

use crate::error::LogError;
use crate::floor_file;
use crate::folder::{Folder, Name, SegmentId};
use crate::log::{Log, LogConfig};
use crate::producers::ProducerStateMemory;
use crate::replay::read_snapshot;
use crate::scan::Scan;
use crate::state::{State, is_sound_state_file};
use crate::truncate::{cut, finish_restart};

impl Log {
    /// Opens the log in `dir`, blocking on the disk. A missing folder is an empty log: see
    /// [`Log::empty`].
    ///
    /// After the checkpoint, a torn write is cut off with all that follows, and what is kept counts
    /// as unsynced. Corrupt batches and missing segments are isolated: see [`Log::needs_repair`]. A
    /// corrupt checkpoint is rebuilt from the segments. If those are too corrupt for that, the
    /// result is [`LogError::Corrupt`], and nothing is modified. Nor is it after
    /// [`LogError::NewerFormat`].
    pub fn open(disk: Arc<dyn Disk>, dir: PathBuf, config: LogConfig) -> Result<Log, LogError> {
        Log::open_with_memory(disk, dir, config, ProducerStateMemory::default())
    }

    /// As [`Log::open`], but its producers and aborted transactions count against `memory`.
    pub fn open_with_memory(
        disk: Arc<dyn Disk>,
        dir: PathBuf,
        config: LogConfig,
        memory: ProducerStateMemory,
    ) -> Result<Log, LogError> {
        Log::empty_within(disk, dir, config, memory).recover()
    }

    /// Fails with [`LogError::NewerFormat`] if a later release has written this log. It only reads.
    pub fn check_format(disk: Arc<dyn Disk>, dir: PathBuf) -> Result<(), LogError> {
        let folder = Folder::new(disk, dir, ProducerStateMemory::default());
        check_last_snapshot(&folder, &folder.list()?)?;
        is_sound_state_file(&folder, Name::Checkpoint).map(drop)
    }

    fn recover(mut self) -> Result<Log, LogError> {
        let folder = self.folder.clone();
        let names = folder.list()?;
        check_last_snapshot(&folder, &names)?;
        let checkpoint = load_checkpoint(&folder, &names)?;
        self.has_salvage = names.iter().any(|name| matches!(name, Name::Salvage(_)));
        if let Some(start) = names.iter().find_map(|name| match name {
            Name::Restart(start) => Some(*start),
            _ => None,
        }) {
            finish_restart(&folder, start)?;
            self.adopt(State::empty_at(start));
            return Ok(self);
        }

        let floor = floor_file::load(&folder, &names);
        let is_rebuilding = match checkpoint {
            Some(state) => {
                self.adopt(state);
                self.drop_removed_segments(&names, floor);
                check_files(&folder, &self.state)?;
                false
            }
            None => has_had_checkpoint(&names),
        };
        if is_rebuilding {
            tracing::warn!(dir = ?folder.dir, "rebuilding the checkpoint from the segments");
            self.state = initial_state(&folder, &names, floor)?;
            folder.set_start(self.state.start);
            folder.request_checkpoint();
        }
        let scanned = Scan::new(&folder, &names, &mut self.state, is_rebuilding).run()?;
        if is_rebuilding && floor > self.state.start {
            self.advance_log_start_offset(floor);
        }

        self.replay_from = names.iter().find_map(|name| match name {
            Name::Replay(from) => Some(*from),
            _ => None,
        });
        if let Some(from) = scanned.replay_from {
            self.require_replay(from)?;
        }
        let has_leftovers =
            names.iter().any(|name| *name == Name::Cutting || self.state.excludes(*name));
        let lacks_last =
            self.state.segments.last().is_some_and(|it| !names.contains(&Name::Segment(it.id())));
        if scanned.is_torn || has_leftovers || lacks_last {
            folder.create(&folder.path(Name::Cutting))?;
            // The last process may have died before it synced the checkpoint's name.
            folder.sync_dir()?;
            cut(&folder, &self.state)?;
        }
        // Release 0.1 does not keep this file up to date. The next checkpoint tries again.
        _ = floor_file::store(&folder, self.log_start_offset());
        Ok(self)
    }

    /// A missing segment whose records are all deleted needs no repair, and nor do those before it.
    fn drop_removed_segments(&mut self, names: &BTreeSet<Name>, floor: Offset) {
        let state = &mut self.state;
        let last_removed = state.segments.iter().rposition(|segment| {
            let is_missing = !names.contains(&Name::Segment(segment.id()));
            is_missing && segment.size_bytes() > 0 && segment.end() <= floor
        });
        let Some(last_removed) = last_removed else { return };
        let start = state.segments[last_removed].end();
        state.segments.drain(..=last_removed);
        state.start = start;
        state.epochs.forget_below(start);
        state.aborted.forget_below(start);
        self.folder.set_start(start);
    }
}

/// A later release that has written any producer snapshot has written the last.
fn check_last_snapshot(folder: &Folder, names: &BTreeSet<Name>) -> Result<(), LogError> {
    match names.iter().rfind(|name| matches!(name, Name::Producers(_))) {
        Some(&name) => is_sound_state_file(folder, name).map(drop),
        None => Ok(()),
    }
}

/// `None` if the checkpoint is corrupt or missing.
fn load_checkpoint(folder: &Folder, names: &BTreeSet<Name>) -> Result<Option<State>, LogError> {
    if !names.contains(&Name::Checkpoint) {
        return Ok(None);
    }
    match State::load(folder) {
        Ok(state) => Ok(Some(state)),
        Err(error @ LogError::Corrupt { .. }) => {
            tracing::debug!(%error, "the checkpoint cannot be used");
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// A young log has no checkpoint yet, and needs none.
fn has_had_checkpoint(names: &BTreeSet<Name>) -> bool {
    let starts_at_zero = names.contains(&Name::Segment(SegmentId::first(Offset(0))));
    names.iter().any(|name| match name {
        Name::Checkpoint | Name::Floor(_) => true,
        Name::Segment(id) => id.version > 0 || !starts_at_zero,
        _ => false,
    })
}

/// What the files' names and the first producer snapshot tell of the log before its first batch.
fn initial_state(
    folder: &Folder,
    names: &BTreeSet<Name>,
    floor: Offset,
) -> Result<State, LogError> {
    let segments = names.iter().filter_map(|name| match name {
        Name::Segment(id) => Some(*id),
        _ => None,
    });
    let bases = segments.clone().map(|id| id.base);
    // Of the segments that start below the floor, only the last can reach above it.
    let start = bases.clone().filter(|base| *base <= floor).max().or(bases.min());
    if start.is_none() && !names.iter().any(|name| matches!(name, Name::Floor(_))) {
        let problem = "it is corrupt, and no other file says where the log ends";
        return Err(LogError::corrupt(&folder.path(Name::Checkpoint), problem));
    }
    let mut state = State::empty_at(start.unwrap_or(floor));
    state.producers = read_snapshot(folder, state.start)?.unwrap_or_default();
    state.attach(&folder.memory);
    state.passes.rewrites = segments.map(|id| id.version).max().unwrap_or(0);
    Ok(state)
}

fn check_files(folder: &Folder, state: &State) -> Result<(), LogError> {
    for segment in &state.segments {
        let found = folder.size_if_present(&folder.path(Name::Segment(segment.id())))?;
        if found.unwrap_or(0) < segment.size_bytes() {
            folder.corruption.suspect(segment.id());
        }
        if segment.index.count() > 0 {
            let found = folder.size_bytes(&folder.path(Name::Index(segment.id())));
            if found.unwrap_or(0) < segment.index.size_bytes() {
                folder.damaged_indexes.lock().insert(segment.base);
            }
        }
    }
    Ok(())
}
