//! When a promotion may take effect, and what it waits for until then. It does no I/O.
//!
//! A promotion takes effect only once the source is at rest and all of it is copied. While the source
//! moves, one partition may have the marker of a transaction whose records another lacks. A
//! transaction that looks open may be committed already, with its markers or its groups' offsets
//! still on their way. The timeout changes only what is reported.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Moment, Offset, PartitionId};
use millrace_metadata::mirror::Problem;
use millrace_rpc::proto::inspect_mirror_response::partition::SourceState;

use super::positions::Positions;

/// The source is at rest once no partition has grown for this long. One look is not enough: the
/// partitions' ends are read one after another, and a producer pauses between its batches.
const QUIET_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Promotion {
    timeout: Duration,
    began_at: Moment,
    goals: HashMap<PartitionId, Goal>,
}

/// What one partition of the source holds.
#[derive(Clone, Copy, Debug)]
struct Goal {
    /// The log start offset when it was first seen. Retention may keep raising the present one.
    start: Offset,
    end: Offset,
    /// When `end` was first seen, and when it was last seen.
    seen: (Moment, Moment),
    has_grown: bool,
}

/// Why a promotion cannot take effect yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Writes,
    OpenTransaction,
    UncopiedRecords,
    QuietPeriod,
}

/// What a promotion waits for. Each sentence ends with its remedy.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Awaited(Vec<String>);

impl Awaited {
    pub(super) fn source() -> Awaited {
        let text = "The source cannot be read, and may have records that are not copied: bring the \
                    source back, or restore the mirror's access to it.";
        Awaited(vec![text.to_owned()])
    }

    pub(super) fn problems() -> Awaited {
        let text = "Some topics or group offsets are not copied yet: bring back any broker that \
                    is down and fix the mirror's other problems, or exclude their topics or groups.";
        Awaited(vec![text.to_owned()])
    }

    pub(super) fn is_nothing(&self) -> bool {
        self.0.is_empty()
    }
}

impl Promotion {
    pub(super) fn new(timeout: Duration, now: Moment) -> Promotion {
        Promotion { timeout, began_at: now, goals: HashMap::new() }
    }

    /// Only an explicit timeout of 0 gives up what is not copied.
    pub(super) fn is_forced(&self) -> bool {
        self.timeout.is_zero()
    }

    pub(super) fn is_overdue(&self, now: Moment) -> bool {
        now.since(self.began_at) >= self.timeout
    }

    pub(super) fn handle_extent(
        &mut self,
        id: PartitionId,
        (start, end): (Offset, Offset),
        now: Moment,
    ) {
        let first = Goal { start, end, seen: (now, now), has_grown: false };
        let goal = self.goals.entry(id).or_insert(first);
        if goal.end != end {
            *goal = Goal { start: goal.start, has_grown: true, ..first };
        }
        goal.seen.1 = now;
    }

    /// `partitions` come with the names of their topics.
    pub(super) fn awaited<'a>(
        &self,
        partitions: impl Iterator<Item = (&'a Arc<str>, PartitionId)>,
        positions: &Positions,
        unstable_groups: usize,
    ) -> Awaited {
        // One topic stands for each cause, so that the message is short and does not keep changing.
        let mut examples = BTreeMap::new();
        for (topic, id) in partitions {
            if let Some(cause) = self.cause(id, positions) {
                examples.entry(cause).or_insert(topic);
            }
        }
        if examples.len() > 1 {
            examples.remove(&Cause::QuietPeriod);
        }
        let mut sentences =
            Vec::from_iter(examples.into_iter().map(|(cause, topic)| cause.describe(topic)));
        if unstable_groups > 0 {
            let text = "A group has offsets in an open transaction at the source: commit or abort \
                        that transaction.";
            sentences.push(text.to_owned());
        }
        Awaited(sentences)
    }

    /// The problem to report, once the timeout has passed.
    pub(super) fn stall(&self, awaited: &Awaited, now: Moment) -> Option<Problem> {
        if awaited.is_nothing() || !self.is_overdue(now) {
            return None;
        }
        Some(Problem::stalled_promotion(self.timeout.as_secs(), &awaited.0.join(" ")))
    }

    fn cause(&self, id: PartitionId, positions: &Positions) -> Option<Cause> {
        let Some((goal, copy)) = self.goals.get(&id).zip(positions.get(&id)) else {
            return Some(Cause::UncopiedRecords);
        };
        let is_quiet = goal.seen.1.since(goal.seen.0) >= QUIET_PERIOD;
        let is_copied = matches!(copy.source_state, Some(SourceState::Agrees(_)))
            && copy.log_start_offset >= goal.start.0
            && copy.high_watermark >= goal.end.0;
        if (goal.has_grown && !is_quiet) || copy.log_end_offset > goal.end.0 {
            Some(Cause::Writes)
        } else if !is_copied {
            Some(Cause::UncopiedRecords)
        } else if copy.last_stable_offset < copy.high_watermark {
            Some(Cause::OpenTransaction)
        } else if !is_quiet {
            Some(Cause::QuietPeriod)
        } else {
            None
        }
    }
}

impl Cause {
    fn describe(self, topic: &str) -> String {
        match self {
            Cause::Writes => {
                format!("The source's topic {topic:?} is still written to: stop its producers.")
            }
            Cause::OpenTransaction => format!(
                "A transaction is open in the source's topic {topic:?}: commit or abort it there."
            ),
            Cause::UncopiedRecords => format!(
                "Records of {topic:?} are not copied yet: let the copy catch up, and raise any throttle."
            ),
            Cause::QuietPeriod => "The source has not been at rest for a second yet.".to_owned(),
        }
    }
}

#[cfg(test)]
mod tests {
    use millrace_ids::TopicId;
    use millrace_metadata::mirror::Kind;

    use super::*;
    use crate::mirror::positions::Position;

    const ID: PartitionId = PartitionId { topic: TopicId(1), index: 0 };

    fn at(seconds: u64) -> Moment {
        Moment(Duration::from_secs(seconds))
    }

    fn begun() -> Promotion {
        let mut promotion = Promotion::new(Duration::from_secs(30), at(100));
        promotion.handle_extent(ID, (Offset(5), Offset(10)), at(100));
        promotion
    }

    fn round(
        promotion: &mut Promotion,
        source_end: i64,
        offsets: [i64; 4],
        groups: usize,
        now: u64,
    ) -> Awaited {
        let [log_start, stable_offset, high_watermark, log_end] = offsets;
        let standing = Some(SourceState::Agrees(true));
        let position = Position {
            partition: None,
            log_start_offset: log_start,
            last_stable_offset: stable_offset,
            high_watermark,
            log_end_offset: log_end,
            source_state: standing,
        };
        promotion.handle_extent(ID, (Offset(5), Offset(source_end)), at(now));
        promotion.awaited([(&"t".into(), ID)].into_iter(), &[(ID, position)].into(), groups)
    }

    #[test]
    fn no_timeout_ends_the_wait_and_the_stall_names_the_remedy_before_the_override() {
        for (remedy, growth, offsets, groups) in [
            ("let the copy catch up", 0, [5, 9, 9, 9], 0),
            ("let the copy catch up", 0, [5, 9, 9, 10], 0),
            ("let the copy catch up", 0, [4, 10, 10, 10], 0),
            ("commit or abort it there", 0, [5, 7, 10, 10], 0),
            ("stop its producers", 0, [5, 10, 10, 11], 0),
            ("stop its producers", 1, [5, 10, 10, 10], 0),
            ("commit or abort that transaction", 0, [5, 10, 10, 10], 1),
        ] {
            let mut promotion = begun();
            for now in [129, 130, 100_000] {
                let source_end = 10 + growth * now as i64;
                let awaited = round(&mut promotion, source_end, offsets, groups, now);
                assert!(!awaited.is_nothing(), "{remedy}");
                let stall = promotion.stall(&awaited, at(now));
                assert_eq!(stall.is_some(), now >= 130, "{remedy}");
                let Some(stall) = stall else { continue };
                assert_eq!((stall.kind(), stall.is_stalled_promotion), (Kind::Lasting, true));
                let place = |text| stall.message.find(text).expect(text);
                assert!(place(remedy) < place("promotionTimeoutSeconds: 0"));
            }
            round(&mut promotion, 10, [5, 10, 10, 10], 0, 100_001);
            let awaited = round(&mut promotion, 10, [5, 10, 10, 10], 0, 100_002);
            assert!(awaited.is_nothing() && promotion.stall(&awaited, at(100_002)).is_none());
        }
    }

    #[test]
    fn a_copy_that_keeps_up_with_a_producer_is_not_at_rest() {
        let mut promotion = begun();
        for (end, now, is_at_rest) in [(10, 100, false), (11, 101, false), (11, 102, true)] {
            let awaited = round(&mut promotion, end, [5, end, end, end], 0, now);
            assert_eq!(awaited.is_nothing(), is_at_rest, "{now}");
        }
    }

    #[test]
    fn the_longest_message_keeps_its_last_sentence() {
        let name = "n".repeat(249);
        let causes = [Cause::Writes, Cause::OpenTransaction, Cause::UncopiedRecords];
        let awaited = Awaited(causes.map(|cause| cause.describe(&name)).into());
        let stall = begun().stall(&awaited, at(130)).unwrap();
        assert!(stall.message.contains("promotionTimeoutSeconds: 0"));
    }
}
