//! Stores each loss of committed records until an administrator acknowledges it.

use std::ops::Range;

use millrace_ids::{Incarnation, Offset, PartitionId, Timestamp};
use millrace_metadata::settings::TRANSACTIONS_TOPIC;
use millrace_metadata::{Change, ClusterState, Loss, LostRange, Topic, UncleanTruncation};

use crate::draft::Draft;
use crate::queries::partition_label;

/// With this many unacknowledged losses, a new loss is merged with the latest one of its kind.
const MAX_LOSSES: usize = 64;
/// A loss lists this many of its ranges, and counts the rest. The coordinator's log has them all.
const MAX_LISTED_RANGES: usize = 16;

/// The losses that one round of elections has caused.
#[derive(Debug, Default)]
pub(crate) struct LostRanges {
    pub(crate) certain: Vec<LostRange>,
    /// The coordinator knows only a recent high watermark, so the last records may be missing.
    pub(crate) possible: Vec<LostRange>,
    pub(crate) truncations: Vec<(PartitionId, UncleanTruncation)>,
}

#[derive(Debug)]
pub(crate) struct Losses {
    /// The prefix is random for each term, so that no two terms use the same loss id.
    id_prefix: u32,
    last_number: u32,
    /// The losses that the cluster's format level cannot store. They last as long as the term.
    unstored: Vec<Loss>,
}

impl Losses {
    pub(crate) fn new(holder: Incarnation) -> Losses {
        Losses { id_prefix: holder.0 as u32, last_number: 0, unstored: Vec::new() }
    }

    pub(crate) fn record(&mut self, draft: &mut Draft, mut lost: LostRanges, time: Timestamp) {
        for (id, truncation) in lost.truncations {
            let change = Change::RecordTruncation(id, truncation);
            if !draft.format_level().allows(change.min_level()) {
                // A truncation stored at finalization would rewind all that groups have read since.
                for range in lost.certain.iter_mut().chain(&mut lost.possible) {
                    range.message += ". Format level 1 cannot rewind groups, so reset any group \
                                      that had committed past that offset";
                }
                break;
            }
            draft.apply(change);
        }
        self.record_loss(draft, true, lost.certain, time);
        self.record_loss(draft, false, lost.possible, time);
    }

    /// Records that these offsets are corrupt on every replica, unless that is known already.
    pub(crate) fn record_corruption(
        &mut self,
        draft: &mut Draft,
        id: PartitionId,
        offsets: Range<Offset>,
        time: Timestamp,
    ) {
        let Some(topic) = draft.topic(id.topic) else { return };
        if offsets.is_empty() {
            return;
        }
        let is_restoring =
            draft.partition(id).is_some_and(|partition| partition.restore_point.is_some());
        let place = if is_restoring { "or missing in the bucket" } else { "on every replica" };
        let cause = format!(
            "lost committed records: offsets {} to {} are corrupt {place}",
            offsets.start,
            offsets.end + -1
        );
        let range = lost_range(topic, id, offsets.clone(), &cause);
        if &*topic.name == TRANSACTIONS_TOPIC {
            record_lost_transaction_state(draft, id, offsets.end);
        }
        if !self.unacknowledged(draft).any(|loss| loss.ranges.contains(&range)) {
            self.record_loss(draft, true, vec![range], time);
        }
    }

    pub(crate) fn acknowledge(&mut self, draft: &mut Draft, id: &str) {
        if self.unacknowledged(draft).any(|loss| loss.id == id) {
            tracing::info!(id, "an administrator has acknowledged a loss");
            self.remove(draft, id);
        }
    }

    /// Stores the losses that have waited for the format level, which the draft has just raised.
    pub(crate) fn store_unstored(&mut self, draft: &mut Draft) {
        for loss in self.unstored.drain(..) {
            draft.apply(Change::RecordLoss(loss));
        }
    }

    pub(crate) fn unacknowledged<'a>(
        &'a self,
        state: &'a ClusterState,
    ) -> impl Iterator<Item = &'a Loss> {
        state.losses().iter().chain(&self.unstored)
    }

    fn record_loss(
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
        for range in &ranges {
            tracing::warn!(id, "{}", range.message);
        }
        let range_count = u32::try_from(ranges.len()).unwrap_or(u32::MAX);
        let mut loss = Loss { id, is_certain, time_ms: time.0, range_count, ranges };
        let same_kind = self.unacknowledged(draft).filter(|known| known.is_certain == is_certain);
        let latest_of_kind = same_kind.last().cloned();
        if self.unacknowledged(draft).count() >= MAX_LOSSES
            && let Some(earlier) = latest_of_kind
        {
            self.remove(draft, &earlier.id);
            loss.range_count = loss.range_count.saturating_add(earlier.range_count);
            loss.ranges.extend(earlier.ranges);
        }
        loss.ranges.truncate(MAX_LISTED_RANGES);
        let change = Change::RecordLoss(loss.clone());
        if draft.format_level().allows(change.min_level()) {
            draft.apply(change);
        } else {
            self.unstored.push(loss);
        }
    }

    fn remove(&mut self, draft: &mut Draft, id: &str) {
        self.unstored.retain(|loss| loss.id != id);
        if draft.losses().iter().any(|loss| loss.id == id) {
            draft.apply(Change::RemoveLoss(id.to_owned()));
        }
    }
}

/// Partitions may have seen producer epochs that only the lost records held. A transaction
/// coordinator issues no such epoch again if the records precede its partition's last truncation.
fn record_lost_transaction_state(draft: &mut Draft, id: PartitionId, end_offset: Offset) {
    let last = draft.truncations().get(&id).and_then(|truncations| truncations.last());
    if last.is_some_and(|last| last.offset >= end_offset) {
        return;
    }
    let Some((id, truncation)) = truncation(draft, id, end_offset) else { return };
    let change = Change::RecordTruncation(id, truncation);
    if draft.format_level().allows(change.min_level()) {
        draft.apply(change);
    }
}

/// Describes the offsets that are known to be lost. An empty range gives only where a loss would
/// start. `cause` continues a sentence whose subject is the partition.
pub(crate) fn lost_range(
    topic: &Topic,
    id: PartitionId,
    offsets: Range<Offset>,
    cause: &str,
) -> LostRange {
    LostRange {
        topic: topic.name.to_string(),
        partition: id.index,
        first_offset: offsets.start.0,
        last_offset: (!offsets.is_empty()).then(|| offsets.end.0 - 1),
        message: format!("{} {cause}", partition_label(topic, id)),
    }
}

/// Describes a loss in one line, for the cluster's warnings.
pub(crate) fn summary(loss: &Loss) -> String {
    let first = loss.ranges.first().map_or("records were lost", |range| &range.message);
    match loss.range_count.saturating_sub(1) {
        0 => first.to_owned(),
        more => format!("{first}; the same happened in {more} more places"),
    }
}

/// Returns the record that the partition's current leader reuses the offsets from `offset` on.
pub(crate) fn truncation(
    draft: &Draft,
    id: PartitionId,
    offset: Offset,
) -> Option<(PartitionId, UncleanTruncation)> {
    let leader_epoch = draft.partition(id)?.leader_epoch;
    Some((id, UncleanTruncation { leader_epoch, offset, sequence: draft.next_sequence() }))
}
