//! How far an entry that another leader or another generation wrote agrees with a leader's log.

use millrace_ids::{LeaderEpoch, Offset};
use millrace_log::{Log, LogError};

use crate::entry::Entry;
use crate::segment::SegmentIndex;

/// Returns how far an entry is known to hold the log's records. Logs that have the same leader
/// epoch at an offset agree up to there, and only the bucket has the offsets before the log's own.
pub fn end_of_same_records(log: &Log, entry: Entry) -> Offset {
    let end_offset = match log.end_offset_for_epoch(entry.last_epoch) {
        (Some(epoch), end_offset) if epoch == entry.last_epoch => end_offset,
        // The entry is a gap before the log's first batch.
        (None, end_offset) if entry.last_epoch < LeaderEpoch(0) => end_offset,
        _ => entry.base_offset,
    };
    end_offset.max(log.first_stored_offset())
}

/// Returns how far the transactions of a segment have the same outcome as in the log. The segment
/// must hold the log's records, and end at or below its last stable offset.
///
/// The same records can have different outcomes: a restore aborts the transactions that are open at
/// the end of its backup, and the source may have committed and uploaded them afterwards. Only a
/// transaction that is open at the segment's end can differ, since the other markers are the same.
/// If the index is lost, every such transaction that the log has aborted counts as different.
pub fn end_of_same_outcomes(
    log: &Log,
    segment: Entry,
    index: Option<&SegmentIndex>,
) -> Result<Offset, LogError> {
    let last = segment.end_offset + -1..segment.end_offset;
    let in_log = log.aborted_between(last.start, last.end)?;
    let in_segment = index.map(|index| index.aborted_between(last)).unwrap_or_default();
    let only_in_log = in_log
        .iter()
        .filter(|local| in_segment.iter().all(|remote| remote.producer_id != local.producer_id))
        .map(|local| local.first_offset);
    // A log that starts within a transaction may not know that it was aborted.
    let only_in_segment = in_segment
        .iter()
        .filter(|remote| remote.first_offset >= log.first_stored_offset())
        .filter(|remote| in_log.iter().all(|local| local.producer_id != remote.producer_id))
        .map(|remote| remote.first_offset);
    let end_offset = only_in_log.chain(only_in_segment).min().unwrap_or(segment.end_offset);
    Ok(end_offset.max(log.first_stored_offset()))
}
