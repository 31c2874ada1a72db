//! Validates a producer's batch, which happens once, before the batch is appended.

use bytes::{Bytes, BytesMut};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};

use super::header::{HEADER_BYTES, NO_TIMESTAMP, flag, position, set_field, write_crc};
use super::rewrite::rewrite_within;
use super::{
    BatchBuilder, BatchError, BatchHeader, Codec, InvalidRecords, MAX_NAMED_RECORDS, Records,
};

/// The limit on a batch's decompressed size. Batches are checked as a stream, so this bounds CPU
/// time rather than memory.
pub const MAX_DECOMPRESSED_BYTES: usize = 256 << 20;

/// One batch from a producer, known to be well formed and within its topic's [`BatchLimits`].
#[derive(Clone, Debug)]
pub struct CheckedBatch {
    header: BatchHeader,
    bytes: BytesMut,
    largest_key_bytes: usize,
}

/// The limits that a topic and the version of the Produce request set.
#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    /// The limit on the size of the batch as it was sent, including its header.
    pub max_batch_bytes: usize,
    /// The limit on the size of a compressed batch's records after decompression.
    pub max_decompressed_bytes: usize,
    pub now: Timestamp,
    /// How far before `now` a record's own timestamp may lie.
    pub timestamp_before_max_ms: i64,
    /// How far after `now` a record's own timestamp may lie.
    pub timestamp_after_max_ms: i64,
    /// Whether `now` replaces the records' own timestamps.
    pub log_append_time: bool,
    pub require_keys: bool,
    pub allow_zstd: bool,
}

impl BatchLimits {
    /// Allows every well-formed batch.
    pub const NONE: BatchLimits = BatchLimits {
        max_batch_bytes: usize::MAX,
        max_decompressed_bytes: usize::MAX,
        now: Timestamp(0),
        timestamp_before_max_ms: i64::MAX,
        timestamp_after_max_ms: i64::MAX,
        log_append_time: false,
        require_keys: false,
        allow_zstd: true,
    };
}

impl CheckedBatch {
    /// Checks one partition's records from a Produce request.
    ///
    /// The broker determines the maximum timestamp and the timestamp type. If the producer sent
    /// other values, they are replaced and the checksum is recomputed.
    pub fn check(mut bytes: BytesMut, limits: &BatchLimits) -> Result<CheckedBatch, BatchError> {
        let mut header = BatchHeader::parse(&bytes)?;
        check_envelope(&header, &bytes, limits)?;
        header.verify(&bytes)?;
        check_header(&header, limits)?;

        // Only compaction may set a delete horizon. The records read the same without the flag.
        let mut attributes = header.attributes & !(flag::LOG_APPEND_TIME | flag::DELETE_HORIZON);
        let (mut max_timestamp, largest_key_bytes) =
            check_records(BatchHeader { attributes, ..header }, &bytes, limits)?;
        if limits.log_append_time {
            attributes |= flag::LOG_APPEND_TIME;
            max_timestamp = limits.now;
        }
        if (attributes, max_timestamp) != (header.attributes, header.max_timestamp) {
            set_field(&mut bytes, position::ATTRIBUTES, attributes.to_be_bytes());
            set_field(&mut bytes, position::MAX_TIMESTAMP, max_timestamp.0.to_be_bytes());
            header =
                BatchHeader { attributes, max_timestamp, crc: write_crc(&mut bytes), ..header };
        }
        Ok(CheckedBatch { header, bytes, largest_key_bytes })
    }

    /// Wraps a batch that the broker built itself, which may have a producer id but no sequence
    /// number.
    pub fn from_builder(builder: &BatchBuilder) -> CheckedBatch {
        let bytes = builder.build();
        CheckedBatch {
            header: BatchHeader::parse(&bytes).expect("the builder has at least one record"),
            bytes,
            largest_key_bytes: 0,
        }
    }

    /// Returns the same records in another codec. The result must still fit in `max_bytes`.
    pub fn recompress(self, codec: Codec, max_bytes: usize) -> Result<CheckedBatch, BatchError> {
        if codec == self.header.codec {
            return Ok(self);
        }
        let open = |batch| Records::new(batch, usize::MAX);
        let bytes = rewrite_within(&self.bytes, codec, max_bytes, open, |_| true)?;
        Ok(CheckedBatch { header: BatchHeader::parse(&bytes)?, bytes, ..self })
    }

    /// Returns the size of the largest key, or 0 for a batch that the broker built. It matters
    /// because compaction holds each key in memory, however well the key compresses.
    pub fn largest_key_bytes(&self) -> usize {
        self.largest_key_bytes
    }

    /// Returns the header before offsets are assigned. Its base offset is 0, and its leader epoch
    /// is meaningless.
    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    /// Writes the base offset and the leader epoch into the batch, without copying it.
    pub fn assign_offsets(mut self, base: Offset, epoch: LeaderEpoch) -> Bytes {
        set_field(&mut self.bytes, position::BASE_OFFSET, base.0.to_be_bytes());
        set_field(&mut self.bytes, position::LEADER_EPOCH, epoch.0.to_be_bytes());
        self.bytes.freeze()
    }
}

/// Runs the checks that Kafka runs before the checksum. Their order decides the error code of a
/// batch that has two problems.
fn check_envelope(
    header: &BatchHeader,
    bytes: &[u8],
    limits: &BatchLimits,
) -> Result<(), BatchError> {
    let size_bytes = header.batch_bytes(bytes)?.len();
    if header.codec == Codec::Zstd && !limits.allow_zstd {
        Err(BatchError::ZstdNotAllowed)
    } else if size_bytes < bytes.len() {
        Err(BatchError::NotOneBatch(bytes.len() - size_bytes))
    } else if header.base_offset != Offset(0) {
        Err(BatchError::BaseOffset(header.base_offset))
    } else if size_bytes > limits.max_batch_bytes {
        Err(BatchError::TooLarge { size_bytes, max_bytes: limits.max_batch_bytes })
    } else {
        Ok(())
    }
}

fn check_header(header: &BatchHeader, limits: &BatchLimits) -> Result<(), BatchError> {
    let BatchHeader { record_count, last_offset_delta, .. } = *header;
    if record_count - 1 != last_offset_delta {
        Err(BatchError::Count { record_count, last_offset_delta })
    } else if header.is_control() {
        Err(BatchError::Control)
    } else if header.has_producer_id() && header.base_sequence < 0 {
        Err(BatchError::Sequence(header.base_sequence))
    } else if header.is_transactional() && !header.has_producer_id() {
        Err(BatchError::TransactionWithoutProducer)
    } else if header.is_log_append_time() && limits.log_append_time {
        Err(BatchError::TimestampType)
    } else {
        Ok(())
    }
}

/// Checks every record. Returns the maximum timestamp and the size of the largest key.
fn check_records(
    header: BatchHeader,
    bytes: &[u8],
    limits: &BatchLimits,
) -> Result<(Timestamp, usize), BatchError> {
    let earliest = Timestamp(limits.now.0.saturating_sub(limits.timestamp_before_max_ms));
    let latest = Timestamp(limits.now.0.saturating_add(limits.timestamp_after_max_ms));
    let mut records =
        Records::from_body(header, &bytes[HEADER_BYTES..], limits.max_decompressed_bytes);
    let mut max_timestamp = NO_TIMESTAMP;
    let mut largest_key_bytes = 0;
    let mut invalid = InvalidRecords::new(earliest..=latest);
    let mut record = 0;
    while let Some(summary) = records.next_summary()? {
        if summary.offset != Offset(record.into()) {
            return Err(BatchError::OffsetDelta { record, offset_delta: summary.offset.0 });
        }
        let found = summary.timestamp;
        let is_out_of_range = found < earliest || found > latest;
        if limits.require_keys && summary.key_bytes.is_none() {
            invalid.add_missing_key(record);
        } else if is_out_of_range && found != NO_TIMESTAMP && !limits.log_append_time {
            invalid.add_timestamp(record, found);
        }
        if invalid.records().len() == MAX_NAMED_RECORDS {
            break;
        }
        max_timestamp = max_timestamp.max(found);
        largest_key_bytes = largest_key_bytes.max(summary.key_bytes.unwrap_or(0));
        record += 1;
    }
    if !invalid.records().is_empty() {
        return Err(BatchError::InvalidRecords(Box::new(invalid)));
    }
    Ok((max_timestamp, largest_key_bytes))
}
