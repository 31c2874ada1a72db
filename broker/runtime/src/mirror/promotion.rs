//! Decides when a promotion may take effect, and what blocks it until then. It does no I/O.
//!
//! A promotion takes effect only once the source is idle and all of it is copied. While the source
//! is written to, one partition may have the marker of a transaction whose records another lacks. A
//! transaction that looks open may be committed already, with its markers or its groups' offsets
//! still on their way. The timeout changes only what is reported.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Moment, Offset, PartitionId};
use millrace_metadata::mirror::Problem;

use super::positions::Positions;
use super::source_states::SourceState;

/// The source is idle once no partition has grown for this long. One poll is not enough: the
/// partitions' ends are read one after another, and a producer pauses between its batches.
const IDLE_PERIOD: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) struct Promotion {
    timeout: Duration,
    started_at: Moment,
    source_partitions: BTreeMap<PartitionId, SourcePartition>,
}

/// What one partition of the source holds.
#[derive(Clone, Copy, Debug)]
struct SourcePartition {
    /// The log start offset when the promotion first saw it. Retention may keep raising the current one.
    start: Offset,
    end: Offset,
    end_first_seen_at: Moment,
    end_last_seen_at: Moment,
    has_grown: bool,
}

/// Why a promotion cannot take effect yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Cause {
    Writes,
    OpenTransaction,
    UncopiedRecords,
    IdlePeriod,
}

/// What a promotion waits for. Each sentence ends with its remedy.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Blockers(Vec<String>);

impl Blockers {
    pub(super) fn unreadable_source() -> Blockers {
        let text = "The source cannot be read, and may have records that are not copied: bring the \
                    source back, or restore the mirror's access to it.";
        Blockers(vec![text.to_owned()])
    }

    pub(super) fn other_problems() -> Blockers {
        let text = "Some topics or group offsets are not copied yet: bring back any broker that \
                    is down and fix the mirror's other problems, or exclude their topics or groups.";
        Blockers(vec![text.to_owned()])
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl Promotion {
    pub(super) fn new(timeout: Duration, now: Moment) -> Promotion {
        Promotion { timeout, started_at: now, source_partitions: BTreeMap::new() }
    }

    /// Only an explicit timeout of 0 gives up what is not copied.
    pub(super) fn is_forced(&self) -> bool {
        self.timeout.is_zero()
    }

    pub(super) fn is_overdue(&self, now: Moment) -> bool {
        now.since(self.started_at) >= self.timeout
    }

    pub(super) fn handle_source_offsets(
        &mut self,
        id: PartitionId,
        Range { start, end }: Range<Offset>,
        now: Moment,
    ) {
        let first = SourcePartition {
            start,
            end,
            end_first_seen_at: now,
            end_last_seen_at: now,
            has_grown: false,
        };
        let source = self.source_partitions.entry(id).or_insert(first);
        if source.end != end {
            *source = SourcePartition { start: source.start, has_grown: true, ..first };
        }
        source.end_last_seen_at = now;
    }

    /// Each of `partitions` comes with the name of its topic.
    pub(super) fn blockers<'a>(
        &self,
        partitions: impl Iterator<Item = (&'a Arc<str>, PartitionId)>,
        positions: &Positions,
        unstable_groups: usize,
    ) -> Blockers {
        // Only one topic is named for each cause, so that the message is short and does not keep changing.
        let mut examples = BTreeMap::new();
        for (topic, id) in partitions {
            if let Some(cause) = self.cause(id, positions) {
                examples.entry(cause).or_insert(topic);
            }
        }
        if examples.len() > 1 {
            examples.remove(&Cause::IdlePeriod);
        }
        let mut sentences =
            Vec::from_iter(examples.into_iter().map(|(cause, topic)| cause.describe(topic)));
        if unstable_groups > 0 {
            let text = "A group has offsets in an open transaction at the source: commit or abort \
                        that transaction.";
            sentences.push(text.to_owned());
        }
        Blockers(sentences)
    }

    /// Returns the problem to report, once the timeout has passed.
    pub(super) fn stall(&self, blockers: &Blockers, now: Moment) -> Option<Problem> {
        if blockers.is_empty() || !self.is_overdue(now) {
            return None;
        }
        Some(Problem::stalled_promotion(self.timeout.as_secs(), &blockers.0.join(" ")))
    }

    fn cause(&self, id: PartitionId, positions: &Positions) -> Option<Cause> {
        let Some((source, copy)) = self.source_partitions.get(&id).zip(positions.get(&id)) else {
            return Some(Cause::UncopiedRecords);
        };
        let is_idle = source.end_last_seen_at.since(source.end_first_seen_at) >= IDLE_PERIOD;
        let is_copied = matches!(copy.source_state, Some(SourceState::Agrees(_)))
            && copy.log_start_offset >= source.start.0
            && copy.high_watermark >= source.end.0;
        if (source.has_grown && !is_idle) || copy.log_end_offset > source.end.0 {
            Some(Cause::Writes)
        } else if !is_copied {
            Some(Cause::UncopiedRecords)
        } else if copy.last_stable_offset < copy.high_watermark {
            Some(Cause::OpenTransaction)
        } else if !is_idle {
            Some(Cause::IdlePeriod)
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
            Cause::IdlePeriod => "The source has not been idle for a second yet.".to_owned(),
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

    fn started() -> Promotion {
        let mut promotion = Promotion::new(Duration::from_secs(30), at(100));
        promotion.handle_source_offsets(ID, Offset(5)..Offset(10), at(100));
        promotion
    }

    fn poll(
        promotion: &mut Promotion,
        source_end: i64,
        offsets: [i64; 4],
        groups: usize,
        now: u64,
    ) -> Blockers {
        let [log_start, stable_offset, high_watermark, log_end] = offsets;
        let position = Position {
            partition: None,
            log_start_offset: log_start,
            last_stable_offset: stable_offset,
            high_watermark,
            log_end_offset: log_end,
            source_state: Some(SourceState::Agrees(true)),
        };
        promotion.handle_source_offsets(ID, Offset(5)..Offset(source_end), at(now));
        promotion.blockers([(&"t".into(), ID)].into_iter(), &[(ID, position)].into(), groups)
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
            let mut promotion = started();
            for now in [129, 130, 100_000] {
                let source_end = 10 + growth * now as i64;
                let blockers = poll(&mut promotion, source_end, offsets, groups, now);
                assert!(!blockers.is_empty(), "{remedy}");
                let stall = promotion.stall(&blockers, at(now));
                assert_eq!(stall.is_some(), now >= 130, "{remedy}");
                let Some(stall) = stall else { continue };
                assert_eq!((stall.kind(), stall.is_stalled_promotion), (Kind::Lasting, true));
                let index_of = |text| stall.message.find(text).expect(text);
                assert!(index_of(remedy) < index_of("promotionTimeoutSeconds: 0"));
            }
            poll(&mut promotion, 10, [5, 10, 10, 10], 0, 100_001);
            let blockers = poll(&mut promotion, 10, [5, 10, 10, 10], 0, 100_002);
            assert!(blockers.is_empty() && promotion.stall(&blockers, at(100_002)).is_none());
        }
    }

    #[test]
    fn a_copy_that_keeps_up_with_a_producer_is_not_idle() {
        let mut promotion = started();
        for (end, now, is_idle) in [(10, 100, false), (11, 101, false), (11, 102, true)] {
            let blockers = poll(&mut promotion, end, [5, end, end, end], 0, now);
            assert_eq!(blockers.is_empty(), is_idle, "{now}");
        }
    }

    #[test]
    fn the_longest_message_keeps_its_last_sentence() {
        let name = "n".repeat(249);
        let causes = [Cause::Writes, Cause::OpenTransaction, Cause::UncopiedRecords];
        let blockers = Blockers(causes.map(|cause| cause.describe(&name)).into());
        let stall = started().stall(&blockers, at(130)).unwrap();
        assert!(stall.message.contains("promotionTimeoutSeconds: 0"));
    }
}
