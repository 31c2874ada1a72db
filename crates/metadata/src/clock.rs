//! The wall-clock time by which a broker timestamps and expires data. One machine's clock cannot
//! move it.
//!
//! The coordinator derives an [`AgreedTime`] from the clocks of all machines. Until the next one
//! arrives, a [`ClusterClock`] advances with the broker's monotonic clock.

use std::time::Duration;

use millrace_ids::{Moment, Timestamp};

/// Clocks that differ by no more than this are taken to agree.
pub const CLOCK_TOLERANCE_MS: i64 = 2000;

/// Bounds on the wall-clock time. They differ only while clocks disagree.
///
/// Data is timestamped with `latest` and expires by `earliest`, so uncertainty can only keep data
/// longer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClusterTime {
    /// The lower bound on the time. It is 0 while no clock is trusted.
    pub earliest: Timestamp,
    /// The upper bound on the time.
    pub latest: Timestamp,
}

impl ClusterTime {
    /// Returns the bounds of a time that is known exactly.
    pub const fn exactly(time: Timestamp) -> ClusterTime {
        ClusterTime { earliest: time, latest: time }
    }
}

/// The time that the coordinator has derived from the cluster's clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AgreedTime {
    pub time: ClusterTime,
    pub basis: TimeBasis,
}

/// The clocks that an [`AgreedTime`] was derived from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TimeBasis {
    /// The time comes from two or more machines, and a majority of them confirms each bound.
    SeveralMachines,
    /// The time comes from the one machine that runs the whole cluster. A clock jump is trusted
    /// once it has persisted.
    OnlyMachine,
    /// The time comes from one machine, because the others are not reporting. It never replaces
    /// the bounds, even if it continues the trusted time: that may be the wrong one of two clocks.
    Unconfirmed,
}

/// A broker's view of the cluster's time. It keeps each time as a clock offset: the wall-clock
/// time, in milliseconds, at which the monotonic clock read zero.
#[derive(Clone, Copy, Debug)]
pub struct ClusterClock {
    /// The clock offset that was last trusted, if any.
    trusted_ms: Option<i64>,
    /// The clock offsets of the last agreed lower and upper bounds.
    agreed_ms: Option<(i64, i64)>,
    /// The clock offset of the last unconfirmed time. It counts only until a time is agreed.
    unconfirmed_ms: Option<i64>,
    /// A clock offset that differs from the trusted one, and when it was first reported.
    jump: Option<(i64, Moment)>,
}

impl ClusterClock {
    /// Continues from an offset that was trusted on the same monotonic clock, if there is one.
    pub fn new(trusted_ms: Option<i64>) -> ClusterClock {
        ClusterClock { trusted_ms, agreed_ms: None, unconfirmed_ms: None, jump: None }
    }

    /// Returns the clock offset that converts `now` to `time`.
    pub fn offset_ms(time: Timestamp, now: Moment) -> i64 {
        time.0.saturating_sub(millis(now))
    }

    /// Returns the value that the next process passes to [`ClusterClock::new`].
    pub fn trusted_ms(&self) -> Option<i64> {
        self.trusted_ms
    }

    /// Takes a new time from the coordinator. A jump of the only machine's clock is trusted once it
    /// has persisted for `hold`.
    pub fn handle_agreed_time(&mut self, now: Moment, agreed: AgreedTime, hold: Duration) {
        let offset_ms = ClusterClock::offset_ms(agreed.time.earliest, now);
        let is_continuous =
            self.trusted_ms.is_some_and(|trusted| offsets_agree(trusted, offset_ms));
        self.jump.take_if(|(jump_ms, _)| !offsets_agree(*jump_ms, offset_ms));
        let is_trusted = match agreed.basis {
            TimeBasis::SeveralMachines => true,
            TimeBasis::OnlyMachine if is_continuous => true,
            TimeBasis::OnlyMachine => {
                let (_, first_reported) = *self.jump.get_or_insert((offset_ms, now));
                now.since(first_reported) >= hold
            }
            TimeBasis::Unconfirmed => {
                self.unconfirmed_ms = Some(offset_ms);
                return;
            }
        };
        self.agreed_ms = Some((offset_ms, ClusterClock::offset_ms(agreed.time.latest, now)));
        if is_trusted {
            self.trusted_ms = Some(offset_ms);
            self.jump = None;
        }
    }

    /// Whether the clocks report a time that is not trusted yet, so that expiry lags behind it.
    pub fn doubts_agreed_time(&self) -> bool {
        self.agreed_ms.is_some_and(|(earliest_ms, _)| Some(earliest_ms) != self.trusted_ms)
    }

    /// Whether the time rests on nothing but this machine's clock and the coordinator's, as right
    /// after a reboot.
    pub fn is_unconfirmed(&self) -> bool {
        self.trusted_ms.is_none() && self.agreed_ms.is_none()
    }

    /// Returns the current bounds. `local` is the reading of this machine's wall clock.
    pub fn time(&self, now: Moment, local: Timestamp) -> ClusterTime {
        let local_ms = ClusterClock::offset_ms(local, now);
        // A broker that has just started knows two clocks at most, and timestamps by the later one.
        let later_ms = self.unconfirmed_ms.map_or(local_ms, |other_ms| other_ms.max(local_ms));
        let (earliest_ms, latest_ms) = self.agreed_ms.unwrap_or((local_ms, later_ms));
        // A local clock that agrees is more precise than an offset that came over the network.
        let to_timestamp = |offset_ms: i64| {
            if offsets_agree(offset_ms, local_ms) {
                return local;
            }
            Timestamp(offset_ms.saturating_add(millis(now)))
        };
        match self.trusted_ms {
            Some(trusted_ms) => ClusterTime {
                earliest: to_timestamp(earliest_ms.min(trusted_ms)),
                latest: to_timestamp(latest_ms.max(trusted_ms)),
            },
            None => ClusterTime { earliest: Timestamp(0), latest: to_timestamp(latest_ms) },
        }
    }
}

fn offsets_agree(one_ms: i64, other_ms: i64) -> bool {
    one_ms.abs_diff(other_ms) <= CLOCK_TOLERANCE_MS.unsigned_abs()
}

fn millis(now: Moment) -> i64 {
    i64::try_from(now.0.as_millis()).unwrap_or(i64::MAX)
}
