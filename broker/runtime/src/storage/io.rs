//! Runs blocking disk work off the runtime's threads, and notices when the disk stops making progress.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use millrace_disk::Disk;
use millrace_ids::Moment;
use millrace_metrics::Histogram;
use millrace_runtime::Runtime;
use tokio::sync::{Notify, Semaphore};

use super::activity::Activity;
use super::directory_lock::DirectoryLock;
use super::faults::DiskFaults;
use super::observed_disk::ObservedDisk;

const MAX_CONCURRENT_WRITES: usize = 32;
const METADATA_WRITE_HUNG_AFTER: Duration = Duration::from_secs(2);

/// Each kind of work has its own threads, so that reading a backlog delays no commit.
#[derive(Debug)]
pub struct DiskIo {
    runtime: Arc<dyn Runtime>,
    disk: Arc<ObservedDisk>,
    high_priority_reads: Arc<Semaphore>,
    normal_reads: Arc<Semaphore>,
    write_permits: Arc<Semaphore>,
    /// Appends are watched apart from other writes, because the page cache accepts them long after
    /// fsyncs have stopped.
    appends: Activity,
    writes: Arc<Activity>,
    metadata_writes: Activity,
    has_metadata_write_failed: AtomicBool,
    appended_bytes: AtomicU64,
    /// Notified each time that `appended_bytes` passes a multiple of `growth_step_bytes`.
    grown: Notify,
    growth_step_bytes: u64,
    write_durations: Arc<Histogram>,
}

#[derive(Clone, Copy, Debug)]
pub enum ReadPriority {
    /// Commits or requests are waiting for the read, as when it is for a follower in the ISR.
    High,
    Normal,
}

impl DiskIo {
    pub(crate) fn new(
        runtime: Arc<dyn Runtime>,
        disk: Arc<dyn Disk>,
        lock: DirectoryLock,
        faults: Arc<DiskFaults>,
        concurrent_reads: usize,
        growth_step_bytes: u64,
    ) -> DiskIo {
        let read_bytes = AtomicU64::new(0);
        DiskIo {
            runtime,
            disk: Arc::new(ObservedDisk { inner: disk, faults, read_bytes, _lock: lock }),
            high_priority_reads: Arc::new(Semaphore::new(concurrent_reads)),
            normal_reads: Arc::new(Semaphore::new(concurrent_reads)),
            write_permits: Arc::new(Semaphore::new(MAX_CONCURRENT_WRITES)),
            appends: Activity::default(),
            writes: Arc::default(),
            metadata_writes: Activity::default(),
            has_metadata_write_failed: AtomicBool::new(false),
            appended_bytes: AtomicU64::new(0),
            grown: Notify::new(),
            growth_step_bytes: growth_step_bytes.max(1),
            write_durations: Arc::default(),
        }
    }

    /// Returns the disk that holds the logs.
    pub(crate) fn disk(&self) -> Arc<dyn Disk> {
        self.disk.clone()
    }

    pub(crate) fn faults(&self) -> &Arc<DiskFaults> {
        &self.disk.faults
    }

    pub async fn read<T: Send + 'static>(
        &self,
        priority: ReadPriority,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let permits = match priority {
            ReadPriority::High => &self.high_priority_reads,
            ReadPriority::Normal => &self.normal_reads,
        };
        // The permit moves into the job, which continues if the caller gives up.
        let permit = permits.clone().acquire_owned().await;
        let job = move || {
            let _permit = permit;
            job()
        };
        self.runtime.run_blocking(job).await
    }

    pub(crate) async fn write<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let permit = self.write_permits.clone().acquire_owned().await;
        let (runtime, writes) = (self.runtime.clone(), self.writes.clone());
        let durations = self.write_durations.clone();
        let job = move || {
            let _permit = permit;
            // The wait for a thread says nothing about the disk, so it is not measured.
            let start = runtime.now();
            let outcome = writes.track(job);
            durations.observe(runtime.now().since(start));
            outcome
        };
        self.runtime.run_blocking(job).await
    }

    /// Stores the metadata image on the calling thread, which must be one that may block.
    pub(crate) fn write_metadata<T>(&self, store: impl FnOnce() -> T) -> T {
        self.metadata_writes.track(|| self.writes.track(store))
    }

    /// Records whether the last attempt to store the metadata image failed, and returns the previous value.
    pub(crate) fn set_metadata_write_failed(&self, has_failed: bool) -> bool {
        self.has_metadata_write_failed.swap(has_failed, Relaxed)
    }

    /// While this is true, the broker acts on an outdated metadata image.
    pub(crate) fn has_metadata_write_failed(&self) -> bool {
        self.has_metadata_write_failed.load(Relaxed)
    }

    pub(super) fn is_metadata_write_hung(&self, now: Moment) -> bool {
        self.metadata_writes.stall(now) >= METADATA_WRITE_HUNG_AFTER
    }

    /// Runs a write to the page cache on the calling thread.
    pub fn append<T>(&self, size_bytes: usize, work: impl FnOnce() -> T) -> T {
        let before = self.appended_bytes.fetch_add(size_bytes as u64, Relaxed);
        if before % self.growth_step_bytes + size_bytes as u64 >= self.growth_step_bytes {
            self.grown.notify_one();
        }
        self.appends.track(work)
    }

    /// Completes each time that all logs together have grown by another step.
    pub(crate) async fn wait_for_growth(&self) {
        self.grown.notified().await;
    }

    pub(super) fn appended_bytes(&self) -> u64 {
        self.appended_bytes.load(Relaxed)
    }

    pub(super) fn read_bytes(&self) -> u64 {
        self.disk.read_bytes.load(Relaxed)
    }

    /// Returns for how long appends have been under way while none finished.
    pub(super) fn append_stall(&self, now: Moment) -> Duration {
        self.appends.stall(now)
    }

    /// The result is meaningful only if this is called regularly.
    pub fn is_stuck(&self, now: Moment) -> bool {
        self.appends.is_stuck(now) | self.writes.is_stuck(now)
    }

    pub(crate) fn write_durations(&self) -> &Histogram {
        &self.write_durations
    }
}
