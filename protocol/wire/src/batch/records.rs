//! The records inside a batch, read without allocating for any of them.

use millrace_cluster::{Offset, Timestamp};

use super::outline::{Outline, skim};
use super::{BatchError, Codec, HEADER_BYTES, Header};
use crate::compression::Inflater;
use crate::varint;

/// A larger compressed record is never held whole for the sake of its outline.
const MAX_HELD_RECORD_BYTES: usize = 64 << 10;

/// Reads the records of one batch in order, inflating them as it goes.
///
/// It is not an `Iterator`, since a record may borrow a buffer that the next one overwrites.
#[derive(Debug)]
pub struct Records<'a> {
    header: Header,
    source: Source<'a>,
    next_index: i32,
}

#[derive(Debug)]
enum Source<'a> {
    Plain(&'a [u8]),
    Compressed(Inflater<'a>),
}

/// One record, as a consumer sees it.
#[derive(Clone, Debug)]
pub struct Record<'a> {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: RecordHeaders<'a>,
    /// Without the length that precedes it.
    pub(super) encoded: &'a [u8],
}

/// A record's headers: each a name, and a value that may be null.
#[derive(Clone, Debug)]
pub struct RecordHeaders<'a>(&'a [u8]);

impl<'a> Records<'a> {
    /// Opens the batch at the start of `batch`. Its checksum is not checked.
    pub fn new(batch: &'a [u8], max_inflated_bytes: usize) -> Result<Self, BatchError> {
        let header = Header::parse(batch)?;
        Ok(Self::of(header, &header.whole(batch)?[HEADER_BYTES..], max_inflated_bytes))
    }

    /// A stored batch met its topic's limit when it was produced, and must stay readable if that falls.
    pub fn stored(batch: &'a [u8]) -> Result<Self, BatchError> {
        Self::new(batch, i32::MAX as usize)
    }

    pub(super) fn of(header: Header, body: &'a [u8], max_inflated_bytes: usize) -> Self {
        let source = match header.codec {
            Codec::None => Source::Plain(body),
            codec => Source::Compressed(Inflater::new(codec, body, max_inflated_bytes)),
        };
        Records { header, source, next_index: 0 }
    }

    /// The next record; `None` once the stated number are read and no byte is left.
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, BatchError> {
        let record = self.next_index;
        let Some(size_bytes) = self.next_size()? else { return Ok(None) };
        let parsed = self.source.take(size_bytes)?.and_then(|bytes| parse(&self.header, bytes));
        parsed.map(Some).ok_or(BatchError::Record { record })
    }

    /// Checks the next record as [`Self::next_record`] does, in memory that does not grow with it.
    #[inline(always)]
    pub(super) fn next_outline(&mut self) -> Result<Option<Outline>, BatchError> {
        let record = self.next_index;
        let Some(size_bytes) = self.next_size()? else { return Ok(None) };
        let outline = match &mut self.source {
            Source::Compressed(inflater) if size_bytes > MAX_HELD_RECORD_BYTES => {
                skim(&self.header, inflater, size_bytes)?
            }
            source => source.take(size_bytes)?.and_then(|bytes| {
                let Record { offset, timestamp, key, .. } = parse(&self.header, bytes)?;
                Some(Outline { offset, timestamp, has_key: key.is_some() })
            }),
        };
        match outline {
            Some(outline) => Ok(Some(outline)),
            None => Err(BatchError::Record { record }),
        }
    }

    /// Moves past the length that starts the next record.
    #[inline(always)]
    fn next_size(&mut self) -> Result<Option<usize>, BatchError> {
        let record = self.next_index;
        let unread = self.source.peek(varint::MAX_INT_BYTES)?;
        if record == self.header.record_count {
            return match unread {
                [] => Ok(None),
                _ => Err(BatchError::BytesAfterRecords { record_count: record }),
            };
        }
        let mut rest = unread;
        let Some(size_bytes) = take_length(&mut rest) else {
            return Err(BatchError::Record { record });
        };
        let prefix_bytes = unread.len() - rest.len();
        self.source.take(prefix_bytes)?;
        self.next_index += 1;
        Ok(Some(size_bytes))
    }
}

/// The first record in a stored `batch` whose timestamp is `target` or later, from `from` on.
pub fn first_record_at_or_after(
    batch: &[u8],
    target: Timestamp,
    from: Offset,
) -> Result<Option<(Offset, Timestamp)>, BatchError> {
    let mut records = Records::stored(batch)?;
    if records.header.max_timestamp < target {
        return Ok(None);
    }
    while let Some(record) = records.next_outline()? {
        if record.timestamp >= target && record.offset >= from {
            return Ok(Some((record.offset, record.timestamp)));
        }
    }
    Ok(None)
}

impl Source<'_> {
    /// At least `wanted_bytes` of what is unread, or all of it if there is less.
    #[inline(always)]
    fn peek(&mut self, wanted_bytes: usize) -> Result<&[u8], BatchError> {
        match self {
            Source::Plain(rest) => Ok(rest),
            Source::Compressed(inflater) => Ok(inflater.peek(wanted_bytes)?),
        }
    }

    /// Exactly the next `size_bytes`; `None` if fewer are left.
    #[inline(always)]
    fn take(&mut self, size_bytes: usize) -> Result<Option<&[u8]>, BatchError> {
        match self {
            Source::Plain(rest) => Ok(rest.split_off(..size_bytes)),
            Source::Compressed(inflater) => Ok(inflater.take(size_bytes)?),
        }
    }
}

/// `None` unless `bytes` are exactly one record.
#[inline(always)]
fn parse<'a>(header: &Header, bytes: &'a [u8]) -> Option<Record<'a>> {
    let (_unused_attributes, mut rest) = bytes.split_first()?;
    let timestamp_delta = varint::take_long(&mut rest)?;
    let offset_delta = varint::take_int(&mut rest)?;
    let key = take_nullable(&mut rest)?;
    let value = take_nullable(&mut rest)?;
    let header_count = take_length(&mut rest)?;
    let headers = RecordHeaders(rest);
    for _ in 0..header_count {
        take_header(&mut rest)?;
    }
    let (offset, timestamp) = header.place(offset_delta, timestamp_delta)?;
    rest.is_empty().then_some(Record { offset, timestamp, key, value, headers, encoded: bytes })
}

impl<'a> Iterator for RecordHeaders<'a> {
    type Item = (&'a [u8], Option<&'a [u8]>);

    fn next(&mut self) -> Option<Self::Item> {
        take_header(&mut self.0)
    }
}

#[inline]
fn take_header<'a>(input: &mut &'a [u8]) -> Option<(&'a [u8], Option<&'a [u8]>)> {
    Some((take_nullable(input)??, take_nullable(input)?))
}

#[inline(always)]
fn take_nullable<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    match varint::take_int(input)? {
        -1 => Some(None),
        length => input.split_off(..usize::try_from(length).ok()?).map(Some),
    }
}

#[inline(always)]
fn take_length(input: &mut &[u8]) -> Option<usize> {
    usize::try_from(varint::take_int(input)?).ok()
}
