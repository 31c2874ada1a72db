//! Reading batches by offset.

use std::sync::Arc;

use bytes::Bytes;
use millrace_ids::Offset;
use millrace_kafka_wire::batch::{BatchHeader, HEADER_BYTES};

use crate::cursor::Cursor;
use crate::epochs::Epochs;
use crate::error::LogError;
use crate::folder::Folder;
use crate::log::Log;
use crate::segment::Segment;

/// A read, to be run outside the log's lock.
#[derive(Debug)]
#[must_use]
pub struct ReadJob {
    folder: Arc<Folder>,
    generation: u64,
    segment: Option<Segment>,
    epochs: Epochs,
    from: Offset,
    below: Offset,
    max_bytes: usize,
    at_least_one: bool,
}

/// Whole batches, with their checksums verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReadOutcome {
    pub bytes: Bytes,
    /// The offset after the last batch; or the one asked for, if there is no batch.
    pub end_offset: Offset,
}

impl Log {
    /// Plans to read the batch that holds `from` (or the next, in a gap) and those after it, while
    /// they end at or before `below` and fit in `max_bytes`. With `at_least_one`, the first need not fit.
    ///
    /// A read stops at the end of a segment and before a corrupt batch, so a short chunk does not mean
    /// that there is no more. One that starts at a corrupt batch is [`LogError::CorruptRange`], and
    /// one from before the start is [`LogError::Stale`].
    pub fn plan_read(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> ReadJob {
        let segment = self.state.segments.get(self.state.segment_after(from));
        ReadJob {
            folder: self.folder.clone(),
            generation: self.folder.generation(),
            segment: segment.filter(|_| self.state.start <= from && from < below).cloned(),
            epochs: self.state.epochs.clone(),
            from,
            below,
            max_bytes,
            at_least_one,
        }
    }
}

impl ReadJob {
    /// Blocks on the disk.
    pub fn run(self) -> Result<ReadOutcome, LogError> {
        let result = self.read();
        if self.folder.still_holds(self.generation, self.from) {
            result
        } else {
            Err(LogError::Stale)
        }
    }

    fn read(&self) -> Result<ReadOutcome, LogError> {
        let nothing = ReadOutcome { bytes: Bytes::new(), end_offset: self.from };
        let Some(segment) = &self.segment else { return Ok(nothing) };
        let mut cursor = Cursor::seek(&self.folder, segment, self.from)?;
        let Some(first) = cursor.peek()? else { return Ok(nothing) };
        let too_large = first.size_bytes > self.max_bytes && !self.at_least_one;
        if first.end_offset() > self.below {
            // A corrupt header would otherwise hold the reader up for ever, and never be found.
            cursor.next_batch()?;
        }
        if too_large || first.end_offset() > self.below {
            return Ok(nothing);
        }
        cursor.load(first.size_bytes, self.max_bytes)?;
        let start = cursor.mark();
        match self.pass_buffered(&mut cursor) {
            // The next read meets it, and the batches before it are sound.
            Err(LogError::CorruptRange { .. }) if cursor.mark() != start => {}
            passed => passed?,
        }
        Ok(ReadOutcome { end_offset: cursor.mark().end, bytes: cursor.into_passed().into() })
    }

    fn pass_buffered(&self, cursor: &mut Cursor<'_>) -> Result<(), LogError> {
        while cursor.buffered_bytes() >= HEADER_BYTES
            && let Some(header) = cursor.peek()?
            && header.size_bytes <= cursor.buffered_bytes()
            && header.end_offset() <= self.below
        {
            check_epoch(cursor, &header, &self.epochs)?;
            cursor.next_batch()?;
        }
        Ok(())
    }
}

/// A batch's checksum does not cover its epoch.
pub(crate) fn check_epoch(
    cursor: &Cursor<'_>,
    header: &BatchHeader,
    epochs: &Epochs,
) -> Result<(), LogError> {
    let epoch = header.leader_epoch;
    if epochs.at(header.base_offset) == Some(epoch) {
        return Ok(());
    }
    Err(cursor.damage(format_args!("epoch {epoch} does not belong here")))
}
