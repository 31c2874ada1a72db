//! Assesses whether the volume is full, failing or slow.
//!
//! A hung disk soon blocks every thread of the main runtime, in an append or behind a replica's lock.
//! So whoever asks for the volume's condition computes it, which includes the health check thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use millrace_disk::DiskFault;
use millrace_log::{DiskMonitor, DiskSample};
use millrace_metadata::{DiskCondition, DiskReport};
use millrace_runtime::{Runtime, ThreadMain};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::activity::Activity;
use super::free_space::FreeSpace;
use super::io::DiskIo;
use crate::client_gate::ClientGate;
use crate::error::Error;
use crate::supervisor::Supervisor;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// This is shorter than a disk must lag to count as slow, so that a peer's stale latency cannot decide that.
const IDLE_PROBE_INTERVAL: Duration = Duration::from_secs(4);

#[derive(Debug)]
pub struct DiskHealth {
    runtime: Arc<dyn Runtime>,
    io: Arc<DiskIo>,
    free_space: Arc<FreeSpace>,
    client_gate: Arc<ClientGate>,
    /// The monitor, and the condition that it last reported. No I/O happens under this lock.
    monitor: Mutex<(DiskMonitor, DiskCondition)>,
    condition_changed: Notify,
    /// The bytes that had been appended at the last assessment.
    assessed_appended_bytes: AtomicU64,
    probes: Activity,
}

impl DiskHealth {
    pub(crate) fn new(
        runtime: Arc<dyn Runtime>,
        io: Arc<DiskIo>,
        free_space: Arc<FreeSpace>,
        client_gate: Arc<ClientGate>,
    ) -> DiskHealth {
        let (monitor, condition_changed, assessed_appended_bytes, probes) = Default::default();
        DiskHealth {
            runtime,
            io,
            free_space,
            client_gate,
            monitor,
            condition_changed,
            assessed_appended_bytes,
            probes,
        }
    }

    /// Health checks call this, so it takes no replica's lock and does no I/O.
    pub fn assess(&self) -> DiskReport {
        let (monitor, condition) = &mut *self.monitor.lock();
        let now = self.runtime.now();
        for fault in self.io.faults().take() {
            monitor.handle_fault(now, fault);
        }
        let appended_bytes = self.io.appended_bytes();
        self.assessed_appended_bytes.store(appended_bytes, Relaxed);
        let sample = DiskSample {
            total_bytes: self.free_space.total_bytes(),
            writable_bytes: self.free_space.writable_bytes(),
            transferred_bytes: appended_bytes + self.io.read_bytes(),
            append_stall: self.io.append_stall(now),
            probe_stall: self.probes.stall(now),
        };
        let report = monitor.assess(now, sample);
        if std::mem::replace(condition, report.condition()) != report.condition() {
            log_change(&report);
            self.condition_changed.notify_one();
        }
        let is_metadata_outdated =
            self.io.is_metadata_write_hung(now) || self.io.has_metadata_write_failed();
        let is_unhealthy = *condition != DiskCondition::Healthy;
        self.client_gate
            .set_closed(is_metadata_outdated && is_unhealthy && monitor.has_responsive_peers());
        report
    }

    /// Takes what a health check says about the other brokers' disks.
    pub(crate) fn handle_peers(&self, peers: Option<DiskReport>) {
        self.monitor.lock().0.handle_peers(peers);
    }

    pub(crate) async fn wait_for_change(&self) {
        self.condition_changed.notified().await;
    }

    /// Creates the reserve file, and starts to probe the volume's latency. Both write to the volume.
    pub(crate) async fn start_probing(self: &Arc<Self>, supervisor: &Supervisor) {
        // The volume may be full by the next measurement, so the reserve is filled at once. The probes
        // and the measurements try again if this fails.
        let this = self.clone();
        let fill_reserve =
            move || this.io.faults().reserve.create().map(|()| this.free_space.refresh());
        _ = self.runtime.run_blocking(fill_reserve).await;

        supervisor.spawn(self.clone().start_probe_thread(supervisor.clone()));
    }

    /// The probes have a thread of their own, because slow appends occupy all of the main runtime's.
    /// That thread needs file descriptors, so this waits until some are free.
    async fn start_probe_thread(self: Arc<Self>, supervisor: Supervisor) {
        loop {
            let (this, halted) = (self.clone(), supervisor.halted().clone());
            let main: ThreadMain = Box::new(move |runtime| {
                Box::pin(async move {
                    _ = halted.run_until_cancelled(this.keep_probing(&*runtime)).await
                })
            });
            let Err(cause) = self.runtime.spawn_thread("disk-probes", main) else { return };
            if DiskFault::classify(&cause) != Some(DiskFault::OutOfDescriptors) {
                return supervisor.fail(Error::io("start a thread")(cause));
            }
            tracing::debug!(%cause, "cannot start to probe the volume yet");
            self.runtime.sleep(PROBE_INTERVAL).await;
        }
    }

    async fn keep_probing(self: &Arc<Self>, runtime: &dyn Runtime) {
        let (mut probed_at, mut probed_bytes) = (runtime.now(), 0);
        loop {
            let is_suspect = {
                let (monitor, condition) = &*self.monitor.lock();
                monitor.wants_probes() || *condition != DiskCondition::Healthy
            };
            let appended_bytes = self.assessed_appended_bytes.load(Relaxed);
            let is_active = appended_bytes != probed_bytes;
            if is_suspect || is_active || runtime.now().since(probed_at) >= IDLE_PROBE_INTERVAL {
                (probed_at, probed_bytes) = (runtime.now(), appended_bytes);
                self.probe(runtime).await;
            }
            runtime.sleep(PROBE_INTERVAL).await;
        }
    }

    async fn probe(self: &Arc<Self>, runtime: &dyn Runtime) {
        let this = self.clone();
        let probe = move || {
            // The wait for a thread says nothing about the disk, so it is not measured.
            let start = this.runtime.now();
            let outcome = this.probes.track(|| this.io.faults().reserve.probe());
            outcome.map(|()| this.runtime.now().since(start))
        };
        match runtime.run_blocking(probe).await {
            Ok(latency) => self.monitor.lock().0.handle_probe(latency),
            Err(error) => {
                tracing::debug!(%error, "cannot write to the volume");
                self.io.faults().record_error(&error);
            }
        }
    }
}

fn log_change(report: &DiskReport) {
    let latency = Duration::from_micros(report.write_latency_micros());
    match report.condition() {
        DiskCondition::Healthy => tracing::info!("the volume is healthy again"),
        DiskCondition::Full => tracing::error!("the volume is full: records are rejected"),
        DiskCondition::Failing => tracing::error!("the volume is failing or read-only"),
        DiskCondition::Slow => tracing::error!(?latency, "the volume hangs or is slow"),
    }
}

#[cfg(test)]
mod tests {
    use std::io;
    use std::path::Path;

    use futures::future::BoxFuture;
    use millrace_disk::MemoryDisk;
    use millrace_ids::{Moment, Timestamp};
    use millrace_runtime::TokioRuntime;

    use super::*;
    use crate::storage::{DiskFaults, Reserve};

    const EMFILE: i32 = 24;

    /// Has no file descriptor for the first thread, and does not run the later ones.
    #[derive(Debug)]
    struct ShortOfDescriptors {
        inner: Arc<dyn Runtime>,
        thread_attempts: AtomicU64,
    }

    impl Runtime for ShortOfDescriptors {
        fn now(&self) -> Moment {
            self.inner.now()
        }

        fn uptime(&self) -> Moment {
            self.inner.uptime()
        }

        fn local_time(&self) -> Timestamp {
            self.inner.local_time()
        }

        fn machine_id(&self) -> u64 {
            self.inner.machine_id()
        }

        fn random_u64(&self) -> u64 {
            self.inner.random_u64()
        }

        fn sleep_until(&self, deadline: Moment) -> BoxFuture<'static, ()> {
            self.inner.sleep_until(deadline)
        }

        fn spawn_boxed(&self, task: BoxFuture<'static, ()>) {
            self.inner.spawn_boxed(task);
        }

        fn spawn_blocking(&self, job: Box<dyn FnOnce() + Send>) {
            self.inner.spawn_blocking(job);
        }

        fn spawn_thread(&self, _name: &str, _main: ThreadMain) -> io::Result<()> {
            match self.thread_attempts.fetch_add(1, Relaxed) {
                0 => Err(io::Error::from_raw_os_error(EMFILE)),
                _ => Ok(()),
            }
        }
    }

    #[tokio::test]
    #[expect(clippy::disallowed_methods, reason = "a test may choose its runtime")]
    async fn the_probe_thread_waits_for_file_descriptors() {
        let (inner, thread_attempts) = (TokioRuntime::current(), AtomicU64::new(0));
        let runtime = Arc::new(ShortOfDescriptors { inner, thread_attempts });
        let disk = Arc::new(MemoryDisk::new());
        let faults = Arc::new(DiskFaults::new(Reserve::new(disk.clone(), Path::new("/"), None)));
        let io = DiskIo::new(runtime.clone(), disk.clone(), None, faults.clone(), 1, 1);
        let free_space = FreeSpace::new(runtime.clone(), disk, "/".into(), faults);
        let health = DiskHealth::new(runtime.clone(), io.into(), free_space.into(), Arc::default());

        let supervisor = Supervisor::new(runtime.clone());
        Arc::new(health).start_probe_thread(supervisor.clone()).await;
        assert!(supervisor.take_failure().is_none());
        assert_eq!(runtime.thread_attempts.load(Relaxed), 2);
    }
}
