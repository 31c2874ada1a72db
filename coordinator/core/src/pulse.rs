//! Checking one process, and counting its misses.

use std::time::Duration;

use millrace_ids::Moment;

/// This many misses in a row mean death. A check is worth waiting for as many intervals.
pub const MAX_MISSED_CHECKS: u32 = 3;
/// Long enough for the misses to be separate events, short enough to find a crash in 100 ms.
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(40);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CheckNumber(u64);

/// How a check ended. Silence is not reported: the time tells it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckOutcome<T> {
    Responded(T),
    /// The process answered that it cannot work.
    Unhealthy,
    /// The connection was refused or closed, or another process has the address.
    Refused,
}

#[derive(Debug)]
pub(crate) struct Pulse {
    interval: Duration,
    number: CheckNumber,
    /// When the next check goes out. The last one is a miss if it is still `open` then.
    due: Moment,
    open: bool,
    /// The silence of the open check proves nothing.
    excused: bool,
    polled: Moment,
    misses: u32,
    /// One of the present misses was a refusal.
    refused: bool,
}

impl Pulse {
    pub(crate) fn new(now: Moment, interval: Duration) -> Pulse {
        Pulse {
            interval,
            number: CheckNumber::default(),
            due: now,
            open: false,
            excused: false,
            polled: now,
            misses: 0,
            refused: false,
        }
    }

    pub(crate) fn poll(&mut self, now: Moment) -> Option<CheckNumber> {
        // We were stalled ourselves: the check may not have left, or its answer may lie unread.
        self.excused |= now.since(self.polled) > self.interval / 2;
        self.polled = now;
        if now < self.due {
            return None;
        }
        if self.open && !self.excused {
            self.misses = self.misses.saturating_add(1);
        }
        (self.due, self.open, self.excused) = (now + self.interval, true, false);
        self.number.0 += 1;
        Some(self.number)
    }

    /// Sooner than the next check needs, so that a stall shows.
    pub(crate) fn next_poll(&self) -> Moment {
        self.due.min(self.polled + self.interval / 4)
    }

    pub(crate) fn handle<T>(
        &mut self,
        now: Moment,
        number: CheckNumber,
        outcome: &CheckOutcome<T>,
    ) {
        let is_latest = number == self.number && self.open;
        match outcome {
            // A late answer ends the silence too, unless the process has been refused since.
            CheckOutcome::Responded(_) if is_latest || !self.refused => {
                (self.misses, self.refused) = (0, false);
            }
            CheckOutcome::Unhealthy if is_latest => self.misses = self.misses.saturating_add(1),
            CheckOutcome::Refused if is_latest => {
                (self.misses, self.refused) = (self.misses.saturating_add(1), true);
                if !self.is_dead() {
                    self.due = self.due.min(now + PAUSE_AFTER_REFUSAL);
                }
            }
            _ => {}
        }
        self.open &= !is_latest;
    }

    /// A connection to the process closed. That is no miss, but a reason to look now.
    pub(crate) fn hurry(&mut self, now: Moment) {
        if !self.open && self.misses == 0 {
            self.due = now;
        }
    }

    pub(crate) fn is_latest(&self, number: CheckNumber) -> bool {
        number == self.number
    }

    pub(crate) fn has_missed(&self) -> bool {
        self.misses > 0
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.misses >= MAX_MISSED_CHECKS
    }

    pub(crate) fn was_refused(&self) -> bool {
        self.refused
    }
}
