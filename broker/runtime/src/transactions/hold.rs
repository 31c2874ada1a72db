//! Keeps this broker's transaction coordinators from ending transactions while a backup round notes
//! its offsets, so that the backup has each transaction whole or not at all.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::Moment;
use millrace_runtime::Runtime;
use tokio::sync::watch;

/// No round can hold the markers for longer than this, whatever it asks for.
const MAX_LIMIT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct MarkerHold {
    runtime: Arc<dyn Runtime>,
    /// The token of the round that holds the markers, and when its hold expires.
    current: watch::Sender<Option<(u64, Moment)>>,
}

impl MarkerHold {
    pub(crate) fn new(runtime: Arc<dyn Runtime>) -> MarkerHold {
        MarkerHold { runtime, current: watch::Sender::new(None) }
    }

    pub(crate) fn begin(&self, token: u64, limit: Duration) {
        self.current.send_replace(Some((token, self.runtime.now() + limit.min(MAX_LIMIT))));
    }

    /// Ends a round's hold, and returns whether it had lasted until now.
    pub(crate) fn release(&self, token: u64) -> bool {
        let mut has_held = false;
        self.current.send_if_modified(|current| {
            let released = current.take_if(|(holder, _)| *holder == token);
            has_held = released.is_some_and(|(_, deadline)| self.runtime.now() < deadline);
            released.is_some()
        });
        has_held
    }

    /// A transaction coordinator must ask this under its own lock, before it writes a transaction's
    /// markers and again before it completes the transaction.
    pub(super) fn is_held(&self) -> bool {
        self.deadline().is_some()
    }

    pub(super) async fn wait_until_released(&self) {
        let mut changes = self.current.subscribe();
        while let Some(deadline) = self.deadline() {
            _ = self.runtime.timeout_at(deadline, changes.changed()).await;
        }
    }

    fn deadline(&self) -> Option<Moment> {
        let (_, deadline) = (*self.current.borrow())?;
        (self.runtime.now() < deadline).then_some(deadline)
    }
}
