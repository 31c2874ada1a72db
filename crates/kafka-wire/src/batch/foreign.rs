//! Batches from another cluster's log, on their way into ours at the same offsets.

use std::cmp::Ordering;

use bytes::{Bytes, BytesMut};
use millrace_ids::{LeaderEpoch, Offset};

use super::header::{HEADER_BYTES, NO_TIMESTAMP, at, seal, set_field};
use super::restored::is_restored;
use super::{
    BatchBuilder, BatchError, BatchHeader, Codec, MAX_DECOMPRESSED_BYTES, Record, Records, batches,
    rewrite,
};
use crate::request::MAX_FRAME_BYTES;

/// Set in every producer id that was copied from a source, and in none that we issue.
pub const MIRRORED_PRODUCER_BIT: i64 = 1 << 62;

/// Whole batches in order, known to be well formed, whose producer ids cannot be taken for ours.
#[derive(Debug, Default)]
pub struct MirroredBatches {
    bytes: BytesMut,
    headers: Vec<BatchHeader>,
}

impl MirroredBatches {
    /// Takes what is sound at the start of a fetch's bytes. It fails only if the first batch is not.
    pub fn check(fetched: &[u8]) -> Result<MirroredBatches, BatchError> {
        // A message in an older format may be shorter than a header.
        if let Err(old @ BatchError::Magic(_)) = BatchHeader::parse(fetched) {
            return Err(old);
        }
        let mut sound = MirroredBatches::default();
        sound.bytes.reserve(fetched.len());
        for batch in batches(fetched) {
            match batch.and_then(|(header, bytes)| sound.push(header, bytes)) {
                Ok(()) => {}
                Err(error) if sound.headers.is_empty() => return Err(error),
                Err(_) => break,
            }
        }
        Ok(sound)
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

    /// Adds a batch as it is. It must come from [`Self::iter`] or be built here, and follow the last.
    pub fn push_checked(&mut self, batch: &[u8]) {
        let header = BatchHeader::parse(batch).expect("the batch was checked or built here");
        assert!(self.headers.last().is_none_or(|last| last.end_offset() <= header.base_offset));
        self.bytes.extend_from_slice(batch);
        self.headers.push(header);
    }

    /// Takes out those that start before `offset`.
    pub fn split_before(&mut self, offset: Offset) -> Bytes {
        let count = self.headers.partition_point(|it| it.base_offset < offset);
        self.bytes.split_to(self.headers.drain(..count).map(|it| it.size_bytes).sum()).freeze()
    }

    /// Drops those that end after `offset`, and returns whether there were any.
    pub fn truncate(&mut self, offset: Offset) -> bool {
        let count = self.headers.partition_point(|it| it.end_offset() <= offset);
        let dropped_bytes: usize = self.headers.drain(count..).map(|it| it.size_bytes).sum();
        self.bytes.truncate(self.bytes.len() - dropped_bytes);
        dropped_bytes > 0
    }

    /// Replaces the source's leader epochs.
    pub fn with_leader_epoch(mut self, epoch: LeaderEpoch) -> BytesMut {
        let mut start = 0;
        for header in &self.headers {
            set_field(&mut self.bytes[start..], at::LEADER_EPOCH, epoch.0.to_be_bytes());
            start += header.size_bytes;
        }
        self.bytes
    }

    fn push(&mut self, header: BatchHeader, bytes: &[u8]) -> Result<(), BatchError> {
        header.verify(bytes)?;
        if header.size_bytes > MAX_FRAME_BYTES {
            let (size_bytes, max_bytes) = (header.size_bytes, MAX_FRAME_BYTES);
            return Err(BatchError::TooLarge { size_bytes, max_bytes });
        } else if header.base_offset
            < self.headers.last().map_or(Offset(0), BatchHeader::end_offset)
        {
            return Err(BatchError::BaseOffset(header.base_offset));
        } else if header.is_transactional() && !header.has_producer_id() {
            return Err(BatchError::TransactionWithoutProducer);
        }
        check_records(header, bytes)?;
        let start = self.bytes.len();
        self.bytes.extend_from_slice(bytes);
        if header.has_producer_id() {
            let copy = &mut self.bytes[start..];
            set_field(
                copy,
                at::PRODUCER_ID,
                translate_producer_id(header.producer_id).to_be_bytes(),
            );
            seal(copy);
        }
        self.headers.push(header);
        Ok(())
    }
}

/// The id that a producer of the source has in a copy.
///
/// The source may itself have been a mirror. What it copied then stays apart from what it issued.
pub fn translate_producer_id(producer_id: i64) -> i64 {
    match producer_id & MIRRORED_PRODUCER_BIT {
        0 => producer_id | MIRRORED_PRODUCER_BIT,
        _ => producer_id ^ (MIRRORED_PRODUCER_BIT >> 1),
    }
}

/// Compaction may have taken any of the records, or all.
fn check_records(header: BatchHeader, bytes: &[u8]) -> Result<(), BatchError> {
    let mut records =
        Records::of(header, &bytes[HEADER_BYTES..], MAX_DECOMPRESSED_BYTES).taking_turns();
    records.await_turn();
    let (mut record, mut least) = (0, header.base_offset);
    while let Some(next) = records.next_outline()? {
        if !(least..header.end_offset()).contains(&next.offset) {
            let offset_delta = next.offset - header.base_offset;
            return Err(BatchError::OffsetDelta { record, offset_delta });
        }
        (record, least) = (record + 1, next.offset.next());
    }
    Ok(())
}

/// A batch without records, which makes a log end after `offset`.
pub fn empty_batch(offset: Offset, epoch: LeaderEpoch) -> BytesMut {
    let one = BatchBuilder::new().record(NO_TIMESTAMP, None, None).build_at(offset, epoch);
    rewrite(&one, Codec::None, |_| false).expect("it was just built")
}

/// The first offset at which one batch and some others both have a record, and not the same.
///
/// Records are compared rather than checksums, since either side may have compacted its copy. A
/// restored tombstone differs from nothing: a replica of the source that has compacted less may
/// still have another record at its offset.
pub fn first_difference(one: &[u8], others: &[u8]) -> Result<Option<Offset>, BatchError> {
    let is_control = BatchHeader::parse(one)?.is_control();
    for other in batches(others) {
        let (header, other) = other?;
        let (mut left, mut right) = (Records::stored(one)?, Records::stored(other)?);
        let (mut a, mut b) = (left.next_record()?, right.next_record()?);
        while let (Some(ours), Some(theirs)) = (&a, &b) {
            let agree = || {
                (is_control == header.is_control() && is_same(ours, theirs)) || is_restored(ours)
            };
            match ours.offset.cmp(&theirs.offset) {
                Ordering::Less => a = left.next_record()?,
                Ordering::Greater => b = right.next_record()?,
                Ordering::Equal if agree() => {
                    (a, b) = (left.next_record()?, right.next_record()?);
                }
                Ordering::Equal => return Ok(Some(ours.offset)),
            }
        }
    }
    Ok(None)
}

fn is_same(a: &Record<'_>, b: &Record<'_>) -> bool {
    (a.timestamp, a.key, a.value) == (b.timestamp, b.key, b.value)
        && a.headers.clone().eq(b.headers.clone())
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
    fn a_batch_whose_offset_has_rotted_does_not_pass_for_one_after_a_gap() {
        let (good, far) = (batch(5, -1, &["a"]), batch(6 | 1 << 40, -1, &["b"]));
        let mut checked = MirroredBatches::check(&[&good[..], &far].concat()).unwrap();
        assert!(checked.truncate(Offset(7)) && !checked.truncate(Offset(6)));
        assert_eq!(checked.with_leader_epoch(LeaderEpoch(77)), good);
    }

    #[test]
    fn a_mirror_of_a_mirror_keeps_both_kinds_of_producer_apart() {
        let (issued, copied) =
            (translate_producer_id(1 << 32), translate_producer_id(translate_producer_id(1 << 32)));
        assert!(issued != copied && issued & copied & MIRRORED_PRODUCER_BIT != 0 && copied > 0);
    }

    #[test]
    fn what_is_sound_is_taken_before_a_fault_is_told() {
        let (good, mut rotten) = (batch(5, -1, &["a"]), batch(6, -1, &["b"]).to_vec());
        *rotten.last_mut().unwrap() ^= 1;
        let mut short = BytesMut::from(batch(6, -1, &["b", "c"]));
        set_field(&mut short, at::LAST_OFFSET_DELTA, 0_i32.to_be_bytes());
        seal(&mut short);
        let old = [&[0; 16][..], &[1], &[0; 17]].concat();
        for bad in [&rotten[..], &short, &old] {
            assert!(MirroredBatches::check(bad).is_err());
        }
        for bad in [&rotten[..], &short, &good] {
            let taken = MirroredBatches::check(&[&good, bad].concat()).unwrap();
            assert_eq!(taken.size_bytes(), good.len());
        }
    }

    #[test]
    fn compaction_on_either_side_is_no_difference() {
        let whole = batch(10, 7, &["a", "b", "c"]);
        let without = |offset| rewrite(&whole, Codec::None, |it| it.offset.0 != offset).unwrap();
        assert_eq!(first_difference(&without(10), &without(11)), Ok(None));
        assert_eq!(first_difference(&empty_batch(Offset(12), LeaderEpoch(0)), &whole), Ok(None));
        let rewritten = [batch(10, 7, &["a", "b"]), batch(12, 7, &["x", "y"])].concat();
        assert_eq!(first_difference(&without(11), &rewritten), Ok(Some(Offset(12))));
    }
}
