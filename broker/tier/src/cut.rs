//! Decides which of a partition's records a backup round must put into a backup object.

use std::ops::Range;

use millrace_backup::proto::{Cut, PartitionBackup};
use millrace_ids::{LeaderEpoch, Offset};
use millrace_log::Log;

/// The offsets that a leader has noted for a round.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NotedOffsets {
    pub log_start_offset: Offset,
    pub last_stable_offset: Offset,
    pub end_offset: Offset,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CutPlan {
    pub log_start_offset: Offset,
    pub cut: Cut,
    /// The cut does not continue the previous one, so no earlier backup object counts for it.
    pub is_restarted: bool,
    /// Neither a remote segment nor an earlier backup object has these offsets.
    pub missing: Range<Offset>,
}

/// Returns how many of a leader's `waiting_bytes` count towards postponing a partition's first backup.
///
/// The segments from an open transaction on cannot be uploaded yet. They do not count, because a
/// postponed partition holds up all backups, and overlapping transactions could do that for ever. A
/// partition that had opted out holds up no backup while it is postponed, so all of its bytes count.
pub fn first_backlog_bytes(
    log: &Log,
    noted: NotedOffsets,
    confirmed: Option<&PartitionBackup>,
    waiting_bytes: u64,
) -> u64 {
    let had_opted_out = confirmed.is_some_and(|backup| backup.was_excluded);
    if had_opted_out || log.producers_with_open_transaction().next().is_none() {
        return waiting_bytes;
    }
    waiting_bytes.saturating_sub(log.size_of_segments_after(noted.last_stable_offset))
}

/// `remote_end_offset` is where the manifest ends, if the leader knows that it continues its log.
pub fn plan_cut(
    log: &Log,
    noted: NotedOffsets,
    confirmed: Option<&PartitionBackup>,
    remote_end_offset: Option<Offset>,
) -> CutPlan {
    let is_in_log = |cut: &Cut| {
        let end_offset = Offset(cut.end_offset);
        let epoch = log.epoch_at(end_offset + -1);
        end_offset <= noted.end_offset
            && epoch.is_none_or(|epoch| epoch == LeaderEpoch(cut.last_epoch))
    };
    let previous = confirmed.and_then(|backup| backup.cut).filter(is_in_log);
    // The bucket may already have deleted the records below the previous log start offset.
    let deleted_below =
        confirmed.filter(|_| previous.is_some()).map(|backup| backup.log_start_offset);
    let log_start_offset =
        noted.log_start_offset.max(Offset(deleted_below.unwrap_or(0))).min(noted.end_offset);
    let uploaded_offset = remote_end_offset.or(previous.map(|cut| Offset(cut.tail_offset)));
    // An earlier leader has seen the outcome of every transaction among the evicted records. That does
    // not hold for the records that retention has removed since the offsets were noted.
    let evicted_offset =
        if log.has_remote_history() { log.first_stored_offset() } else { Offset(0) };
    let stable_offset = noted.last_stable_offset.max(evicted_offset).min(noted.end_offset);
    let tail_offset = uploaded_offset.unwrap_or_default().min(stable_offset).max(log_start_offset);
    let previous = previous.filter(|cut| Offset(cut.tail_offset) <= tail_offset);
    let from = previous.map_or(tail_offset, |cut| Offset(cut.end_offset).max(tail_offset));
    let last_epoch = log.epoch_at(noted.end_offset + -1).map(|epoch| epoch.0);
    let last_epoch = last_epoch.or(previous.map(|cut| cut.last_epoch)).unwrap_or(-1);
    CutPlan {
        log_start_offset,
        cut: Cut { tail_offset: tail_offset.0, end_offset: noted.end_offset.0, last_epoch },
        is_restarted: previous.is_none(),
        missing: from..noted.end_offset,
    }
}
