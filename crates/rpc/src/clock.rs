//! The real clock, in the state machines' terms.

use std::time::{Duration, SystemTime};

use millrace_ids::{Moment, Timestamp};
use millrace_metadata::{AgreedTime, ClusterTime, TimeBasis};
use tokio::time::Instant;

use crate::proto::{self, agreed_time};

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

    /// This machine's time of day, which can jump either way. No data may expire by it.
    pub fn local_time(&self) -> Timestamp {
        let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Timestamp(i64::try_from(since_epoch.as_millis()).unwrap_or(i64::MAX))
    }
}

/// Identifies this boot of this machine, whose processes all share one clock. It is 0 where the
/// kernel does not tell.
pub fn machine_id() -> u64 {
    let text = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    uuid::Uuid::parse_str(text.trim()).map_or(0, |id| id.as_u64_pair().0)
}

impl From<AgreedTime> for proto::AgreedTime {
    fn from(AgreedTime { time, basis }: AgreedTime) -> Self {
        let basis = match basis {
            TimeBasis::SeveralMachines => agreed_time::Basis::SeveralMachines,
            TimeBasis::OnlyMachine => agreed_time::Basis::OnlyMachine,
            TimeBasis::Unconfirmed => agreed_time::Basis::Unconfirmed,
        };
        Self { earliest_ms: time.earliest.0, latest_ms: time.latest.0, basis: basis.into() }
    }
}

impl From<proto::AgreedTime> for AgreedTime {
    fn from(agreed: proto::AgreedTime) -> Self {
        let basis = match agreed.basis() {
            agreed_time::Basis::SeveralMachines => TimeBasis::SeveralMachines,
            agreed_time::Basis::OnlyMachine => TimeBasis::OnlyMachine,
            agreed_time::Basis::Unconfirmed => TimeBasis::Unconfirmed,
        };
        let (earliest, latest) = (Timestamp(agreed.earliest_ms), Timestamp(agreed.latest_ms));
        Self { time: ClusterTime { earliest, latest }, basis }
    }
}
