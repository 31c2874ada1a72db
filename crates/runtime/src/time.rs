//! Sleeps and timeouts on any runtime.

use std::time::Duration;

use futures::future::BoxFuture;
use millrace_ids::Moment;

use crate::Runtime;

/// The error of a future that did not complete in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TimedOut;

impl dyn Runtime {
    pub fn sleep(&self, duration: Duration) -> BoxFuture<'static, ()> {
        self.sleep_until(self.now() + duration)
    }

    /// Runs `future` for at most `limit`, counted from the first poll.
    pub async fn timeout<F: Future>(
        &self,
        limit: Duration,
        future: F,
    ) -> Result<F::Output, TimedOut> {
        self.timeout_at(self.now() + limit, future).await
    }

    /// Runs `future` until `deadline`. A future that is ready at once costs no timer.
    pub async fn timeout_at<F: Future>(
        &self,
        deadline: Moment,
        future: F,
    ) -> Result<F::Output, TimedOut> {
        tokio::select! {
            biased;
            output = future => Ok(output),
            () = async { self.sleep_until(deadline).await } => Err(TimedOut),
        }
    }
}
