//! The coordinator process: its sockets, its HTTP probes and the file store.
//!
//! `millrace_coordinator_core` makes every decision, and `millrace_coordinator_runtime` carries the
//! decisions out. This crate runs them on tokio and TCP. The coordinator carries no records, and
//! knows Kubernetes only as a [`Store`].

mod file_store;
mod server;

pub use file_store::FileStore;
pub use millrace_coordinator_runtime::{Store, StoreError};
pub use server::{
    Coordinator, DEFAULT_FINALIZE_AFTER, DEFAULT_HEALTH_CHECK_INTERVAL, Error, Options,
};
