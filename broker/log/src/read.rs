//! Reading batches by offset.

use std::sync::Arc;

use bytes::Bytes;
use millrace_ids::Offset;
use millrace_kafka_wire::batch::HEADER_BYTES;

use crate::cursor::{BatchCursor, check_epoch};
use crate::directory::LogDirectory;
use crate::epochs::LeaderEpochs;
use crate::error::LogError;
use crate::log::Log;
use crate::segment::Segment;

/// A read, which the caller runs outside the log's lock.
#[derive(Debug)]
#[must_use]
pub struct ReadJob {
    directory: Arc<LogDirectory>,
    generation: u64,
    /// The read is from this segment. It is `None` if there is nothing to read.
    segment: Option<Segment>,
    epochs: LeaderEpochs,
    from: Offset,
    below: Offset,
    max_bytes: usize,
    at_least_one: bool,
}

/// Whole batches whose CRCs have been verified.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ReadOutcome {
    pub bytes: Bytes,
    /// This is the offset after the last batch. If there is no batch, it is the offset that was
    /// requested.
    pub end_offset: Offset,
}

impl Log {
    /// Plans a read that starts with the batch that contains `from`, or with the next batch if
    /// `from` is in a gap. The read continues while the batches end at or before `below` and fit in
    /// `max_bytes`. With `at_least_one`, the first batch is returned even if it does not fit.
    ///
    /// A read stops at the end of a segment and before a corrupt batch, so a short result does not
    /// mean that the log has no more. A read that starts at a corrupt batch fails with
    /// [`LogError::CorruptRange`]. A read from before the first stored offset fails with
    /// [`LogError::Stale`].
    pub fn plan_read(
        &self,
        from: Offset,
        below: Offset,
        max_bytes: usize,
        at_least_one: bool,
    ) -> ReadJob {
        let segment = self.state.segments.get(self.state.segment_after(from));
        ReadJob {
            directory: self.directory.clone(),
            generation: self.directory.generation(),
            segment: segment
                .filter(|_| self.state.first_stored_offset <= from && from < below)
                .cloned(),
            epochs: self.state.epochs.clone(),
            from,
            below,
            max_bytes,
            at_least_one,
        }
    }
}

impl ReadJob {
    /// Runs the read, and blocks on the disk.
    pub fn run(self) -> Result<ReadOutcome, LogError> {
        let result = self.read();
        if self.directory.is_unchanged_since(self.generation, self.from) {
            result
        } else {
            Err(LogError::Stale)
        }
    }

    fn read(&self) -> Result<ReadOutcome, LogError> {
        let empty = ReadOutcome { bytes: Bytes::new(), end_offset: self.from };
        let Some(segment) = &self.segment else { return Ok(empty) };
        let mut cursor = BatchCursor::seek(&self.directory, segment, self.from)?;
        let Some(first) = cursor.peek()? else { return Ok(empty) };
        let is_too_large = first.size_bytes > self.max_bytes && !self.at_least_one;
        if first.end_offset() > self.below {
            // Verify the batch. Otherwise a corrupt end offset would block the reader for ever, and
            // the corruption would never be found.
            cursor.next_batch()?;
        }
        if is_too_large || first.end_offset() > self.below {
            return Ok(empty);
        }
        cursor.load(first.size_bytes, self.max_bytes)?;
        let start = cursor.boundary();
        match self.advance_over_buffered(&mut cursor) {
            // The batches before the corruption are intact. The next read reports the error.
            Err(LogError::CorruptRange { .. }) if cursor.boundary() != start => {}
            result => result?,
        }
        Ok(ReadOutcome {
            end_offset: cursor.boundary().end_offset,
            bytes: cursor.into_consumed().into(),
        })
    }

    fn advance_over_buffered(&self, cursor: &mut BatchCursor<'_>) -> Result<(), LogError> {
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
