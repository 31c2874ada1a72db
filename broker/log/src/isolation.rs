//! Isolating corruption: finding where a segment's corrupt bytes end and its intact batches resume.

use std::path::{Path, PathBuf};

use millrace_ids::Offset;
use millrace_kafka_wire::batch::{BatchHeader, HEADER_BYTES, verify_crc};

use crate::boundary::BatchBoundary;
use crate::corruption::CorruptRange;
use crate::crc_mask::toggle_mask;
use crate::cursor::{BatchCursor, MAX_BATCH_BYTES, check_epoch};
use crate::directory::LogDirectory;
use crate::epochs::LeaderEpochs;
use crate::error::LogError;
use crate::file_name::{FileName, SegmentId};
use crate::flipped_bit::undo_flipped_bit;
use crate::segment::Segment;

/// The search for the next intact batch reads this much at a time.
const WINDOW_BYTES: u64 = 256 << 10;
/// A longer corrupt range is not searched for a single flipped bit, which would be slow and unsure.
const MAX_RESTORED_BYTES: u64 = 4 << 20;
/// A device fails to read in units of this size.
const BLOCK_BYTES: u64 = 4096;

/// A segment's file, of which any part may be corrupt, unreadable or missing.
#[derive(Debug)]
pub(crate) struct SuspectFile<'a> {
    directory: &'a LogDirectory,
    path: PathBuf,
    /// This many bytes of the file both exist and belong to the segment.
    size_bytes: u64,
    /// This is set if a batch may start after the end offset of the previous batch.
    may_have_gaps: bool,
    /// This is unset if compaction may have written the file, because it masks only after gaps.
    masks_new_epochs: bool,
}

/// The first intact batch after some corrupt bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NextBatch {
    pub(crate) position: u64,
    pub(crate) header: BatchHeader,
    /// This is set if the batch's CRC is masked. Otherwise the batch continues the offsets and the
    /// epoch of the previous batch.
    pub(crate) is_masked: bool,
    /// This is the header of the corrupt bytes, if it shows that they are exactly one batch.
    pub(crate) corrupt_header: Option<BatchHeader>,
}

impl NextBatch {
    /// Whether this batch can directly follow a batch with this header.
    pub(crate) fn may_follow(&self, header: &BatchHeader) -> bool {
        let BatchHeader { base_offset, leader_epoch, .. } = self.header;
        if self.is_masked {
            header.end_offset() <= base_offset && header.leader_epoch <= leader_epoch
        } else {
            header.end_offset() == base_offset && header.leader_epoch == leader_epoch
        }
    }

    /// Returns the boundary before this batch, given the boundary at which the corrupt bytes start.
    pub(crate) fn start_boundary(&self, from: BatchBoundary) -> BatchBoundary {
        BatchBoundary { position: self.position, end_offset: self.header.base_offset, ..from }
    }
}

impl<'a> SuspectFile<'a> {
    /// Covers the whole file, whatever its size is.
    pub(crate) fn whole(
        directory: &'a LogDirectory,
        path: &Path,
        id: SegmentId,
    ) -> Result<SuspectFile<'a>, LogError> {
        let size_bytes = directory.size_if_present(path)?.unwrap_or(0);
        let (path, masks_new_epochs) = (path.to_owned(), id.version == 0);
        Ok(SuspectFile { directory, path, size_bytes, may_have_gaps: true, masks_new_epochs })
    }

    pub(crate) fn of(
        directory: &'a LogDirectory,
        segment: &Segment,
    ) -> Result<SuspectFile<'a>, LogError> {
        let id = segment.id();
        let file = SuspectFile::whole(directory, &directory.path(FileName::Segment(id)), id)?;
        let size_bytes = file.size_bytes.min(segment.size_bytes());
        Ok(SuspectFile { size_bytes, may_have_gaps: segment.has_gaps, ..file })
    }

    pub(crate) fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// Finds the first intact batch after the corrupt one at `from` for which `belongs` holds.
    pub(crate) fn next_batch(
        &self,
        from: BatchBoundary,
        belongs: impl Fn(&BatchHeader) -> bool,
    ) -> Result<Option<NextBatch>, LogError> {
        let belongs =
            |header: &BatchHeader| header.base_offset > from.end_offset && belongs(header);
        // A record's value may look like a batch, so try the length in the corrupt header first.
        // That length is trusted if the header's offsets lead to the same batch.
        if let Some(corrupt) = self.header_at(from.position)? {
            let position = from.position + corrupt.size_bytes as u64;
            if let Some(header) = self.header_at(position)?
                && header.base_offset == corrupt.end_offset()
                && belongs(&header)
                && let Some(is_masked) = self.verify(position, &header)?
            {
                let next = NextBatch { position, header, is_masked, corrupt_header: Some(corrupt) };
                if !self.is_misplaced(from, &next)? {
                    return Ok(Some(next));
                }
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
                    let next = NextBatch { position, header, is_masked, corrupt_header: None };
                    if !self.is_misplaced(from, &next)? {
                        return Ok(Some(next));
                    }
                }
            }
        }
        Ok(None)
    }

    /// Whether these bytes look like a write that never reached the device, which leaves zeros.
    pub(crate) fn looks_unwritten(&self, from: u64, to: u64) -> Result<bool, LogError> {
        // A batch header never has this many zeros in a row, and a record seldom ends in two zeros.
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

    /// Returns `None` if any of the bytes is missing or unreadable.
    pub(crate) fn read(
        &self,
        position: u64,
        size_bytes: usize,
    ) -> Result<Option<Vec<u8>>, LogError> {
        if size_bytes as u64 > MAX_BATCH_BYTES.min(self.size_bytes.saturating_sub(position)) {
            return Ok(None);
        }
        match self.directory.read(&self.path, position, size_bytes) {
            Ok(bytes) => Ok(Some(bytes)),
            Err(LogError::Corrupt { .. }) => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Whether the corrupt batch at `from` shows that the offset or the epoch of `next` is wrong.
    /// Only the previous batch protects those fields of a batch whose CRC is not masked.
    fn is_misplaced(&self, from: BatchBoundary, next: &NextBatch) -> Result<bool, LogError> {
        let size_bytes = next.position - from.position;
        if next.is_masked || size_bytes > MAX_RESTORED_BYTES {
            return Ok(false);
        }
        let stored = self.read(from.position, size_bytes as usize)?.unwrap_or_default();
        let originals = undo_flipped_bit(&stored, from.end_offset, None);
        let mut headers = Vec::from_iter(originals.into_iter().map(|(header, _)| header));
        if headers.is_empty() {
            return Ok(false);
        }
        // A flip in the batch's last bytes can pass for one in its offset or its epoch. If that is
        // the only explanation, the stored header may be right after all.
        let place = |header: &BatchHeader| (header.base_offset, header.leader_epoch);
        if let Ok(stated) = BatchHeader::parse(&stored)
            && headers.iter().all(|header| place(header) != place(&stated))
        {
            headers.push(stated);
        }
        let leads_to_next = |header: &BatchHeader| {
            header.end_offset() == next.header.base_offset
                && (header.leader_epoch == next.header.leader_epoch || !self.masks_new_epochs)
        };
        Ok(!headers.iter().any(leads_to_next))
    }

    pub(crate) fn header_at(&self, position: u64) -> Result<Option<BatchHeader>, LogError> {
        Ok(self.read(position, HEADER_BYTES)?.and_then(|bytes| BatchHeader::parse(&bytes).ok()))
    }

    /// Whether a plausible batch, zeros or the end of the file follows this batch. A batch that is
    /// embedded in a record is followed by the rest of that record instead.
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

    /// Returns whether the batch's CRC is masked, or `None` if the CRC is wrong.
    fn verify(&self, position: u64, header: &BatchHeader) -> Result<Option<bool>, LogError> {
        let Some(mut batch) = self.read(position, header.size_bytes)? else { return Ok(None) };
        if verify_crc(&batch).is_ok() {
            return Ok(Some(false));
        }
        toggle_mask(&mut batch, header);
        Ok(verify_crc(&batch).is_ok().then_some(true))
    }

    /// Reads up to `max_bytes`, and substitutes zeros for each block that cannot be read.
    fn read_or_zeros(&self, from: u64, max_bytes: u64) -> Result<Vec<u8>, LogError> {
        let to = self.size_bytes.min(from + max_bytes);
        if let Some(bytes) = self.read(from, (to - from) as usize)? {
            return Ok(bytes);
        }
        let mut bytes = Vec::new();
        let mut position = from;
        while position < to {
            let size_bytes = (BLOCK_BYTES - position % BLOCK_BYTES).min(to - position) as usize;
            bytes.extend(self.read(position, size_bytes)?.unwrap_or_else(|| vec![0; size_bytes]));
            position += size_bytes as u64;
        }
        Ok(bytes)
    }
}

/// Reads a whole segment and returns its corrupt ranges. It does not use the index, because the
/// index itself may be wrong.
pub(crate) fn find_corrupt_ranges(
    directory: &LogDirectory,
    segment: &Segment,
    epochs: &LeaderEpochs,
    check_not_stale: impl Fn() -> Result<(), LogError>,
) -> Result<Vec<CorruptRange>, LogError> {
    let file = SuspectFile::of(directory, segment)?;
    let belongs = |header: &BatchHeader| {
        header.end_offset() <= segment.end_offset()
            && epochs.at(header.base_offset) == Some(header.leader_epoch)
    };
    let mut ranges = Vec::<CorruptRange>::new();
    let mut cursor =
        BatchCursor::probing(directory, segment, BatchBoundary::start(segment.base_offset));
    loop {
        check_not_stale()?;
        match check_next_batch(&mut cursor, epochs) {
            Ok(true) => continue,
            Ok(false) => return Ok(ranges),
            Err(LogError::CorruptRange { .. }) => {}
            Err(error) => return Err(error),
        }
        let from = cursor.boundary();
        let next = file.next_batch(from, belongs)?;
        let to = next.map_or(segment.tail, |next| next.start_boundary(from));
        match ranges.last_mut() {
            Some(last) if last.to == from => last.to = to,
            _ => ranges.push(CorruptRange { from, to }),
        }
        cursor = BatchCursor::probing(directory, segment, to);
    }
}

/// Whether the first batch of a corrupt range can be read now, as after a transient I/O error.
pub(crate) fn is_readable_again(
    directory: &LogDirectory,
    segment: &Segment,
    epochs: &LeaderEpochs,
    range: CorruptRange,
) -> bool {
    check_next_batch(&mut BatchCursor::probing(directory, segment, range.from), epochs).is_ok()
}

/// Fully verifies the next batch and moves past it. Returns `false` at the end of the segment.
pub(crate) fn check_next_batch(
    cursor: &mut BatchCursor<'_>,
    epochs: &LeaderEpochs,
) -> Result<bool, LogError> {
    let Some(header) = cursor.peek()? else { return Ok(false) };
    check_epoch(cursor, &header, epochs)?;
    cursor.next_batch()?;
    Ok(true)
}

pub(crate) fn log_corrupt_range(directory: &LogDirectory, id: SegmentId, range: CorruptRange) {
    let path = directory.path(FileName::Segment(id));
    let Offset(start) = range.from.end_offset;
    let Offset(end) = range.to.end_offset;
    tracing::warn!(?path, start, end, byte = range.from.position, "found a corrupt range");
}
