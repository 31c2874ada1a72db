//! Kafka's record batches, format v2: the unit that is produced, stored, replicated and fetched.
//!
//! A producer's bytes become a [`CheckedBatch`], which is stamped with its place in the log and, but
//! for [`rewrite`], never encoded again. After that a [`BatchHeader`] is all that most readers need.

mod builder;
mod check;
mod error;
mod foreign;
mod header;
mod marker;
mod outline;
mod records;
mod restored;
mod rewrite;
#[cfg(test)]
mod tests;

pub use builder::BatchBuilder;
pub use check::{BatchLimits, CheckedBatch, MAX_DECOMPRESSED_BYTES};
pub use error::BatchError;
pub use foreign::{
    MIRRORED_PRODUCER_BIT, MirroredBatches, empty_batch, first_difference, translate_producer_id,
};
pub use header::{BatchHeader, Batches, HEADER_BYTES, batches, verify_crc};
pub use marker::TransactionMarker;
pub use records::{
    Record, RecordHeaders, Records, decompression_memory_bytes, first_record_at_or_after,
};
pub use restored::{Tombstone, insert_tombstones, tombstone_batch};
pub use rewrite::rewrite;

pub use crate::compression::Codec;
