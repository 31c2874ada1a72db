//! The lag of a consumer group on a partition, and the verdict on that lag.

use std::time::Duration;

use millrace_ids::Offset;

/// An unread record of this age is late. A committed offset that has not changed for this long is
/// stuck.
pub const LAG_THRESHOLD: Duration = Duration::from_secs(60);
/// The tag of Millrace's own tagged field in OffsetFetch. If a request has the field, with an empty
/// value, each partition in the response has it too. There it holds the number of milliseconds for
/// which the committed offset has not changed, as a big-endian `i64`.
pub const UNCHANGED_FOR_TAG: i32 = 0x4d52;

/// The position of one consumer group in one partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lag {
    pub committed_offset: Offset,
    pub log_start_offset: Offset,
    pub high_watermark: Offset,
    /// The age of the first record that the group has not read, by the record's timestamp.
    /// Transaction markers and aborted records do not count. It is `None` if there is no such
    /// record, or if the record could not be read.
    pub age: Option<Duration>,
    /// The time since the committed offset last changed, if that is known.
    pub unchanged_for: Option<Duration>,
    pub has_members: bool,
}

/// The verdicts, from best to worst. The verdict on a group is the worst verdict on any of its
/// partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum LagVerdict {
    Ok,
    /// The first unread record is late, but the committed offset is not known to be stuck.
    Lagging,
    /// The first unread record is late and the committed offset is stuck, although the group has
    /// members.
    Stalled,
    /// The first unread record is late, the committed offset is stuck, and the group has no
    /// members. If the progress of the offset is unknown, any unread record gives a group without
    /// members this verdict.
    Stopped,
}

impl Lag {
    /// Returns the number of offsets between the committed offset and the high watermark.
    pub fn records(&self) -> i64 {
        self.high_watermark.0.saturating_sub(self.committed_offset.0).max(0)
    }

    /// Returns how far the committed offset is ahead of the log start offset. A negative lead means
    /// that retention has deleted records that the group had not read.
    pub fn lead(&self) -> i64 {
        self.committed_offset.0.saturating_sub(self.log_start_offset.0)
    }

    pub fn verdict(&self) -> LagVerdict {
        let Some(age) = self.age else {
            // Any offset that remains may be only a transaction marker.
            return LagVerdict::Ok;
        };
        if !self.has_members && self.unchanged_for.is_none() {
            return LagVerdict::Stopped;
        }
        // A consumer that assigns its own partitions is not a member. On a quiet partition, its
        // committed offset stays unchanged until just after the next record arrives.
        if age < LAG_THRESHOLD {
            return LagVerdict::Ok;
        }
        let is_stuck = self.unchanged_for.is_some_and(|duration| duration >= LAG_THRESHOLD);
        match (is_stuck, self.has_members) {
            (false, _) => LagVerdict::Lagging,
            (true, true) => LagVerdict::Stalled,
            (true, false) => LagVerdict::Stopped,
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
        Lag {
            committed_offset: Offset(committed),
            log_start_offset: Offset(10),
            high_watermark: Offset(30),
            age: None,
            unchanged_for: None,
            has_members: true,
        }
    }

    #[test]
    fn an_offset_may_lie_outside_the_log() {
        let figures =
            [4, 10, 30, 35, i64::MIN].map(|offset| (lag(offset).records(), lag(offset).lead()));
        assert_eq!(figures, [(26, -6), (20, 0), (0, 20), (0, 25), (i64::MAX, i64::MIN)]);
    }

    #[test]
    fn the_verdict_follows_from_age_progress_and_members() {
        for (age_s, unchanged_s, with_members, without_members) in [
            (None, Some(999), "ok", "ok"),
            (Some(59), Some(999), "ok", "ok"),
            (Some(60), Some(59), "lagging", "lagging"),
            (Some(60), Some(60), "stalled", "stopped"),
            (Some(59), None, "ok", "stopped"),
            (Some(60), None, "lagging", "stopped"),
        ] {
            let [age, unchanged_for] =
                [age_s, unchanged_s].map(|seconds| seconds.map(Duration::from_secs));
            let verdict =
                |has_members| Lag { age, unchanged_for, has_members, ..lag(20) }.verdict();
            let verdicts = [true, false].map(|has_members| verdict(has_members).name());
            assert_eq!(verdicts, [with_members, without_members], "{age_s:?} {unchanged_s:?}");
        }
    }
}
