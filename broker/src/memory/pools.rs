//! The budgets that connections reserve their memory from.

use std::sync::Arc;
use std::time::Duration;

use millrace_broker_runtime::memory::{MAX_NETWORK_BYTES, MemoryBudgets};
use millrace_runtime::Runtime;

use super::budget::{Budget, DEFAULT_GRACE};

/// Ordinary clients fill a small budget, and a consumer reads nothing while it processes records.
/// This is still well within the 30 s for which the clients that wait for memory will wait.
const LONG_GRACE: Duration = Duration::from_secs(10);

/// Requests and responses have separate budgets, so that clients that do not read delay no producer.
#[derive(Clone, Debug)]
pub(crate) struct MemoryPools {
    pub(crate) requests: Budget,
    pub(crate) decoded_requests: Budget,
    pub(crate) responses: Budget,
    pub(crate) fetch_sessions: Budget,
    pub(crate) decompression: Budget,
}

impl MemoryPools {
    pub(crate) fn new(runtime: &Arc<dyn Runtime>, sizes: &MemoryBudgets) -> MemoryPools {
        let budget = |capacity_bytes, grace| Budget::new(runtime.clone(), capacity_bytes, grace);
        let is_small = sizes.response_bytes < MAX_NETWORK_BYTES;
        let network_grace = if is_small { LONG_GRACE } else { DEFAULT_GRACE };
        MemoryPools {
            requests: budget(sizes.request_bytes, network_grace),
            decoded_requests: budget(sizes.decoded_request_bytes, network_grace),
            responses: budget(sizes.response_bytes, network_grace),
            fetch_sessions: budget(sizes.fetch_session_bytes, DEFAULT_GRACE),
            decompression: budget(sizes.max_decompression_bytes(), DEFAULT_GRACE),
        }
    }
}
