//! How far a consumer group is behind on a partition, and what to make of that.

use std::time::Duration;

use crate::Offset;

/// A record that has waited this long is late, and an offset that has not moved for as long is stuck.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// A tagged field of OffsetFetch. A request that has it, empty, is told under the same tag for how
/// many milliseconds each partition's offset has stood still, as a big-endian `i64`.
pub const STILL_FOR_TAG: i32 = 0x4d52;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lag {
    pub committed: Offset,
    pub log_start: Offset,
    pub high_watermark: Offset,
    /// Of the first record that the group has not read, by its timestamp. `None` if there is none,
    /// or it could not be read.
    pub age: Option<Duration>,
    /// Since the committed offset last changed, as far as is known.
    pub still_for: Option<Duration>,
    pub has_members: bool,
}

/// From best to worst. A group's is the worst of its partitions'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Verdict {
    Ok,
    /// Late, and moving.
    Lagging,
    /// Late and stuck, although the group has members.
    Stalled,
    /// Behind, with no member and no recent progress.
    Stopped,
}

impl Lag {
    pub fn records(&self) -> i64 {
        self.high_watermark.0.saturating_sub(self.committed.0).max(0)
    }

    /// Below zero, retention has removed records that the group had not read.
    pub fn lead(&self) -> i64 {
        self.committed.0.saturating_sub(self.log_start.0)
    }

    pub fn verdict(&self) -> Verdict {
        let is_stuck = self.still_for.map(|it| it >= PATIENCE);
        match self.age {
            // What is left may be only the marker of a transaction.
            None => Verdict::Ok,
            // A consumer that assigns itself its partitions commits without being a member.
            Some(_) if !self.has_members && is_stuck != Some(false) => Verdict::Stopped,
            Some(age) if age < PATIENCE => Verdict::Ok,
            Some(_) if is_stuck == Some(true) => Verdict::Stalled,
            Some(_) => Verdict::Lagging,
        }
    }
}

impl Verdict {
    pub const fn name(self) -> &'static str {
        match self {
            Verdict::Ok => "ok",
            Verdict::Lagging => "lagging",
            Verdict::Stalled => "stalled",
            Verdict::Stopped => "stopped",
        }
    }
}
