//! Reading a range of offsets for another replica whose own copy is corrupt.

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{BatchHeader, batches};

use crate::error::LogError;
use crate::log::Log;
use crate::read::ReadJob;

/// A copy exceeds this size by at most one batch.
pub(crate) const MAX_COPY_BYTES: usize = 1 << 20;

/// A range of offsets within one leader epoch. Two logs that have the same epoch at an offset have
/// the same record there, so a copy does not have to be committed or to come from the leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RepairRange {
    pub start: Offset,
    pub end: Offset,
    /// The epoch is -1 for a gap before the log's first batch.
    pub epoch: LeaderEpoch,
}

/// What a replica has for the offsets from the start of a [`RepairRange`] up to `end`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RangeCopy {
    /// These are all its batches in that range. Their CRCs are verified and not masked.
    Intact { batches: Bytes, end: Offset },
    /// The batches are intact, but may hold records whose tombstones the log under repair has
    /// removed. Such a copy could bring a deleted key back.
    Uncompacted { batches: Bytes, end: Offset },
    /// The offsets are corrupt on this replica too, or it has evicted them.
    Missing { end: Offset },
    /// This log ends before the offsets, or has records of another leader epoch there.
    Unreplicated { end: Offset },
    /// The offsets are below this log's first stored offset, and deleted.
    Deleted { end: Offset },
}

/// A read for another replica's repair, which the caller runs outside the log's lock.
#[derive(Debug)]
#[must_use]
pub struct CopyJob(CopyPlan);

#[derive(Debug)]
enum CopyPlan {
    Known(RangeCopy),
    Read(Box<ReadJob>, RepairRange),
}

impl RangeCopy {
    /// Returns the part of `wanted` that a read from its start has found. The batches must be intact.
    pub fn from_batches(wanted: RepairRange, read: &Bytes) -> RangeCopy {
        let mut size_bytes = 0;
        let mut end = wanted.start;
        for (header, _) in batches(read).flatten() {
            if wanted.holds(&header) {
                size_bytes += header.size_bytes;
                end = header.end_offset();
                continue;
            }
            // The offset gap before this batch is part of the copy.
            end = end.max(header.base_offset.min(wanted.end));
            if end == wanted.start {
                return RangeCopy::Missing { end: header.end_offset().min(wanted.end) };
            }
            break;
        }
        RangeCopy::Intact { batches: read.slice(..size_bytes), end }
    }

    pub fn end(&self) -> Offset {
        let (RangeCopy::Intact { end, .. }
        | RangeCopy::Uncompacted { end, .. }
        | RangeCopy::Missing { end }
        | RangeCopy::Unreplicated { end }
        | RangeCopy::Deleted { end }) = self;
        *end
    }

    /// Marks an intact copy of `wanted` as uncompacted if the log under repair has purged tombstones
    /// that the source has not applied. `source_offset` is the source's [`Log::applied_tombstones_offset`].
    pub fn check_compacted(
        self,
        wanted: RepairRange,
        purged_offset: Offset,
        source_offset: Offset,
    ) -> RangeCopy {
        match self {
            RangeCopy::Intact { batches, end }
                if wanted.start.max(source_offset) < purged_offset =>
            {
                RangeCopy::Uncompacted { batches, end }
            }
            copy => copy,
        }
    }

    /// Combines this result from the log with the result of [`crate::SalvageSearch::find`].
    pub fn or_salvaged(self, salvaged: RangeCopy) -> RangeCopy {
        match (self, salvaged) {
            (intact @ RangeCopy::Intact { .. }, _) | (_, intact @ RangeCopy::Intact { .. }) => {
                intact
            }
            (own, salvaged) if own.end() <= salvaged.end() => own,
            (_, salvaged) => salvaged,
        }
    }
}

impl RepairRange {
    pub(crate) fn holds(&self, header: &BatchHeader) -> bool {
        header.base_offset >= self.start
            && header.end_offset() <= self.end
            && header.leader_epoch == self.epoch
    }
}

impl Log {
    pub fn plan_copy(&self, wanted: RepairRange) -> CopyJob {
        let RepairRange { start, end, epoch } = wanted;
        let known = |copy| CopyJob(CopyPlan::Known(copy));
        if start < self.state.first_stored_offset {
            let end = end.min(self.state.first_stored_offset);
            let log_start_offset = self.log_start_offset();
            if start >= log_start_offset {
                return known(RangeCopy::Missing { end });
            }
            return known(RangeCopy::Deleted { end: end.min(log_start_offset) });
        }
        if start >= self.state.end_offset
            || self.state.epochs.at(start).unwrap_or(LeaderEpoch(-1)) != epoch
        {
            return known(RangeCopy::Unreplicated { end });
        }
        let segment = &self.state.segments[self.state.segment_after(start)];
        let ranges = self.directory.corruption.ranges(segment.id());
        if let Some(corrupt) = ranges.iter().find(|range| range.holds(start)) {
            return known(RangeCopy::Missing { end: end.min(corrupt.to.end_offset) });
        }
        let read = self.plan_read(start, self.state.end_offset, MAX_COPY_BYTES, true);
        let end = end.min(self.end_offset_for_epoch(epoch).1);
        CopyJob(CopyPlan::Read(Box::new(read), RepairRange { end, ..wanted }))
    }
}

impl CopyJob {
    /// Runs the read, and blocks on the disk. Corruption that was not known before is an error,
    /// because its extent is still unknown.
    pub fn run(self) -> Result<RangeCopy, LogError> {
        let (outcome, wanted) = match self.0 {
            CopyPlan::Known(copy) => return Ok(copy),
            CopyPlan::Read(read, wanted) => (read.run()?, wanted),
        };
        Ok(RangeCopy::from_batches(wanted, &outcome.bytes))
    }
}
