//! Throttling compaction, so that its work stays in proportion to the space that it reclaims.
//!
//! Removing one record means rewriting its whole segment. A pass costs the bytes that it reads and
//! writes, and earns credit for the bytes that it reclaims and the new records that it covers. Any
//! cost above that credit is a debt. The next pass waits until time or new records have paid the
//! debt.

use std::time::Duration;

use millrace_ids::Timestamp;

use crate::age::is_older_than;

/// At the default `min.cleanable.dirty.ratio`, this lets new records pay for their whole pass.
const EARNED_PER_NEW_BYTE: u64 = 3;
/// Reading this many bytes costs as much as writing one byte.
const READ_BYTES_PER_WRITTEN_BYTE: u64 = 16;
/// Every pass gets this much credit.
const FREE_BYTES: u64 = 64 << 10;
/// Debt is paid off at this rate as time passes.
const PAID_BYTES_PER_SECOND: u64 = 1 << 20;
/// A debt never delays tombstones or `max.compaction.lag.ms` by more than this, however large the
/// log is.
const MAX_WAIT: Duration = Duration::from_secs(3600);

/// The work that a pass has done so far.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Work {
    pub(crate) read_bytes: u64,
    pub(crate) written_bytes: u64,
    /// This is the size of the batches that the written bytes replace.
    pub(crate) replaced_bytes: u64,
    /// This is the size of the batches that no earlier pass had covered.
    pub(crate) new_bytes: u64,
}

/// The cost of the last pass that its credit did not cover. It is not stored, so a restart allows
/// one pass early.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Debt {
    size_bytes: u64,
    pub(crate) since: Timestamp,
}

impl Debt {
    pub(crate) fn of(work: Work, now: Timestamp) -> Option<Debt> {
        let cost = work.written_bytes + work.read_bytes / READ_BYTES_PER_WRITTEN_BYTE;
        let reclaimed_bytes = work.replaced_bytes.saturating_sub(work.written_bytes);
        let earned = FREE_BYTES + reclaimed_bytes + work.new_bytes * EARNED_PER_NEW_BYTE;
        (cost > earned).then(|| Debt { size_bytes: cost - earned, since: now })
    }

    pub(crate) fn is_paid(self, new_bytes: u64, now: Timestamp) -> bool {
        let left_bytes = self.size_bytes.saturating_sub(new_bytes * EARNED_PER_NEW_BYTE);
        let wait = Duration::from_millis(left_bytes * 1000 / PAID_BYTES_PER_SECOND);
        left_bytes == 0 || is_older_than(wait.min(MAX_WAIT), self.since, now)
    }
}
