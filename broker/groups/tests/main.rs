//! Groups over time, across a failover, and under random interleavings. `tests/differential`
//! compares the response to each request with Apache Kafka's.
#![allow(clippy::unwrap_used)]

mod budget;
mod classic;
mod consumer;
mod invariants;
mod offsets;
mod rig;
mod truncation;
