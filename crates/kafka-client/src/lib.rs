//! A producer, a consumer and an admin client, for Millrace or any other broker that speaks Kafka's
//! protocol. This crate knows nothing of the coordinator or of Kubernetes.
//!
//! [`Client`] and [`Connection`] reach the world only through a `Runtime` and a [`Connector`], so
//! the simulator can run them. The producer and the consumer also use tokio directly.
//!
//! `kafka-protocol` reserves memory for whatever lengths a response states. Those lengths are
//! checked first in every response that a mirror reads. Other responses are trusted.

pub mod admin;
mod client;
mod config;
mod connection;
mod connector;
pub mod consumer;
mod error;
pub mod groups;
mod metadata;
mod offsets;
mod outage;
pub mod producer;
mod properties;
pub mod raw;
mod tls;

pub use client::Client;
pub use config::{Config, ConfigError};
pub use connection::{Connection, PendingResponse};
pub use connector::{Connector, Stream, TcpConnector};
pub use error::Error;
pub use kafka_protocol::ResponseError as Code;
pub use metadata::{Broker, Metadata, Partition, Topic, TopicPartition};
pub use offsets::{CommittedOffset, IsolationLevel, OffsetSpec};
