//! The errors that stop a coordinator.

use std::io;

/// Each error prints as one complete line, including its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The configured spec is invalid, or does not fit the stored state.
    #[error("{0}")]
    Spec(String),
    /// The store has failed permanently, or holds a state that this process cannot read.
    #[error("{0}")]
    Store(String),
    #[error("the coordinator cannot start its health check thread: {0}")]
    Thread(io::Error),
}
