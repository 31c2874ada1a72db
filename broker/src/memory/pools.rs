//! The memory that a running broker's tasks draw on.

use std::path::Path;

use super::MemoryBudgets;
use super::budget::Budget;

/// Requests and responses are apart, so that clients that do not read hold up no producer.
#[derive(Debug)]
pub(crate) struct MemoryPools {
    pub(crate) requests: Budget,
    pub(crate) decoded_requests: Budget,
    pub(crate) responses: Budget,
    pub(crate) fetch_sessions: Budget,
    pub(crate) decompression: Budget,
}

impl MemoryPools {
    pub(crate) fn new(budgets: &MemoryBudgets, _data_dir: &Path) -> MemoryPools {
        MemoryPools {
            requests: Budget::new(budgets.request_bytes),
            decoded_requests: Budget::new(budgets.decoded_request_bytes),
            responses: Budget::new(budgets.response_bytes),
            fetch_sessions: Budget::new(budgets.fetch_session_bytes),
            decompression: Budget::new(budgets.decompression_bytes),
        }
    }
}
