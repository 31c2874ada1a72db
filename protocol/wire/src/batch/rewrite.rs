//! Making a batch anew, with fewer records or another codec. Offsets and sequence numbers stay.

use bytes::BytesMut;

use super::header::{HEADER_BYTES, NO_TIMESTAMP, at, flag, seal, set_field};
use super::{BatchError, Codec, Header, Record, Records};
use crate::compression::compress;
use crate::varint;

/// The batch at the start of `batch` with only the records that `keep` accepts, which may be none.
pub fn rewrite(
    batch: &[u8],
    codec: Codec,
    mut keep: impl FnMut(&Record<'_>) -> bool,
) -> Result<BytesMut, BatchError> {
    let header = Header::parse(batch)?;
    let mut records = Records::stored(batch)?;
    let (mut body, mut count, mut max_timestamp) = (Vec::new(), 0_i32, NO_TIMESTAMP);
    while let Some(record) = records.next_record()? {
        if keep(&record) {
            varint::put_signed(&mut body, record.encoded.len() as i64);
            body.extend_from_slice(record.encoded);
            (count, max_timestamp) = (count + 1, max_timestamp.max(record.timestamp));
        }
    }
    // Not every client can inflate nothing.
    let codec = if count == 0 { Codec::None } else { codec };
    let mut out = BytesMut::from(&batch[..HEADER_BYTES]);
    compress(codec, &body, &mut out);
    let too_large = BatchError::TooLarge { size_bytes: out.len(), max_bytes: i32::MAX as usize };
    let length = i32::try_from(out.len() - at::LEADER_EPOCH).map_err(|_| too_large)?;
    let attributes = header.attributes & !flag::CODEC | codec as i16;
    set_field(&mut out, at::LENGTH, length.to_be_bytes());
    set_field(&mut out, at::ATTRIBUTES, attributes.to_be_bytes());
    set_field(&mut out, at::MAX_TIMESTAMP, max_timestamp.0.to_be_bytes());
    set_field(&mut out, at::RECORD_COUNT, count.to_be_bytes());
    seal(&mut out);
    Ok(out)
}
