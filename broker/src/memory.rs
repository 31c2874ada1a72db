//! How a broker divides its memory among the parts that can grow.

/// Each field is the most that one part may hold, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MemoryBudgets {
    pub(crate) tail_cache_bytes: usize,
    /// The table of keys of one compaction pass.
    pub(crate) compaction_bytes: usize,
    /// The state of all group coordinators on this broker.
    pub(crate) group_state_bytes: usize,
    /// The state of all transaction coordinators on this broker.
    pub(crate) transaction_state_bytes: usize,
}

impl MemoryBudgets {
    pub(crate) fn within(limit_bytes: Option<u64>) -> MemoryBudgets {
        let limit_bytes = limit_bytes.unwrap_or(4 << 30) as usize;
        MemoryBudgets {
            tail_cache_bytes: (limit_bytes / 32).min(8 << 20),
            compaction_bytes: (limit_bytes / 16).min(60 << 20),
            group_state_bytes: limit_bytes / 8,
            transaction_state_bytes: limit_bytes / 16,
        }
    }
}
