//! Opening a log: the checkpoint is believed, and only what follows it is read.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use millrace_cluster::Offset;
use millrace_wire::batch::Marker;

use crate::cursor::Cursor;
use crate::disk::Disk;
use crate::error::LogError;
use crate::folder::{Folder, Name, SegmentId};
use crate::log::{Log, LogConfig};
use crate::state::State;
use crate::truncate::{cut, finish_restart};

impl Log {
    /// Opens the log in `dir`, blocking on the disk. A missing folder is an empty log: see
    /// [`Log::empty`].
    ///
    /// After the checkpoint, the first batch that is not whole is cut off with all that follows, and
    /// what is kept counts as unsynced. A damaged checkpoint, or a segment that is missing or
    /// shorter than it says, is [`LogError::Corrupt`], and nothing is modified. Damage inside
    /// those segments is found when they are read.
    pub fn open(disk: Arc<dyn Disk>, dir: PathBuf, config: LogConfig) -> Result<Log, LogError> {
        let mut log = Log::empty(disk, dir, config);
        let folder = log.folder.clone();
        let names = folder.list()?;
        if let Some(start) = names.iter().find_map(|name| match name {
            Name::Restart(start) => Some(*start),
            _ => None,
        }) {
            finish_restart(&folder, start)?;
            log.adopt(State::empty_at(start));
            return Ok(log);
        }

        if names.contains(&Name::Checkpoint) {
            log.adopt(State::load(&folder)?);
            check_files(&folder, &log.state)?;
        } else if names.iter().filter_map(|name| name.segment()).min() > Some(Offset(0))
            || names.iter().any(|name| matches!(name, Name::Segment(id) if id.version > 0))
        {
            return Err(LogError::corrupt(&folder.path(Name::Checkpoint), "it is missing"));
        }
        let torn = scan_tail(&folder, &names, &mut log.state)?;
        if torn || names.iter().any(|name| *name == Name::Cutting || log.state.excludes(*name)) {
            folder.create(&folder.path(Name::Cutting))?;
            // The last process may have died before it synced the checkpoint's name.
            folder.sync_dir()?;
            cut(&folder, &log.state)?;
        }
        Ok(log)
    }
}

fn check_files(folder: &Folder, state: &State) -> Result<(), LogError> {
    for segment in &state.segments {
        let path = folder.path(Name::Segment(segment.id()));
        let (found, stated) = (folder.size_bytes(&path)?, segment.size_bytes());
        if found < stated {
            let problem = format_args!("it has {found} bytes, of {stated} that were synced");
            return Err(LogError::corrupt(&path, problem));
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

/// Adds the batches that follow the checkpoint. Returns whether bytes are left after them.
fn scan_tail(folder: &Folder, names: &BTreeSet<Name>, state: &mut State) -> Result<bool, LogError> {
    loop {
        let torn = scan_last_segment(folder, state)?;
        let last_is_empty = state.segments.last().is_some_and(|last| last.base == state.end);
        if last_is_empty || !names.contains(&Name::Segment(SegmentId::first(state.end))) {
            return Ok(torn);
        }
        state.start_segment();
    }
}

fn scan_last_segment(folder: &Folder, state: &mut State) -> Result<bool, LogError> {
    let Some(last) = state.segments.last() else { return Ok(false) };
    let size_bytes = folder.size_bytes(&folder.path(Name::Segment(last.id())))?;
    let mut cursor = Cursor::unchecked(folder, last.id(), last.tail, size_bytes);
    let damage = loop {
        match cursor.next_batch_after(Some(state.epochs.last().unwrap_or_default())) {
            Ok(None) => return Ok(false),
            Ok(Some((header, batch))) if Some(header.leader_epoch) >= state.epochs.last() => {
                state.record(&header, Marker::read(&header, batch), None);
            }
            Ok(Some(_)) => break cursor.damage("the epoch has fallen"),
            Err(damage @ LogError::Corrupt { .. }) => break damage,
            Err(error) => return Err(error),
        }
    };
    tracing::warn!(%damage, end = %state.end, "dropping a torn write after the checkpoint");
    Ok(true)
}
