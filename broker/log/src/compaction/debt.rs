//! Keeping the work of compaction in proportion to what it achieves.
//!
//! Removing one record means rewriting its whole segment. What a pass costs beyond what it earns is
//! a debt, and the next pass waits until time or new records have paid for it.

use std::time::Duration;

use millrace_ids::Timestamp;

use crate::log::is_older_than;

/// At the default `min.cleanable.dirty.ratio`, new records pay for the whole of their pass.
const EARNED_PER_NEW_BYTE: u64 = 3;
const READ_BYTES_PER_WRITTEN_BYTE: u64 = 16;
const FREE_BYTES: u64 = 64 << 10;
const PAID_BYTES_PER_SECOND: u64 = 1 << 20;
/// Tombstones and `max.compaction.lag.ms` never wait longer than this, however large the log.
const MAX_WAIT: Duration = Duration::from_secs(3600);

/// What a pass has done so far.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Work {
    pub(super) read_bytes: u64,
    pub(super) written_bytes: u64,
    /// The size of what the written bytes replace.
    pub(super) replaced_bytes: u64,
    /// The records that no earlier pass had seen.
    pub(super) new_bytes: u64,
}

/// It is not stored, so a restart allows one pass early.
#[derive(Clone, Copy, Debug)]
pub(super) struct Debt {
    size_bytes: u64,
    pub(super) since: Timestamp,
}

impl Debt {
    pub(super) fn of(work: Work, now: Timestamp) -> Option<Debt> {
        let cost = work.written_bytes + work.read_bytes / READ_BYTES_PER_WRITTEN_BYTE;
        let reclaimed_bytes = work.replaced_bytes.saturating_sub(work.written_bytes);
        let earned = FREE_BYTES + reclaimed_bytes + work.new_bytes * EARNED_PER_NEW_BYTE;
        (cost > earned).then(|| Debt { size_bytes: cost - earned, since: now })
    }

    pub(super) fn is_paid(self, new_bytes: u64, now: Timestamp) -> bool {
        let left_bytes = self.size_bytes.saturating_sub(new_bytes * EARNED_PER_NEW_BYTE);
        let wait = Duration::from_millis(left_bytes * 1000 / PAID_BYTES_PER_SECOND);
        left_bytes == 0 || is_older_than(wait.min(MAX_WAIT), self.since, now)
    }
}
