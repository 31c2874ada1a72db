//! Walking a segment's batches, believing nothing that can be checked.

use std::fmt::Display;
use std::path::PathBuf;

use millrace_cluster::{LeaderEpoch, Offset};
use millrace_wire::batch::{HEADER_BYTES, Header, verify_crc};

use crate::error::LogError;
use crate::folder::{Folder, Name, SegmentId};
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
    buffer: Vec<u8>,
    buffer_position: u64,
}

impl<'a> Cursor<'a> {
    pub(crate) fn new(folder: &'a Folder, segment: &'a Segment, from: Mark) -> Cursor<'a> {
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
        let path = folder.path(Name::Segment(id));
        let buffer = Vec::new();
        Cursor { folder, path, mark: from, size_bytes, segment: None, buffer, buffer_position: 0 }
    }

    /// Stands before the first batch that ends after `offset`.
    pub(crate) fn seek(
        folder: &'a Folder,
        segment: &'a Segment,
        offset: Offset,
    ) -> Result<Cursor<'a>, LogError> {
        let (mark, _) = segment.index.search(folder, segment.id(), |mark| mark.end <= offset);
        let mut cursor = Cursor::new(folder, segment, mark);
        while cursor.next_header(offset)?.is_some() {}
        Ok(cursor)
    }

    pub(crate) fn mark(&self) -> Mark {
        self.mark
    }

    pub(crate) fn peek(&mut self) -> Result<Option<Header>, LogError> {
        if self.mark.position >= self.size_bytes {
            // Else a reader that an index has sent here would be told for ever that there is no more.
            let is_early = self.segment.is_some_and(|segment| self.mark.end != segment.end());
            return if is_early { Err(self.damage("the segment ends early")) } else { Ok(None) };
        }
        let parsed = Header::parse(self.fill(HEADER_BYTES, HEADER_READ_AHEAD_BYTES)?);
        let header = parsed.map_err(|error| self.damage(error))?;
        let after = self.mark.after(&header);
        if after.position > self.size_bytes {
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
    pub(crate) fn next_header(&mut self, below: Offset) -> Result<Option<Header>, LogError> {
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
    pub(crate) fn next_batch(&mut self) -> Result<Option<(Header, &[u8])>, LogError> {
        self.next_batch_after(None)
    }

    /// Given the `epoch` of the batch before, the next one's is verified as well.
    pub(crate) fn next_batch_after(
        &mut self,
        epoch: Option<LeaderEpoch>,
    ) -> Result<Option<(Header, &[u8])>, LogError> {
        let Some(header) = self.peek()? else { return Ok(None) };
        let at = self.verify(&header, epoch, BATCH_READ_AHEAD_BYTES)?;
        self.mark = self.mark.after(&header);
        Ok(Some((header, &self.buffer[at..at + header.size_bytes])))
    }

    /// Leaves the batch unmasked in the buffer, and returns where.
    fn verify(
        &mut self,
        header: &Header,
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

    /// Reads the next `size_bytes` in one go, and makes them all that the buffer holds.
    pub(crate) fn load(&mut self, size_bytes: usize) -> Result<&[u8], LogError> {
        let left_bytes = self.size_bytes - self.mark.position;
        let size_bytes = left_bytes.min(size_bytes as u64) as usize;
        let buffer = self.folder.read(&self.path, self.mark.position, size_bytes)?;
        (self.buffer, self.buffer_position) = (buffer, self.mark.position);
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
        if self.buffer.len() < self.buffer.capacity() / 2 {
            self.buffer.shrink_to_fit();
        }
        self.buffer
    }

    pub(crate) fn damage(&self, problem: impl Display) -> LogError {
        let Mark { position, end, .. } = self.mark;
        LogError::corrupt(&self.path, format_args!("at byte {position}, offset {end}: {problem}"))
    }

    /// At least `wanted_bytes`, unless the segment ends first.
    fn fill(&mut self, wanted_bytes: usize, read_ahead_bytes: usize) -> Result<&[u8], LogError> {
        match self.buffered_bytes() {
            ahead if ahead >= wanted_bytes => Ok(&self.buffer[self.buffer.len() - ahead..]),
            _ => self.load(wanted_bytes.max(read_ahead_bytes)),
        }
    }
}
