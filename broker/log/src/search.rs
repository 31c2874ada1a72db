//! Finding a record by its timestamp.

use std::sync::Arc;

use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::{Records, first_record_at_or_after};

use crate::cursor::Cursor;
use crate::epochs::Epochs;
use crate::error::LogError;
use crate::folder::Folder;
use crate::log::Log;
use crate::read::check_epoch;
use crate::segment::{Mark, Segment};

/// Which record to find.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimestampQuery {
    /// The first whose timestamp is this or later.
    AtOrAfter(Timestamp),
    /// The first of those with the greatest timestamp (KIP-734).
    MaxTimestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimestampAndOffset {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub leader_epoch: LeaderEpoch,
}

/// A search, to be run outside the log's lock.
#[derive(Debug)]
#[must_use]
pub struct SearchJob {
    folder: Arc<Folder>,
    generation: u64,
    /// Those that may hold the answer, in order.
    segments: Vec<Segment>,
    epochs: Epochs,
    search: TimestampQuery,
    floor: Offset,
    below: Offset,
}

impl Log {
    /// Plans a search of the records from the floor on, in batches that end at or before `below`.
    pub fn plan_search(&self, search: TimestampQuery, below: Offset) -> SearchJob {
        let floor = self.log_start_offset();
        let whole = self.state.segments.iter().filter(|it| it.base >= floor && it.end() <= below);
        let least = match search {
            TimestampQuery::AtOrAfter(target) => Some(target),
            TimestampQuery::MaxTimestamp => whole.map(|segment| segment.tail.max_timestamp).max(),
        };
        let candidate = |it: &&Segment| {
            it.base < below && it.end() > floor && Some(it.tail.max_timestamp) >= least
        };
        SearchJob {
            folder: self.folder.clone(),
            generation: self.folder.generation(),
            segments: self.state.segments.iter().filter(candidate).cloned().collect(),
            epochs: self.state.epochs.clone(),
            search,
            floor,
            below,
        }
    }
}

impl SearchJob {
    /// Blocks on the disk.
    pub fn run(self) -> Result<Option<TimestampAndOffset>, LogError> {
        let from = self.segments.first().map_or(Offset(i64::MAX), |segment| segment.base);
        let result = self.find();
        if self.folder.still_holds(self.generation, from) { result } else { Err(LogError::Stale) }
    }

    fn find(&self) -> Result<Option<TimestampAndOffset>, LogError> {
        let target = match self.search {
            TimestampQuery::AtOrAfter(target) => target,
            TimestampQuery::MaxTimestamp => {
                let mut greatest = Timestamp(i64::MIN);
                for segment in &self.segments {
                    greatest = greatest.max(match segment.base < self.floor {
                        true => self.greatest_above_floor(segment)?,
                        false => self.last_mark(segment)?.max_timestamp,
                    });
                }
                greatest
            }
        };
        self.segments
            .iter()
            .find_map(|segment| self.find_in(segment, target).transpose())
            .transpose()
    }

    /// The index cannot tell, since its timestamps count the deleted records too.
    fn greatest_above_floor(&self, segment: &Segment) -> Result<Timestamp, LogError> {
        let mut greatest = Timestamp(i64::MIN);
        let mut cursor = Cursor::seek(&self.folder, segment, self.floor)?;
        if cursor.peek()?.is_some_and(|header| header.end_offset() <= self.below) {
            let (_, batch) = cursor.next_batch()?.expect("its header was just seen");
            let read = Records::stored(batch).and_then(|mut records| {
                while let Some(record) = records.next_record_head()? {
                    if record.offset >= self.floor {
                        greatest = greatest.max(record.timestamp);
                    }
                }
                Ok(())
            });
            read.map_err(|error| cursor.damage(error))?;
        }
        while let Some(header) = cursor.next_header(self.below)? {
            greatest = greatest.max(header.max_timestamp);
        }
        Ok(greatest)
    }

    fn last_mark(&self, segment: &Segment) -> Result<Mark, LogError> {
        if segment.end() <= self.below {
            return Ok(segment.tail);
        }
        let mut cursor = self.cursor(segment, |mark| mark.end <= self.below);
        while cursor.peek()?.is_some_and(|header| header.end_offset() <= self.below) {
            cursor.next_batch()?;
        }
        Ok(cursor.mark())
    }

    fn find_in(
        &self,
        segment: &Segment,
        target: Timestamp,
    ) -> Result<Option<TimestampAndOffset>, LogError> {
        let mut cursor =
            self.cursor(segment, |mark| mark.max_timestamp < target || mark.end <= self.floor);
        while let Some(header) = cursor.peek()?
            && header.end_offset() <= self.below
        {
            check_epoch(&cursor, &header, &self.epochs)?;
            let (_, batch) = cursor.next_batch()?.expect("its header was just seen");
            if header.max_timestamp < target {
                continue;
            }
            let record = first_record_at_or_after(batch, target, self.floor);
            if let Some((offset, timestamp)) = record.map_err(|error| cursor.damage(error))? {
                return Ok(Some(TimestampAndOffset {
                    offset,
                    timestamp,
                    leader_epoch: header.leader_epoch,
                }));
            }
        }
        Ok(None)
    }

    fn cursor<'a>(&'a self, segment: &'a Segment, early: impl Fn(&Mark) -> bool) -> Cursor<'a> {
        let (mark, _) = segment.index.search(&self.folder, segment.id(), early);
        Cursor::new(&self.folder, segment, mark)
    }
}
