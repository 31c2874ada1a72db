//! A producer, a consumer and an admin client, for Millrace or any broker that speaks Kafka's
//! protocol. It knows nothing of the coordinator or of Kubernetes.
//!
//! It trusts its brokers' answers to be well formed: `kafka-protocol` reserves memory by the lengths
//! that they state.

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
mod tls;

pub use client::Client;
pub use config::{Config, ConfigError};
pub use error::Error;
pub use kafka_protocol::ResponseError as Code;
pub use metadata::{Broker, Metadata, Partition, Topic, TopicPartition};
pub use offsets::{Isolation, Place};

fn now() -> millrace_cluster::Timestamp {
    let since_epoch = std::time::UNIX_EPOCH.elapsed().unwrap_or_default();
    millrace_cluster::Timestamp(since_epoch.as_millis() as i64)
}
