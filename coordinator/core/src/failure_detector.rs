//! Schedules the health checks of one process, and counts the checks that it misses.

use std::time::Duration;

use millrace_ids::Moment;

/// A process that misses this many checks in a row is dead. It is also the number of intervals for
/// which a response is worth waiting.
pub const MAX_MISSED_CHECKS: u32 = 3;
/// How many intervals a standby gets to take over before half the brokers or more are fenced. A
/// standby counts as present if it has checked the active coordinator within as many intervals.
pub(crate) const STANDBY_WAIT_INTERVALS: u32 = 8;
/// The pause before the next check after a refused connection. It is long enough for the misses to
/// be separate events, and short enough to detect a crash within 100 ms.
const RETRY_AFTER_REFUSED: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CheckNumber(u64);

/// The result of a health check. A timeout is not reported, because the time reveals it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckOutcome<T> {
    Responded(T),
    /// The process responded that it cannot work.
    Unhealthy,
    /// The connection was refused or closed, or another process has the address.
    Refused,
}

#[derive(Debug)]
pub(crate) struct FailureDetector {
    interval: Duration,
    latest_check: CheckNumber,
    /// When the next check is due. The latest check is missed if it is still in flight then.
    next_check: Moment,
    is_in_flight: bool,
    /// This process stalled while the latest check was in flight, so a timeout proves nothing.
    has_stalled: bool,
    last_poll: Moment,
    consecutive_misses: u32,
    /// One of the consecutive misses was a refused connection.
    was_refused: bool,
}

impl FailureDetector {
    pub(crate) fn new(now: Moment, interval: Duration) -> FailureDetector {
        FailureDetector {
            interval,
            latest_check: CheckNumber::default(),
            next_check: now,
            is_in_flight: false,
            has_stalled: false,
            last_poll: now,
            consecutive_misses: 0,
            was_refused: false,
        }
    }

    /// Returns the number of a check that the caller must send now.
    pub(crate) fn poll(&mut self, now: Moment) -> Option<CheckNumber> {
        // After a stall of our own, the check may not have been sent, or its response may be unread.
        self.has_stalled |= now.since(self.last_poll) > self.interval / 2;
        self.last_poll = now;
        if now < self.next_check {
            return None;
        }
        if self.is_in_flight && !self.has_stalled {
            self.count_miss();
        }
        self.next_check = now + self.interval;
        self.is_in_flight = true;
        self.has_stalled = false;
        self.latest_check.0 += 1;
        Some(self.latest_check)
    }

    /// Returns when to poll next. That is sooner than the next check needs, so that a stall shows.
    pub(crate) fn next_poll(&self) -> Moment {
        self.next_check.min(self.last_poll + self.interval / 4)
    }

    pub(crate) fn handle_outcome<T>(
        &mut self,
        now: Moment,
        number: CheckNumber,
        outcome: &CheckOutcome<T>,
    ) {
        let is_awaited = number == self.latest_check && self.is_in_flight;
        match outcome {
            // A late response shows life too, unless a connection has been refused since.
            CheckOutcome::Responded(_) if is_awaited || !self.was_refused => {
                self.consecutive_misses = 0;
                self.was_refused = false;
            }
            CheckOutcome::Unhealthy if is_awaited => self.count_miss(),
            CheckOutcome::Refused if is_awaited => {
                self.count_miss();
                self.was_refused = true;
                if !self.is_dead() {
                    self.next_check = self.next_check.min(now + RETRY_AFTER_REFUSED);
                }
            }
            _ => {}
        }
        if is_awaited {
            self.is_in_flight = false;
        }
    }

    /// Handles a closed connection to the process. That is not a miss, but a reason to check now.
    pub(crate) fn handle_disconnect(&mut self, now: Moment) {
        if !self.is_in_flight && self.consecutive_misses == 0 {
            self.next_check = now;
        }
    }

    pub(crate) fn is_latest(&self, number: CheckNumber) -> bool {
        number == self.latest_check
    }

    pub(crate) fn has_missed(&self) -> bool {
        self.consecutive_misses > 0
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.consecutive_misses >= MAX_MISSED_CHECKS
    }

    pub(crate) fn was_refused(&self) -> bool {
        self.was_refused
    }

    fn count_miss(&mut self) {
        self.consecutive_misses = self.consecutive_misses.saturating_add(1);
    }
}
