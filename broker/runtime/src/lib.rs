//! Runs a broker's state machines: its replicas, replication, mirrors, and its group and transaction coordinators.
//!
//! This crate carries out the state machines' effects, and so decides when metadata is stored, when a
//! response may be sent, and what a full disk does. It reaches time, tasks, peers and disks only through the
//! traits in [`Environment`], so production and the simulator run the same code.
//!
//! The modules form layers, listed here from the lowest. No module uses one above it.
//!
//! | Layer | Modules |
//! |---|---|
//! | The process | `supervisor`, `metadata_cache`, `peers`, `memory`, `tier_status` |
//! | The volume | `storage`, `clock` |
//! | One replica | `replica` |
//! | All replicas | `replica_manager`, `replication` |
//! | The cluster's coordinator | `coordinator` |
//! | Services | `coordinator_runtime`, `groups`, `transactions`, `tier`, `repair`, `lag`, `mirror` |
//! | Wiring | `peer_service`, `metrics`, `foundation`, `broker` |

mod api_error;
mod broker;
mod certificates;
mod client_gate;
mod clock;
mod config;
pub mod coordinator;
pub mod coordinator_runtime;
mod corruption_counts;
mod error;
mod foundation;
pub mod groups;
mod lag;
pub mod memory;
mod metadata_cache;
mod metrics;
mod mirror;
mod peer_service;
mod peers;
mod producer_ids;
mod repair;
pub mod replica;
mod replica_manager;
mod replication;
pub mod storage;
mod supervisor;
pub mod tier;
mod tier_status;
pub mod transactions;

pub use api_error::ApiError;
pub use broker::BrokerRuntime;
pub use certificates::CertificateExpiries;
pub use client_gate::ClientGate;
pub use clock::BrokerClock;
pub use config::{Config, Environment, MAX_UNCHECKPOINTED_BYTES};
pub use error::Error;
pub use foundation::{Coordinators, Foundation};
pub use metadata_cache::MetadataCache;
pub use millrace_tier::TierLimits;
pub use mirror::MirrorCredentials;
pub use producer_ids::ProducerIds;
pub use replication::DisconnectedLeader;
pub use supervisor::Supervisor;
