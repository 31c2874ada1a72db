//! Collects the volume's write errors for the next assessment of its health.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use millrace_disk::DiskFault;
use tokio::sync::Notify;

use super::reserve::Reserve;

#[derive(Debug)]
pub(crate) struct DiskFaults {
    pub(super) reserve: Reserve,
    /// Notified when a write finds no space, so that the free space is measured at once.
    pub(super) out_of_space: Notify,
    was_full: AtomicBool,
    has_failed: AtomicBool,
}

impl DiskFaults {
    pub(crate) fn new(reserve: Reserve) -> DiskFaults {
        let (out_of_space, was_full, has_failed) = Default::default();
        DiskFaults { reserve, out_of_space, was_full, has_failed }
    }

    /// Releases part of the reserve, because a small but vital write has found no space. Blocks.
    pub(crate) fn release_reserve(&self) {
        self.record(DiskFault::Full);
        self.reserve.release();
    }

    /// Records the error of a call that changes the volume, and returns its class.
    pub(super) fn record_error(&self, error: &io::Error) -> Option<DiskFault> {
        DiskFault::classify(error).inspect(|&fault| self.record(fault))
    }

    /// Returns the faults that were recorded since the last call.
    pub(super) fn take(&self) -> impl Iterator<Item = DiskFault> {
        let flags = [(&self.was_full, DiskFault::Full), (&self.has_failed, DiskFault::Failing)];
        flags.into_iter().filter(|(flag, _)| flag.swap(false, Relaxed)).map(|(_, fault)| fault)
    }

    /// Records that a batch was rejected for lack of free space, without a write having failed.
    pub(super) fn record_rejected_batch(&self) {
        self.was_full.store(true, Relaxed);
    }

    fn record(&self, fault: DiskFault) {
        match fault {
            DiskFault::Full => {
                self.was_full.store(true, Relaxed);
                self.out_of_space.notify_one();
            }
            DiskFault::Failing => self.has_failed.store(true, Relaxed),
            DiskFault::OutOfDescriptors => {}
        }
    }
}
