//! The timeouts of requests.

use std::time::Duration;

/// The timeout of admin requests that have no field for one. Clients wait for 30 s by default.
pub(crate) const DEFAULT_ADMIN_TIMEOUT: Duration = Duration::from_secs(20);

/// Converts a duration that a client stated. A negative one counts as zero.
pub(crate) fn from_millis(millis: i32) -> Duration {
    Duration::from_millis(millis.max(0) as u64)
}
