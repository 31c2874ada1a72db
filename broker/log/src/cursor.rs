//! Iterating over a segment's batches, and validating everything about them that can be validated.

use std::fmt::Display;
use std::path::PathBuf;

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{BatchHeader, HEADER_BYTES, verify_crc};

use crate::boundary::BatchBoundary;
use crate::corruption::CorruptRange;
use crate::crc_mask::{needs_mask, toggle_mask};
use crate::directory::LogDirectory;
use crate::epochs::LeaderEpochs;
use crate::error::LogError;
use crate::file_name::{FileName, SegmentId};
use crate::segment::Segment;

/// No batch is larger, so a length above this is corrupt.
pub(crate) const MAX_BATCH_BYTES: u64 = 128 << 20;
const HEADER_READ_AHEAD_BYTES: usize = 8 << 10;
const BATCH_READ_AHEAD_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct BatchCursor<'a> {
    /// The segment is in this directory.
    directory: &'a LogDirectory,
    /// This is the path of the segment's file.
    path: PathBuf,
    /// The next batch starts at this boundary.
    boundary: BatchBoundary,
    /// The cursor reads no further than this position.
    size_bytes: u64,
    /// The batches are validated against this segment. It is `None` if the segment's contents are
    /// not known yet, as in recovery.
    segment: Option<&'a Segment>,
    /// These ranges of the segment are known to be corrupt, and are never read.
    corrupt: Vec<CorruptRange>,
    /// This holds the bytes that were last read from the file.
    buffer: Vec<u8>,
    /// The buffer starts at this position in the file.
    buffer_position: u64,
}

impl<'a> BatchCursor<'a> {
    pub(crate) fn new(
        directory: &'a LogDirectory,
        segment: &'a Segment,
        from: BatchBoundary,
    ) -> BatchCursor<'a> {
        let corrupt = directory.corruption.ranges(segment.id());
        BatchCursor { corrupt, ..BatchCursor::probing(directory, segment, from) }
    }

    /// Creates a cursor that also reads the ranges that are known to be corrupt.
    pub(crate) fn probing(
        directory: &'a LogDirectory,
        segment: &'a Segment,
        from: BatchBoundary,
    ) -> BatchCursor<'a> {
        let cursor = BatchCursor::unchecked(directory, segment.id(), from, segment.size_bytes());
        BatchCursor { segment: Some(segment), ..cursor }
    }

    /// Creates a cursor over a segment file whose contents are not known yet.
    pub(crate) fn unchecked(
        directory: &'a LogDirectory,
        id: SegmentId,
        from: BatchBoundary,
        size_bytes: u64,
    ) -> Self {
        BatchCursor::over_file(directory, directory.path(FileName::Segment(id)), from, size_bytes)
    }

    pub(crate) fn over_file(
        directory: &'a LogDirectory,
        path: PathBuf,
        boundary: BatchBoundary,
        size_bytes: u64,
    ) -> Self {
        BatchCursor {
            directory,
            path,
            boundary,
            size_bytes,
            segment: None,
            corrupt: Vec::new(),
            buffer: Vec::new(),
            buffer_position: 0,
        }
    }

    /// Creates a cursor at the first batch that ends after `offset`.
    pub(crate) fn seek(
        directory: &'a LogDirectory,
        segment: &'a Segment,
        offset: Offset,
    ) -> Result<BatchCursor<'a>, LogError> {
        let (boundary, _) =
            segment.index.search(directory, segment.id(), |boundary| boundary.end_offset <= offset);
        let mut cursor = BatchCursor::new(directory, segment, boundary);
        if let Some(skipped) = cursor.corrupt.iter().rfind(|range| range.to.end_offset <= offset)
            && skipped.to.position > boundary.position
        {
            cursor.boundary = skipped.to;
        }
        while cursor.next_header(offset)?.is_some() {}
        Ok(cursor)
    }

    /// Creates a cursor at the start of the known corrupt range that contains `offset`, if there is
    /// one.
    pub(crate) fn at_corrupt_range(
        directory: &'a LogDirectory,
        segment: &'a Segment,
        offset: Offset,
    ) -> Option<BatchCursor<'a>> {
        let range = directory
            .corruption
            .ranges(segment.id())
            .into_iter()
            .find(|range| range.holds(offset))?;
        Some(BatchCursor::new(directory, segment, range.from))
    }

    /// Moves to the next intact batch, if the cursor is in a range that is known to be corrupt.
    pub(crate) fn skip_corrupt_ranges(&mut self) {
        while let Some(range) = self.known_range() {
            self.boundary = range.to;
        }
    }

    fn known_range(&self) -> Option<CorruptRange> {
        self.corrupt.iter().find(|range| range.holds_position(self.boundary.position)).copied()
    }

    pub(crate) fn boundary(&self) -> BatchBoundary {
        self.boundary
    }

    /// Returns the next batch's header without moving the cursor, or `None` at the end of the
    /// segment.
    pub(crate) fn peek(&mut self) -> Result<Option<BatchHeader>, LogError> {
        if self.boundary.position >= self.size_bytes {
            // Without this check, a reader that a wrong index entry has sent here would get empty
            // reads for ever.
            let is_early = self
                .segment
                .is_some_and(|segment| self.boundary.end_offset != segment.end_offset());
            return if is_early {
                Err(self.corruption_error("the segment ends early"))
            } else {
                Ok(None)
            };
        }
        if self.known_range().is_some() {
            return Err(self.corruption_error("the batch is waiting for repair"));
        }
        let parsed = BatchHeader::parse(self.fill(HEADER_BYTES, HEADER_READ_AHEAD_BYTES)?);
        let header = parsed.map_err(|error| self.corruption_error(error))?;
        let after = self.boundary.after(&header);
        if after.position > self.size_bytes || header.size_bytes as u64 > MAX_BATCH_BYTES {
            return Err(self.corruption_error("the batch runs past the end of the segment"));
        }
        let fits = self.segment.is_none_or(|segment| {
            (segment.has_gaps || header.base_offset == self.boundary.end_offset)
                && after.end_offset <= segment.end_offset()
                && (after.end_offset == segment.end_offset()) == (after.position == self.size_bytes)
        });
        if !fits || header.base_offset < self.boundary.end_offset {
            let problem = format_args!(
                "a batch with offsets {} to {} does not belong at this position",
                header.base_offset, after.end_offset
            );
            return Err(self.corruption_error(problem));
        }
        Ok(Some(header))
    }

    /// Moves past the next batch and returns its header, unless the batch ends after `below`. The
    /// CRC is verified only in a segment where nothing else would reveal a wrong offset.
    pub(crate) fn next_header(&mut self, below: Offset) -> Result<Option<BatchHeader>, LogError> {
        let header = self.peek()?.filter(|header| header.end_offset() <= below);
        if let Some(header) = &header {
            if self.segment.is_none_or(|segment| segment.has_gaps) {
                self.verify(header, None, HEADER_READ_AHEAD_BYTES)?;
            }
            self.boundary = self.boundary.after(header);
        }
        Ok(header)
    }

    /// Returns the next batch, with its CRC verified.
    pub(crate) fn next_batch(&mut self) -> Result<Option<(BatchHeader, &[u8])>, LogError> {
        self.next_batch_after(None)
    }

    /// Returns the next batch, with its CRC verified. If the previous batch's `epoch` is given,
    /// this batch's epoch is verified too.
    pub(crate) fn next_batch_after(
        &mut self,
        epoch: Option<LeaderEpoch>,
    ) -> Result<Option<(BatchHeader, &[u8])>, LogError> {
        let Some(header) = self.peek()? else { return Ok(None) };
        let start = self.verify(&header, epoch, BATCH_READ_AHEAD_BYTES)?;
        self.boundary = self.boundary.after(&header);
        Ok(Some((header, &self.buffer[start..start + header.size_bytes])))
    }

    /// Verifies the batch's CRC, leaves the batch unmasked in the buffer, and returns its position
    /// in the buffer.
    fn verify(
        &mut self,
        header: &BatchHeader,
        epoch: Option<LeaderEpoch>,
        read_ahead_bytes: usize,
    ) -> Result<usize, LogError> {
        self.fill(header.size_bytes, read_ahead_bytes)?;
        let start = (self.boundary.position - self.buffer_position) as usize;
        let unmasked_crc = verify_crc(&self.buffer[start..]);
        if unmasked_crc.is_ok()
            && needs_mask(header, self.boundary.end_offset, epoch.or(Some(header.leader_epoch)))
        {
            return Err(self.corruption_error("the batch's offset or leader epoch has changed"));
        }
        if let Err(error) = unmasked_crc {
            toggle_mask(&mut self.buffer[start..], header);
            verify_crc(&self.buffer[start..]).map_err(|_| self.corruption_error(error))?;
        }
        Ok(start)
    }

    /// Replaces the buffer with up to `max_bytes` from the cursor's position, in one read. If that
    /// read fails on corruption, it reads only `min_bytes`.
    pub(crate) fn load(&mut self, min_bytes: usize, max_bytes: usize) -> Result<&[u8], LogError> {
        let position = self.boundary.position;
        let starts = self.corrupt.iter().map(|range| range.from.position);
        let intact_end = starts.filter(|&start| start > position).fold(self.size_bytes, u64::min);
        let min_bytes = (self.size_bytes - position).min(min_bytes as u64) as usize;
        let max_bytes = ((intact_end - position).min(max_bytes as u64) as usize).max(min_bytes);
        let read = match self.directory.read(&self.path, position, max_bytes) {
            Err(LogError::Corrupt { .. }) if min_bytes < max_bytes => {
                self.directory.read(&self.path, position, min_bytes)
            }
            read => read,
        };
        self.buffer = match read {
            Err(LogError::Corrupt { reason, .. }) => return Err(self.corruption_error(reason)),
            read => read?,
        };
        self.buffer_position = position;
        Ok(&self.buffer)
    }

    /// Returns how many buffered bytes lie ahead of the cursor.
    pub(crate) fn buffered_bytes(&self) -> usize {
        let buffer_end = self.buffer_position + self.buffer.len() as u64;
        buffer_end.saturating_sub(self.boundary.position) as usize
    }

    /// Returns the part of the buffer that the cursor has moved past.
    pub(crate) fn into_consumed(mut self) -> Vec<u8> {
        self.buffer.truncate((self.boundary.position - self.buffer_position) as usize);
        // The caller's memory budget counts the bytes that are returned, not those that were read
        // ahead.
        if self.buffer.len() < self.buffer.capacity() / 8 * 7 {
            self.buffer.shrink_to_fit();
        }
        self.buffer
    }

    /// Builds the error for corruption at the cursor. Unless the range is already known, this also
    /// schedules a search of the segment for corrupt ranges.
    pub(crate) fn corruption_error(&self, problem: impl Display) -> LogError {
        if let Some(segment) = self.segment.filter(|_| self.known_range().is_none()) {
            self.directory.corruption.suspect(segment.id());
        }
        let reason = format!("at byte {}: {problem}", self.boundary.position);
        LogError::CorruptRange { path: self.path.clone(), offset: self.boundary.end_offset, reason }
    }

    /// Returns at least `wanted_bytes` from the cursor's position, unless the segment ends first.
    fn fill(&mut self, wanted_bytes: usize, read_ahead_bytes: usize) -> Result<&[u8], LogError> {
        match self.buffered_bytes() {
            ahead if ahead >= wanted_bytes => Ok(&self.buffer[self.buffer.len() - ahead..]),
            _ => self.load(wanted_bytes, read_ahead_bytes),
        }
    }
}

/// Checks a batch's leader epoch against the leader epoch cache, because the batch's CRC does not
/// cover it.
pub(crate) fn check_epoch(
    cursor: &BatchCursor<'_>,
    header: &BatchHeader,
    epochs: &LeaderEpochs,
) -> Result<(), LogError> {
    let epoch = header.leader_epoch;
    if epochs.at(header.base_offset) == Some(epoch) {
        return Ok(());
    }
    Err(cursor.corruption_error(format_args!(
        "a batch with leader epoch {epoch} does not belong at this offset"
    )))
}
