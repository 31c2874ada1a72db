//! Checking a compressed record as it streams by, since a few kilobytes can inflate to a huge one.

use millrace_ids::{Offset, Timestamp};

use super::BatchHeader;
use crate::compression::{DecompressError, Inflater};
use crate::varint;

/// What a broker needs to know of a record.
#[derive(Debug, PartialEq)]
pub(super) struct Outline {
    pub(super) offset: Offset,
    pub(super) timestamp: Timestamp,
    pub(super) key_bytes: Option<usize>,
}

/// Reads past the next `size_bytes`; `None` unless they are exactly one record.
#[inline(never)]
pub(super) fn skim(
    header: &BatchHeader,
    inflater: &mut Inflater<'_>,
    size_bytes: usize,
) -> Result<Option<Outline>, DecompressError> {
    let mut skimmer = Skimmer { inflater, rest_bytes: size_bytes, failure: None };
    let outline = skimmer.record(header);
    skimmer.failure.map_or(Ok(outline), Err)
}

/// Each method gives `None` for a malformed record, and for a `failure` to inflate.
struct Skimmer<'a, 'b> {
    inflater: &'a mut Inflater<'b>,
    rest_bytes: usize,
    failure: Option<DecompressError>,
}

impl Skimmer<'_, '_> {
    fn record(&mut self, header: &BatchHeader) -> Option<Outline> {
        self.skip(1)?; // The attributes, which are unused.
        let timestamp_delta = self.varint(varint::take_long)?;
        let offset_delta = self.varint(varint::take_int)?;
        let key_bytes = self.skip_nullable()?;
        self.skip_nullable()?;
        for _ in 0..u32::try_from(self.varint(varint::take_int)?).ok()? {
            let has_name = self.skip_nullable()?.is_some();
            self.skip_nullable().filter(|_| has_name)?;
        }
        let (offset, timestamp) = header.place(offset_delta, timestamp_delta)?;
        (self.rest_bytes == 0).then_some(Outline { offset, timestamp, key_bytes })
    }

    /// Returns the field's size, unless it is null.
    fn skip_nullable(&mut self) -> Option<Option<usize>> {
        match self.varint(varint::take_int)? {
            -1 => Some(None),
            length => self.skip(usize::try_from(length).ok()?).map(|()| Some(length as usize)),
        }
    }

    fn varint<T>(&mut self, take: fn(&mut &[u8]) -> Option<T>) -> Option<T> {
        let unread = self.inflater.peek(varint::MAX_LONG_BYTES);
        let unread = unread.map_err(|error| self.failure = Some(error)).ok()?;
        let mut rest = unread;
        let value = take(&mut rest)?;
        let size_bytes = unread.len() - rest.len();
        self.skip(size_bytes).map(|()| value)
    }

    fn skip(&mut self, size_bytes: usize) -> Option<()> {
        self.rest_bytes = self.rest_bytes.checked_sub(size_bytes)?;
        let skipped = self.inflater.skip(size_bytes);
        skipped.map_err(|error| self.failure = Some(error)).ok()?.then_some(())
    }
}
