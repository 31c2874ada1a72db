//! Remote segments: immutable objects that hold a range of one partition's batches.

use std::ops::Range;

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use millrace_backup::envelope::{Envelope, FormatError};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};
use millrace_kafka_wire::batch::batches;
use millrace_kafka_wire::response::AbortedTransaction;
use millrace_log::AbortedTxn;

use crate::entry::Entry;
use crate::object_id::ObjectId;
use crate::proto::{self, segment_index};

const INDEX: Envelope = Envelope(*b"MRSI");
const STATE: Envelope = Envelope(*b"MRSS");

/// What a leader has read from its log for one remote segment.
#[derive(Debug)]
pub struct NewSegment {
    /// The segment starts at this object's base offset.
    pub object: ObjectId,
    pub end_offset: Offset,
    pub last_epoch: LeaderEpoch,
    /// Each element holds whole batches, whose CRCs have been verified.
    pub batches: Vec<Bytes>,
    pub aborted: Vec<AbortedTxn>,
    /// This is the result of a [`millrace_log::PrefixJob`] for `end_offset`.
    pub state: Bytes,
    pub uploaded_at: Timestamp,
}

#[derive(Debug)]
pub struct SegmentIndex(proto::SegmentIndex);

/// A run of whole batches in a remote segment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Block {
    pub positions: Range<u64>,
    pub end_offset: Offset,
    pub max_timestamp: Timestamp,
    crc: u32,
}

impl NewSegment {
    /// Returns the segment's entry and the parts of its object. The batches are not copied.
    pub fn encode(self, block_bytes: u64) -> (Entry, Vec<Bytes>) {
        let blocks = index_blocks(&self.batches, block_bytes);
        let crcs = Vec::from_iter(blocks.iter().flat_map(|block| block.crc.to_be_bytes()));
        let max_timestamp = blocks.iter().map(|block| block.max_timestamp).max();
        let size_bytes = blocks.last().map_or(0, |last| last.end_position);
        let aborted = self.aborted.iter().map(|aborted| segment_index::AbortedTransaction {
            producer_id: aborted.producer_id,
            first_offset: aborted.first_offset.0,
            marker_offset: aborted.marker_offset.0,
        });
        let state = STATE.wrap(&self.state);
        let index = INDEX.encode(&proto::SegmentIndex { blocks, aborted: aborted.collect() });
        let entry = Entry {
            object: self.object,
            base_offset: self.object.base_offset,
            end_offset: self.end_offset,
            last_epoch: self.last_epoch,
            max_timestamp: Timestamp(max_timestamp.unwrap_or(i64::MIN)),
            uploaded_at: self.uploaded_at,
            size_bytes,
            state_bytes: state.len() as u32,
            index_bytes: index.len() as u32,
            crc: crc_fast::crc32_iscsi(&crcs),
            is_clipped: false,
        };
        (entry, self.batches.into_iter().chain([state, index]).collect())
    }
}

fn index_blocks(parts: &[Bytes], block_bytes: u64) -> Vec<segment_index::Block> {
    let mut blocks = Vec::<segment_index::Block>::new();
    let (mut block_start, mut position) = (0, 0);
    let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
    for (header, batch) in parts.iter().flat_map(|part| batches(part).flatten()) {
        if blocks.is_empty() || position + batch.len() as u64 - block_start > block_bytes {
            blocks.push(segment_index::Block { max_timestamp: i64::MIN, ..Default::default() });
            block_start = position;
            digest.reset();
        }
        digest.update(batch);
        position += batch.len() as u64;
        let block = blocks.last_mut().expect("a block has been started");
        block.end_position = position;
        block.end_offset = header.end_offset().0;
        block.max_timestamp = block.max_timestamp.max(header.max_timestamp.0);
        block.crc = digest.finalize() as u32;
    }
    blocks
}

/// Returns the log's state from the bytes at [`Entry::state_range`].
pub fn decode_state(bytes: &Bytes) -> Result<Bytes, FormatError> {
    Ok(bytes.slice_ref(STATE.open(bytes)?))
}

impl SegmentIndex {
    /// Decodes the bytes at [`Entry::index_range`].
    pub fn decode(bytes: &[u8]) -> Result<SegmentIndex, FormatError> {
        let index = SegmentIndex(INDEX.decode(bytes)?);
        let is_valid = index.blocks_after(Offset(-1)).all(|block| !block.positions.is_empty());
        if is_valid { Ok(index) } else { Err(FormatError::Corrupt) }
    }

    /// Returns the blocks that end after `offset`.
    pub fn blocks_after(&self, offset: Offset) -> impl Iterator<Item = Block> + '_ {
        let starts = [0].into_iter().chain(self.0.blocks.iter().map(|block| block.end_position));
        let blocks = starts.zip(&self.0.blocks).map(|(start, block)| Block {
            positions: start..block.end_position,
            end_offset: Offset(block.end_offset),
            max_timestamp: Timestamp(block.max_timestamp),
            crc: block.crc,
        });
        blocks.skip_while(move |block| block.end_offset <= offset)
    }

    /// Returns the aborted transactions that overlap `offsets`.
    pub fn aborted_between(&self, offsets: Range<Offset>) -> Vec<AbortedTransaction> {
        let begun =
            self.0.aborted.iter().take_while(|aborted| aborted.first_offset < offsets.end.0);
        let overlapping = begun.filter(|aborted| aborted.marker_offset >= offsets.start.0);
        let listed = overlapping.map(|aborted| AbortedTransaction {
            producer_id: aborted.producer_id,
            first_offset: Offset(aborted.first_offset),
        });
        listed.collect()
    }
}

impl Block {
    pub fn verify(&self, bytes: &[u8]) -> Result<(), FormatError> {
        if crc_fast::crc32_iscsi(bytes) == self.crc { Ok(()) } else { Err(FormatError::Corrupt) }
    }
}

/// Returns the batches that end after the start of `offsets` and at or before their end, and the
/// offset after the last of those. The first is returned even if it exceeds `max_bytes`.
pub fn batches_between(all: &Bytes, offsets: Range<Offset>, max_bytes: usize) -> (Bytes, Offset) {
    let (mut start, mut end, mut end_offset) = (0, 0, offsets.start);
    for (header, batch) in batches(all).flatten() {
        if header.end_offset() <= offsets.start {
            start += batch.len();
            end = start;
            continue;
        }
        let is_full = end > start && end - start + batch.len() > max_bytes;
        if is_full || header.end_offset() > offsets.end {
            break;
        }
        end += batch.len();
        end_offset = header.end_offset();
    }
    (all.slice(start..end), end_offset)
}
