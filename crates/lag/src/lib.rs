//! How far a consumer group is behind on a partition, and what to make of that.

use std::time::Duration;

use millrace_ids::Offset;

/// A record that has waited this long is late, and an offset that has not moved for as long is stuck.
pub const LAG_THRESHOLD: Duration = Duration::from_secs(60);
/// A tagged field of OffsetFetch. A request that has it, empty, is told under the same tag for how
/// many milliseconds each partition's offset has stood still, as a big-endian `i64`.
pub const UNCHANGED_FOR_TAG: i32 = 0x4d52;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lag {
    pub committed_offset: Offset,
    pub log_start_offset: Offset,
    pub high_watermark: Offset,
    /// Of the first record that the group has not read, by its timestamp; markers and aborted records
    /// do not count. `None` if there is none, or it could not be read.
    pub age: Option<Duration>,
    /// Since the committed offset last changed, as far as is known.
    pub unchanged_for: Option<Duration>,
    pub has_members: bool,
}

/// From best to worst. A group's is the worst of its partitions'.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LagVerdict {
    Ok,
    /// Late, and moving.
    Lagging,
    /// Late and stuck, although the group has members.
    Stalled,
    /// Late and stuck, with no member. Where progress is not known: behind, with no member.
    Stopped,
}

impl Lag {
    pub fn records(&self) -> i64 {
        self.high_watermark.0.saturating_sub(self.committed_offset.0).max(0)
    }

    /// Below zero, retention has removed records that the group had not read.
    pub fn lead(&self) -> i64 {
        self.committed_offset.0.saturating_sub(self.log_start_offset.0)
    }

    pub fn verdict(&self) -> LagVerdict {
        let is_stuck = self.unchanged_for.map(|it| it >= LAG_THRESHOLD);
        match self.age {
            // What is left may be only the marker of a transaction.
            None => LagVerdict::Ok,
            Some(_) if !self.has_members && is_stuck.is_none() => LagVerdict::Stopped,
            // A consumer that assigns itself its partitions is no member, and on a quiet partition
            // its offset stands still until just after the next record.
            Some(age) if age < LAG_THRESHOLD => LagVerdict::Ok,
            Some(_) if is_stuck == Some(true) && self.has_members => LagVerdict::Stalled,
            Some(_) if is_stuck == Some(true) => LagVerdict::Stopped,
            Some(_) => LagVerdict::Lagging,
        }
    }
}

impl LagVerdict {
    pub const ALL: [LagVerdict; 4] =
        [LagVerdict::Ok, LagVerdict::Lagging, LagVerdict::Stalled, LagVerdict::Stopped];

    pub const fn name(self) -> &'static str {
        match self {
            LagVerdict::Ok => "ok",
            LagVerdict::Lagging => "lagging",
            LagVerdict::Stalled => "stalled",
            LagVerdict::Stopped => "stopped",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lag(committed: i64) -> Lag {
        let (committed, log_start, high_watermark) = (Offset(committed), Offset(10), Offset(30));
        Lag {
            committed_offset: committed,
            log_start_offset: log_start,
            high_watermark,
            age: None,
            unchanged_for: None,
            has_members: true,
        }
    }

    #[test]
    fn an_offset_may_lie_outside_the_log() {
        let figures = [4, 10, 30, 35, i64::MIN].map(|it| (lag(it).records(), lag(it).lead()));
        assert_eq!(figures, [(26, -6), (20, 0), (0, 20), (0, 25), (i64::MAX, i64::MIN)]);
    }

    #[test]
    fn the_verdict_follows_from_age_progress_and_members() {
        for (age_s, still_s, with_members, without) in [
            (None, Some(999), "ok", "ok"),
            (Some(59), Some(999), "ok", "ok"),
            (Some(60), Some(59), "lagging", "lagging"),
            (Some(60), Some(60), "stalled", "stopped"),
            (Some(59), None, "ok", "stopped"),
            (Some(60), None, "lagging", "stopped"),
        ] {
            let [age, still_for] = [age_s, still_s].map(|it| it.map(Duration::from_secs));
            let verdict = |has_members| {
                Lag { age, unchanged_for: still_for, has_members, ..lag(20) }.verdict()
            };
            let verdicts = [true, false].map(|it| verdict(it).name());
            assert_eq!(verdicts, [with_members, without], "{age_s:?} {still_s:?}");
        }
    }
}
