//! Rewrites a batch with fewer records or another codec. Offsets and sequence numbers do not
//! change.

use std::io::Write;

use bytes::{BufMut, BytesMut};
use millrace_ids::Timestamp;

use super::header::{HEADER_BYTES, NO_TIMESTAMP, flag, position, set_field, write_crc};
use super::tombstones::EncodedRecord;
use super::{BatchError, BatchHeader, Codec, Record, Records};
use crate::compression::{compress, compress_stream};
use crate::varint;

/// If the kept records are larger than this, they are not buffered, but decompressed a second time.
const MAX_HELD_BYTES: usize = 1 << 20;

/// Returns the stored batch at the start of `batch` with only the records that `keep` accepts,
/// which may be none. `keep` receives [heads](Records::next_record_head), and may be called twice
/// for each.
pub fn rewrite(
    batch: &[u8],
    codec: Codec,
    keep: impl FnMut(&Record<'_>) -> bool,
) -> Result<BytesMut, BatchError> {
    rewrite_within(batch, codec, i32::MAX as usize, Records::stored, keep)
}

/// Like [`rewrite`], but fails as soon as the result exceeds `max_bytes`.
pub(super) fn rewrite_within<'a>(
    batch: &'a [u8],
    codec: Codec,
    max_bytes: usize,
    open: impl Fn(&'a [u8]) -> Result<Records<'a>, BatchError>,
    keep: impl FnMut(&Record<'_>) -> bool,
) -> Result<BytesMut, BatchError> {
    rewrite_adding(batch, codec, max_bytes, open, keep, &[])
}

/// Also inserts the records in `added`. They must be in order, and at offsets of the batch that no
/// kept record has.
pub(super) fn rewrite_adding<'a>(
    batch: &'a [u8],
    codec: Codec,
    max_bytes: usize,
    open: impl Fn(&'a [u8]) -> Result<Records<'a>, BatchError>,
    mut keep: impl FnMut(&Record<'_>) -> bool,
    added: &[EncodedRecord],
) -> Result<BytesMut, BatchError> {
    let header = BatchHeader::parse(batch)?;
    let mut body = Vec::new();
    let mut body_bytes = 0;
    let (count, max_timestamp) = copy_kept(open(batch)?, &mut keep, added, |piece| {
        body_bytes += piece.len();
        if body_bytes <= MAX_HELD_BYTES {
            body.extend_from_slice(piece);
        }
        Ok(())
    })?;
    // Some clients cannot decompress an empty payload.
    let codec = if count == 0 { Codec::None } else { codec };
    let mut out = BytesMut::from(&batch[..HEADER_BYTES]);
    let max_bytes = max_bytes.min(i32::MAX as usize);
    if body_bytes <= MAX_HELD_BYTES {
        compress(codec, &body, &mut out);
    } else {
        drop(body);
        let limited_out = (&mut out).limit(max_bytes.saturating_sub(HEADER_BYTES)).writer();
        let records = open(batch)?;
        // The first pass has read every record, so only the size limit can fail this one.
        let too_large = || BatchError::TooLargeRecompressed { max_bytes };
        let write_input = |encoder: &mut dyn Write| {
            let write = |piece: &[u8]| encoder.write_all(piece).map_err(|_| too_large());
            copy_kept(records, &mut keep, added, write).map(drop).map_err(std::io::Error::other)
        };
        compress_stream(codec, body_bytes, limited_out, write_input).map_err(|_| too_large())?;
    }
    if out.len() > max_bytes {
        return Err(BatchError::TooLarge { size_bytes: out.len(), max_bytes });
    }
    let length = (out.len() - position::LEADER_EPOCH) as i32;
    let attributes = header.attributes & !flag::CODEC | codec as i16;
    set_field(&mut out, position::LENGTH, length.to_be_bytes());
    set_field(&mut out, position::ATTRIBUTES, attributes.to_be_bytes());
    set_field(&mut out, position::MAX_TIMESTAMP, max_timestamp.0.to_be_bytes());
    set_field(&mut out, position::RECORD_COUNT, count.to_be_bytes());
    write_crc(&mut out);
    Ok(out)
}

/// Passes the kept and the added records to `write`, in order and in pieces. Returns their number
/// and their maximum timestamp.
fn copy_kept(
    mut records: Records<'_>,
    keep: &mut impl FnMut(&Record<'_>) -> bool,
    added: &[EncodedRecord],
    mut write: impl FnMut(&[u8]) -> Result<(), BatchError>,
) -> Result<(i32, Timestamp), BatchError> {
    let mut count = added.len() as i32;
    let mut length_prefix = Vec::new();
    let mut max_timestamp =
        added.iter().map(|record| record.timestamp).fold(NO_TIMESTAMP, Timestamp::max);
    let mut added = added.iter().peekable();
    while let Some(record) = records.next_record_head()? {
        while let Some(earlier) = added.next_if(|next| next.offset < record.offset) {
            write(&earlier.bytes)?;
        }
        if keep(&record) {
            count += 1;
            max_timestamp = max_timestamp.max(record.timestamp);
            length_prefix.clear();
            varint::put_signed(&mut length_prefix, record.size_bytes as i64);
            write(&length_prefix)?;
            write(record.encoded)?;
            records.stream_large_record(&mut write)?;
        }
    }
    added.try_for_each(|later| write(&later.bytes))?;
    Ok((count, max_timestamp))
}
