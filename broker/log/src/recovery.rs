//! Opening a log. Recovery trusts the checkpoint, and reads only the batches after it. Without an
//! intact checkpoint, it reads the whole log.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use millrace_disk::Disk;
use millrace_ids::Offset;

use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::file_name::{FileName, SegmentId};
use crate::log::{Log, LogConfig, PurgedOffset};
use crate::producer_memory::ProducerStateMemory;
use crate::remote_history;
use crate::replay::read_snapshot;
use crate::scan::Scan;
use crate::start_offset_file;
use crate::state::{LogState, is_state_file_intact};
use crate::truncate::{finish_restart, truncate_files};

impl Log {
    /// Opens the log in `dir`, and blocks on the disk. A missing directory is an empty log, as in
    /// [`Log::empty`].
    ///
    /// A torn write after the checkpoint is truncated, together with everything after it. The
    /// batches after the checkpoint that remain count as unflushed. Corrupt batches and missing
    /// segments are isolated for repair: see [`Log::needs_repair`]. A corrupt checkpoint is rebuilt
    /// from the segments.
    ///
    /// If the segments are too corrupt for that, the result is [`LogError::Corrupt`]. After that
    /// error and after [`LogError::NewerFormat`], no file has been modified.
    pub fn open(disk: Arc<dyn Disk>, dir: PathBuf, config: LogConfig) -> Result<Log, LogError> {
        Log::open_with_memory(disk, dir, config, ProducerStateMemory::default())
    }

    /// Opens the log like [`Log::open`], and charges its producer state and aborted transactions to
    /// `memory`.
    pub fn open_with_memory(
        disk: Arc<dyn Disk>,
        dir: PathBuf,
        config: LogConfig,
        memory: ProducerStateMemory,
    ) -> Result<Log, LogError> {
        Log::empty_with_memory(disk, dir, config, memory).recover()
    }

    /// Fails with [`LogError::NewerFormat`] if a newer release has written this log. It modifies no
    /// file.
    pub fn check_format(disk: Arc<dyn Disk>, dir: PathBuf) -> Result<(), LogError> {
        let directory = LogDirectory::new(disk, dir, ProducerStateMemory::default());
        check_last_snapshot(&directory, &directory.list()?)?;
        is_state_file_intact(&directory, FileName::Checkpoint).map(drop)
    }

    fn recover(mut self) -> Result<Log, LogError> {
        let directory = self.directory.clone();
        let names = directory.list()?;
        check_last_snapshot(&directory, &names)?;
        let checkpoint = load_checkpoint(&directory, &names)?;
        self.has_salvage = names.iter().any(|name| matches!(name, FileName::Salvage(_)));
        if let Some(start) = names.iter().find_map(|name| match name {
            FileName::Restart(start) => Some(*start),
            _ => None,
        }) {
            finish_restart(&directory, start)?;
            self.adopt(LogState::empty_at(start));
            return Ok(self);
        }

        self.purged = PurgedOffset::load(&names);
        let log_start_offset = start_offset_file::load(&directory, &names);
        let is_rebuilding = match checkpoint {
            Some(state) => {
                self.adopt(state);
                self.drop_removed_segments(&names, log_start_offset);
                check_files(&directory, &self.state)?;
                false
            }
            None => has_had_checkpoint(&names),
        };
        if is_rebuilding {
            tracing::warn!(dir = ?directory.dir, "rebuilding the checkpoint from the segments");
            let local_start_offset = remote_history::load_local_start(&names);
            let start_offset = log_start_offset.max(local_start_offset.unwrap_or_default());
            self.state = initial_state(&directory, &names, start_offset)?;
            if local_start_offset.is_some() && log_start_offset < self.state.first_stored_offset {
                self.state.requested_log_start_offset = log_start_offset;
                self.state.has_remote_history = true;
            }
            directory.set_start(self.state.first_stored_offset);
            directory.request_checkpoint();
        }
        let scanned = Scan::new(&directory, &names, &mut self.state, is_rebuilding).run()?;
        if is_rebuilding && log_start_offset > self.state.first_stored_offset {
            self.advance_log_start_offset(log_start_offset);
        }

        self.replay_from = names.iter().find_map(|name| match name {
            FileName::Replay(from) => Some(*from),
            _ => None,
        });
        if let Some(from) = scanned.replay_from {
            self.require_replay(from)?;
        }
        let local_start_offset = self.state.summary().local_start_offset();
        if local_start_offset != remote_history::load_local_start(&names) {
            remote_history::store_local_start(&directory, local_start_offset)?;
        }
        let has_leftovers =
            names.iter().any(|name| *name == FileName::Truncating || self.state.is_leftover(*name));
        let lacks_last = self
            .state
            .segments
            .last()
            .is_some_and(|last| !names.contains(&FileName::Segment(last.id())));
        if is_rebuilding || scanned.intact_rest.is_some() {
            self.salvage_later_segments(&names)?;
        }
        if let Some(rest) = scanned.intact_rest {
            // A full volume must not keep the log from opening.
            if let Err(error) = self.salvage_rest(&names, rest) {
                tracing::warn!(%error, "cannot keep the intact batches that follow a corrupt range");
            }
        }
        if scanned.is_torn || has_leftovers || lacks_last {
            directory.create(&directory.path(FileName::Truncating))?;
            // The previous process may have died before it made the checkpoint's rename durable.
            directory.fsync_dir()?;
            truncate_files(&directory, &self.state)?;
        }
        // Release 0.1 does not keep this file up to date. If this fails, the next checkpoint tries
        // again.
        _ = start_offset_file::store(&directory, self.log_start_offset());
        self.check_invariants();
        Ok(self)
    }

    /// Drops the last missing segment whose records are all deleted, and the segments before it.
    /// None of them needs repair.
    fn drop_removed_segments(&mut self, names: &BTreeSet<FileName>, log_start_offset: Offset) {
        let state = &mut self.state;
        let last_removed = state.segments.iter().rposition(|segment| {
            let is_missing = !names.contains(&FileName::Segment(segment.id()));
            is_missing && segment.size_bytes() > 0 && segment.end_offset() <= log_start_offset
        });
        if let Some(last_removed) = last_removed {
            state.has_remote_history = false;
            state.drop_segments(last_removed + 1, &self.directory);
        }
    }
}

/// Checks the format of the last producer snapshot. If a newer release has written any snapshot, it
/// has written the last one.
fn check_last_snapshot(
    directory: &LogDirectory,
    names: &BTreeSet<FileName>,
) -> Result<(), LogError> {
    match names.iter().rfind(|name| matches!(name, FileName::Producers(_))) {
        Some(&name) => is_state_file_intact(directory, name).map(drop),
        None => Ok(()),
    }
}

/// Returns `None` if the checkpoint is corrupt or missing.
fn load_checkpoint(
    directory: &LogDirectory,
    names: &BTreeSet<FileName>,
) -> Result<Option<LogState>, LogError> {
    if !names.contains(&FileName::Checkpoint) {
        return Ok(None);
    }
    match LogState::load(directory) {
        Ok(state) => Ok(Some(state)),
        Err(error @ LogError::Corrupt { .. }) => {
            tracing::debug!(%error, "the checkpoint cannot be used");
            Ok(None)
        }
        Err(error) => Err(error),
    }
}

/// Whether the files show that the log once had a checkpoint. A new log has none yet, and needs
/// none.
fn has_had_checkpoint(names: &BTreeSet<FileName>) -> bool {
    let starts_at_zero = names.contains(&FileName::Segment(SegmentId::first(Offset(0))));
    names.iter().any(|name| match name {
        FileName::Checkpoint | FileName::LogStartOffset(_) | FileName::LocalStart(_) => true,
        FileName::Segment(id) => id.version > 0 || !starts_at_zero,
        _ => false,
    })
}

/// Returns the log's state before its first batch, as far as the file names and the first producer
/// snapshot show it.
fn initial_state(
    directory: &LogDirectory,
    names: &BTreeSet<FileName>,
    log_start_offset: Offset,
) -> Result<LogState, LogError> {
    let segments = names.iter().filter_map(|name| match name {
        FileName::Segment(id) => Some(*id),
        _ => None,
    });
    let base_offsets = segments.clone().map(|id| id.base_offset);
    // Of the segments that start below the log start offset, only the last can extend above it.
    let start = base_offsets
        .clone()
        .filter(|base_offset| *base_offset <= log_start_offset)
        .max()
        .or(base_offsets.min());
    let names_start =
        |name: &FileName| matches!(name, FileName::LogStartOffset(_) | FileName::LocalStart(_));
    if start.is_none() && !names.iter().any(names_start) {
        let problem = "the checkpoint is lost, and no other file says where the log ends";
        return Err(LogError::corrupt(&directory.path(FileName::Checkpoint), problem));
    }
    let mut state = LogState::empty_at(start.unwrap_or(log_start_offset));
    state.producers = read_snapshot(directory, state.first_stored_offset)?.unwrap_or_default();
    state.attach(&directory.memory);
    state.history.highest_version = segments.map(|id| id.version).max().unwrap_or(0);
    Ok(state)
}

/// Schedules a repair for each segment or index that is shorter than the checkpoint says.
fn check_files(directory: &LogDirectory, state: &LogState) -> Result<(), LogError> {
    for segment in &state.segments {
        let found = directory.size_if_present(&directory.path(FileName::Segment(segment.id())))?;
        if found.unwrap_or(0) < segment.size_bytes() {
            directory.corruption.suspect(segment.id());
        }
        if segment.index.count() > 0 {
            let found = directory.size_bytes(&directory.path(FileName::Index(segment.id())));
            if found.unwrap_or(0) < segment.index.size_bytes() {
                directory.corrupt_indexes.lock().insert(segment.base_offset);
            }
        }
    }
    Ok(())
}
