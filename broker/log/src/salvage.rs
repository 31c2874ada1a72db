//! Keeping the segments of a failed log, which may hold the last sound copy of a record, until the
//! replica has copied its leader's log.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::BytesMut;
use millrace_disk::Disk;
use millrace_ids::Offset;

use crate::cursor::Cursor;
use crate::error::LogError;
use crate::folder::{Folder, Name, SegmentId};
use crate::isolation::SuspectFile;
use crate::log::{Log, LogConfig};
use crate::producers::ProducerStateMemory;
use crate::repair::{MAX_COPY_BYTES, RangeCopy, RepairRange};
use crate::segment::Mark;

const MAX_COPIES: u32 = 4;

/// The removal of salvaged segments, to be run outside the log's lock.
#[derive(Debug)]
#[must_use]
pub struct SalvageRemoval {
    folder: Arc<Folder>,
    below: Option<Offset>,
}

impl Log {
    /// Empties the failed log in `dir` and keeps its segments for [`Log::salvage_range`]. It blocks
    /// on the disk, and may be repeated after an error.
    ///
    /// A replica that fails over and over keeps only its first few segments of each name. The later
    /// ones are copies of its leader's.
    pub fn move_to_salvage(
        disk: Arc<dyn Disk>,
        dir: PathBuf,
        config: LogConfig,
        memory: ProducerStateMemory,
    ) -> Result<Log, LogError> {
        let mut log = Log::empty_within(disk, dir, config, memory);
        let folder = log.folder.clone();
        let names = folder.list()?;
        // A crash among these leaves a log whose last segments are missing, which is repaired.
        for name in names.iter().rev() {
            let Name::Segment(id) = *name else { continue };
            let versions = id.version..id.version.saturating_add(MAX_COPIES);
            let mut salvaged = versions.map(|version| Name::Salvage(SegmentId { version, ..id }));
            if let Some(unused) = salvaged.find(|salvage| !names.contains(salvage)) {
                let (from, to) = (folder.path(*name), folder.path(unused));
                folder.disk.rename(&from, &to).map_err(|e| LogError::write("rename", &from, e))?;
            }
        }
        log.truncate_fully_and_start_at(Offset(0))?;
        log.has_salvage = folder.list()?.iter().any(|name| matches!(name, Name::Salvage(_)));
        Ok(log)
    }

    /// Whether the folder still holds segments of a log that has failed.
    pub fn has_salvage(&self) -> bool {
        self.has_salvage
    }

    /// Plans to remove the salvaged segments that end at or before `below`, or all of them.
    pub fn plan_salvage_removal(&self, below: Option<Offset>) -> SalvageRemoval {
        SalvageRemoval { folder: self.folder.clone(), below }
    }

    pub fn finish_salvage_removal(&mut self, is_any_left: bool) {
        self.has_salvage = is_any_left;
    }

    /// Looks for a range in the segments that were set aside and, if the log `has_failed`, in its
    /// own. It believes no checkpoint, and blocks on the disk.
    pub fn salvage_range(
        disk: Arc<dyn Disk>,
        dir: PathBuf,
        has_failed: bool,
        wanted: RepairRange,
    ) -> Result<RangeCopy, LogError> {
        let folder = Folder::new(disk, dir, ProducerStateMemory::default());
        let names = folder.list()?;
        let mut files: Vec<_> = (names.into_iter())
            .filter_map(|name| match name {
                Name::Salvage(id) => Some((id, name)),
                Name::Segment(id) if has_failed => Some((id, name)),
                _ => None,
            })
            .collect();
        files.sort();
        let (begun, later) =
            files.split_at(files.partition_point(|(id, _)| id.base <= wanted.start));
        let mut missing_end = later.first().map_or(wanted.end, |(id, _)| id.base.min(wanted.end));
        // The last few, since an unfinished compaction or a second failure leaves files that overlap.
        for &(id, name) in begun.iter().rev().take(MAX_COPIES as usize + 1) {
            match read_range(&folder, id, name, wanted)? {
                RangeCopy::Missing { end } => missing_end = missing_end.min(end),
                copy => return Ok(copy),
            }
        }
        Ok(RangeCopy::Missing { end: missing_end })
    }
}

impl SalvageRemoval {
    /// Blocks on the disk. Returns whether any salvaged segment is left.
    pub fn run(self) -> Result<bool, LogError> {
        let names = self.folder.list()?;
        let salvaged = names.iter().filter_map(|name| match name {
            Name::Salvage(id) => Some(*id),
            _ => None,
        });
        let salvaged: Vec<_> = salvaged.collect();
        for id in &salvaged {
            // A segment ends where the next begins.
            let end = salvaged.iter().map(|other| other.base).find(|&base| base > id.base);
            if self.below.is_some_and(|below| end.is_none_or(|end| end > below)) {
                return Ok(true);
            }
            self.folder.remove(Name::Salvage(*id))?;
        }
        Ok(false)
    }
}

fn read_range(
    folder: &Folder,
    id: SegmentId,
    name: Name,
    wanted: RepairRange,
) -> Result<RangeCopy, LogError> {
    let path = folder.path(name);
    let file = SuspectFile::whole(folder, &path)?;
    let cursor_at = |mark| Cursor::over_file(folder, path.clone(), mark, file.size_bytes());
    let mut cursor = cursor_at(Mark::start(id.base));
    let (mut batches, mut end, mut last_epoch) = (BytesMut::new(), wanted.start, None);
    while batches.len() < MAX_COPY_BYTES {
        match cursor.next_batch_after(last_epoch.filter(|_| id.version == 0)) {
            Ok(Some((header, _))) if header.end_offset() <= wanted.start => {
                last_epoch = Some(header.leader_epoch);
            }
            Ok(Some((header, batch))) if wanted.holds(&header) => {
                batches.extend_from_slice(batch);
                (end, last_epoch) = (header.end_offset(), Some(header.leader_epoch));
            }
            Ok(_) => break,
            Err(LogError::CorruptRange { .. }) if !batches.is_empty() => break,
            Err(LogError::CorruptRange { .. }) => {
                let Some(next) = file.next_batch(cursor.mark(), |_| true)? else { break };
                if next.header.base_offset > wanted.start {
                    return Ok(RangeCopy::Missing { end: next.header.base_offset.min(wanted.end) });
                }
                (cursor, last_epoch) = (cursor_at(next.mark_after(cursor.mark())), None);
            }
            Err(error) => return Err(error),
        }
    }
    if batches.is_empty() {
        return Ok(RangeCopy::Missing { end: wanted.end });
    }
    Ok(RangeCopy::Intact { batches: batches.freeze(), end })
}
