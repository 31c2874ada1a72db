//! Validates a compressed record as a stream, because a few kilobytes can decompress to a huge
//! record.

use millrace_ids::{Offset, Timestamp};

use super::BatchHeader;
use crate::compression::{DecompressError, Decompressor};
use crate::varint;

/// The fields of a record that a broker needs to validate or search a batch.
#[derive(Debug, PartialEq)]
pub(super) struct RecordSummary {
    pub(super) offset: Offset,
    pub(super) timestamp: Timestamp,
    pub(super) key_bytes: Option<usize>,
}

/// Consumes the next `size_bytes`. Returns `None` unless they are exactly one record.
#[inline(never)]
pub(super) fn scan_record(
    header: &BatchHeader,
    decompressor: &mut Decompressor<'_>,
    size_bytes: usize,
) -> Result<Option<RecordSummary>, DecompressError> {
    let mut scanner = RecordScanner { decompressor, remaining_bytes: size_bytes, failure: None };
    let summary = scanner.record(header);
    match scanner.failure {
        Some(error) => Err(error),
        None => Ok(summary),
    }
}

/// Each method returns `None` if the record is malformed, and also if decompression fails, in which
/// case it sets `failure`.
struct RecordScanner<'a, 'b> {
    decompressor: &'a mut Decompressor<'b>,
    remaining_bytes: usize,
    failure: Option<DecompressError>,
}

impl RecordScanner<'_, '_> {
    fn record(&mut self, header: &BatchHeader) -> Option<RecordSummary> {
        self.skip(1)?; // The attributes, which are unused.
        let timestamp_delta = self.varint(varint::take_long)?;
        let offset_delta = self.varint(varint::take_int)?;
        let key_bytes = self.skip_nullable()?;
        self.skip_nullable()?;
        for _ in 0..u32::try_from(self.varint(varint::take_int)?).ok()? {
            let has_name = self.skip_nullable()?.is_some();
            self.skip_nullable().filter(|_| has_name)?;
        }
        let (offset, timestamp) = header.resolve_deltas(offset_delta, timestamp_delta)?;
        (self.remaining_bytes == 0).then_some(RecordSummary { offset, timestamp, key_bytes })
    }

    /// Skips a nullable field. The inner value is the field's size, or `None` if the field is null.
    fn skip_nullable(&mut self) -> Option<Option<usize>> {
        match self.varint(varint::take_int)? {
            -1 => Some(None),
            length => self.skip(usize::try_from(length).ok()?).map(|()| Some(length as usize)),
        }
    }

    fn varint<T>(&mut self, take: fn(&mut &[u8]) -> Option<T>) -> Option<T> {
        let unread = self.decompressor.peek(varint::MAX_LONG_BYTES);
        let unread = unread.map_err(|error| self.failure = Some(error)).ok()?;
        let mut rest = unread;
        let value = take(&mut rest)?;
        let size_bytes = unread.len() - rest.len();
        self.skip(size_bytes).map(|()| value)
    }

    fn skip(&mut self, size_bytes: usize) -> Option<()> {
        self.remaining_bytes = self.remaining_bytes.checked_sub(size_bytes)?;
        let skipped = self.decompressor.skip(size_bytes);
        skipped.map_err(|error| self.failure = Some(error)).ok()?.then_some(())
    }
}
