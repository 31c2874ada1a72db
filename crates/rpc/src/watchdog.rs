//! Notices that a process has stopped making progress, for its liveness probe.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// The kubelet waits for another minute of failed probes before it restarts a pod.
const STUCK_AFTER: Duration = Duration::from_secs(20);

/// Holds the time of the last check that passed. A watchdog that watches nothing is always content.
#[derive(Clone, Debug, Default)]
pub struct Watchdog(Arc<Mutex<Option<Instant>>>);

impl Watchdog {
    /// Repeats `check`, which returns false or never returns while the process is stuck.
    pub async fn watch<F: Future<Output = bool>>(&self, check: impl Fn() -> F) -> Infallible {
        /// A process that is shutting down runs no checks, and may take long to flush its logs.
        struct Watching<'a>(&'a Watchdog);
        impl Drop for Watching<'_> {
            fn drop(&mut self) {
                *self.0.0.lock() = None;
            }
        }
        let _watching = Watching(self);
        loop {
            *self.0.lock() = Some(Instant::now());
            tokio::time::sleep(CHECK_INTERVAL).await;
            while !check().await {
                tokio::time::sleep(CHECK_INTERVAL).await;
            }
        }
    }

    pub(crate) fn check(&self) -> Result<(), String> {
        match self.0.lock().map(|passed| passed.elapsed()) {
            Some(silence) if silence >= STUCK_AFTER => {
                Err(format!("the process has made no progress for {} s", silence.as_secs()))
            }
            _ => Ok(()),
        }
    }
}
