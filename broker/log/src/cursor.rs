//! Walking a segment's batches, believing nothing that can be checked.

use std::fmt::Display;
use std::path::PathBuf;

use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{BatchHeader, HEADER_BYTES, verify_crc};

use crate::corruption::CorruptRange;
use crate::error::LogError;
use crate::folder::{Folder, Name, SegmentId};
use crate::isolation::MAX_BATCH_BYTES;
use crate::segment::{Mark, Segment};
use crate::turns::{is_turn, toggle_mask};

const HEADER_READ_AHEAD_BYTES: usize = 8 << 10;
const BATCH_READ_AHEAD_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub(crate) struct Cursor<'a> {
    folder: &'a Folder,
    path: PathBuf,
    mark: Mark,
    size_bytes: u64,
    /// What the batches must add up to. Recovery does not know.
    segment: Option<&'a Segment>,
    /// The segment's known corrupt ranges, which are never read.
    corrupt: Vec<CorruptRange>,
    buffer: Vec<u8>,
    buffer_position: u64,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(folder: &'a Folder, segment: &'a Segment, from: Mark) -> Cursor<'a> {
        let corrupt = folder.corruption.ranges(segment.id());
        Cursor { corrupt, ..Cursor::probing(folder, segment, from) }
    }

    /// Reads even what is known to be corrupt.
    pub(crate) fn probing(folder: &'a Folder, segment: &'a Segment, from: Mark) -> Cursor<'a> {
        let cursor = Cursor::unchecked(folder, segment.id(), from, segment.size_bytes());
        Cursor { segment: Some(segment), ..cursor }
    }

    /// Over bytes of which nothing is known yet.
    pub(crate) fn unchecked(
        folder: &'a Folder,
        id: SegmentId,
        from: Mark,
        size_bytes: u64,
    ) -> Self {
        Cursor::over_file(folder, folder.path(Name::Segment(id)), from, size_bytes)
    }

    pub(crate) fn over_file(
        folder: &'a Folder,
        path: PathBuf,
        mark: Mark,
        size_bytes: u64,
    ) -> Self {
        let (corrupt, buffer) = (Vec::new(), Vec::new());
        Cursor {
            folder,
            path,
            mark,
            size_bytes,
            segment: None,
            corrupt,
            buffer,
            buffer_position: 0,
        }
    }

    /// Stands before the first batch that ends after `offset`.
    pub(crate) fn seek(
        folder: &'a Folder,
        segment: &'a Segment,
        offset: Offset,
    ) -> Result<Cursor<'a>, LogError> {
        let (mark, _) = segment.index.search(folder, segment.id(), |mark| mark.end <= offset);
        let mut cursor = Cursor::new(folder, segment, mark);
        if let Some(passed) = cursor.corrupt.iter().rfind(|range| range.to.end <= offset)
            && passed.to.position > mark.position
        {
            cursor.mark = passed.to;
        }
        while cursor.next_header(offset)?.is_some() {}
        Ok(cursor)
    }

    /// Stands before the known corrupt range that holds `offset`, if there is one.
    pub(crate) fn at_corrupt_range(
        folder: &'a Folder,
        segment: &'a Segment,
        offset: Offset,
    ) -> Option<Cursor<'a>> {
        let range =
            folder.corruption.ranges(segment.id()).into_iter().find(|it| it.holds(offset))?;
        Some(Cursor::new(folder, segment, range.from))
    }

    /// Moves on to the next sound batch, if it stands in a range that is known to be corrupt.
    pub(crate) fn skip_corrupt_ranges(&mut self) {
        while let Some(range) = self.known_range() {
            self.mark = range.to;
        }
    }

    fn known_range(&self) -> Option<CorruptRange> {
        self.corrupt.iter().find(|range| range.holds_position(self.mark.position)).copied()
    }

    pub(crate) fn mark(&self) -> Mark {
        self.mark
    }

    pub(crate) fn peek(&mut self) -> Result<Option<BatchHeader>, LogError> {
        if self.mark.position >= self.size_bytes {
            // Else a reader that an index has sent here would be told for ever that there is no more.
            let is_early = self.segment.is_some_and(|segment| self.mark.end != segment.end());
            return if is_early { Err(self.damage("the segment ends early")) } else { Ok(None) };
        }
        if self.known_range().is_some() {
            return Err(self.damage("it waits for repair"));
        }
        let parsed = BatchHeader::parse(self.fill(HEADER_BYTES, HEADER_READ_AHEAD_BYTES)?);
        let header = parsed.map_err(|error| self.damage(error))?;
        let after = self.mark.after(&header);
        if after.position > self.size_bytes || header.size_bytes as u64 > MAX_BATCH_BYTES {
            return Err(self.damage("it runs past the end of the segment"));
        }
        let fits = self.segment.is_none_or(|segment| {
            (segment.has_gaps || header.base_offset == self.mark.end)
                && after.end <= segment.end()
                && (after.end == segment.end()) == (after.position == self.size_bytes)
        });
        if !fits || header.base_offset < self.mark.end {
            let (base, end) = (header.base_offset, after.end);
            return Err(self.damage(format_args!("offsets {base} to {end} do not belong here")));
        }
        Ok(Some(header))
    }

    /// Steps over the next batch, unless it ends after `below`. Its checksum is verified only where
    /// nothing else tells a wrong offset.
    pub(crate) fn next_header(&mut self, below: Offset) -> Result<Option<BatchHeader>, LogError> {
        let header = self.peek()?.filter(|header| header.end_offset() <= below);
        if let Some(header) = &header {
            if self.segment.is_none_or(|segment| segment.has_gaps) {
                self.verify(header, None, HEADER_READ_AHEAD_BYTES)?;
            }
            self.mark = self.mark.after(header);
        }
        Ok(header)
    }

    /// The next batch, with its checksum verified.
    pub(crate) fn next_batch(&mut self) -> Result<Option<(BatchHeader, &[u8])>, LogError> {
        self.next_batch_after(None)
    }

    /// Given the `epoch` of the batch before, the next one's is verified as well.
    pub(crate) fn next_batch_after(
        &mut self,
        epoch: Option<LeaderEpoch>,
    ) -> Result<Option<(BatchHeader, &[u8])>, LogError> {
        let Some(header) = self.peek()? else { return Ok(None) };
        let at = self.verify(&header, epoch, BATCH_READ_AHEAD_BYTES)?;
        self.mark = self.mark.after(&header);
        Ok(Some((header, &self.buffer[at..at + header.size_bytes])))
    }

    /// Leaves the batch unmasked in the buffer, and returns where.
    fn verify(
        &mut self,
        header: &BatchHeader,
        epoch: Option<LeaderEpoch>,
        read_ahead_bytes: usize,
    ) -> Result<usize, LogError> {
        self.fill(header.size_bytes, read_ahead_bytes)?;
        let at = (self.mark.position - self.buffer_position) as usize;
        let plain = verify_crc(&self.buffer[at..]);
        if plain.is_ok() && is_turn(header, self.mark.end, epoch.or(Some(header.leader_epoch))) {
            return Err(self.damage("its offset or its epoch has changed"));
        } else if let Err(error) = plain {
            toggle_mask(&mut self.buffer[at..], header);
            verify_crc(&self.buffer[at..]).map_err(|_| self.damage(error))?;
        }
        Ok(at)
    }

    /// Reads up to `max_bytes` in one go, and makes them all that the buffer holds. It reads only
    /// `min_bytes` if the rest cannot be read.
    pub(crate) fn load(&mut self, min_bytes: usize, max_bytes: usize) -> Result<&[u8], LogError> {
        let position = self.mark.position;
        let starts = self.corrupt.iter().map(|range| range.from.position);
        let sound_end = starts.filter(|&start| start > position).fold(self.size_bytes, u64::min);
        let min_bytes = (self.size_bytes - position).min(min_bytes as u64) as usize;
        let max_bytes = ((sound_end - position).min(max_bytes as u64) as usize).max(min_bytes);
        let read = match self.folder.read(&self.path, position, max_bytes) {
            Err(LogError::Corrupt { .. }) if min_bytes < max_bytes => {
                self.folder.read(&self.path, position, min_bytes)
            }
            read => read,
        };
        self.buffer = match read {
            Err(LogError::Corrupt { reason, .. }) => return Err(self.damage(reason)),
            read => read?,
        };
        self.buffer_position = position;
        Ok(&self.buffer)
    }

    /// How much of the buffer lies ahead.
    pub(crate) fn buffered_bytes(&self) -> usize {
        let buffer_end = self.buffer_position + self.buffer.len() as u64;
        buffer_end.saturating_sub(self.mark.position) as usize
    }

    /// The part of the buffer that has been passed.
    pub(crate) fn into_passed(mut self) -> Vec<u8> {
        self.buffer.truncate((self.mark.position - self.buffer_position) as usize);
        // The reader accounts for what it gets, not for what was read ahead.
        if self.buffer.len() < self.buffer.capacity() / 8 * 7 {
            self.buffer.shrink_to_fit();
        }
        self.buffer
    }

    /// Also has the segment searched for corrupt ranges, unless this one is known.
    pub(crate) fn damage(&self, problem: impl Display) -> LogError {
        if let Some(segment) = self.segment.filter(|_| self.known_range().is_none()) {
            self.folder.corruption.suspect(segment.id());
        }
        let reason = format!("at byte {}: {problem}", self.mark.position);
        LogError::CorruptRange { path: self.path.clone(), offset: self.mark.end, reason }
    }

    /// At least `wanted_bytes`, unless the segment ends first.
    fn fill(&mut self, wanted_bytes: usize, read_ahead_bytes: usize) -> Result<&[u8], LogError> {
        match self.buffered_bytes() {
            ahead if ahead >= wanted_bytes => Ok(&self.buffer[self.buffer.len() - ahead..]),
            _ => self.load(wanted_bytes, read_ahead_bytes),
        }
    }
}
