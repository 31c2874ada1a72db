//! The errors that keep a broker from starting, or that stop it.

use millrace_rpc::{BindError, SecurityError};

/// Each error prints as one whole line, with its cause.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Bind(#[from] BindError),
    #[error("the listener {name:?}: {cause}")]
    Listener { name: String, cause: SecurityError },
    #[error(transparent)]
    Runtime(#[from] millrace_broker_runtime::Error),
}
