//! The Kafka protocol: connections, and a file for each API or close family.

mod access;
mod alterations;
mod caller;
mod certificate;
mod cluster;
mod codes;
mod configs;
mod connection;
mod delete_records;
mod dispatch;
mod door;
mod elections;
mod fetch;
mod find_coordinator;
mod forward;
mod frames;
mod groups;
mod lookup;
mod metadata;
mod metering;
mod offsets;
mod oversized;
mod peers;
mod produce;
mod producer_id;
mod reassignments;
mod refusals;
mod repeats;
mod sasl;
mod sending;
mod topic_partitions;
mod topics;
mod transactions;

use std::time::Duration;

use crate::memory::budget;

pub(crate) use door::accept_clients;
pub(crate) use groups::mirrored::{copy_offsets, serve_copy_offsets};
pub(crate) use producer_id::next_producer_id;
pub(crate) use transactions::enlist::serve_enlist;
pub(crate) use transactions::markers::{deliver_markers, serve_markers};

/// A duration that a client stated. A negative one is none at all.
fn millis(count: i32) -> Duration {
    Duration::from_millis(count.max(0) as u64)
}
