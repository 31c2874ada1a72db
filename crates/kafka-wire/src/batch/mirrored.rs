//! Batches that a mirror copies from another cluster's log into ours, at the same offsets.

use std::cmp::Ordering;

use bytes::{Bytes, BytesMut};
use millrace_ids::{LeaderEpoch, Offset};

use super::header::{HEADER_BYTES, NO_TIMESTAMP, position, set_field, write_crc};
use super::tombstones::is_restored;
use super::{
    BatchBuilder, BatchError, BatchHeader, Codec, MAX_DECOMPRESSED_BYTES, Record, Records, batches,
    rewrite,
};
use crate::request::MAX_FRAME_BYTES;

/// This bit is set in every producer id that was copied from a source, and in none that we issue.
pub const MIRRORED_PRODUCER_BIT: i64 = 1 << 62;

/// Complete and valid batches in offset order, whose producer ids cannot collide with ours.
#[derive(Debug, Default)]
pub struct MirroredBatches {
    bytes: BytesMut,
    headers: Vec<BatchHeader>,
}

impl MirroredBatches {
    /// Takes the valid batches at the start of `fetched`. Fails only if the first batch is invalid.
    pub fn check(fetched: &[u8]) -> Result<MirroredBatches, BatchError> {
        // A message in an older format may be shorter than a header.
        if let Err(old @ BatchError::Magic(_)) = BatchHeader::parse(fetched) {
            return Err(old);
        }
        let mut valid = MirroredBatches::default();
        valid.bytes.reserve(fetched.len());
        for batch in batches(fetched) {
            match batch.and_then(|(header, bytes)| valid.push(header, bytes)) {
                Ok(()) => {}
                Err(error) if valid.headers.is_empty() => return Err(error),
                Err(_) => break,
            }
        }
        Ok(valid)
    }

    pub fn size_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn base_offset(&self) -> Option<Offset> {
        self.headers.first().map(|first| first.base_offset)
    }

    pub fn iter(&self) -> impl Iterator<Item = (BatchHeader, &[u8])> {
        batches(&self.bytes).flatten()
    }

    /// Adds a batch unchanged. It must come from [`Self::iter`] or have been built by this crate,
    /// and must follow the last batch.
    pub fn push_checked(&mut self, batch: &[u8]) {
        let header = BatchHeader::parse(batch).expect("the batch was checked or built here");
        assert!(self.headers.last().is_none_or(|last| last.end_offset() <= header.base_offset));
        self.bytes.extend_from_slice(batch);
        self.headers.push(header);
    }

    /// Removes and returns the batches that start before `offset`.
    pub fn split_before(&mut self, offset: Offset) -> Bytes {
        let count = self.headers.partition_point(|header| header.base_offset < offset);
        let size_bytes = self.headers.drain(..count).map(|header| header.size_bytes).sum();
        self.bytes.split_to(size_bytes).freeze()
    }

    /// Drops the batches that end after `offset`, and returns whether there were any.
    pub fn truncate(&mut self, offset: Offset) -> bool {
        let count = self.headers.partition_point(|header| header.end_offset() <= offset);
        let dropped_bytes: usize =
            self.headers.drain(count..).map(|header| header.size_bytes).sum();
        self.bytes.truncate(self.bytes.len() - dropped_bytes);
        dropped_bytes > 0
    }

    /// Replaces the source's leader epochs.
    pub fn with_leader_epoch(mut self, epoch: LeaderEpoch) -> BytesMut {
        let mut start = 0;
        for header in &self.headers {
            set_field(&mut self.bytes[start..], position::LEADER_EPOCH, epoch.0.to_be_bytes());
            start += header.size_bytes;
        }
        self.bytes
    }

    fn push(&mut self, header: BatchHeader, bytes: &[u8]) -> Result<(), BatchError> {
        header.verify(bytes)?;
        if header.size_bytes > MAX_FRAME_BYTES {
            return Err(BatchError::TooLarge {
                size_bytes: header.size_bytes,
                max_bytes: MAX_FRAME_BYTES,
            });
        }
        let end_offset = self.headers.last().map_or(Offset(0), BatchHeader::end_offset);
        if header.base_offset < end_offset {
            return Err(BatchError::BaseOffset(header.base_offset));
        }
        if header.is_transactional() && !header.has_producer_id() {
            return Err(BatchError::TransactionWithoutProducer);
        }
        check_records(header, bytes)?;
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bytes);
        if header.has_producer_id() {
            let copy = &mut self.bytes[start..];
            let producer_id = translate_producer_id(header.producer_id);
            set_field(copy, position::PRODUCER_ID, producer_id.to_be_bytes());
            write_crc(copy);
        }
        self.headers.push(header);
        Ok(())
    }
}

/// Returns the id that a producer of the source cluster has in the mirror.
///
/// The source may itself have been a mirror. The ids that it copied then stay distinct from the ids
/// that it issued.
pub fn translate_producer_id(producer_id: i64) -> i64 {
    match producer_id & MIRRORED_PRODUCER_BIT {
        0 => producer_id | MIRRORED_PRODUCER_BIT,
        _ => producer_id ^ (MIRRORED_PRODUCER_BIT >> 1),
    }
}

/// Checks that the offsets increase within the batch's range. Compaction may have removed any of
/// the records, or all of them.
fn check_records(header: BatchHeader, bytes: &[u8]) -> Result<(), BatchError> {
    let mut records = Records::from_body(header, &bytes[HEADER_BYTES..], MAX_DECOMPRESSED_BYTES)
        .without_memory_budget();
    records.acquire_permit_if_large();
    let mut record = 0;
    let mut min_offset = header.base_offset;
    while let Some(next) = records.next_summary()? {
        if !(min_offset..header.end_offset()).contains(&next.offset) {
            let offset_delta = next.offset - header.base_offset;
            return Err(BatchError::OffsetDelta { record, offset_delta });
        }
        record += 1;
        min_offset = next.offset.next();
    }
    Ok(())
}

/// Returns a batch without records. Appending it makes the log end after `offset`.
pub fn empty_batch(offset: Offset, epoch: LeaderEpoch) -> BytesMut {
    let one_record = BatchBuilder::new().record(NO_TIMESTAMP, None, None).build_at(offset, epoch);
    rewrite(&one_record, Codec::None, |_| false).expect("the builder's batch is valid")
}

/// Returns the first offset at which `batch` and `others` both have a record, and the records
/// differ.
///
/// It compares records rather than checksums, because either side may have compacted its copy. A
/// restored tombstone never counts as a difference: a replica of the source that has compacted less
/// may still have another record at that offset.
pub fn first_difference(batch: &[u8], others: &[u8]) -> Result<Option<Offset>, BatchError> {
    let is_control = BatchHeader::parse(batch)?.is_control();
    for other in batches(others) {
        let (other_header, other) = other?;
        let is_same_kind = is_control == other_header.is_control();
        let mut our_records = Records::stored(batch)?;
        let mut their_records = Records::stored(other)?;
        let mut our_next = our_records.next_record()?;
        let mut their_next = their_records.next_record()?;
        while let (Some(ours), Some(theirs)) = (&our_next, &their_next) {
            match ours.offset.cmp(&theirs.offset) {
                Ordering::Less => our_next = our_records.next_record()?,
                Ordering::Greater => their_next = their_records.next_record()?,
                Ordering::Equal if (is_same_kind && is_same(ours, theirs)) || is_restored(ours) => {
                    our_next = our_records.next_record()?;
                    their_next = their_records.next_record()?;
                }
                Ordering::Equal => return Ok(Some(ours.offset)),
            }
        }
    }
    Ok(None)
}

fn is_same(left: &Record<'_>, right: &Record<'_>) -> bool {
    (left.timestamp, left.key, left.value) == (right.timestamp, right.key, right.value)
        && left.headers.clone().eq(right.headers.clone())
}

#[cfg(test)]
mod tests {
    use millrace_ids::Timestamp;

    use super::*;
    use crate::batch::verify_crc;

    fn batch(base: i64, producer_id: i64, values: &[&str]) -> Bytes {
        let mut builder = BatchBuilder::new();
        builder.codec(Codec::Lz4).producer(producer_id, 3, 0);
        for value in values {
            builder.record(Timestamp(5), Some(b"k"), Some(value.as_bytes()));
        }
        builder.build_at(Offset(base), LeaderEpoch(77))
    }

    #[test]
    fn only_the_epoch_and_the_producer_change() {
        let theirs = [batch(4, -1, &["a"]), batch(9, 7, &["b", "c"]), batch(11, 7, &["d"])];
        let fetched = theirs.concat();
        let checked = MirroredBatches::check(&fetched[..fetched.len() - 1]).unwrap();
        let ours = checked.with_leader_epoch(LeaderEpoch(2));
        let seen = batches(&ours).flatten().zip(&theirs).map(|((header, ours), theirs)| {
            verify_crc(ours).unwrap();
            assert_eq!(ours[HEADER_BYTES..], theirs[HEADER_BYTES..]);
            (header.base_offset.0, header.leader_epoch.0, header.producer_id, header.codec)
        });
        let expected = [(4, 2, -1, Codec::Lz4), (9, 2, 7 | MIRRORED_PRODUCER_BIT, Codec::Lz4)];
        assert_eq!(Vec::from_iter(seen), expected);
    }

    #[test]
    fn a_batch_with_a_corrupt_base_offset_is_not_mistaken_for_one_after_a_gap() {
        let good = batch(5, -1, &["a"]);
        let far = batch(6 | 1 << 40, -1, &["b"]);
        let mut checked = MirroredBatches::check(&[&good[..], &far].concat()).unwrap();
        assert!(checked.truncate(Offset(7)) && !checked.truncate(Offset(6)));
        assert_eq!(checked.with_leader_epoch(LeaderEpoch(77)), good);
    }

    #[test]
    fn a_mirror_of_a_mirror_keeps_both_kinds_of_producer_apart() {
        let issued = translate_producer_id(1 << 32);
        let copied = translate_producer_id(issued);
        assert!(issued != copied && issued & copied & MIRRORED_PRODUCER_BIT != 0 && copied > 0);
    }

    #[test]
    fn valid_batches_are_taken_before_an_error_is_returned() {
        let good = batch(5, -1, &["a"]);
        let mut corrupt = batch(6, -1, &["b"]).to_vec();
        *corrupt.last_mut().unwrap() ^= 1;
        let mut short = BytesMut::from(batch(6, -1, &["b", "c"]));
        set_field(&mut short, position::LAST_OFFSET_DELTA, 0_i32.to_be_bytes());
        write_crc(&mut short);
        let old = [&[0; 16][..], &[1], &[0; 17]].concat();
        for bad in [&corrupt[..], &short, &old] {
            assert!(MirroredBatches::check(bad).is_err());
        }
        for bad in [&corrupt[..], &short, &good] {
            let taken = MirroredBatches::check(&[&good, bad].concat()).unwrap();
            assert_eq!(taken.size_bytes(), good.len());
        }
    }

    #[test]
    fn compaction_on_either_side_is_no_difference() {
        let whole = batch(10, 7, &["a", "b", "c"]);
        let without =
            |offset| rewrite(&whole, Codec::None, |record| record.offset.0 != offset).unwrap();
        assert_eq!(first_difference(&without(10), &without(11)), Ok(None));
        assert_eq!(first_difference(&empty_batch(Offset(12), LeaderEpoch(0)), &whole), Ok(None));
        let rewritten = [batch(10, 7, &["a", "b"]), batch(12, 7, &["x", "y"])].concat();
        assert_eq!(first_difference(&without(11), &rewritten), Ok(Some(Offset(12))));
    }
}
