//! The records inside a batch, read without allocating for any of them.

use millrace_ids::{Offset, Timestamp};

use super::outline::{Outline, skim};
use super::{BatchError, BatchHeader, Codec, HEADER_BYTES};
use crate::compression::{self, Inflater};
use crate::varint;

/// A larger compressed record is never held whole for the sake of its outline.
const MAX_HELD_RECORD_BYTES: usize = 64 << 10;
/// A record's attributes, its two deltas and the length of its key.
const MAX_PREAMBLE_BYTES: usize = 1 + varint::MAX_LONG_BYTES + 2 * varint::MAX_INT_BYTES;

/// Reads the records of one batch in order, inflating them as it goes.
///
/// It is not an `Iterator`, since a record may borrow a buffer that the next one overwrites.
#[derive(Debug)]
pub struct Records<'a> {
    header: BatchHeader,
    source: Source<'a>,
    next_index: i32,
    /// The size of a record whose head was the last to be read. All of it is still in the source.
    large_record_bytes: usize,
    /// Whether reading heads or outlines has yet to wait its turn for memory.
    needs_turn: bool,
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
    /// Without the length that precedes it. It is empty in the head of a large record.
    pub(super) encoded: &'a [u8],
    pub(super) size_bytes: usize,
}

/// A record's headers: each a name, and a value that may be null.
#[derive(Clone, Debug)]
pub struct RecordHeaders<'a>(&'a [u8]);

impl<'a> Records<'a> {
    /// Opens the batch at the start of `batch`. Its checksum is not checked.
    pub fn new(batch: &'a [u8], max_inflated_bytes: usize) -> Result<Self, BatchError> {
        let header = BatchHeader::parse(batch)?;
        Ok(Self::of(header, &header.whole(batch)?[HEADER_BYTES..], max_inflated_bytes))
    }

    /// A stored batch met its topic's limit when it was produced, and must stay readable if that falls.
    pub fn stored(batch: &'a [u8]) -> Result<Self, BatchError> {
        Self::new(batch, i32::MAX as usize).map(Self::taking_turns)
    }

    pub(super) fn taking_turns(self) -> Self {
        Records { needs_turn: true, ..self }
    }

    pub(super) fn of(header: BatchHeader, body: &'a [u8], max_inflated_bytes: usize) -> Self {
        let source = match header.codec {
            Codec::None => Source::Plain(body),
            codec => Source::Compressed(Inflater::new(codec, body, max_inflated_bytes)),
        };
        Records { header, source, next_index: 0, large_record_bytes: 0, needs_turn: false }
    }

    /// The next record; `None` once the stated number are read and no byte is left.
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, BatchError> {
        let record = self.next_index;
        let Some(size_bytes) = self.next_size()? else { return Ok(None) };
        let parsed = self.source.take(size_bytes)?.and_then(|bytes| parse(&self.header, bytes));
        parsed.map(Some).ok_or(BatchError::Record { record })
    }

    /// As [`Self::next_record`], in memory that grows only with the key. A large compressed record
    /// comes without headers, and its value is empty unless it is null.
    ///
    /// In a stored batch that needs much memory, this blocks while another thread reads such a one.
    pub fn next_record_head(&mut self) -> Result<Option<Record<'_>>, BatchError> {
        self.await_turn();
        let record = self.next_index;
        let Some(size_bytes) = self.next_size()? else { return Ok(None) };
        let is_compressed = matches!(self.source, Source::Compressed(_));
        let parsed = if is_compressed && size_bytes > MAX_HELD_RECORD_BYTES {
            self.large_record_bytes = size_bytes;
            let key_end = key_end(self.source.peek(MAX_PREAMBLE_BYTES)?);
            let key_end =
                key_end.filter(|&end| end < size_bytes).ok_or(BatchError::Record { record })?;
            let head = self.source.peek(key_end + varint::MAX_INT_BYTES)?;
            parse_head(&self.header, head, size_bytes)
        } else {
            self.source.take(size_bytes)?.and_then(|bytes| parse(&self.header, bytes))
        };
        parsed.map(Some).ok_or(BatchError::Record { record })
    }

    /// If only the head of the last record was read, hands all of that record to `write`, in pieces.
    pub(super) fn pass_large_record(
        &mut self,
        mut write: impl FnMut(&[u8]) -> Result<(), BatchError>,
    ) -> Result<(), BatchError> {
        while self.large_record_bytes > 0 {
            let size_bytes = self.source.peek(1)?.len().clamp(1, self.large_record_bytes);
            let piece = self.source.take(size_bytes)?;
            write(piece.ok_or(BatchError::Record { record: self.next_index - 1 })?)?;
            self.large_record_bytes -= size_bytes;
        }
        Ok(())
    }

    pub(super) fn await_turn(&mut self) {
        if std::mem::take(&mut self.needs_turn)
            && let Source::Compressed(inflater) = &mut self.source
        {
            inflater.await_turn();
        }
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
                Some(Outline { offset, timestamp, key_bytes: key.map(<[u8]>::len) })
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
        if self.large_record_bytes > 0 {
            self.pass_large_record(|_| Ok(()))?;
        }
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

/// The memory that reading the records of `batch` takes, besides a few small buffers: zstd's history,
/// or the largest block. It never takes much more than the records' own size, either.
pub fn decompression_memory_bytes(header: &BatchHeader, batch: &[u8]) -> usize {
    compression::working_bytes(header.codec, batch.get(HEADER_BYTES..).unwrap_or_default())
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
    records.await_turn();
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
fn parse<'a>(header: &BatchHeader, bytes: &'a [u8]) -> Option<Record<'a>> {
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
    let (encoded, size_bytes) = (bytes, bytes.len());
    rest.is_empty().then_some(Record {
        offset,
        timestamp,
        key,
        value,
        headers,
        encoded,
        size_bytes,
    })
}

/// Where the key ends, in a record that starts with `bytes`.
fn key_end(bytes: &[u8]) -> Option<usize> {
    let mut rest = bytes.get(1..)?;
    varint::take_long(&mut rest)?;
    varint::take_int(&mut rest)?;
    let key_bytes = varint::take_int(&mut rest)?.max(0) as usize;
    Some(bytes.len() - rest.len() + key_bytes)
}

fn parse_head<'a>(header: &BatchHeader, head: &'a [u8], size_bytes: usize) -> Option<Record<'a>> {
    let mut rest = head.get(1..)?;
    let timestamp_delta = varint::take_long(&mut rest)?;
    let (offset, timestamp) = header.place(varint::take_int(&mut rest)?, timestamp_delta)?;
    let key = take_nullable(&mut rest)?;
    let value = (varint::take_int(&mut rest)? >= 0).then_some(&[][..]);
    let headers = RecordHeaders(&[]);
    Some(Record { offset, timestamp, key, value, headers, encoded: &[], size_bytes })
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
