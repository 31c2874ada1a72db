//! Where one replica's log ends, and how it compares with another replica's log.

use millrace_ids::{LeaderEpoch, Offset, PartitionId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogEnd {
    pub partition: PartitionId,
    /// The leader epoch of the last record. It is `None` for an empty log.
    pub last_epoch: Option<LeaderEpoch>,
    pub end_offset: Offset,
    /// The end offset of each leader epoch that has records in this log.
    pub epoch_ends: Vec<(LeaderEpoch, Offset)>,
    /// The replica is offline with a disk error, so the other fields say nothing.
    pub failed: bool,
}

impl LogEnd {
    /// Returns whether this log holds every record of `other`.
    pub(crate) fn contains(&self, other: &LogEnd) -> bool {
        let Some(last_epoch) = other.last_epoch else { return true };
        self == other
            || self.end_offset_for_epoch(last_epoch).is_some_and(|end| end >= other.end_offset)
    }

    /// Returns the offset up to which the two logs are known to agree.
    pub(crate) fn common_end_offset(&self, other: &LogEnd) -> Offset {
        let shared_ends = self
            .epoch_ends
            .iter()
            .filter_map(|&(epoch, end)| Some(end.min(other.end_offset_for_epoch(epoch)?)));
        shared_ends.max().unwrap_or_default()
    }

    /// Returns the end offset that the replica would lead from. A failed log is discarded first.
    pub(crate) fn usable_end_offset(&self) -> Offset {
        if self.failed { Offset(0) } else { self.end_offset }
    }

    fn end_offset_for_epoch(&self, epoch: LeaderEpoch) -> Option<Offset> {
        self.epoch_ends.iter().find(|(known, _)| *known == epoch).map(|&(_, end)| end)
    }
}
