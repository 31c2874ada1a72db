//! A position between two batches in a segment.

use bytes::{Buf, BufMut, TryGetError};
use millrace_ids::{Offset, Timestamp};
use millrace_kafka_wire::batch::BatchHeader;

/// A position between two batches in a segment, with a summary of the batches before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct BatchBoundary {
    /// This is the position in the segment's file, in bytes.
    pub(crate) position: u64,
    /// The previous batch ends at this offset. At the start of a segment, it is the base offset.
    pub(crate) end_offset: Offset,
    /// This is the largest timestamp in the segment before this position.
    pub(crate) max_timestamp: Timestamp,
}

impl BatchBoundary {
    pub(crate) fn start(base_offset: Offset) -> BatchBoundary {
        BatchBoundary { position: 0, end_offset: base_offset, max_timestamp: Timestamp(i64::MIN) }
    }

    pub(crate) fn after(self, header: &BatchHeader) -> BatchBoundary {
        BatchBoundary {
            position: self.position + header.size_bytes as u64,
            end_offset: header.end_offset(),
            max_timestamp: self.max_timestamp.max(header.max_timestamp),
        }
    }

    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        out.put_u64(self.position);
        out.put_i64(self.end_offset.0);
        out.put_i64(self.max_timestamp.0);
    }

    pub(crate) fn decode(bytes: &mut &[u8]) -> Result<BatchBoundary, TryGetError> {
        Ok(BatchBoundary {
            position: bytes.try_get_u64()?,
            end_offset: Offset(bytes.try_get_i64()?),
            max_timestamp: Timestamp(bytes.try_get_i64()?),
        })
    }
}
