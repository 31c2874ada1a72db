//! Groups over time, across a change of broker, and under random interleavings. What each request is
//! answered is held to Apache Kafka by `tests/differential`.
#![allow(clippy::unwrap_used)]

mod budget;
mod classic;
mod consumer;
mod offsets;
mod rig;
mod truncation;
