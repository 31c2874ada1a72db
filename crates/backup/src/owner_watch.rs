//! Decides whether a bucket's owner is gone, from repeated reads of the owner record.

use std::time::Duration;

use millrace_ids::Moment;

use crate::proto::OwnerRecord;

/// A live owner renews its record at least three times within this time.
pub const WATCH_TIME: Duration = Duration::from_secs(60);
/// A longer time between two reads counts only as this much. An outage of the bucket keeps a live
/// owner from renewing its record too.
const MAX_COUNTED_GAP: Duration = Duration::from_secs(5);

#[derive(Debug)]
pub struct OwnerWatch {
    first_seen: OwnerRecord,
    counted_until: Moment,
    watched_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnerLiveness {
    Alive,
    Unknown,
    Gone,
}

impl OwnerWatch {
    pub fn new(first_seen: OwnerRecord, now: Moment) -> OwnerWatch {
        OwnerWatch { first_seen, counted_until: now, watched_for: Duration::ZERO }
    }

    /// Takes the result of a read that began at `asked_at`.
    pub fn observe(&mut self, owner: &OwnerRecord, asked_at: Moment) -> OwnerLiveness {
        if *owner != self.first_seen {
            return OwnerLiveness::Alive;
        }
        if asked_at > self.counted_until {
            self.watched_for += asked_at.since(self.counted_until).min(MAX_COUNTED_GAP);
            self.counted_until = asked_at;
        }
        if self.watched_for < WATCH_TIME { OwnerLiveness::Unknown } else { OwnerLiveness::Gone }
    }
}
