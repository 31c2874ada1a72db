//! The gRPC services between brokers, coordinators and the operator, and their transport.
//!
//! This crate makes no decisions about the cluster, and knows neither Kubernetes nor Kafka.

mod active_coordinator;
mod agreed_time;
mod bind;
mod connection;
mod dial;
mod framing;
mod handshake_limiter;
mod listener;
mod network;
pub mod pem;
pub mod probe;
mod reloadable;
pub mod replication;
mod role;
mod security;
mod watchdog;

use std::time::Duration;

use millrace_ids::{PartitionId, TopicId};

/// The messages, clients and servers generated from `proto/`.
pub mod proto {
    include!(concat!(env!("OUT_DIR"), "/millrace.rpc.v1.rs"));
}

pub use active_coordinator::{ActiveCoordinatorClient, standby_status};
pub use bind::{BindError, bind_tcp};
pub use dial::{TcpNetwork, describe_status, dial, is_connection_refused, resolve};
pub use framing::InboundStream;
pub use handshake_limiter::{HandshakeLimiter, HandshakePermit};
pub use listener::{GrpcListener, GrpcService};
pub use network::{Channel, Network, Transport};
pub use reloadable::Reloadable;
pub use role::{PeerRole, PeerRoles, authorize};
pub use security::{Security, SecurityError};
pub use watchdog::Watchdog;

/// Pass this to `max_decoding_message_size` of each generated client and server: tonic's own limit,
/// 4 MiB, is below a large record batch or snapshot.
pub const MAX_MESSAGE_BYTES: usize = 256 << 20;

// With HTTP/2's defaults, streaming records costs three times the CPU.
const FRAME_BYTES: u32 = 4 << 20;
const WINDOW_BYTES: u32 = 16 << 20;

/// The size of the read buffer beneath TLS. Without one, rustls reads only 4 KiB at a time.
pub const TLS_READ_BYTES: usize = 32 << 10;

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(5);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Selects one of the two services of a gRPC port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrafficClass {
    Main,
    /// Health checks are served on a dedicated thread, so that a busy process does not look dead.
    HealthCheck,
}

/// The first byte of a health check connection. Neither TLS (0x16) nor HTTP/2 (`P`) starts with it.
const HEALTH_CHECK_PREFIX: u8 = 0xC1;

impl From<PartitionId> for proto::PartitionId {
    fn from(PartitionId { topic, index }: PartitionId) -> Self {
        Self { topic_high: (topic.0 >> 64) as u64, topic_low: topic.0 as u64, index }
    }
}

impl From<proto::PartitionId> for PartitionId {
    fn from(id: proto::PartitionId) -> Self {
        let topic = TopicId(u128::from(id.topic_high) << 64 | u128::from(id.topic_low));
        Self { topic, index: id.index }
    }
}
