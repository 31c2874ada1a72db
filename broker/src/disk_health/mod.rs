//! Whether the volume is full, failing or slow: the measurements, and who is told of the result.
//!
//! A hung disk soon blocks every thread of the main runtime, in an append or behind a replica's lock.
//! So the verdict is drawn by whoever asks for it, which includes the thread of the health checks.

mod reserve;
mod watched;

use std::convert::Infallible;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use millrace_disk::DiskFault;
use millrace_log::{DiskMonitor, DiskSample};
use millrace_metadata::{DiskCondition, DiskReport};
use parking_lot::Mutex;
use reserve::Reserve;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::Error;
use crate::capacity::measure_volume;
use crate::disk::{Activity, unblock};
use crate::node::Node;
pub(crate) use watched::WatchedDisk;

const INTERVAL: Duration = Duration::from_secs(1);
/// Shorter than a disk must lag to count as slow, so that no stale figure of a peer decides that.
const IDLE_PROBE_INTERVAL: Duration = Duration::from_secs(4);

#[derive(Debug, Default)]
pub(crate) struct DiskHealth {
    pub(crate) reserve: Reserve,
    /// Notified when a write finds no space, so that the free space is measured at once.
    pub(crate) out_of_space: Notify,
    /// The monitor, and the condition that it last gave. No I/O happens under this lock.
    monitor: Mutex<(DiskMonitor, DiskCondition)>,
    changed: Notify,
    /// The faults since the last assessment.
    was_full: AtomicBool,
    has_failed: AtomicBool,
    read_bytes: AtomicU64,
    /// As of the last assessment.
    appended_bytes: AtomicU64,
    probes: Activity,
}

impl DiskHealth {
    /// Takes the error of a call that changes the volume, and returns its kind.
    fn note_error(&self, error: &std::io::Error) -> Option<DiskFault> {
        let fault = DiskFault::classify(error)?;
        match fault {
            DiskFault::Full => {
                self.was_full.store(true, Relaxed);
                self.out_of_space.notify_one();
            }
            DiskFault::Failing => self.has_failed.store(true, Relaxed),
            DiskFault::OutOfDescriptors => {}
        }
        Some(fault)
    }
}

/// Health checks call this, so it takes no replica's lock and does no I/O.
pub(crate) fn report(node: &Node) -> DiskReport {
    let health = &node.disk.health;
    let (monitor, condition) = &mut *health.monitor.lock();
    let now = node.clock.now();
    if health.was_full.swap(false, Relaxed) | node.room.take_rejection() {
        monitor.handle_fault(now, DiskFault::Full);
    }
    if health.has_failed.swap(false, Relaxed) {
        monitor.handle_fault(now, DiskFault::Failing);
    }
    let appended_bytes = node.disk.growth.total_bytes();
    health.appended_bytes.store(appended_bytes, Relaxed);
    let sample = DiskSample {
        total_bytes: node.metrics.volume_bytes.load(Relaxed),
        writable_bytes: node.room.left_bytes(),
        transferred_bytes: appended_bytes + health.read_bytes.load(Relaxed),
        append_stall: node.disk.append_stall(now),
        probe_stall: health.probes.stall(now),
    };
    let report = monitor.assess(now, sample);
    if std::mem::replace(condition, report.condition()) != report.condition() {
        log_change(&report);
        health.changed.notify_one();
    }
    let is_outdated = node.disk.is_state_unstored(now) && *condition != DiskCondition::Healthy;
    node.contact.clients.set_closed(is_outdated && monitor.has_responsive_peers());
    report
}

/// Takes what a health check says of the other brokers' disks.
pub(crate) fn handle_peers(node: &Node, peers: Option<DiskReport>) {
    node.disk.health.monitor.lock().0.handle_peers(peers);
}

/// Gives up space that was set aside, because a small but vital write has found none. Blocks.
pub(crate) fn release_reserve(node: &Node) {
    let health = &node.disk.health;
    health.was_full.store(true, Relaxed);
    health.out_of_space.notify_one();
    // This may come before the first probe has opened the file.
    _ = health.reserve.open(node.volume.path());
    health.reserve.release();
}

pub(crate) async fn watch(node: Arc<Node>) {
    // Probes write, and a volume that the coordinator rejects must stay as it was.
    node.contact.await_first_check().await;
    set_space_aside(&node).await;
    let (_keep_running, stop) = mpsc::channel();
    let (health, data_dir) = (node.disk.health.clone(), node.volume.path().to_owned());
    let prober = thread::Builder::new().name("disk-probes".into());
    if let Err(cause) = prober.spawn(move || keep_probing(&health, &data_dir, &stop)) {
        return node.fail(Error::io("start a thread")(cause));
    }
    keep_replicas_informed(&node).await;
}

/// Does so at once, since the volume may be full by the next measurement. That and the probes try
/// again if this fails.
async fn set_space_aside(node: &Node) {
    let Some((total_bytes, free_bytes)) = measure_volume(node).await else { return };
    let (health, data_dir) = (node.disk.health.clone(), node.volume.path().to_owned());
    let set_aside = move || {
        health.reserve.open(&data_dir)?;
        health.reserve.replenish(total_bytes, free_bytes)
    };
    _ = unblock(set_aside).await;
}

/// It has a thread of its own, because slow appends occupy all of the main runtime's. It ends when
/// the sender of `stop` is dropped.
fn keep_probing(health: &DiskHealth, data_dir: &Path, stop: &mpsc::Receiver<Infallible>) {
    let (mut probed_at, mut probed_bytes) = (Instant::now(), 0);
    loop {
        let is_suspect = {
            let (monitor, condition) = &*health.monitor.lock();
            monitor.wants_probes() || *condition != DiskCondition::Healthy
        };
        let appended_bytes = health.appended_bytes.load(Relaxed);
        let is_active = appended_bytes != probed_bytes;
        if is_suspect || is_active || probed_at.elapsed() >= IDLE_PROBE_INTERVAL {
            (probed_at, probed_bytes) = (Instant::now(), appended_bytes);
            probe(health, data_dir);
        }
        if stop.recv_timeout(INTERVAL) == Err(mpsc::RecvTimeoutError::Disconnected) {
            return;
        }
    }
}

fn probe(health: &DiskHealth, data_dir: &Path) {
    let start = Instant::now();
    let outcome = health.probes.track(|| {
        health.reserve.open(data_dir)?;
        health.reserve.probe()
    });
    match outcome {
        Ok(()) => health.monitor.lock().0.handle_probe(start.elapsed()),
        Err(error) => {
            tracing::debug!(%error, "cannot write to the volume");
            health.note_error(&error);
        }
    }
}

async fn keep_replicas_informed(node: &Arc<Node>) {
    let mut told = DiskCondition::Healthy;
    loop {
        _ = timeout(INTERVAL, node.disk.health.changed.notified()).await;
        let condition = report(node).condition();
        // A fault is repeated, for the replicas that were opened since.
        if (told, condition) != (DiskCondition::Healthy, DiskCondition::Healthy) {
            for hosted in node.all_replicas() {
                hosted.with(node, |it| it.handle_disk_condition(condition, node.clock.now()));
                tokio::task::consume_budget().await;
            }
        }
        told = condition;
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
