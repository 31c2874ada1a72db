//! The real clock, in the state machines' terms.

use std::time::{Duration, SystemTime};

use millrace_cluster::{Moment, Timestamp};
use tokio::time::Instant;

/// Stands in for a moment too far off for an `Instant`, such as "never".
const FAR_FUTURE: Duration = Duration::from_secs(30 * 365 * 86_400);

/// Moments are comparable only among copies of one clock.
#[derive(Clone, Copy, Debug)]
pub struct Clock {
    origin: Instant,
}

impl Clock {
    pub fn start() -> Clock {
        Clock { origin: Instant::now() }
    }

    pub fn now(&self) -> Moment {
        Moment(self.origin.elapsed())
    }

    /// What to sleep until.
    pub fn instant(&self, moment: Moment) -> Instant {
        self.origin + moment.0.min(FAR_FUTURE)
    }

    /// The time of day, which can jump either way.
    pub fn wall(&self) -> Timestamp {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Timestamp(i64::try_from(since_epoch.as_millis()).unwrap_or(i64::MAX))
    }
}
