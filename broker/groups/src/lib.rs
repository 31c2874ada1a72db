//! Consumer groups and their offsets, as a state machine.
//!
//! A [`GroupCoordinator`] holds the groups of one partition of `__consumer_offsets`. Requests and the time go
//! in, and change it at once; what must be stored comes out of [`GroupCoordinator::poll_effect`]. The caller
//! appends that, and lets no answer about a group leave until all that was written about the group
//! is committed. If an append fails, it drops the shard and builds another with a [`GroupLoader`].
//!
//! The crate owns no socket, clock, task or random source, and knows nothing of Kafka's requests.

mod classic;
mod consumer;
mod embedded;
mod error;
mod group;
mod load;
mod message;
mod offsets;
mod record;
mod shard;
mod size;
mod step;
mod truncation;

pub use error::GroupError;
pub use load::GroupLoader;
pub use message::*;
pub use record::{CoordinatorRecord, RecordError};
pub use shard::GroupCoordinator;
pub use size::MemoryHeadroom;
pub use step::{Effect, GroupContext};

/// It is part of the key of each of the group's records.
const MAX_GROUP_ID_BYTES: usize = 1024;
/// What one commit, or what one member says of itself, may take. These keep every change small
/// enough to be stored.
const MAX_STATEMENT_BYTES: usize = 8 << 20;
/// What all the members of a classic group say, and apart from that their assignments.
const MAX_GROUP_BYTES: usize = 48 << 20;

/// The partition that holds a group, by Kafka's rule: Java's hash of its name.
pub fn partition_for(group: &str, partitions: usize) -> i32 {
    let hash = group
        .encode_utf16()
        .fold(0_i32, |hash, unit| hash.wrapping_mul(31).wrapping_add(unit.into()));
    hash.checked_abs().unwrap_or(0) % partitions as i32
}
