//! Finding a range of offsets in salvaged segments, which have no index.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::BytesMut;
use millrace_disk::Disk;
use millrace_ids::{LeaderEpoch, Offset};
use parking_lot::Mutex;

use crate::boundary::BatchBoundary;
use crate::cursor::BatchCursor;
use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::file_name::{FileName, SegmentId};
use crate::isolation::SuspectFile;
use crate::producer_memory::ProducerStateMemory;
use crate::repair::{MAX_COPY_BYTES, RangeCopy, RepairRange};
use crate::salvage::MAX_COPIES;

/// This exceeds the number of repairs that read from one broker at the same time.
const MAX_BOOKMARKS: usize = 64;

/// Searches the salvaged segments of any log.
///
/// A repair copies a segment in many pieces. The search remembers where recent pieces ended, so
/// that it need not scan the file from its start for each one.
#[derive(Debug, Default)]
pub struct SalvageSearch {
    /// The oldest bookmark comes first.
    bookmarks: Mutex<VecDeque<Bookmark>>,
}

/// The last batch of a piece that was copied.
#[derive(Debug)]
struct Bookmark {
    path: PathBuf,
    /// The batch starts at this boundary.
    boundary: BatchBoundary,
    /// The batch was verified against this leader epoch of the batch before it.
    previous_epoch: Option<LeaderEpoch>,
    /// The batch ends at this offset, where the next piece starts.
    end_offset: Offset,
}

impl SalvageSearch {
    /// Looks for a range in the salvaged segments. If the log `has_failed`, it also looks in the
    /// log's own segments. It uses no checkpoint, and blocks on the disk.
    pub fn find(
        &self,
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
            match self.read_range(&directory, id, name, wanted)? {
                RangeCopy::Missing { end } => missing_end = missing_end.min(end),
                copy => return Ok(copy),
            }
        }
        Ok(RangeCopy::Missing { end: missing_end })
    }

    fn read_range(
        &self,
        directory: &LogDirectory,
        id: SegmentId,
        name: FileName,
        wanted: RepairRange,
    ) -> Result<RangeCopy, LogError> {
        let path = directory.path(name);
        let file = SuspectFile::whole(directory, &path, id)?;
        let cursor_at =
            |boundary| BatchCursor::over_file(directory, path.clone(), boundary, file.size_bytes());
        let mut cursor = cursor_at(BatchBoundary::start(id.base_offset));
        let mut batches = BytesMut::new();
        let mut end = wanted.start;
        let mut last_epoch = None;
        if let Some(bookmark) = self.take_bookmark(&path, wanted.start) {
            // Another file may have taken the name, so the bookmarked batch must still be there.
            let mut resumed = cursor_at(bookmark.boundary);
            if let Ok(Some((header, _))) = resumed.next_batch_after(bookmark.previous_epoch)
                && header.end_offset() == wanted.start
            {
                last_epoch = Some(header.leader_epoch);
                cursor = resumed;
            }
        }
        let mut last_copied = None;
        while batches.len() < MAX_COPY_BYTES {
            let boundary = cursor.boundary();
            let previous_epoch = last_epoch.filter(|_| id.version == 0);
            match cursor.next_batch_after(previous_epoch) {
                Ok(Some((header, _))) if header.end_offset() <= wanted.start => {
                    last_epoch = Some(header.leader_epoch);
                }
                Ok(Some((header, batch))) if wanted.holds(&header) => {
                    batches.extend_from_slice(batch);
                    end = header.end_offset();
                    last_copied = Some((boundary, previous_epoch));
                    last_epoch = Some(header.leader_epoch);
                }
                Ok(_) => break,
                Err(LogError::CorruptRange { .. }) if !batches.is_empty() => break,
                Err(LogError::CorruptRange { .. }) => {
                    let Some(next) = file.next_batch(cursor.boundary(), |_| true)? else { break };
                    if next.header.base_offset > wanted.start {
                        return Ok(RangeCopy::Missing {
                            end: next.header.base_offset.min(wanted.end),
                        });
                    }
                    cursor = cursor_at(next.start_boundary(cursor.boundary()));
                    last_epoch = None;
                }
                Err(error) => return Err(error),
            }
        }
        let Some((boundary, previous_epoch)) = last_copied else {
            return Ok(RangeCopy::Missing { end: wanted.end });
        };
        self.add_bookmark(Bookmark { path, boundary, previous_epoch, end_offset: end });
        Ok(RangeCopy::Intact { batches: batches.freeze(), end })
    }

    fn take_bookmark(&self, path: &Path, offset: Offset) -> Option<Bookmark> {
        let mut bookmarks = self.bookmarks.lock();
        let index = bookmarks
            .iter()
            .position(|bookmark| bookmark.end_offset == offset && bookmark.path == path)?;
        bookmarks.remove(index)
    }

    fn add_bookmark(&self, bookmark: Bookmark) {
        let mut bookmarks = self.bookmarks.lock();
        if bookmarks.len() == MAX_BOOKMARKS {
            bookmarks.pop_front();
        }
        bookmarks.push_back(bookmark);
    }
}
