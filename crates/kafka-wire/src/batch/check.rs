//! The one check that a producer's batch gets on its way into the log.

use bytes::{Bytes, BytesMut};
use millrace_ids::{LeaderEpoch, Offset, Timestamp};

use super::header::{HEADER_BYTES, NO_TIMESTAMP, at, flag, seal, set_field};
use super::rewrite::rewrite_within;
use super::{BatchBuilder, BatchError, BatchHeader, Codec, Records};

/// What a compressed batch may inflate to. It is checked as a stream, so this bounds time alone.
pub const MAX_DECOMPRESSED_BYTES: usize = 256 << 20;

/// One batch from a producer, known to be well formed and within its topic's [`BatchLimits`].
#[derive(Clone, Debug)]
pub struct CheckedBatch {
    header: BatchHeader,
    bytes: BytesMut,
    largest_key_bytes: usize,
}

/// What a topic, and the version of the request, allow.
#[derive(Clone, Copy, Debug)]
pub struct BatchLimits {
    /// The batch as sent, header included.
    pub max_batch_bytes: usize,
    /// The records of a compressed batch, once inflated.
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
    /// The greatest timestamp and the timestamp type are the broker's to state: where the producer's
    /// differ they are replaced, and the checksum with them.
    pub fn check(mut bytes: BytesMut, limits: &BatchLimits) -> Result<CheckedBatch, BatchError> {
        let mut header = BatchHeader::parse(&bytes)?;
        check_envelope(&header, &bytes, limits)?;
        header.verify(&bytes)?;
        check_header(&header, limits)?;

        // A delete horizon is compaction's to set. The records read the same without the flag.
        let mut attributes = header.attributes & !(flag::LOG_APPEND_TIME | flag::DELETE_HORIZON);
        let (mut max_timestamp, largest_key_bytes) =
            check_records(BatchHeader { attributes, ..header }, &bytes, limits)?;
        if limits.log_append_time {
            attributes |= flag::LOG_APPEND_TIME;
            max_timestamp = limits.now;
        }
        if (attributes, max_timestamp) != (header.attributes, header.max_timestamp) {
            set_field(&mut bytes, at::ATTRIBUTES, attributes.to_be_bytes());
            set_field(&mut bytes, at::MAX_TIMESTAMP, max_timestamp.0.to_be_bytes());
            header = BatchHeader { attributes, max_timestamp, crc: seal(&mut bytes), ..header };
        }
        Ok(CheckedBatch { header, bytes, largest_key_bytes })
    }

    /// A batch of the broker's own, which may have a producer and no sequence number.
    pub fn from_builder(builder: &BatchBuilder) -> CheckedBatch {
        let bytes = builder.build();
        CheckedBatch {
            header: BatchHeader::parse(&bytes).expect("it has a record"),
            bytes,
            largest_key_bytes: 0,
        }
    }

    /// The same records in another codec, which must still fit in `max_bytes`.
    pub fn recompress(self, codec: Codec, max_bytes: usize) -> Result<CheckedBatch, BatchError> {
        if codec == self.header.codec {
            return Ok(self);
        }
        let open = |batch| Records::new(batch, usize::MAX);
        let bytes = rewrite_within(&self.bytes, codec, max_bytes, open, |_| true)?;
        Ok(CheckedBatch { header: BatchHeader::parse(&bytes)?, bytes, ..self })
    }

    /// Compaction holds each key whole, however well it compresses. 0 for the broker's own batches.
    pub fn largest_key_bytes(&self) -> usize {
        self.largest_key_bytes
    }

    /// The header before stamping: its base offset is 0, and its leader epoch means nothing.
    pub fn header(&self) -> &BatchHeader {
        &self.header
    }

    /// Gives the batch its place in the log, without copying it.
    pub fn assign_offsets(mut self, base: Offset, epoch: LeaderEpoch) -> Bytes {
        set_field(&mut self.bytes, at::BASE_OFFSET, base.0.to_be_bytes());
        set_field(&mut self.bytes, at::LEADER_EPOCH, epoch.0.to_be_bytes());
        self.bytes.freeze()
    }
}

/// The checks that come before the checksum in Kafka, and so decide the code of a batch with two faults.
fn check_envelope(
    header: &BatchHeader,
    bytes: &[u8],
    limits: &BatchLimits,
) -> Result<(), BatchError> {
    let size_bytes = header.whole(bytes)?.len();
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

/// Returns the greatest timestamp, and the size of the largest key.
fn check_records(
    header: BatchHeader,
    bytes: &[u8],
    limits: &BatchLimits,
) -> Result<(Timestamp, usize), BatchError> {
    let earliest = Timestamp(limits.now.0.saturating_sub(limits.timestamp_before_max_ms));
    let latest = Timestamp(limits.now.0.saturating_add(limits.timestamp_after_max_ms));
    let mut records = Records::of(header, &bytes[HEADER_BYTES..], limits.max_decompressed_bytes);
    let mut max_timestamp = NO_TIMESTAMP;
    let (mut record, mut largest_key_bytes) = (0, 0);
    while let Some(next) = records.next_outline()? {
        if next.offset != Offset(record.into()) {
            return Err(BatchError::OffsetDelta { record, offset_delta: next.offset.0 });
        }
        if limits.require_keys && next.key_bytes.is_none() {
            return Err(BatchError::MissingKey { record });
        }
        let found = next.timestamp;
        if (found < earliest || found > latest) && found != NO_TIMESTAMP && !limits.log_append_time
        {
            return Err(BatchError::Timestamp { record, found, earliest, latest });
        }
        max_timestamp = max_timestamp.max(found);
        largest_key_bytes = largest_key_bytes.max(next.key_bytes.unwrap_or(0));
        record += 1;
    }
    Ok((max_timestamp, largest_key_bytes))
}
