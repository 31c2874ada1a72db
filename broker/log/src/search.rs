//! Finding a record by its timestamp.

use std::sync::Arc;

use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{Records, first_record_at_or_after};

use crate::boundary::BatchBoundary;
use crate::cursor::{BatchCursor, check_epoch};
use crate::directory::LogDirectory;
use crate::epochs::LeaderEpochs;
use crate::error::LogError;
use crate::log::Log;
use crate::segment::Segment;

/// The record that a search looks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimestampQuery {
    /// The first record whose timestamp is this or later.
    AtOrAfter(Timestamp),
    /// The first of the records with the largest timestamp (KIP-734).
    MaxTimestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimestampAndOffset {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub leader_epoch: LeaderEpoch,
}

/// A search by timestamp, which the caller runs outside the log's lock.
#[derive(Debug)]
#[must_use]
pub struct SearchJob {
    directory: Arc<LogDirectory>,
    generation: u64,
    /// These segments may contain the record. They are in offset order.
    segments: Vec<Segment>,
    epochs: LeaderEpochs,
    query: TimestampQuery,
    log_start_offset: Offset,
    below: Offset,
}

impl Log {
    /// Plans a search of the records from the log start offset on, in batches that end at or before
    /// `below`.
    pub fn plan_search(&self, query: TimestampQuery, below: Offset) -> SearchJob {
        let log_start_offset = self.log_start_offset();
        let whole = self.state.segments.iter().filter(|segment| {
            segment.base_offset >= log_start_offset && segment.end_offset() <= below
        });
        let min_timestamp = match query {
            TimestampQuery::AtOrAfter(target) => Some(target),
            TimestampQuery::MaxTimestamp => whole.map(|segment| segment.tail.max_timestamp).max(),
        };
        let is_candidate = |segment: &&Segment| {
            segment.base_offset < below
                && segment.end_offset() > log_start_offset
                && Some(segment.tail.max_timestamp) >= min_timestamp
        };
        SearchJob {
            directory: self.directory.clone(),
            generation: self.directory.generation(),
            segments: self.state.segments.iter().filter(is_candidate).cloned().collect(),
            epochs: self.state.epochs.clone(),
            query,
            log_start_offset,
            below,
        }
    }
}

impl SearchJob {
    /// Runs the search, and blocks on the disk.
    pub fn run(self) -> Result<Option<TimestampAndOffset>, LogError> {
        let from = self.segments.first().map_or(Offset(i64::MAX), |segment| segment.base_offset);
        let result = self.find();
        if self.directory.is_unchanged_since(self.generation, from) {
            result
        } else {
            Err(LogError::Stale)
        }
    }

    fn find(&self) -> Result<Option<TimestampAndOffset>, LogError> {
        let target = match self.query {
            TimestampQuery::AtOrAfter(target) => target,
            TimestampQuery::MaxTimestamp => self.max_timestamp()?,
        };
        for segment in &self.segments {
            if let Some(found) = self.find_in(segment, target)? {
                return Ok(Some(found));
            }
        }
        Ok(None)
    }

    fn max_timestamp(&self) -> Result<Timestamp, LogError> {
        let mut greatest = Timestamp(i64::MIN);
        for segment in &self.segments {
            let in_segment = if segment.base_offset < self.log_start_offset {
                self.max_timestamp_from_log_start(segment)?
            } else {
                self.last_boundary(segment)?.max_timestamp
            };
            greatest = greatest.max(in_segment);
        }
        Ok(greatest)
    }

    /// Scans the segment that contains the log start offset. The index cannot be used, because its
    /// timestamps include the deleted records.
    fn max_timestamp_from_log_start(&self, segment: &Segment) -> Result<Timestamp, LogError> {
        let mut greatest = Timestamp(i64::MIN);
        let mut cursor = BatchCursor::seek(&self.directory, segment, self.log_start_offset)?;
        if cursor.peek()?.is_some_and(|header| header.end_offset() <= self.below) {
            let (_, batch) = cursor.next_batch()?.expect("its header was just seen");
            let read = Records::stored(batch).and_then(|mut records| {
                while let Some(record) = records.next_record_head()? {
                    if record.offset >= self.log_start_offset {
                        greatest = greatest.max(record.timestamp);
                    }
                }
                Ok(())
            });
            read.map_err(|error| cursor.corruption_error(error))?;
        }
        while let Some(header) = cursor.next_header(self.below)? {
            greatest = greatest.max(header.max_timestamp);
        }
        Ok(greatest)
    }

    fn last_boundary(&self, segment: &Segment) -> Result<BatchBoundary, LogError> {
        if segment.end_offset() <= self.below {
            return Ok(segment.tail);
        }
        let mut cursor = self.cursor(segment, |boundary| boundary.end_offset <= self.below);
        while cursor.peek()?.is_some_and(|header| header.end_offset() <= self.below) {
            cursor.next_batch()?;
        }
        Ok(cursor.boundary())
    }

    fn find_in(
        &self,
        segment: &Segment,
        target: Timestamp,
    ) -> Result<Option<TimestampAndOffset>, LogError> {
        let mut cursor = self.cursor(segment, |boundary| {
            boundary.max_timestamp < target || boundary.end_offset <= self.log_start_offset
        });
        while let Some(header) = cursor.peek()?
            && header.end_offset() <= self.below
        {
            check_epoch(&cursor, &header, &self.epochs)?;
            let (_, batch) = cursor.next_batch()?.expect("its header was just seen");
            if header.max_timestamp < target {
                continue;
            }
            let record = first_record_at_or_after(batch, target, self.log_start_offset);
            if let Some((offset, timestamp)) =
                record.map_err(|error| cursor.corruption_error(error))?
            {
                return Ok(Some(TimestampAndOffset {
                    offset,
                    timestamp,
                    leader_epoch: header.leader_epoch,
                }));
            }
        }
        Ok(None)
    }

    fn cursor<'a>(
        &'a self,
        segment: &'a Segment,
        is_before: impl Fn(&BatchBoundary) -> bool,
    ) -> BatchCursor<'a> {
        let (boundary, _) = segment.index.search(&self.directory, segment.id(), is_before);
        BatchCursor::new(&self.directory, segment, boundary)
    }
}
