//! The errors of a batch, and Kafka's error code for each.

use kafka_protocol::ResponseError;
use millrace_ids::Offset;

use super::InvalidRecords;
use crate::compression::DecompressError;

/// Why a batch is rejected. A `record` field is an index within the batch, counted from 0.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BatchError {
    #[error("the batch is truncated: it needs {needed_bytes} bytes and has {present_bytes}")]
    Truncated { needed_bytes: usize, present_bytes: usize },
    #[error("the batch states a length of {0} bytes, less than its header")]
    Length(i32),
    #[error("the batch is in format {0}, and only format 2 is supported")]
    Magic(u8),
    #[error("the batch states the checksum {stated:#010x}, but its bytes give {computed:#010x}")]
    Crc { stated: u32, computed: u32 },
    #[error("a partition takes exactly one batch per request, but {0} bytes follow the first")]
    NotOneBatch(usize),
    #[error("the batch has {size_bytes} bytes, and the limit is {max_bytes}")]
    TooLarge { size_bytes: usize, max_bytes: usize },
    #[error("in the topic's codec, the batch has more than the limit of {max_bytes} bytes")]
    TooLargeRecompressed { max_bytes: usize },
    #[error("the batch names the unknown compression codec {0}")]
    UnknownCodec(u8),
    #[error("zstd needs version 7 or later of the Produce request")]
    ZstdNotAllowed,
    #[error(transparent)]
    Decompress(#[from] DecompressError),
    #[error("the batch cannot start at offset {0}")]
    BaseOffset(Offset),
    #[error(
        "the batch states {record_count} records and a last offset delta of {last_offset_delta}"
    )]
    Count { record_count: i32, last_offset_delta: i32 },
    #[error("clients may not write control batches")]
    Control,
    #[error("the batch has a producer id, but the sequence number {0}")]
    Sequence(i32),
    #[error("the batch is transactional, but has no producer id")]
    TransactionWithoutProducer,
    #[error("record {record} is missing or malformed")]
    Record { record: i32 },
    #[error("bytes are left after the {record_count} records that the batch states")]
    BytesAfterRecords { record_count: i32 },
    #[error("record {record} has the offset delta {offset_delta}")]
    OffsetDelta { record: i32, offset_delta: i64 },
    #[error("{0}")]
    InvalidRecords(Box<InvalidRecords>),
    #[error("producers may not set the timestamp type to LogAppendTime")]
    TimestampType,
}

impl BatchError {
    /// Returns the error code for the producer.
    ///
    /// Producers retry `CorruptMessage`, so it is used only for corruption that may have happened
    /// in transit.
    pub fn code(&self) -> ResponseError {
        match self {
            Self::Length(_) | Self::Crc { .. } | Self::Magic(3..) => ResponseError::CorruptMessage,
            Self::TooLarge { .. }
            | Self::TooLargeRecompressed { .. }
            | Self::Decompress(DecompressError::TooLarge { .. }) => ResponseError::MessageTooLarge,
            Self::UnknownCodec(_) | Self::ZstdNotAllowed => {
                ResponseError::UnsupportedCompressionType
            }
            Self::InvalidRecords(invalid) if invalid.has_invalid_timestamp() => {
                ResponseError::InvalidTimestamp
            }
            Self::TimestampType => ResponseError::InvalidTimestamp,
            Self::Truncated { .. }
            | Self::Magic(_)
            | Self::NotOneBatch(_)
            | Self::Decompress(DecompressError::Malformed { .. })
            | Self::BaseOffset(_)
            | Self::Count { .. }
            | Self::Control
            | Self::Sequence(_)
            | Self::TransactionWithoutProducer
            | Self::Record { .. }
            | Self::BytesAfterRecords { .. }
            | Self::OffsetDelta { .. }
            | Self::InvalidRecords(_) => ResponseError::InvalidRecord,
        }
    }
}
