//! Kafka's record batches, format v2: the unit that is produced, stored, replicated and fetched.
//!
//! A producer's bytes become a [`CheckedBatch`], which then gets its offsets and its leader epoch.
//! Only [`rewrite`] ever encodes a batch again. Most readers of a stored batch need only its
//! [`BatchHeader`].

mod builder;
mod check;
mod error;
mod header;
mod invalid_records;
mod marker;
mod mirrored;
mod records;
mod rewrite;
mod summary;
#[cfg(test)]
mod tests;
mod tombstones;

pub use builder::BatchBuilder;
pub use check::{BatchLimits, CheckedBatch, MAX_DECOMPRESSED_BYTES};
pub use error::BatchError;
pub use header::{BatchHeader, Batches, HEADER_BYTES, batches, verify_crc};
pub use invalid_records::{InvalidRecords, MAX_NAMED_RECORDS, RecordFault};
pub use marker::TransactionMarker;
pub use mirrored::{
    MIRRORED_PRODUCER_BIT, MirroredBatches, empty_batch, first_difference, translate_producer_id,
};
pub use records::{
    Record, RecordHeaders, Records, decompression_memory_bytes, first_record_at_or_after,
};
pub use rewrite::rewrite;
pub use tombstones::{Tombstone, insert_tombstones, tombstone_batch};

pub use crate::compression::Codec;
