//! Detects disk work that has stopped making progress.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use millrace_ids::Moment;
use parking_lot::Mutex;

const STUCK_AFTER: Duration = Duration::from_secs(30);

/// Counts the operations of one kind. It reads no clock for each operation, so its results are
/// meaningful only if it is asked regularly.
#[derive(Debug, Default)]
pub(super) struct Activity {
    started: AtomicU64,
    finished: AtomicU64,
    /// The count of finished operations, and since when it has not changed with work under way.
    standstill: Mutex<Option<(u64, Moment)>>,
}

impl Activity {
    pub(super) fn track<T>(&self, work: impl FnOnce() -> T) -> T {
        self.started.fetch_add(1, Relaxed);
        let outcome = work();
        self.finished.fetch_add(1, Relaxed);
        outcome
    }

    pub(super) fn is_stuck(&self, now: Moment) -> bool {
        self.stall(now) >= STUCK_AFTER
    }

    /// Returns for how long operations have been seen under way while none finished.
    pub(super) fn stall(&self, now: Moment) -> Duration {
        let finished = self.finished.load(Relaxed);
        let mut standstill = self.standstill.lock();
        standstill.take_if(|(count, _)| *count != finished);
        if self.started.load(Relaxed) <= finished {
            return Duration::ZERO;
        }
        let (_, since) = standstill.get_or_insert((finished, now));
        now.since(*since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_stuck_when_work_is_under_way_and_none_finishes() {
        let at = |seconds| Moment(Duration::from_secs(seconds));
        let activity = Activity::default();
        assert!(!activity.is_stuck(at(0)) && !activity.is_stuck(at(100)), "idle is not stuck");
        activity.track(|| {
            assert!(!activity.is_stuck(at(100)));
            activity.track(|| ());
            assert!(!activity.is_stuck(at(130)), "other work has finished meanwhile");
            assert!(!activity.is_stuck(at(159)));
            assert!(activity.is_stuck(at(160)));
        });
        assert!(!activity.is_stuck(at(161)));
    }
}
