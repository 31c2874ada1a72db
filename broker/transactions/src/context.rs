//! The time and the memory budget, which the transaction coordinator is given with each input.

use millrace_ids::Moment;
use millrace_metadata::ClusterTime;

#[derive(Clone, Copy, Debug)]
pub struct TransactionContext {
    /// The reading of the monotonic clock. Timeouts use it, so that a jump of the wall clock cannot
    /// move them.
    pub now: Moment,
    /// The bounds on the wall-clock time. Transactional ids are timestamped with the upper bound,
    /// and expire by the lower bound.
    pub time: ClusterTime,
    /// Whether the broker's memory budget admits new transactional ids. New ids are rejected first,
    /// so that the existing ones can still grow.
    pub admits_new: bool,
    /// The unused part of the broker's memory budget for transaction state.
    pub free_bytes: usize,
    /// A producer with a lower id dates from before the cluster was restored from a backup. The
    /// backup may lack some of its transaction's records, so it must commit nothing.
    pub first_producer_id: i64,
}

impl TransactionContext {
    /// Returns a context without a memory limit.
    pub fn unlimited(now: Moment, time: ClusterTime) -> TransactionContext {
        TransactionContext {
            now,
            time,
            admits_new: true,
            free_bytes: usize::MAX,
            first_producer_id: 0,
        }
    }
}
