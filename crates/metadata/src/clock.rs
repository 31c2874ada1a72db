//! The time of day by which a broker stamps and expires data. One machine's clock cannot move it.
//!
//! The coordinator derives an [`AgreedTime`] from the clocks of all machines. Between two of those,
//! a [`ClusterClock`] advances with the broker's monotonic clock.

use std::time::Duration;

use millrace_ids::{Moment, Timestamp};

/// Clocks that differ by no more than this are taken to agree.
pub const CLOCK_TOLERANCE_MS: i64 = 2000;

/// Bounds on the time of day. They differ only while clocks disagree.
///
/// Data is stamped with `latest` and expires by `earliest`, so doubt only ever keeps it longer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClusterTime {
    /// It is at least this late. The value is 0 while no clock is trusted.
    pub earliest: Timestamp,
    /// It is at most this late.
    pub latest: Timestamp,
}

impl ClusterTime {
    /// A time that is known exactly.
    pub const fn exactly(time: Timestamp) -> ClusterTime {
        ClusterTime { earliest: time, latest: time }
    }
}

/// What the cluster's clocks say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AgreedTime {
    pub time: ClusterTime,
    pub basis: TimeBasis,
}

/// Whose clocks an [`AgreedTime`] comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeBasis {
    /// Two or more machines, of which a majority confirms each bound.
    SeveralMachines,
    /// The one machine that runs the whole cluster. A jump is trusted once it has held.
    OnlyMachine,
    /// One machine, while others are silent. A jump is ignored.
    Unconfirmed,
}

/// Times are kept as offsets: the time of day in milliseconds when the monotonic clock read zero.
#[derive(Clone, Copy, Debug)]
pub struct ClusterClock {
    /// The offset that was last trusted, if one ever was.
    trusted_ms: Option<i64>,
    /// The offsets of the last agreed bounds.
    agreed_ms: Option<(i64, i64)>,
    /// An offset that differs from the trusted one, and since when it has been reported.
    jump: Option<(i64, Moment)>,
}

impl ClusterClock {
    /// Continues from an offset that was trusted on the same monotonic clock, if there is one.
    pub fn new(trusted_ms: Option<i64>) -> ClusterClock {
        ClusterClock { trusted_ms, agreed_ms: None, jump: None }
    }

    /// The offset that turns `now` into `time`.
    pub fn offset_ms(time: Timestamp, now: Moment) -> i64 {
        time.0.saturating_sub(millis(now))
    }

    /// What a later process passes to [`ClusterClock::new`].
    pub fn trusted_ms(&self) -> Option<i64> {
        self.trusted_ms
    }

    /// A jump of the only machine's clock is trusted once it has held for `hold`.
    pub fn handle_agreed_time(&mut self, now: Moment, agreed: AgreedTime, hold: Duration) {
        let offset_ms = ClusterClock::offset_ms(agreed.time.earliest, now);
        let is_continuous = self.trusted_ms.is_some_and(|trusted| agree(trusted, offset_ms));
        self.jump.take_if(|(jump_ms, _)| !agree(*jump_ms, offset_ms));
        let is_trusted = match agreed.basis {
            TimeBasis::SeveralMachines => true,
            _ if is_continuous => true,
            TimeBasis::OnlyMachine => {
                now.since(self.jump.get_or_insert((offset_ms, now)).1) >= hold
            }
            TimeBasis::Unconfirmed => return,
        };
        self.agreed_ms = Some((offset_ms, ClusterClock::offset_ms(agreed.time.latest, now)));
        if is_trusted {
            (self.trusted_ms, self.jump) = (Some(offset_ms), None);
        }
    }

    /// Whether the clocks report a time that is not trusted yet, so that expiry lags behind it.
    pub fn doubts_agreed_time(&self) -> bool {
        self.agreed_ms.is_some_and(|(earliest_ms, _)| Some(earliest_ms) != self.trusted_ms)
    }

    /// `local` is what this machine's clock reads.
    pub fn time(&self, now: Moment, local: Timestamp) -> ClusterTime {
        let local_ms = ClusterClock::offset_ms(local, now);
        let (earliest_ms, latest_ms) = self.agreed_ms.unwrap_or((local_ms, local_ms));
        // A local clock that agrees is more precise than an offset that came over the network.
        let at = |offset_ms: i64| match agree(offset_ms, local_ms) {
            true => local,
            false => Timestamp(offset_ms.saturating_add(millis(now))),
        };
        match self.trusted_ms {
            Some(trusted_ms) => ClusterTime {
                earliest: at(earliest_ms.min(trusted_ms)),
                latest: at(latest_ms.max(trusted_ms)),
            },
            None => ClusterTime { earliest: Timestamp(0), latest: at(latest_ms) },
        }
    }
}

fn agree(one_ms: i64, other_ms: i64) -> bool {
    one_ms.abs_diff(other_ms) <= CLOCK_TOLERANCE_MS.unsigned_abs()
}

fn millis(now: Moment) -> i64 {
    i64::try_from(now.0.as_millis()).unwrap_or(i64::MAX)
}
