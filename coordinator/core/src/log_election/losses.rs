//! Describes what an election by log comparison has lost, or may have lost.

use std::ops::Range;

use millrace_ids::{BrokerId, Offset, PartitionId};
use millrace_metadata::settings::TRANSACTIONS_TOPIC;
use millrace_metadata::{ClusterState, Partition, Topic};

use crate::log_end::LogEnd;
use crate::losses::{LostRanges, lost_range};

/// Adds the certain or possible loss of an election that needed no administrator override.
pub(super) fn describe_automatic_election(
    lost: &mut LostRanges,
    topic: &Topic,
    id: PartitionId,
    partition: &Partition,
    leader: BrokerId,
    end_offset: Offset,
) {
    let high_watermark = partition.known_high_watermark;
    if end_offset < high_watermark {
        let cause = format!(
            "lost committed records: offsets {end_offset} to {} were in no replica's log when \
             broker {leader} was elected",
            high_watermark + -1,
        );
        lost.certain.push(lost_range(topic, id, end_offset..high_watermark, &cause));
    } else {
        let cause = format!(
            "resumes at offset {end_offset} after all its in-sync replicas crashed or failed: later \
             records may be lost if all of them lost data, as in a power cut"
        );
        lost.possible.push(lost_range(topic, id, end_offset..end_offset, &cause));
    }
}

/// Adds the possible loss at the offsets for which only the new leader has records. Returns the
/// offset of the election's truncation, which is otherwise `first_lost`.
pub(super) fn add_unconfirmed(
    lost: &mut LostRanges,
    topic: &Topic,
    id: PartitionId,
    leader: BrokerId,
    unconfirmed: Option<Range<Offset>>,
    first_lost: Offset,
) -> Offset {
    let Some(Range { start, end }) = unconfirmed else { return first_lost };
    let cause = format!(
        "may have lost committed records at offsets {start} to {}: only broker {leader} has records \
         there, and a later leader may have replaced them while that broker was out of sync",
        end + -1,
    );
    lost.possible.push(lost_range(topic, id, start..start, &cause));
    // A transaction coordinator trusts the records after a truncation, so these must precede it.
    if &*topic.name == TRANSACTIONS_TOPIC { end } else { start.min(first_lost) }
}

/// Returns the first offset at which `log` may lack a committed record.
///
/// That is usually its end. But a log on a volume that was absent during an earlier unclean election
/// can have other records at the offsets that the partition has reused since.
pub(super) fn first_lost_offset(
    state: &ClusterState,
    partition: &Partition,
    broker: BrokerId,
    log: &LogEnd,
) -> Offset {
    let end_offset = log.usable_end_offset();
    match log.last_epoch {
        Some(last_epoch) if !partition.is_election_candidate(broker) => {
            state.resume_offset(log.partition, last_epoch, end_offset)
        }
        _ => end_offset,
    }
}
