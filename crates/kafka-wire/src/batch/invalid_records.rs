//! The records of a well-formed batch that its topic does not allow. The producer is told their
//! indexes (KIP-467), so that it can tell them from the records that only shared their batch.

use std::fmt;
use std::ops::RangeInclusive;

use millrace_ids::Timestamp;

/// The limit on the invalid records that a Produce response names. It is librdkafka's default limit
/// on the records of a batch. A few compressed bytes can hold millions of invalid records.
pub const MAX_NAMED_RECORDS: usize = 10_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecordFault {
    MissingKey,
    Timestamp,
}

/// Invariant: in an error, `records` is not empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InvalidRecords {
    /// The index in the batch and the fault of each record, in the order of the indexes.
    records: Vec<(i32, RecordFault)>,
    allowed_timestamps: RangeInclusive<Timestamp>,
    /// The index and the timestamp of the first record whose timestamp is not allowed.
    first_invalid_timestamp: Option<(i32, Timestamp)>,
}

impl InvalidRecords {
    pub(super) fn new(allowed_timestamps: RangeInclusive<Timestamp>) -> InvalidRecords {
        InvalidRecords { records: Vec::new(), allowed_timestamps, first_invalid_timestamp: None }
    }

    pub(super) fn add_missing_key(&mut self, record: i32) {
        self.records.push((record, RecordFault::MissingKey));
    }

    pub(super) fn add_timestamp(&mut self, record: i32, found: Timestamp) {
        self.records.push((record, RecordFault::Timestamp));
        self.first_invalid_timestamp.get_or_insert((record, found));
    }

    pub fn records(&self) -> &[(i32, RecordFault)] {
        &self.records
    }

    pub fn has_invalid_timestamp(&self) -> bool {
        self.first_invalid_timestamp.is_some()
    }

    /// Keeps only the first `count` records, but at least one.
    pub fn truncate(&mut self, count: usize) {
        self.records.truncate(count.max(1));
        self.records.shrink_to_fit();
    }

    /// Returns the message for every record that has this fault.
    pub fn describe(&self, fault: RecordFault) -> String {
        let (earliest, latest) = (self.allowed_timestamps.start(), self.allowed_timestamps.end());
        match fault {
            RecordFault::MissingKey => {
                "the record has no key, which a compacted topic requires".to_owned()
            }
            RecordFault::Timestamp => {
                format!("the record's timestamp is outside {} to {}", earliest.0, latest.0)
            }
        }
    }
}

impl fmt::Display for InvalidRecords {
    /// Describes the first record whose fault decides the error code.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (earliest, latest) = (self.allowed_timestamps.start(), self.allowed_timestamps.end());
        match self.first_invalid_timestamp {
            Some((record, found)) => write!(
                formatter,
                "record {record} has the timestamp {}, outside {} to {}",
                found.0, earliest.0, latest.0
            ),
            None => {
                let (record, _) = self.records[0];
                write!(formatter, "record {record} has no key, which a compacted topic requires")
            }
        }
    }
}
