//! The header of a batch, and its checksum.

use millrace_ids::{LeaderEpoch, Offset, Timestamp};

use super::BatchError;
use crate::compression::Codec;

/// The size of the fixed part of a batch, which its records follow.
pub const HEADER_BYTES: usize = 61;

pub(super) const MAGIC: u8 = 2;
pub(super) const NO_TIMESTAMP: Timestamp = Timestamp(-1);

/// The position of each field in the header. All fields are big-endian.
pub(super) mod position {
    pub(crate) const BASE_OFFSET: usize = 0;
    /// The length counts the bytes that follow this field.
    pub(crate) const LENGTH: usize = 8;
    pub(crate) const LEADER_EPOCH: usize = 12;
    pub(crate) const MAGIC: usize = 16;
    /// The checksum covers the bytes that follow it, so the base offset and the leader epoch can
    /// change without it.
    pub(crate) const CRC: usize = 17;
    pub(crate) const ATTRIBUTES: usize = 21;
    pub(crate) const LAST_OFFSET_DELTA: usize = 23;
    pub(crate) const BASE_TIMESTAMP: usize = 27;
    pub(crate) const MAX_TIMESTAMP: usize = 35;
    pub(crate) const PRODUCER_ID: usize = 43;
    pub(crate) const PRODUCER_EPOCH: usize = 51;
    pub(crate) const BASE_SEQUENCE: usize = 53;
    pub(crate) const RECORD_COUNT: usize = 57;
}

/// The bits of the attributes.
pub(super) mod flag {
    pub(crate) const CODEC: i16 = 0b111;
    pub(crate) const LOG_APPEND_TIME: i16 = 1 << 3;
    pub(crate) const TRANSACTIONAL: i16 = 1 << 4;
    pub(crate) const CONTROL: i16 = 1 << 5;
    pub(crate) const DELETE_HORIZON: i16 = 1 << 6;
}

/// The fields in the first [`HEADER_BYTES`] of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BatchHeader {
    pub base_offset: Offset,
    /// The size of the whole batch, including the header. It is at least [`HEADER_BYTES`].
    pub size_bytes: usize,
    pub leader_epoch: LeaderEpoch,
    pub crc: u32,
    pub attributes: i16,
    pub codec: Codec,
    /// This is never negative. Compaction preserves it, so it may exceed `record_count - 1`.
    pub last_offset_delta: i32,
    pub base_timestamp: Timestamp,
    pub max_timestamp: Timestamp,
    /// Negative when the producer is not idempotent.
    pub producer_id: i64,
    pub producer_epoch: i16,
    pub base_sequence: i32,
    /// This is never negative.
    pub record_count: i32,
}

impl BatchHeader {
    /// Reads the header at the start of `bytes`. The records need not follow, and the checksum is
    /// not checked: see [`verify_crc`].
    pub fn parse(bytes: &[u8]) -> Result<BatchHeader, BatchError> {
        // Older formats keep their magic in the same place, and may be shorter than this header.
        if let Some(&magic) = bytes.get(position::MAGIC).filter(|&&magic| magic != MAGIC) {
            return Err(BatchError::Magic(magic));
        }
        let bytes: &[u8; HEADER_BYTES] = bytes.first_chunk().ok_or(BatchError::Truncated {
            needed_bytes: HEADER_BYTES,
            present_bytes: bytes.len(),
        })?;
        let length = i32::from_be_bytes(field(bytes, position::LENGTH));
        let size_bytes =
            usize::try_from(length).map_or(0, |length| position::LEADER_EPOCH + length);
        if size_bytes < HEADER_BYTES {
            return Err(BatchError::Length(length));
        }
        let attributes = i16::from_be_bytes(field(bytes, position::ATTRIBUTES));
        let codec_id = (attributes & flag::CODEC) as u8;
        let header = BatchHeader {
            base_offset: Offset(i64::from_be_bytes(field(bytes, position::BASE_OFFSET))),
            size_bytes,
            leader_epoch: LeaderEpoch(i32::from_be_bytes(field(bytes, position::LEADER_EPOCH))),
            crc: u32::from_be_bytes(field(bytes, position::CRC)),
            attributes,
            codec: Codec::from_id(codec_id).ok_or(BatchError::UnknownCodec(codec_id))?,
            last_offset_delta: i32::from_be_bytes(field(bytes, position::LAST_OFFSET_DELTA)),
            base_timestamp: Timestamp(i64::from_be_bytes(field(bytes, position::BASE_TIMESTAMP))),
            max_timestamp: Timestamp(i64::from_be_bytes(field(bytes, position::MAX_TIMESTAMP))),
            producer_id: i64::from_be_bytes(field(bytes, position::PRODUCER_ID)),
            producer_epoch: i16::from_be_bytes(field(bytes, position::PRODUCER_EPOCH)),
            base_sequence: i32::from_be_bytes(field(bytes, position::BASE_SEQUENCE)),
            record_count: i32::from_be_bytes(field(bytes, position::RECORD_COUNT)),
        };
        let BatchHeader { base_offset, last_offset_delta, record_count, .. } = header;
        if last_offset_delta < 0 || record_count < 0 {
            return Err(BatchError::Count { record_count, last_offset_delta });
        }
        // The checksum does not cover the base offset, so arithmetic on it is made safe here.
        if base_offset.0.checked_add(i64::from(last_offset_delta) + 1).is_none() {
            return Err(BatchError::BaseOffset(base_offset));
        }
        Ok(header)
    }

    pub fn last_offset(&self) -> Offset {
        self.base_offset + i64::from(self.last_offset_delta)
    }

    /// The offset after the last record.
    pub fn end_offset(&self) -> Offset {
        self.last_offset().next()
    }

    pub fn has_producer_id(&self) -> bool {
        self.producer_id >= 0
    }

    /// Returns the last record's sequence number, or -1 if the batch has none. Sequence numbers
    /// wrap from `i32::MAX` to 0.
    pub fn last_sequence(&self) -> i32 {
        if self.base_sequence < 0 {
            return -1;
        }
        self.base_sequence.wrapping_add(self.last_offset_delta) & i32::MAX
    }

    pub fn is_transactional(&self) -> bool {
        self.attributes & flag::TRANSACTIONAL != 0
    }

    pub fn is_control(&self) -> bool {
        self.attributes & flag::CONTROL != 0
    }

    /// Returns whether the broker set `max_timestamp`, which then is the timestamp of every record.
    pub fn is_log_append_time(&self) -> bool {
        self.attributes & flag::LOG_APPEND_TIME != 0
    }

    /// Returns the offset and the timestamp of the record with these deltas, or `None` if the
    /// offset overflows.
    #[inline(always)]
    pub(super) fn resolve_deltas(
        &self,
        offset_delta: i32,
        timestamp_delta: i64,
    ) -> Option<(Offset, Timestamp)> {
        let timestamp = if self.is_log_append_time() {
            self.max_timestamp
        } else {
            // Java's arithmetic wraps, and this must be the timestamp that its consumers compute.
            Timestamp(self.base_timestamp.0.wrapping_add(timestamp_delta))
        };
        Some((Offset(self.base_offset.0.checked_add(offset_delta.into())?), timestamp))
    }

    /// Returns the prefix of `bytes` that this batch occupies.
    pub(super) fn batch_bytes<'a>(&self, bytes: &'a [u8]) -> Result<&'a [u8], BatchError> {
        bytes.get(..self.size_bytes).ok_or(BatchError::Truncated {
            needed_bytes: self.size_bytes,
            present_bytes: bytes.len(),
        })
    }

    pub(super) fn verify(&self, bytes: &[u8]) -> Result<(), BatchError> {
        let computed = crc(self.batch_bytes(bytes)?);
        if computed != self.crc {
            return Err(BatchError::Crc { stated: self.crc, computed });
        }
        Ok(())
    }
}

/// Checks the checksum of the batch at the start of `bytes`.
pub fn verify_crc(bytes: &[u8]) -> Result<(), BatchError> {
    BatchHeader::parse(bytes)?.verify(bytes)
}

/// Iterates over the complete batches at the start of `bytes`, without verifying their checksums.
pub fn batches(bytes: &[u8]) -> Batches<'_> {
    Batches { rest: bytes, failed: false }
}

/// An iterator over batches and their headers. It ends without an error at a truncated batch, and
/// ends after returning the error of an invalid header.
#[derive(Clone, Debug)]
pub struct Batches<'a> {
    rest: &'a [u8],
    failed: bool,
}

impl<'a> Batches<'a> {
    /// The bytes after the last batch returned.
    pub fn rest(&self) -> &'a [u8] {
        self.rest
    }
}

impl<'a> Iterator for Batches<'a> {
    type Item = Result<(BatchHeader, &'a [u8]), BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.failed || self.rest.len() < HEADER_BYTES {
            return None;
        }
        match BatchHeader::parse(self.rest) {
            Ok(header) => {
                let (batch, rest) = self.rest.split_at_checked(header.size_bytes)?;
                self.rest = rest;
                Some(Ok((header, batch)))
            }
            Err(error) => {
                self.failed = true;
                Some(Err(error))
            }
        }
    }
}

/// Writes the checksum of `batch` into it, and returns it.
pub(super) fn write_crc(batch: &mut [u8]) -> u32 {
    let crc = crc(batch);
    set_field(batch, position::CRC, crc.to_be_bytes());
    crc
}

fn crc(batch: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(&batch[position::ATTRIBUTES..])
}

#[inline]
fn field<const N: usize>(header: &[u8; HEADER_BYTES], start: usize) -> [u8; N] {
    *header[start..].first_chunk().expect("every field lies inside the header")
}

pub(super) fn set_field<const N: usize>(batch: &mut [u8], start: usize, value: [u8; N]) {
    batch[start..start + N].copy_from_slice(&value);
}
