//! Blocking disk work, off the runtime threads, and the watch for a disk that has stopped.

use std::panic;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use millrace_disk::{Disk, FileDisk};
use millrace_ids::Moment;
use millrace_metrics::Histogram;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use crate::checkpoints::Growth;
use crate::disk_health::{DiskHealth, WatchedDisk};

/// Each kind of work has its own threads, so that a backlog being read holds up no commit.
const MAX_CONCURRENT_READS: usize = 8;
const MAX_CONCURRENT_WRITES: usize = 32;
const STUCK_AFTER: Duration = Duration::from_secs(30);
const STATE_HUNG_AFTER: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct DiskPool {
    pub(crate) files: Arc<dyn Disk>,
    pub(crate) health: Arc<DiskHealth>,
    pub(crate) growth: Growth,
    in_sync_reads: Arc<Semaphore>,
    other_reads: Arc<Semaphore>,
    writes: Arc<Semaphore>,
    /// Watched apart: the page cache goes on taking appends long after syncs have stopped.
    appends: Activity,
    syncs: Arc<Activity>,
    state_writes: Activity,
    has_state_write_failed: AtomicBool,
    pub(crate) write_durations: Arc<Histogram>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Reader {
    /// A follower that commits wait for.
    InSync,
    Other,
}

impl DiskPool {
    pub(crate) fn new(max_open_files: usize) -> DiskPool {
        let (files, health) = (FileDisk::new(max_open_files), Arc::<DiskHealth>::default());
        DiskPool {
            files: Arc::new(WatchedDisk { files, health: health.clone() }),
            health,
            growth: Growth::default(),
            in_sync_reads: Arc::new(Semaphore::new(MAX_CONCURRENT_READS)),
            other_reads: Arc::new(Semaphore::new(MAX_CONCURRENT_READS)),
            writes: Arc::new(Semaphore::new(MAX_CONCURRENT_WRITES)),
            appends: Activity::default(),
            syncs: Arc::default(),
            state_writes: Activity::default(),
            has_state_write_failed: AtomicBool::new(false),
            write_durations: Arc::default(),
        }
    }

    /// Each read holds a buffer, so a broker with little memory runs fewer at a time.
    pub(crate) fn with_concurrent_reads(self, count: usize) -> DiskPool {
        let limit = || Arc::new(Semaphore::new(count.min(MAX_CONCURRENT_READS)));
        DiskPool { in_sync_reads: limit(), other_reads: limit(), ..self }
    }

    pub(crate) async fn read<T: Send + 'static>(
        &self,
        reader: Reader,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        match reader {
            Reader::InSync => run_limited(&self.in_sync_reads, work).await,
            Reader::Other => run_limited(&self.other_reads, work).await,
        }
    }

    pub(crate) async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (syncs, durations) = (self.syncs.clone(), self.write_durations.clone());
        run_limited(&self.writes, move || {
            let start = Instant::now();
            let outcome = syncs.track(work);
            durations.observe(start.elapsed());
            outcome
        })
        .await
    }

    /// Stores the cluster state on the calling thread, which is not one of the runtime's.
    pub(crate) fn sync_here<E>(&self, work: impl FnOnce() -> Result<(), E>) -> Result<(), E> {
        let outcome = self.state_writes.track(|| self.syncs.track(work));
        self.has_state_write_failed.store(outcome.is_err(), Relaxed);
        outcome
    }

    /// Whether the last attempt to store the cluster state has failed, or hangs.
    pub(crate) fn is_state_unstored(&self, now: Moment) -> bool {
        (self.state_writes.stall(now) >= STATE_HUNG_AFTER)
            | self.has_state_write_failed.load(Relaxed)
    }

    /// Runs a write to the page cache on the calling thread.
    pub(crate) fn append<T>(&self, size_bytes: usize, work: impl FnOnce() -> T) -> T {
        self.growth.note(size_bytes);
        self.appends.track(work)
    }

    /// How long appends have been under way without one finishing.
    pub(crate) fn append_stall(&self, now: Moment) -> Duration {
        self.appends.stall(now)
    }

    /// Meaningful when it is asked regularly.
    pub(crate) fn is_stuck(&self, now: Moment) -> bool {
        self.appends.is_stuck(now) | self.syncs.is_stuck(now)
    }
}

async fn run_limited<T: Send + 'static>(
    limit: &Arc<Semaphore>,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    // The permit goes with the work, which carries on if the caller gives up.
    let permit = limit.clone().acquire_owned().await;
    unblock(move || (work(), permit).0).await
}

pub(crate) async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await.map_err(|error| error.try_into_panic()) {
        Ok(outcome) => outcome,
        Err(Ok(payload)) => panic::resume_unwind(payload),
        // The runtime is shutting down, and is about to drop the caller.
        Err(Err(_)) => std::future::pending().await,
    }
}

#[derive(Debug, Default)]
pub(crate) struct Activity {
    started: AtomicU64,
    finished: AtomicU64,
    /// The count of finished work, and since when it has stood there with work under way.
    standstill: Mutex<Option<(u64, Moment)>>,
}

impl Activity {
    pub(crate) fn track<T>(&self, work: impl FnOnce() -> T) -> T {
        self.started.fetch_add(1, Relaxed);
        let outcome = work();
        self.finished.fetch_add(1, Relaxed);
        outcome
    }

    fn is_stuck(&self, now: Moment) -> bool {
        self.stall(now) >= STUCK_AFTER
    }

    /// For how long work has been seen under way while none finished.
    pub(crate) fn stall(&self, now: Moment) -> Duration {
        let finished = self.finished.load(Relaxed);
        let mut standstill = self.standstill.lock();
        standstill.take_if(|(count, _)| *count != finished);
        if self.started.load(Relaxed) <= finished {
            return Duration::ZERO;
        }
        now.since(standstill.get_or_insert((finished, now)).1)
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
