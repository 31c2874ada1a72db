//! The sizes and times that shape a partition's objects.

use std::time::Duration;

/// The simulator uses far smaller values than production does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TierLimits {
    /// A remote segment exceeds this size by at most one batch.
    pub segment_bytes: u64,
    /// A remote segment is downloaded in blocks of about this size.
    pub block_bytes: u64,
    /// A page holds this many entries of a manifest.
    pub page_entries: usize,
    /// An object is deleted this long after it has left the manifest.
    pub deletion_grace: Duration,
    /// A leader searches for orphaned objects this often, and first after twice the grace period.
    pub sweep_interval: Duration,
}

impl TierLimits {
    /// Returns the limits that let two uploads, and six blocks, fit these memory budgets.
    pub fn within(upload_bytes: usize, download_bytes: usize) -> TierLimits {
        TierLimits {
            segment_bytes: (upload_bytes as u64 / 2).min(12 << 20),
            block_bytes: (download_bytes as u64 / 6).min(4 << 20),
            page_entries: 64,
            deletion_grace: Duration::from_mins(5),
            sweep_interval: Duration::from_hours(24),
        }
    }

    /// A partition that has never been backed up is left out of a round while it has more than this
    /// to upload, so that it does not hold up the backup of all others.
    pub fn max_first_backlog_bytes(&self) -> u64 {
        16 * self.segment_bytes
    }
}
