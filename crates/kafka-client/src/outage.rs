//! Log lines about errors that the producer or the consumer keeps retrying.

use std::time::Duration;

use tokio::time::Instant;

use crate::Error;

/// A shorter outage, such as a leader election, is not logged.
const MIN_LOGGED_OUTAGE: Duration = Duration::from_secs(2);

/// Logs one line when retries have failed for a while, and another when they succeed again.
#[derive(Debug, Default)]
pub(crate) struct OutageLogger {
    failing_since: Option<Instant>,
    is_logged: bool,
}

impl OutageLogger {
    pub(crate) fn record_failure(&mut self, error: &Error) {
        let failing_since = *self.failing_since.get_or_insert_with(Instant::now);
        if !self.is_logged && failing_since.elapsed() > MIN_LOGGED_OUTAGE {
            self.is_logged = true;
            tracing::warn!("still trying: {}", error.to_string().escape_debug());
        }
    }

    /// Records `error` if it is retriable, and returns it otherwise.
    pub(crate) fn record_if_retriable(&mut self, error: Error) -> Result<(), Error> {
        if !error.is_retriable() {
            return Err(error);
        }
        self.record_failure(&error);
        Ok(())
    }

    pub(crate) fn record_success(&mut self) {
        if self.is_logged {
            tracing::info!("requests succeed again");
        }
        *self = OutageLogger::default();
    }
}
