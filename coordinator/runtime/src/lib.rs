//! The coordinator's server, as both production and the simulator run it.
//!
//! `millrace_coordinator_core` makes the decisions, and this crate carries out their effects. It
//! reaches the world only through four traits: `millrace_runtime::Runtime` for time, tasks and
//! randomness, `millrace_rpc::Network` for other processes, `millrace_bucket::Bucket` for object
//! storage, and [`Store`] for the cluster state.
//!
//! The modules form layers, and each imports only from the layers below it:
//!
//! | Layer | Modules |
//! |---|---|
//! | Wiring | `coordinator` |
//! | The two roles | `active`, `standby` |
//! | An active coordinator's tasks | `bucket`, `broker_tasks`, and below it `health_checks` and `metadata_pusher` |
//! | What callers reach | `service`, `metrics`, `health_service` |
//! | Shared parts | `broker_client`, `peer_checks`, `known_peers`, `request_queue`, `store`, `convert` |
//! | Plain data | `config`, `error` |

mod active;
mod broker_client;
mod broker_tasks;
mod bucket;
mod config;
mod convert;
mod coordinator;
mod error;
mod health_checks;
mod health_service;
mod known_peers;
mod metadata_pusher;
mod metrics;
mod peer_checks;
mod request_queue;
mod service;
mod standby;
mod store;

pub use bucket::BackupLimits;
pub use config::Config;
pub use coordinator::Coordinator;
pub use error::Error;
pub use millrace_coordinator_core::INTERNAL_TOPIC_PARTITIONS;
pub use request_queue::RequestQueue;
pub use store::{Store, StoreError};
