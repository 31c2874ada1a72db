//! The limits on the size of a Fetch response.

use millrace_broker_runtime::memory::{MAX_NETWORK_BYTES, MemoryBudgets};

use crate::memory::Budget;

/// The most records in one response, whatever the client allows, unless one batch is larger.
const MAX_RESPONSE_BYTES: usize = 16 << 20;

/// Converts a size that a client stated. A negative one counts as zero.
pub(super) fn stated_bytes(stated: i32) -> usize {
    stated.max(0) as usize
}

/// Responses shrink as their budget fills. A small budget is divided more finely, so that it is
/// enough for about as many consumers.
pub(super) fn fair_response_bytes(budget: &Budget) -> usize {
    let capacity_bytes = budget.capacity_bytes();
    let divisor = (8 * MAX_NETWORK_BYTES / capacity_bytes).min(32);
    (budget.free_bytes() / divisor).clamp(capacity_bytes / 256, MAX_RESPONSE_BYTES)
}

/// Returns the most that is reserved for a first batch whose size is not known before it is read.
pub(super) fn max_first_batch_bytes(memory: &MemoryBudgets) -> usize {
    if memory.is_ample() { MAX_RESPONSE_BYTES } else { memory.max_request_bytes() }
}
