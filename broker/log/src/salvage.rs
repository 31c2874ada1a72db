//! Keeping the segments of a failed or outdated log until the replica has copied its leader's log.
//! They may hold the last intact copy of a record.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::BytesMut;
use millrace_disk::Disk;
use millrace_ids::Offset;

use crate::boundary::BatchBoundary;
use crate::cursor::BatchCursor;
use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::file_name::{FileName, SegmentId};
use crate::isolation::SuspectFile;
use crate::log::{Log, LogConfig};
use crate::producer_memory::ProducerStateMemory;
use crate::repair::{MAX_COPY_BYTES, RangeCopy, RepairRange};

/// At most this many salvaged files are kept for one segment name.
const MAX_COPIES: u32 = 4;

/// The removal of salvaged segments, which the caller runs outside the log's lock.
#[derive(Debug)]
#[must_use]
pub struct SalvageRemoval {
    directory: Arc<LogDirectory>,
    /// Only the segments that end at or before this offset are removed. `None` removes all of them.
    below: Option<Offset>,
}

impl Log {
    /// Empties the failed log in `dir`, and keeps its segments for [`Log::salvage_range`]. It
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
    /// [`Log::salvage_range`]. After an error the log must be opened again.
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

    /// Looks for a range in the salvaged segments. If the log `has_failed`, it also looks in the
    /// log's own segments. It uses no checkpoint, and blocks on the disk.
    pub fn salvage_range(
        disk: Arc<dyn Disk>,
        dir: PathBuf,
        has_failed: bool,
        wanted: RepairRange,
    ) -> Result<RangeCopy, LogError> {
        let directory = LogDirectory::new(disk, dir, ProducerStateMemory::default());
        let names = directory.list()?;
        let mut files: Vec<_> = (names.into_iter())
            .filter_map(|name| match name {
                FileName::Salvage(id) => Some((id, name)),
                FileName::Segment(id) if has_failed => Some((id, name)),
                _ => None,
            })
            .collect();
        files.sort();
        let (begun, later) =
            files.split_at(files.partition_point(|(id, _)| id.base_offset <= wanted.start));
        let mut missing_end =
            later.first().map_or(wanted.end, |(id, _)| id.base_offset.min(wanted.end));
        // Try the last few files, because an unfinished compaction or a second failure leaves files
        // that overlap.
        for &(id, name) in begun.iter().rev().take(MAX_COPIES as usize + 1) {
            match read_range(&directory, id, name, wanted)? {
                RangeCopy::Missing { end } => missing_end = missing_end.min(end),
                copy => return Ok(copy),
            }
        }
        Ok(RangeCopy::Missing { end: missing_end })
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
        let FileName::Segment(id) = *name else { continue };
        let versions = id.version..id.version.saturating_add(MAX_COPIES);
        let mut salvaged = versions.map(|version| FileName::Salvage(SegmentId { version, ..id }));
        if let Some(unused) = salvaged.find(|salvage| !names.contains(salvage)) {
            let from = directory.path(*name);
            let to = directory.path(unused);
            directory
                .disk
                .rename(&from, &to)
                .map_err(|error| LogError::write("rename", &from, error))?;
        }
    }
    Ok(())
}

fn has_salvage(directory: &LogDirectory) -> Result<bool, LogError> {
    Ok(directory.list()?.iter().any(|name| matches!(name, FileName::Salvage(_))))
}

fn read_range(
    directory: &LogDirectory,
    id: SegmentId,
    name: FileName,
    wanted: RepairRange,
) -> Result<RangeCopy, LogError> {
    let path = directory.path(name);
    let file = SuspectFile::whole(directory, &path)?;
    let cursor_at =
        |boundary| BatchCursor::over_file(directory, path.clone(), boundary, file.size_bytes());
    let mut cursor = cursor_at(BatchBoundary::start(id.base_offset));
    let mut batches = BytesMut::new();
    let mut end = wanted.start;
    let mut last_epoch = None;
    while batches.len() < MAX_COPY_BYTES {
        match cursor.next_batch_after(last_epoch.filter(|_| id.version == 0)) {
            Ok(Some((header, _))) if header.end_offset() <= wanted.start => {
                last_epoch = Some(header.leader_epoch);
            }
            Ok(Some((header, batch))) if wanted.holds(&header) => {
                batches.extend_from_slice(batch);
                end = header.end_offset();
                last_epoch = Some(header.leader_epoch);
            }
            Ok(_) => break,
            Err(LogError::CorruptRange { .. }) if !batches.is_empty() => break,
            Err(LogError::CorruptRange { .. }) => {
                let Some(next) = file.next_batch(cursor.boundary(), |_| true)? else { break };
                if next.header.base_offset > wanted.start {
                    return Ok(RangeCopy::Missing { end: next.header.base_offset.min(wanted.end) });
                }
                cursor = cursor_at(next.start_boundary(cursor.boundary()));
                last_epoch = None;
            }
            Err(error) => return Err(error),
        }
    }
    if batches.is_empty() {
        return Ok(RangeCopy::Missing { end: wanted.end });
    }
    Ok(RangeCopy::Intact { batches: batches.freeze(), end })
}
