//! The group coordinator, as a state machine: consumer groups and their offsets.
//!
//! A [`GroupCoordinator`] holds the groups of one partition of `__consumer_offsets`. Requests and
//! timers change its state at once, and [`GroupCoordinator::poll_effect`] returns the records to
//! store. The caller appends those records. It must not send a response about a group until every
//! record about that group is committed. If an append fails, the caller drops the group coordinator
//! and loads a new one with a [`GroupLoader`].
//!
//! The crate has no socket, clock, task or source of randomness, and does not decode Kafka's
//! requests.

mod classic;
mod consumer;
mod consumer_protocol;
mod coordinator;
mod error;
mod group;
mod loader;
mod message;
mod offsets;
mod reconciliation;
mod record;
mod size;
mod truncation;
mod update;

pub use coordinator::GroupCoordinator;
pub use error::GroupError;
pub use loader::GroupLoader;
pub use message::*;
pub use record::{CoordinatorRecord, RecordError};
pub use size::MemoryHeadroom;
pub use update::{Effect, GroupContext};

/// The limit on a group id, which is part of the key of each of the group's records.
const MAX_GROUP_ID_BYTES: usize = 1024;
/// The limit on the offsets of one commit, and on the metadata of one member. It keeps every change
/// small enough to be stored.
const MAX_REQUEST_DATA_BYTES: usize = 8 << 20;
/// The limit on the metadata of all members of a classic group together. The same limit applies
/// separately to their assignments.
const MAX_GROUP_BYTES: usize = 48 << 20;

/// Returns the partition of `__consumer_offsets` that holds a group. As in Kafka, it is derived
/// from Java's `hashCode` of the group id.
pub fn partition_for(group: &str, partitions: usize) -> i32 {
    let hash = group
        .encode_utf16()
        .fold(0_i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0) % partitions as i32
}
