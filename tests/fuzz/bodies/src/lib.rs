//! The bodies of the fuzz targets.
//!
//! Each public module has a `run` function that takes arbitrary bytes and panics if it finds a bug.
//! The libFuzzer targets in `tests/fuzz/targets` call these functions, and need nightly Rust. The
//! tests of this crate call them with seeded inputs, on stable Rust.

pub mod batch;
pub mod log;
pub mod request;
mod script;
pub mod snapshot;
