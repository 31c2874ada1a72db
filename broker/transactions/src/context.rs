//! What a shard is told with each input.

use millrace_ids::Moment;
use millrace_metadata::ClusterTime;

#[derive(Clone, Copy, Debug)]
pub struct TransactionContext {
    /// Timeouts run on the monotonic clock, so that no jump of the time of day can move them.
    pub now: Moment,
    /// Ids are stamped with the later bound, and expire by the earlier one.
    pub time: ClusterTime,
    /// Whether the broker's budget admits new ids. They are rejected first, so that the existing
    /// ones can still grow.
    pub admits_new: bool,
    /// What is left of the broker's budget for transaction state.
    pub free_bytes: usize,
}

impl TransactionContext {
    /// Without a bound on memory.
    pub fn unlimited(now: Moment, time: ClusterTime) -> TransactionContext {
        TransactionContext { now, time, admits_new: true, free_bytes: usize::MAX }
    }
}
