//! The broker's server: it speaks the Kafka protocol, and gives `millrace-broker-runtime` its sockets and files.
//!
//! This crate decides nothing about who leads, and knows nothing of Kubernetes. Connections and handlers reach
//! time and tasks only through `millrace_runtime::Runtime`, so the simulator runs them through [`KafkaServer`].
//!
//! The modules form layers, listed here from the lowest. No module uses one above it.
//!
//! | Module | Job |
//! |---|---|
//! | `memory` | The memory that all connections share |
//! | `metrics` | The counters of listeners and requests |
//! | `auth` | Who a client is, and what it may do |
//! | `handlers` | One handler for each Kafka API |
//! | `net` | Listeners, connections and framing |
//! | `environment` | The real network, disks and limits of the machine |
//! | `broker` | The life of the process's broker, from binding its ports to its clean shutdown |

mod auth;
mod broker;
mod environment;
mod error;
mod handlers;
mod memory;
mod metrics;
mod net;
mod options;

pub use broker::Broker;
pub use environment::memory_limit_bytes;
pub use error::Error;
pub use net::{KafkaServer, Listener};
pub use options::{Advertise, Authentication, ListenerOptions, Options};
