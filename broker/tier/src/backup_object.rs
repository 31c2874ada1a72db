//! Backup objects, each of which holds the newest batches of many partitions.

use std::ops::Range;

use bytes::Bytes;
use crc_fast::{CrcAlgorithm, Digest};
use millrace_backup::envelope::{Envelope, FormatError};
use millrace_ids::{Offset, PartitionId, TopicId};

use crate::proto::{self, backup_index};

const INDEX: Envelope = Envelope(*b"MRBI");

#[derive(Debug, Default)]
pub struct BackupObjectBuilder {
    chunks: Vec<(backup_index::Chunk, Vec<Bytes>)>,
    size_bytes: u64,
}

/// All batches that a partition has in a range of offsets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chunk {
    pub partition: PartitionId,
    pub offsets: Range<Offset>,
    /// The batches are at these positions in the backup object.
    pub positions: Range<u64>,
    crc: u32,
}

impl BackupObjectBuilder {
    /// Adds a chunk. An object has at most one for each partition.
    pub fn add(&mut self, partition: PartitionId, offsets: Range<Offset>, batches: Vec<Bytes>) {
        let mut digest = Digest::new(CrcAlgorithm::Crc32Iscsi);
        batches.iter().for_each(|part| digest.update(part));
        let chunk = backup_index::Chunk {
            topic_high: (partition.topic.0 >> 64) as u64,
            topic_low: partition.topic.0 as u64,
            index: partition.index,
            base_offset: offsets.start.0,
            end_offset: offsets.end.0,
            size_bytes: batches.iter().map(|part| part.len() as u64).sum(),
            crc: digest.finalize() as u32,
        };
        self.size_bytes += chunk.size_bytes;
        self.chunks.push((chunk, batches));
    }

    pub fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    /// Returns the size of the batches.
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes
    }

    /// Returns the parts of the object, the first of which is its index.
    ///
    /// The smallest chunks come first. They belong to the slowest partitions, so they are needed for
    /// longest, and a restore then gets them with the index in one request.
    pub fn finish(mut self) -> Vec<Bytes> {
        self.chunks.sort_by_key(|(chunk, _)| chunk.size_bytes);
        let (chunks, batches): (Vec<_>, Vec<_>) = self.chunks.into_iter().unzip();
        let index = INDEX.encode(&proto::BackupIndex { chunks });
        [index].into_iter().chain(batches.into_iter().flatten()).collect()
    }
}

/// Decodes the index at the start of a backup object.
pub fn decode_backup_index(bytes: &[u8]) -> Result<Vec<Chunk>, FormatError> {
    let mut position = bytes.len() as u64;
    let decode = |chunk: backup_index::Chunk| {
        let topic = TopicId(u128::from(chunk.topic_high) << 64 | u128::from(chunk.topic_low));
        let start = position;
        position = position.saturating_add(chunk.size_bytes);
        Chunk {
            partition: PartitionId { topic, index: chunk.index },
            offsets: Offset(chunk.base_offset)..Offset(chunk.end_offset),
            positions: start..position,
            crc: chunk.crc,
        }
    };
    Ok(INDEX.decode::<proto::BackupIndex>(bytes)?.chunks.into_iter().map(decode).collect())
}

impl Chunk {
    /// Returns the chunk's batches from `bytes`, which are the object's from the position `start` on.
    pub fn batches(&self, bytes: &Bytes, start: u64) -> Result<Bytes, FormatError> {
        if self.positions.is_empty() {
            return Ok(Bytes::new());
        }
        let positions =
            (self.positions.start - start) as usize..(self.positions.end - start) as usize;
        let batches =
            bytes.get(positions).filter(|batches| crc_fast::crc32_iscsi(batches) == self.crc);
        Ok(bytes.slice_ref(batches.ok_or(FormatError::Corrupt)?))
    }
}
