//! What the server counts as it runs, and what it looks up when Prometheus scrapes it.

mod listener;
mod memory;
mod requests;
mod server;

pub(crate) use listener::ListenerMetrics;
pub(crate) use memory::MemoryMetrics;
pub(crate) use requests::{ErrorSource, RequestMetrics};
pub(crate) use server::ServerMetrics;
