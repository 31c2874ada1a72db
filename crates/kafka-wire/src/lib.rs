//! Kafka's framing, record batches and compression.
//!
//! Bytes go in and values come out, or the reverse. Nothing here does I/O, reads a clock, or knows
//! what a broker does with a request. Every length that a peer states is checked before it is
//! believed.

pub mod batch;
pub mod compression;
pub mod request;
pub mod response;
pub mod varint;
