//! Assesses whether the volume is full, failing or slow.
//!
//! A hung disk soon blocks every thread of the main runtime, in an append or behind a replica's lock.
//! So whoever asks for the volume's condition computes it, which includes the health check thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use millrace_log::{DiskMonitor, DiskSample};
use millrace_metadata::{DiskCondition, DiskReport};
use millrace_runtime::Runtime;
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
    probes: Arc<Activity>,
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

        // The probes have a thread of their own, because slow appends occupy all of the main runtime's.
        let (this, halted) = (self.clone(), supervisor.halted().clone());
        let spawned = self.runtime.spawn_thread(
            "disk-probes",
            Box::new(move |runtime| {
                Box::pin(async move {
                    _ = halted.run_until_cancelled(this.keep_probing(&*runtime)).await
                })
            }),
        );
        if let Err(cause) = spawned {
            supervisor.fail(Error::io("start a thread")(cause));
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
        let (this, operation, start) = (self.clone(), self.probes.start(), runtime.now());
        let probe = move || {
            let _operation = operation;
            this.io.faults().reserve.probe().map(|()| this.runtime.now().since(start))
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
