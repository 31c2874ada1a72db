//! Reads the records inside a batch, without allocating for any of them.

use millrace_ids::{Offset, Timestamp};

use super::summary::{RecordSummary, scan_record};
use super::{BatchError, BatchHeader, Codec, HEADER_BYTES};
use crate::compression::{self, Decompressor};
use crate::varint;

/// A larger compressed record is never held whole when only its head or its summary is needed.
const MAX_HELD_RECORD_BYTES: usize = 64 << 10;
/// The maximum size of a record's attributes, its two deltas and the length of its key.
const MAX_PREAMBLE_BYTES: usize = 1 + varint::MAX_LONG_BYTES + 2 * varint::MAX_INT_BYTES;

/// Reads the records of one batch in order, and decompresses them as it goes.
///
/// It is not an `Iterator`, because a record may borrow a buffer that the next record overwrites.
#[derive(Debug)]
pub struct Records<'a> {
    header: BatchHeader,
    source: Source<'a>,
    next_index: i32,
    /// If only the head of the last record was read, this is the record's size, and all of the
    /// record is still in `source`. Otherwise it is 0.
    large_record_bytes: usize,
    /// Whether [`Records::acquire_permit_if_large`] has yet to run before heads or summaries are read.
    needs_permit: bool,
}

#[derive(Debug)]
enum Source<'a> {
    Plain(&'a [u8]),
    Compressed(Decompressor<'a>),
}

/// One record, as a consumer sees it.
#[derive(Clone, Debug)]
pub struct Record<'a> {
    pub offset: Offset,
    pub timestamp: Timestamp,
    pub key: Option<&'a [u8]>,
    pub value: Option<&'a [u8]>,
    pub headers: RecordHeaders<'a>,
    /// The encoded record, without the length that precedes it. It is empty in the head of a large
    /// record.
    pub(super) encoded: &'a [u8],
    pub(super) size_bytes: usize,
}

/// A record's headers: each a name, and a value that may be null.
#[derive(Clone, Debug)]
pub struct RecordHeaders<'a>(&'a [u8]);

impl<'a> Records<'a> {
    /// Opens the batch at the start of `batch`. Its checksum is not checked.
    pub fn new(batch: &'a [u8], max_decompressed_bytes: usize) -> Result<Self, BatchError> {
        let header = BatchHeader::parse(batch)?;
        Ok(Self::from_body(
            header,
            &header.batch_bytes(batch)?[HEADER_BYTES..],
            max_decompressed_bytes,
        ))
    }

    /// Opens a stored batch, with no limit on its decompressed size. The batch met its topic's
    /// limit when it was produced, and must stay readable if that limit is lowered.
    pub fn stored(batch: &'a [u8]) -> Result<Self, BatchError> {
        Self::new(batch, i32::MAX as usize).map(Self::without_memory_budget)
    }

    /// Marks this reader as one that has no memory budget, and so needs the permit for large
    /// batches.
    pub(super) fn without_memory_budget(self) -> Self {
        Records { needs_permit: true, ..self }
    }

    pub(super) fn from_body(
        header: BatchHeader,
        body: &'a [u8],
        max_decompressed_bytes: usize,
    ) -> Self {
        let source = match header.codec {
            Codec::None => Source::Plain(body),
            codec => Source::Compressed(Decompressor::new(codec, body, max_decompressed_bytes)),
        };
        Records { header, source, next_index: 0, large_record_bytes: 0, needs_permit: false }
    }

    /// Returns the next record, or `None` once the stated number of records have been read and no
    /// byte is left.
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, BatchError> {
        let record = self.next_index;
        let Some(size_bytes) = self.next_size()? else { return Ok(None) };
        let parsed = self.source.take(size_bytes)?.and_then(|bytes| parse(&self.header, bytes));
        parsed.map(Some).ok_or(BatchError::Record { record })
    }

    /// Like [`Self::next_record`], but in memory that grows only with the key. A large compressed
    /// record is returned without headers, and its value is empty unless it is null.
    ///
    /// For a stored batch that needs much memory, this blocks while another thread reads such a
    /// batch.
    pub fn next_record_head(&mut self) -> Result<Option<Record<'_>>, BatchError> {
        self.acquire_permit_if_large();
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

    /// If only the head of the last record was read, passes all of that record to `write`, in
    /// pieces.
    pub(super) fn stream_large_record(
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

    /// Blocks until this reader has the permit for large batches, if it needs one.
    pub(super) fn acquire_permit_if_large(&mut self) {
        if std::mem::take(&mut self.needs_permit)
            && let Source::Compressed(decompressor) = &mut self.source
        {
            decompressor.acquire_permit_if_large();
        }
    }

    /// Checks the next record as [`Self::next_record`] does, in memory that does not grow with it.
    #[inline(always)]
    pub(super) fn next_summary(&mut self) -> Result<Option<RecordSummary>, BatchError> {
        let record = self.next_index;
        let Some(size_bytes) = self.next_size()? else { return Ok(None) };
        let summary = match &mut self.source {
            Source::Compressed(decompressor) if size_bytes > MAX_HELD_RECORD_BYTES => {
                scan_record(&self.header, decompressor, size_bytes)?
            }
            source => source.take(size_bytes)?.and_then(|bytes| {
                let Record { offset, timestamp, key, .. } = parse(&self.header, bytes)?;
                Some(RecordSummary { offset, timestamp, key_bytes: key.map(<[u8]>::len) })
            }),
        };
        match summary {
            Some(summary) => Ok(Some(summary)),
            None => Err(BatchError::Record { record }),
        }
    }

    /// Consumes the length that starts the next record, and returns it.
    #[inline(always)]
    fn next_size(&mut self) -> Result<Option<usize>, BatchError> {
        if self.large_record_bytes > 0 {
            self.stream_large_record(|_| Ok(()))?;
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

/// Returns the memory that reading the records of `batch` needs, besides a few small buffers. That
/// is zstd's history, or the largest block. Reading also never takes much more than the records'
/// own size.
pub fn decompression_memory_bytes(header: &BatchHeader, batch: &[u8]) -> usize {
    compression::working_bytes(header.codec, batch.get(HEADER_BYTES..).unwrap_or_default())
}

/// Returns the first record of a stored `batch` whose timestamp is at least `target` and whose
/// offset is at least `from`.
pub fn first_record_at_or_after(
    batch: &[u8],
    target: Timestamp,
    from: Offset,
) -> Result<Option<(Offset, Timestamp)>, BatchError> {
    let mut records = Records::stored(batch)?;
    if records.header.max_timestamp < target {
        return Ok(None);
    }
    records.acquire_permit_if_large();
    while let Some(record) = records.next_summary()? {
        if record.timestamp >= target && record.offset >= from {
            return Ok(Some((record.offset, record.timestamp)));
        }
    }
    Ok(None)
}

impl Source<'_> {
    /// Returns at least `wanted_bytes` of the unread bytes, or all of them if fewer are left.
    #[inline(always)]
    fn peek(&mut self, wanted_bytes: usize) -> Result<&[u8], BatchError> {
        match self {
            Source::Plain(rest) => Ok(rest),
            Source::Compressed(decompressor) => Ok(decompressor.peek(wanted_bytes)?),
        }
    }

    /// Consumes exactly the next `size_bytes`. Returns `None` if fewer are left.
    #[inline(always)]
    fn take(&mut self, size_bytes: usize) -> Result<Option<&[u8]>, BatchError> {
        match self {
            Source::Plain(rest) => Ok(rest.split_off(..size_bytes)),
            Source::Compressed(decompressor) => Ok(decompressor.take(size_bytes)?),
        }
    }
}

/// Returns `None` unless `bytes` are exactly one record.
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
    let (offset, timestamp) = header.resolve_deltas(offset_delta, timestamp_delta)?;
    if !rest.is_empty() {
        return None;
    }
    Some(Record { offset, timestamp, key, value, headers, encoded: bytes, size_bytes: bytes.len() })
}

/// Returns the position at which the key ends, in a record that starts with `bytes`.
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
    let (offset, timestamp) =
        header.resolve_deltas(varint::take_int(&mut rest)?, timestamp_delta)?;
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
