//! Kafka's framing, record batches and compression.
//!
//! This crate turns bytes into values, and values into bytes. It does no I/O, reads no clock, and
//! does not know what a broker does with a request. Every length that a peer states is checked
//! before it is used.

pub mod batch;
pub mod compression;
pub mod request;
pub mod response;
pub mod varint;
