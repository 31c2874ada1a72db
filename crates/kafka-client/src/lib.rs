//! A producer, a consumer and an admin client, for Millrace or any broker that speaks Kafka's
//! protocol. It knows nothing of the coordinator or of Kubernetes.
//!
//! `kafka-protocol` reserves memory by the lengths that an answer states. They are checked first in
//! all that a mirror asks for; the other answers are trusted.

pub mod admin;
mod client;
mod config;
mod connection;
pub mod consumer;
mod error;
pub mod groups;
mod metadata;
mod offsets;
pub mod producer;
mod properties;
pub mod raw;
mod tls;

pub use client::Client;
pub use config::{Config, ConfigError};
pub use error::Error;
pub use kafka_protocol::ResponseError as Code;
pub use metadata::{Broker, Metadata, Partition, Topic, TopicPartition};
pub use offsets::{CommittedOffset, IsolationLevel, OffsetSpec};

fn now() -> millrace_ids::Timestamp {
    let since_epoch = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    millrace_ids::Timestamp(since_epoch.as_millis() as i64)
}
