//! The memory that a running broker's tasks draw on.

use std::path::Path;
use std::time::Duration;

use millrace_log::ProducerStateMemory;

use super::budget::{Budget, GRACE};
use super::spill::UnlinkedFile;
use super::{MAX_NETWORK_BYTES, MemoryBudgets};

/// Ordinary clients fill a small budget, and a consumer reads nothing while it processes records.
/// This is still well within the 30 s for which those that wait for memory will wait.
const LONG_GRACE: Duration = Duration::from_secs(10);

/// Requests and responses are apart, so that clients that do not read hold up no producer.
#[derive(Debug)]
pub(crate) struct MemoryPools {
    pub(crate) requests: Budget,
    pub(crate) decoded_requests: Budget,
    pub(crate) responses: Budget,
    pub(crate) fetch_sessions: Budget,
    pub(crate) decompression: Budget,
    pub(crate) producer_state: ProducerStateMemory,
}

impl MemoryPools {
    pub(crate) fn new(budgets: &MemoryBudgets, data_dir: &Path) -> MemoryPools {
        let grace = if budgets.response_bytes < MAX_NETWORK_BYTES { LONG_GRACE } else { GRACE };
        let spill_file = Box::new(UnlinkedFile::in_directory(data_dir));
        MemoryPools {
            requests: Budget::new(budgets.request_bytes).with_grace(grace),
            decoded_requests: Budget::new(budgets.decoded_request_bytes).with_grace(grace),
            responses: Budget::new(budgets.response_bytes).with_grace(grace),
            fetch_sessions: Budget::new(budgets.fetch_session_bytes),
            decompression: Budget::new(budgets.max_working_bytes()),
            producer_state: ProducerStateMemory::new(budgets.producer_state_bytes, spill_file),
        }
    }
}
