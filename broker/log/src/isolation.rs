//! Finding where corrupt bytes end, and where a segment's sound batches go on.

use std::path::{Path, PathBuf};

use millrace_ids::Offset;
use millrace_kafka_wire::batch::{BatchHeader, HEADER_BYTES, verify_crc};

use crate::corruption::CorruptRange;
use crate::cursor::Cursor;
use crate::epochs::Epochs;
use crate::error::LogError;
use crate::folder::{Folder, Name, SegmentId};
use crate::read::check_epoch;
use crate::segment::{Mark, Segment};
use crate::turns::toggle_mask;

const WINDOW_BYTES: u64 = 256 << 10;
/// The unit in which a device fails to read.
const BLOCK_BYTES: u64 = 4096;
/// No batch is larger, so a length above this is corrupt.
pub(crate) const MAX_BATCH_BYTES: u64 = 128 << 20;

/// A segment's file, of which any part may be corrupt, unreadable or missing.
#[derive(Debug)]
pub(crate) struct SuspectFile<'a> {
    folder: &'a Folder,
    path: PathBuf,
    /// How much of the file both exists and belongs to the segment.
    size_bytes: u64,
    /// Whether a batch may start after the end of the one before.
    may_have_gaps: bool,
}

/// The first sound batch after some corrupt bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NextBatch {
    pub(crate) position: u64,
    pub(crate) header: BatchHeader,
    /// If its checksum is not masked, it continues the offsets and the epoch of the batch before.
    pub(crate) is_masked: bool,
    /// The header of the corrupt bytes, if it shows that they are exactly one batch.
    pub(crate) corrupt_header: Option<BatchHeader>,
}

impl NextBatch {
    pub(crate) fn may_follow(&self, header: &BatchHeader) -> bool {
        let (base, epoch) = (self.header.base_offset, self.header.leader_epoch);
        match self.is_masked {
            true => header.end_offset() <= base && header.leader_epoch <= epoch,
            false => header.end_offset() == base && header.leader_epoch == epoch,
        }
    }

    pub(crate) fn mark_after(&self, from: Mark) -> Mark {
        Mark { position: self.position, end: self.header.base_offset, ..from }
    }
}

impl<'a> SuspectFile<'a> {
    /// Over all that the file holds.
    pub(crate) fn whole(folder: &'a Folder, path: &Path) -> Result<SuspectFile<'a>, LogError> {
        let size_bytes = folder.size_if_present(path)?.unwrap_or(0);
        Ok(SuspectFile { folder, path: path.to_owned(), size_bytes, may_have_gaps: true })
    }

    pub(crate) fn of(folder: &'a Folder, segment: &Segment) -> Result<SuspectFile<'a>, LogError> {
        let file = SuspectFile::whole(folder, &folder.path(Name::Segment(segment.id())))?;
        let size_bytes = file.size_bytes.min(segment.size_bytes());
        Ok(SuspectFile { size_bytes, may_have_gaps: segment.has_gaps, ..file })
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// Finds the first batch after the corrupt one at `from` that is sound and that `belongs`.
    pub(crate) fn next_batch(
        &self,
        from: Mark,
        belongs: impl Fn(&BatchHeader) -> bool,
    ) -> Result<Option<NextBatch>, LogError> {
        let belongs = |header: &BatchHeader| header.base_offset > from.end && belongs(header);
        // A record may hold bytes that look like batches, so the stated length is tried first. It
        // is believed if the stated offsets lead to the same batch.
        if let Some(corrupt) = self.header_at(from.position)? {
            let position = from.position + corrupt.size_bytes as u64;
            if let Some(header) = self.header_at(position)?
                && header.base_offset == corrupt.end_offset()
                && belongs(&header)
                && let Some(is_masked) = self.verify(position, &header)?
            {
                return Ok(Some(NextBatch {
                    position,
                    header,
                    is_masked,
                    corrupt_header: Some(corrupt),
                }));
            }
        }
        let first = from.position + HEADER_BYTES as u64;
        for window_start in (first..self.size_bytes).step_by(WINDOW_BYTES as usize) {
            let window =
                self.read_or_zeros(window_start, WINDOW_BYTES + HEADER_BYTES as u64 - 1)?;
            for (position, bytes) in (window_start..).zip(window.windows(HEADER_BYTES)) {
                if let Ok(header) = BatchHeader::parse(bytes)
                    && belongs(&header)
                    && self.has_successor(position, &header)?
                    && let Some(is_masked) = self.verify(position, &header)?
                {
                    return Ok(Some(NextBatch {
                        position,
                        header,
                        is_masked,
                        corrupt_header: None,
                    }));
                }
            }
        }
        Ok(None)
    }

    /// Whether these bytes hold what a write leaves that did not reach the device: zeros.
    pub(crate) fn looks_unwritten(&self, from: u64, to: u64) -> Result<bool, LogError> {
        // A header has no such run, and a record seldom ends in two zeros.
        const ZERO_RUN_BYTES: usize = 12;
        let mut run_bytes = 0;
        for start in (from..to).step_by(WINDOW_BYTES as usize) {
            let size_bytes = WINDOW_BYTES.min(to - start) as usize;
            let Some(bytes) = self.read(start, size_bytes)? else { return Ok(false) };
            for byte in bytes {
                run_bytes = if byte == 0 { run_bytes + 1 } else { 0 };
                if run_bytes >= ZERO_RUN_BYTES {
                    return Ok(true);
                }
            }
        }
        Ok(run_bytes >= 2)
    }

    /// `None` if any of the bytes is missing or unreadable.
    pub(crate) fn read(&self, at: u64, size_bytes: usize) -> Result<Option<Vec<u8>>, LogError> {
        if size_bytes as u64 > MAX_BATCH_BYTES.min(self.size_bytes.saturating_sub(at)) {
            return Ok(None);
        }
        match self.folder.read(&self.path, at, size_bytes) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(LogError::Corrupt { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn header_at(&self, position: u64) -> Result<Option<BatchHeader>, LogError> {
        Ok(self.read(position, HEADER_BYTES)?.and_then(|bytes| BatchHeader::parse(&bytes).ok()))
    }

    /// A batch inside a record is followed by the rest of that record, and not by another batch.
    fn has_successor(&self, position: u64, header: &BatchHeader) -> Result<bool, LogError> {
        let Some(bytes) = self.read(position + header.size_bytes as u64, HEADER_BYTES)? else {
            return Ok(true);
        };
        Ok(match BatchHeader::parse(&bytes) {
            Ok(next) if self.may_have_gaps => next.base_offset >= header.end_offset(),
            Ok(next) => next.base_offset == header.end_offset(),
            Err(_) => bytes.iter().all(|&byte| byte == 0),
        })
    }

    /// Returns whether the batch's checksum is masked, or `None` if it is wrong.
    fn verify(&self, position: u64, header: &BatchHeader) -> Result<Option<bool>, LogError> {
        let Some(mut batch) = self.read(position, header.size_bytes)? else { return Ok(None) };
        if verify_crc(&batch).is_ok() {
            return Ok(Some(false));
        }
        toggle_mask(&mut batch, header);
        Ok(verify_crc(&batch).is_ok().then_some(true))
    }

    /// Gives zeros for each block that cannot be read.
    fn read_or_zeros(&self, from: u64, max_bytes: u64) -> Result<Vec<u8>, LogError> {
        let to = self.size_bytes.min(from + max_bytes);
        if let Some(bytes) = self.read(from, (to - from) as usize)? {
            return Ok(bytes);
        }
        let (mut bytes, mut at) = (Vec::new(), from);
        while at < to {
            let size_bytes = (BLOCK_BYTES - at % BLOCK_BYTES).min(to - at) as usize;
            bytes.extend(self.read(at, size_bytes)?.unwrap_or_else(|| vec![0; size_bytes]));
            at += size_bytes as u64;
        }
        Ok(bytes)
    }
}

/// Reads a whole segment and returns its corrupt ranges. The index is not used, since it may be
/// what is wrong.
pub(crate) fn find_corrupt_ranges(
    folder: &Folder,
    segment: &Segment,
    epochs: &Epochs,
    check_wanted: impl Fn() -> Result<(), LogError>,
) -> Result<Vec<CorruptRange>, LogError> {
    let file = SuspectFile::of(folder, segment)?;
    let belongs = |header: &BatchHeader| {
        header.end_offset() <= segment.end()
            && epochs.at(header.base_offset) == Some(header.leader_epoch)
    };
    let mut ranges = Vec::<CorruptRange>::new();
    let mut cursor = Cursor::probing(folder, segment, Mark::start(segment.base));
    loop {
        check_wanted()?;
        match check_next_batch(&mut cursor, epochs) {
            Ok(true) => continue,
            Ok(false) => return Ok(ranges),
            Err(LogError::CorruptRange { .. }) => {}
            Err(error) => return Err(error),
        }
        let from = cursor.mark();
        let next = file.next_batch(from, belongs)?;
        let to = next.map_or(segment.tail, |next| next.mark_after(from));
        match ranges.last_mut() {
            Some(last) if last.to == from => last.to = to,
            _ => ranges.push(CorruptRange { from, to }),
        }
        cursor = Cursor::probing(folder, segment, to);
    }
}

/// Whether the first batch of a corrupt range can be read after all, as after a passing I/O error.
pub(crate) fn is_sound_again(
    folder: &Folder,
    segment: &Segment,
    epochs: &Epochs,
    range: CorruptRange,
) -> bool {
    check_next_batch(&mut Cursor::probing(folder, segment, range.from), epochs).is_ok()
}

/// Passes the next batch if all of it is sound. Returns whether there was one.
pub(crate) fn check_next_batch(cursor: &mut Cursor<'_>, epochs: &Epochs) -> Result<bool, LogError> {
    let Some(header) = cursor.peek()? else { return Ok(false) };
    check_epoch(cursor, &header, epochs)?;
    cursor.next_batch()?;
    Ok(true)
}

pub(crate) fn log_corrupt_range(folder: &Folder, id: SegmentId, range: CorruptRange) {
    let path = folder.path(Name::Segment(id));
    let (Offset(start), Offset(end)) = (range.from.end, range.to.end);
    tracing::warn!(?path, start, end, byte = range.from.position, "found a corrupt range");
}
