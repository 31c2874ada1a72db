//! Storing each loss of committed records until an administrator acknowledges it.

use millrace_ids::{Incarnation, Offset, PartitionId, Timestamp};
use millrace_metadata::{Change, ClusterState, Loss, LostRange, Topic, UncleanTruncation};

use crate::draft::{Draft, label};

/// Past this many, a new loss is merged with the latest one of its kind.
const MAX_LOSSES: usize = 64;
/// A loss lists this many of its ranges, and counts the rest. The coordinator's log has them all.
const MAX_LISTED_RANGES: usize = 16;

/// What one round of decisions has found.
#[derive(Debug, Default)]
pub(crate) struct LostRanges {
    pub(crate) certain: Vec<LostRange>,
    /// The coordinator does not know all that was committed, so the last records may be missing.
    pub(crate) possible: Vec<LostRange>,
    pub(crate) truncations: Vec<(PartitionId, UncleanTruncation)>,
}

#[derive(Debug)]
pub(crate) struct Losses {
    /// Random for each term, and so are the ids that start with it.
    id_prefix: u32,
    last_number: u32,
    /// Losses that the cluster's format level cannot store. They last as long as the term.
    waiting: Vec<Loss>,
}

impl Losses {
    pub(crate) fn new(holder: Incarnation) -> Losses {
        Losses { id_prefix: holder.0 as u32, last_number: 0, waiting: Vec::new() }
    }

    pub(crate) fn record(&mut self, draft: &mut Draft, mut found: LostRanges, time: Timestamp) {
        for (id, truncation) in found.truncations {
            let change = Change::RecordTruncation(id, truncation);
            if !draft.format_level().allows(change.min_level()) {
                // Storing it at finalization would rewind all that groups have read since.
                for range in found.certain.iter_mut().chain(&mut found.possible) {
                    range.message += ". Format level 1 cannot rewind groups, so reset any group \
                                      that had committed past that offset";
                }
                break;
            }
            draft.change(change);
        }
        self.record_kind(draft, true, found.certain, time);
        self.record_kind(draft, false, found.possible, time);
    }

    /// Records that no replica has a sound copy of these offsets, unless that is known already.
    pub(crate) fn record_corruption(
        &mut self,
        draft: &mut Draft,
        id: PartitionId,
        (start, end): (Offset, Offset),
        time: Timestamp,
    ) {
        let Some(topic) = draft.topic(id.topic).filter(|_| start < end) else { return };
        let cause = format!(
            "lost committed records: offsets {start} to {} are corrupt on every replica",
            end + -1
        );
        let range = lost_range(topic, id, start, end, &cause);
        if !self.unacknowledged(draft).any(|loss| loss.ranges.contains(&range)) {
            self.record_kind(draft, true, vec![range], time);
        }
    }

    pub(crate) fn acknowledge(&mut self, draft: &mut Draft, id: &str) {
        if self.unacknowledged(draft).any(|loss| loss.id == id) {
            tracing::info!(id, "an administrator has acknowledged a loss");
            self.remove(draft, id);
        }
    }

    /// Stores what has waited for the format level, which the draft has just raised.
    pub(crate) fn store_waiting(&mut self, draft: &mut Draft) {
        self.waiting.drain(..).for_each(|loss| draft.change(Change::RecordLoss(loss)));
    }

    pub(crate) fn unacknowledged<'a>(
        &'a self,
        state: &'a ClusterState,
    ) -> impl Iterator<Item = &'a Loss> {
        state.losses().iter().chain(&self.waiting)
    }

    fn record_kind(
        &mut self,
        draft: &mut Draft,
        is_certain: bool,
        ranges: Vec<LostRange>,
        time: Timestamp,
    ) {
        if ranges.is_empty() {
            return;
        }
        self.last_number += 1;
        let id = format!("loss-{:08x}-{}", self.id_prefix, self.last_number);
        ranges.iter().for_each(|range| tracing::warn!(id, "{}", range.message));
        let range_count = u32::try_from(ranges.len()).unwrap_or(u32::MAX);
        let mut loss = Loss { id, is_certain, time_ms: time.0, range_count, ranges };
        let same_kind = self.unacknowledged(draft).filter(|known| known.is_certain == is_certain);
        let latest = same_kind.last().cloned();
        if self.unacknowledged(draft).count() >= MAX_LOSSES
            && let Some(earlier) = latest
        {
            self.remove(draft, &earlier.id);
            loss.range_count = loss.range_count.saturating_add(earlier.range_count);
            loss.ranges.extend(earlier.ranges);
        }
        loss.ranges.truncate(MAX_LISTED_RANGES);
        let change = Change::RecordLoss(loss.clone());
        if draft.format_level().allows(change.min_level()) {
            draft.change(change);
        } else {
            self.waiting.push(loss);
        }
    }

    fn remove(&mut self, draft: &mut Draft, id: &str) {
        self.waiting.retain(|loss| loss.id != id);
        if draft.losses().iter().any(|loss| loss.id == id) {
            draft.change(Change::RemoveLoss(id.to_owned()));
        }
    }
}

/// The offsets from `start` up to `end` are known to be lost. `cause` continues a sentence whose
/// subject is the partition.
pub(crate) fn lost_range(
    topic: &Topic,
    id: PartitionId,
    start: Offset,
    end: Offset,
    cause: &str,
) -> LostRange {
    LostRange {
        topic: topic.name.to_string(),
        partition: id.index,
        first_offset: start.0,
        last_offset: (start < end).then(|| end.0 - 1),
        message: format!("{} {cause}", label(topic, id)),
    }
}

/// One line for the cluster's warnings.
pub(crate) fn summary(loss: &Loss) -> String {
    let first = loss.ranges.first().map_or("records were lost", |range| &range.message);
    match loss.range_count.saturating_sub(1) {
        0 => first.to_owned(),
        more => format!("{first}; the same happened in {more} more places"),
    }
}
