//! When a promotion may take effect. It does no I/O.

use std::collections::HashMap;
use std::time::Duration;

use millrace_cluster::mirror::{Kind, Problem};
use millrace_cluster::{Moment, Offset, PartitionId};
use millrace_rpc::proto::inspect_mirror_response::partition::Standing;

use super::positions::Positions;

#[derive(Debug)]
pub(super) struct Promotion {
    patience: Duration,
    goals: HashMap<PartitionId, Goal>,
    silent_since: Option<Moment>,
    reached_at: Option<Moment>,
}

/// `start` and `end` are the source's when it was first seen, and are waited for without limit.
#[derive(Clone, Copy, Debug)]
struct Goal {
    start: Offset,
    end: Offset,
    latest_end: Offset,
}

impl Promotion {
    pub(super) fn new(patience: Duration) -> Promotion {
        Promotion { patience, goals: HashMap::new(), silent_since: None, reached_at: None }
    }

    pub(super) fn handle_answer(&mut self) {
        self.silent_since = None;
    }

    /// Returns what is left undone, if the promotion is to go ahead without the source.
    pub(super) fn handle_silence(&mut self, now: Moment) -> Option<Problem> {
        let cause = match self.patience.as_secs() {
            0 => "the source was not asked".to_owned(),
            seconds => format!("the source did not answer for {seconds} s"),
        };
        let remark = format!("{cause}, so its last records and offsets may be missing");
        let has_waited = now.since(*self.silent_since.get_or_insert(now)) >= self.patience;
        has_waited.then(|| Kind::Remark.because(remark))
    }

    pub(super) fn handle_extent(&mut self, id: PartitionId, start: Offset, end: Offset) {
        self.goals.entry(id).or_insert(Goal { start, end, latest_end: end }).latest_end = end;
    }

    /// `Some`, with what is left undone, once `partitions` have all that they are to wait for.
    ///
    /// Only a source at rest leaves nothing undone. While it moves, one partition may have the marker
    /// of a transaction whose records another lacks; and a transaction that looks open may be
    /// committed already, with its markers or its groups' offsets still on their way.
    pub(super) fn poll_finish(
        &mut self,
        partitions: impl Iterator<Item = PartitionId>,
        positions: &Positions,
        unstable_groups: usize,
        now: Moment,
    ) -> Option<Vec<Problem>> {
        let (mut open, mut moving) = (0, 0);
        for id in partitions {
            let (goal, at) = self.goals.get(&id).zip(positions.get(&id))?;
            let agrees = matches!(at.standing, Some(Standing::Agrees(_)));
            (agrees && at.log_start >= goal.start.0 && at.high_watermark >= goal.end.0)
                .then_some(())?;
            open += usize::from(at.stable_offset < at.high_watermark);
            moving += usize::from([at.high_watermark, at.log_end] != [goal.latest_end.0; 2]);
        }
        let remarks = [
            (open, format!("open transactions were aborted in {open} partitions")),
            (moving, format!("the source was still being written to, in {moving} partitions")),
            (unstable_groups, format!("{unstable_groups} groups had offsets in open transactions")),
        ];
        let remarks = remarks.into_iter().filter(|(count, _)| *count > 0);
        let remarks = Vec::from_iter(remarks.map(|(_, text)| Kind::Remark.because(text)));
        let has_waited = now.since(*self.reached_at.get_or_insert(now)) >= self.patience;
        (remarks.is_empty() || has_waited).then_some(remarks)
    }
}

#[cfg(test)]
mod tests {
    use millrace_cluster::TopicId;

    use super::*;
    use crate::mirror::positions::Position;

    const ID: PartitionId = PartitionId { topic: TopicId(1), index: 0 };

    fn at(seconds: u64) -> Moment {
        Moment(Duration::from_secs(seconds))
    }

    fn begun() -> Promotion {
        let mut promotion = Promotion::new(Duration::from_secs(30));
        promotion.handle_extent(ID, Offset(5), Offset(10));
        promotion
    }

    /// Returns the number of remarks.
    fn poll(
        promotion: &mut Promotion,
        offsets: [i64; 4],
        groups: usize,
        now: u64,
    ) -> Option<usize> {
        let [log_start, stable_offset, high_watermark, log_end] = offsets;
        let standing = Some(Standing::Agrees(true));
        let position = Position {
            partition: None,
            log_start,
            stable_offset,
            high_watermark,
            log_end,
            standing,
        };
        let positions = [(ID, position)].into();
        promotion.poll_finish([ID].into_iter(), &positions, groups, at(now)).map(|it| it.len())
    }

    #[test]
    fn it_waits_for_all_that_the_source_had_however_long_that_takes() {
        let mut promotion = begun();
        for (offsets, now) in [([5, 9, 9, 10], 0), ([4, 10, 10, 10], 500), ([5, 9, 9, 9], 900)] {
            assert_eq!(poll(&mut promotion, offsets, 0, now), None, "{offsets:?}");
        }
        assert_eq!(poll(&mut promotion, [5, 10, 10, 10], 0, 900), Some(0));
    }

    #[test]
    fn a_source_that_is_not_at_rest_is_waited_for_only_so_long_and_told_of() {
        for (why, source_end, offsets, groups) in [
            ("an open transaction", 10, [5, 7, 10, 10], 0),
            ("a marker that only the leader has", 10, [5, 10, 10, 11], 0),
            ("records that a transaction added since", 12, [5, 10, 10, 10], 0),
            ("offsets that wait for a marker", 10, [5, 10, 10, 10], 1),
        ] {
            let mut promotion = begun();
            promotion.handle_extent(ID, Offset(5), Offset(source_end));
            let polls = [100, 129, 130].map(|now| poll(&mut promotion, offsets, groups, now));
            assert_eq!(polls, [None, None, Some(1)], "{why}");
        }
    }

    #[test]
    fn silence_counts_from_the_first_call_that_fails() {
        let mut promotion = begun();
        assert_eq!(promotion.handle_silence(at(100)), None);
        promotion.handle_answer();
        let gives_up = [200, 229, 230].map(|now| promotion.handle_silence(at(now)).is_some());
        assert_eq!(gives_up, [false, false, true]);
    }
}
