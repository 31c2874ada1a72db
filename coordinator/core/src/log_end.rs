//! How one replica's log ends, and how it compares with another's.

use millrace_ids::{LeaderEpoch, Offset, PartitionId};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LogEnd {
    pub partition: PartitionId,
    /// Absent for an empty log.
    pub last_epoch: Option<LeaderEpoch>,
    pub end_offset: Offset,
    /// Where each leader epoch's records end in this log.
    pub epoch_ends: Vec<(LeaderEpoch, Offset)>,
    pub failed: bool,
}

impl LogEnd {
    /// Whether this log holds every record of `other`.
    pub(crate) fn covers(&self, other: &LogEnd) -> bool {
        self == other
            || other
                .last_epoch
                .is_none_or(|last| self.end_of(last).is_some_and(|e| e >= other.end_offset))
    }

    /// The offset up to which the two are known to agree.
    pub(crate) fn common_end(&self, other: &LogEnd) -> Offset {
        let shared = |&(epoch, end): &(_, Offset)| Some(end.min(other.end_of(epoch)?));
        self.epoch_ends.iter().filter_map(shared).max().unwrap_or_default()
    }

    fn end_of(&self, epoch: LeaderEpoch) -> Option<Offset> {
        self.epoch_ends.iter().find(|(known, _)| *known == epoch).map(|&(_, end)| end)
    }
}
