//! Notices that a process has stopped making progress, for its liveness probe.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// The kubelet waits for another minute of failed probes before it restarts a pod.
const STUCK_AFTER: Duration = Duration::from_secs(20);

/// Holds the time of the last check that passed. While it watches nothing, it reports no problem.
#[derive(Clone, Debug, Default)]
pub struct Watchdog(Arc<Mutex<Option<Instant>>>);

impl Watchdog {
    /// Repeats `check`, which returns false or never returns while the process is stuck.
    pub async fn watch<F: Future<Output = bool>>(&self, check: impl Fn() -> F) -> Infallible {
        /// Stops the watch when dropped. A process that is shutting down runs no checks, and may
        /// take long to flush its logs.
        struct WatchGuard<'a>(&'a Watchdog);
        impl Drop for WatchGuard<'_> {
            fn drop(&mut self) {
                *self.0.0.lock() = None;
            }
        }
        let _guard = WatchGuard(self);
        loop {
            *self.0.lock() = Some(Instant::now());
            tokio::time::sleep(CHECK_INTERVAL).await;
            while !check().await {
                tokio::time::sleep(CHECK_INTERVAL).await;
            }
        }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        match self.0.lock().map(|passed_at| passed_at.elapsed()) {
            Some(elapsed) if elapsed >= STUCK_AFTER => {
                Err(format!("the process has made no progress for {} s", elapsed.as_secs()))
            }
            _ => Ok(()),
        }
    }
}
