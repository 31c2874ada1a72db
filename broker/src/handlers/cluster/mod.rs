//! The APIs that describe the brokers: their addresses, their volumes, and which of them coordinates a key.

mod describe_cluster;
mod describe_log_dirs;
mod find_coordinator;
mod handlers;

pub(crate) use handlers::ClusterHandlers;
