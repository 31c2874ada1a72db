//! Tombstones that a mirror writes in place of those that its source has compacted away.

use std::ops::Range;

use bytes::{BufMut, BytesMut};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};

use super::builder::put_nullable;
use super::header::{position, set_field};
use super::rewrite::rewrite_adding;
use super::{BatchError, BatchHeader, Record, Records, empty_batch};
use crate::varint;

/// This record header distinguishes a restored tombstone from a copied record. Its value is empty.
const RESTORED_HEADER: &str = "millrace.restored";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tombstone {
    pub key: Box<[u8]>,
    pub timestamp: Timestamp,
}

/// A record that is encoded for one particular batch, including its length prefix.
pub(super) struct EncodedRecord {
    pub(super) offset: Offset,
    pub(super) timestamp: Timestamp,
    pub(super) bytes: Vec<u8>,
}

/// Returns a batch that spans `offsets`, has no producer id, and holds only these tombstones.
///
/// # Panics
/// If `offsets` is empty, or is longer than a batch can span.
pub fn tombstone_batch(
    offsets: Range<Offset>,
    tombstones: &[(Offset, &Tombstone)],
) -> Result<BytesMut, BatchError> {
    let last_delta =
        i32::try_from(offsets.end - offsets.start - 1).expect("the offsets fit in one batch");
    let mut empty = empty_batch(offsets.start, LeaderEpoch(0));
    set_field(&mut empty, position::LAST_OFFSET_DELTA, last_delta.to_be_bytes());
    if let Some((_, first)) = tombstones.first() {
        set_field(&mut empty, position::BASE_TIMESTAMP, first.timestamp.0.to_be_bytes());
    }
    insert_tombstones(&empty, tombstones)
}

/// Returns `batch` with these tombstones added. They must be in order, and at offsets within the
/// batch that have no record.
pub fn insert_tombstones(
    batch: &[u8],
    tombstones: &[(Offset, &Tombstone)],
) -> Result<BytesMut, BatchError> {
    let header = BatchHeader::parse(batch)?;
    let added = Vec::from_iter(
        tombstones.iter().map(|&(offset, tombstone)| encode(&header, offset, tombstone)),
    );
    rewrite_adding(batch, header.codec, i32::MAX as usize, Records::stored, |_| true, &added)
}

pub(super) fn is_restored(record: &Record<'_>) -> bool {
    record.value.is_none()
        && record.headers.clone().any(|(name, _)| name == RESTORED_HEADER.as_bytes())
}

fn encode(header: &BatchHeader, offset: Offset, tombstone: &Tombstone) -> EncodedRecord {
    let mut body = vec![0];
    varint::put_signed(&mut body, tombstone.timestamp.0.wrapping_sub(header.base_timestamp.0));
    varint::put_signed(&mut body, offset - header.base_offset);
    put_nullable(&mut body, Some(&tombstone.key));
    put_nullable(&mut body, None);
    varint::put_signed(&mut body, 1);
    put_nullable(&mut body, Some(RESTORED_HEADER.as_bytes()));
    put_nullable(&mut body, Some(&[]));
    let mut bytes = Vec::new();
    varint::put_signed(&mut bytes, body.len() as i64);
    bytes.put_slice(&body);
    EncodedRecord { offset, timestamp: tombstone.timestamp, bytes }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batch::{BatchBuilder, Codec, MirroredBatches, first_difference, rewrite};

    #[test]
    fn tombstones_take_the_offsets_of_removed_records_and_are_no_difference() {
        // The larger records are rewritten as a stream.
        for value_bytes in [1, 2 << 20] {
            let mut builder = BatchBuilder::new();
            let value = vec![7; value_bytes];
            for key in [b"a", b"b", b"c", b"d"] {
                builder.record(Timestamp(50), Some(key), Some(&value));
            }
            let whole = builder.build_at(Offset(10), LeaderEpoch(0));
            let part = rewrite(&whole, Codec::Lz4, |record| record.offset == Offset(11)).unwrap();
            let tombstone = Tombstone { key: b"x"[..].into(), timestamp: Timestamp(3) };
            let added = [(Offset(10), &tombstone), (Offset(13), &tombstone)];
            let filled = insert_tombstones(&part, &added).unwrap();
            let alone = tombstone_batch(Offset(10)..Offset(14), &added).unwrap();

            let (first, last) = ((10, 3, b'x', None), (13, 3, b'x', None));
            let kept = (11, 50, b'b', Some(value_bytes));
            for (batch, expected) in [(filled, vec![first, kept, last]), (alone, vec![first, last])]
            {
                assert_eq!(MirroredBatches::check(&batch).unwrap().size_bytes(), batch.len());
                let mut records = Records::stored(&batch).unwrap();
                let mut found = Vec::new();
                while let Some(record) = records.next_record().unwrap() {
                    let (key, size) = (record.key.unwrap()[0], record.value.map(<[u8]>::len));
                    found.push((record.offset.0, record.timestamp.0, key, size));
                }
                drop(records);
                assert_eq!(found, expected);
                assert_eq!(first_difference(&batch, &whole), Ok(None));
            }
        }
    }
}
