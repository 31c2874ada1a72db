//! Keeping the segments of a failed or outdated log until the replica has copied its leader's log.
//! They may hold the last intact copy of a record.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use millrace_disk::Disk;
use millrace_ids::Offset;

use crate::boundary::BatchBoundary;
use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::file_name::{FileName, SegmentId};
use crate::log::{Log, LogConfig};
use crate::producer_memory::ProducerStateMemory;
use crate::repair::MAX_COPY_BYTES;

/// At most this many salvaged files are kept for one segment name.
pub(crate) const MAX_COPIES: u32 = 4;

/// The removal of salvaged segments, which the caller runs outside the log's lock.
#[derive(Debug)]
#[must_use]
pub struct SalvageRemoval {
    directory: Arc<LogDirectory>,
    /// Only the segments that end at or before this offset are removed. `None` removes all of them.
    below: Option<Offset>,
}

impl Log {
    /// Empties the failed log in `dir`, and keeps its segments for [`crate::SalvageSearch`]. It
    /// blocks on the disk, and may be retried after an error.
    ///
    /// A replica that fails repeatedly keeps only the first few segments of each name. The later
    /// ones are copies of its leader's segments.
    pub fn move_to_salvage(
        disk: Arc<dyn Disk>,
        dir: PathBuf,
        config: LogConfig,
        memory: ProducerStateMemory,
    ) -> Result<Log, LogError> {
        let mut log = Log::empty_with_memory(disk, dir, config, memory);
        rename_segments(&log.directory)?;
        log.truncate_fully_and_start_at(Offset(0))?;
        log.has_salvage = has_salvage(&log.directory)?;
        Ok(log)
    }

    /// Does what [`Log::truncate_fully_and_start_at`] does, but keeps the segments for
    /// [`crate::SalvageSearch`]. After an error the log must be opened again.
    pub fn salvage_and_start_at(&mut self, start: Offset) -> Result<(), LogError> {
        let directory = self.directory.clone();
        directory.check_writable()?;
        directory.invalidate_jobs();
        let fail = |error| directory.fail(error);
        rename_segments(&directory).map_err(fail)?;
        self.truncate_fully_and_start_at(start).map_err(fail)?;
        self.has_salvage = has_salvage(&directory).map_err(fail)?;
        Ok(())
    }

    /// Salvages the segments among `names` that start after the log's end.
    pub(crate) fn salvage_later_segments(
        &mut self,
        names: &BTreeSet<FileName>,
    ) -> Result<(), LogError> {
        for &name in names.iter().rev() {
            if let FileName::Segment(id) = name
                && id.base_offset > self.state.end_offset
            {
                rename_segment(&self.directory, names, id)?;
                self.has_salvage = true;
            }
        }
        Ok(())
    }

    /// Salvages the last segment's file from `rest` on, which recovery is about to truncate.
    pub(crate) fn salvage_rest(
        &mut self,
        names: &BTreeSet<FileName>,
        rest: BatchBoundary,
    ) -> Result<(), LogError> {
        let last = self.state.segments.last().expect("the rest is in a segment").id();
        let id = SegmentId { base_offset: rest.end_offset, ..last };
        let Some(copy) = unused_name(names, id) else { return Ok(()) };
        copy_tail(&self.directory, FileName::Segment(last), rest.position, copy)
            .inspect_err(|_| _ = self.directory.remove(copy))?;
        self.has_salvage = true;
        Ok(())
    }

    /// Whether the directory still holds segments of a failed log.
    pub fn has_salvage(&self) -> bool {
        self.has_salvage
    }

    /// Plans to remove the salvaged segments that end at or before `below`, or all of them.
    pub fn plan_salvage_removal(&self, below: Option<Offset>) -> SalvageRemoval {
        SalvageRemoval { directory: self.directory.clone(), below }
    }

    pub fn finish_salvage_removal(&mut self, is_any_left: bool) {
        self.has_salvage = is_any_left;
    }
}

impl SalvageRemoval {
    /// Runs the job, and blocks on the disk. Returns whether any salvaged segment is left.
    pub fn run(self) -> Result<bool, LogError> {
        let names = self.directory.list()?;
        let salvaged = names.iter().filter_map(|name| match name {
            FileName::Salvage(id) => Some(*id),
            _ => None,
        });
        let salvaged: Vec<_> = salvaged.collect();
        for id in &salvaged {
            // A segment ends where the next begins.
            let end = salvaged
                .iter()
                .map(|other| other.base_offset)
                .find(|&base_offset| base_offset > id.base_offset);
            if self.below.is_some_and(|below| end.is_none_or(|end| end > below)) {
                return Ok(true);
            }
            self.directory.remove(FileName::Salvage(*id))?;
        }
        Ok(false)
    }
}

fn rename_segments(directory: &LogDirectory) -> Result<(), LogError> {
    let names = directory.list()?;
    // The last segment is renamed first. A crash then leaves a log whose last segments are
    // missing, which a repair can restore.
    for name in names.iter().rev() {
        if let FileName::Segment(id) = *name {
            rename_segment(directory, &names, id)?;
        }
    }
    Ok(())
}

fn rename_segment(
    directory: &LogDirectory,
    names: &BTreeSet<FileName>,
    id: SegmentId,
) -> Result<(), LogError> {
    let Some(unused) = unused_name(names, id) else { return Ok(()) };
    let (from, to) = (directory.path(FileName::Segment(id)), directory.path(unused));
    directory.disk.rename(&from, &to).map_err(|error| LogError::write("rename", &from, error))
}

/// Copies a file from `start` on. A failure leaves the log writable.
fn copy_tail(
    directory: &LogDirectory,
    from: FileName,
    start: u64,
    to: FileName,
) -> Result<(), LogError> {
    let (from, to) = (directory.path(from), directory.path(to));
    let size_bytes = directory.size_bytes(&from)?;
    directory.create(&to)?;
    for position in (start..size_bytes).step_by(MAX_COPY_BYTES) {
        let count = (size_bytes - position).min(MAX_COPY_BYTES as u64) as usize;
        directory.write(&to, position - start, &directory.read(&from, position, count)?)?;
    }
    directory.disk.fsync(&to).map(drop).map_err(|error| LogError::write("fsync", &to, error))
}

fn unused_name(names: &BTreeSet<FileName>, id: SegmentId) -> Option<FileName> {
    let versions = id.version..id.version.saturating_add(MAX_COPIES);
    let mut salvaged = versions.map(|version| FileName::Salvage(SegmentId { version, ..id }));
    salvaged.find(|salvage| !names.contains(salvage))
}

fn has_salvage(directory: &LogDirectory) -> Result<bool, LogError> {
    Ok(directory.list()?.iter().any(|name| matches!(name, FileName::Salvage(_))))
}
