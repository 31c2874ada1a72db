//! Checks that a running cluster follows Kafka's protocol, request by request.
//!
//! Each test starts its own `millrace dev`. With `MILLRACE_TEST_BOOTSTRAP` set to the addresses of
//! three brokers, the tests use those instead, which is how Apache Kafka confirms what they expect.
//! Those in `differences` and `restart` always start their own.
//!
//! `cargo test --workspace` builds the binary and runs these tests. Testing this package alone does
//! not rebuild the binary, so run `cargo build` first, or name a binary in `MILLRACE_BIN`.

#![allow(clippy::unwrap_used, reason = "the helpers of a test fail it by panicking")]

mod batches;
mod differences;
mod epochs;
mod fetch;
mod framing;
mod idempotence;
mod list_offsets;
mod metadata;
mod negotiation;
mod produce;
mod restart;
mod rig;
mod topics;
