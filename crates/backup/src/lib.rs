//! The objects of a backup, and the decisions about who owns a bucket. The coordinator writes these
//! objects, and brokers read them. `docs/internals/object-storage.md` describes the protocol.
//!
//! The crate does no I/O, and has no clock or source of randomness.

mod catalog;
pub mod coverage;
pub mod envelope;
pub mod keys;
pub mod owner_watch;
pub mod ownership;

/// The stored and exchanged messages, generated from `proto/backup.proto`.
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/millrace.backup.v1.rs"));
}

pub use catalog::{Catalog, CompletedRound, TailLimits};
use millrace_ids::{PartitionId, TopicId};

impl From<PartitionId> for proto::PartitionKey {
    fn from(id: PartitionId) -> Self {
        Self { topic: Some(id.topic.into()), index: id.index }
    }
}

/// Converts a message's partition. A missing topic becomes the id 0, which no topic has.
pub fn partition_id(key: Option<proto::PartitionKey>) -> PartitionId {
    let proto::PartitionKey { topic, index } = key.unwrap_or_default();
    PartitionId { topic: topic.map_or(TopicId(0), Into::into), index }
}
