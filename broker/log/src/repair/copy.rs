//! Reading a range for another replica, whose own copy is corrupt.

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset};
use millrace_kafka_wire::batch::{BatchHeader, batches};

use crate::error::LogError;
use crate::log::Log;
use crate::read::ReadJob;

/// A copy exceeds this by one batch at most.
pub(crate) const MAX_COPY_BYTES: usize = 1 << 20;

/// Offsets that all lie in one leader epoch. Two logs that have the same epoch at an offset have
/// the same record there, so a copy needs to be neither committed nor from the leader.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RepairRange {
    pub start: Offset,
    pub end: Offset,
    /// It is -1 in a gap before the log's first batch.
    pub epoch: LeaderEpoch,
}

/// What a replica has of the offsets from the start of a [`RepairRange`] up to `end`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RangeCopy {
    /// All its batches in that range, with their checksums verified and not masked.
    Intact { batches: Bytes, end: Offset },
    /// They are corrupt here too.
    Missing { end: Offset },
    /// This log ends before them, or has records of another leader epoch there.
    Unreplicated { end: Offset },
    /// They are below this log's start.
    Deleted { end: Offset },
}

/// A read for another replica, to be run outside the log's lock.
#[derive(Debug)]
#[must_use]
pub struct CopyJob(Plan);

#[derive(Debug)]
enum Plan {
    Known(RangeCopy),
    Read(Box<ReadJob>, RepairRange),
}

impl RangeCopy {
    pub fn end(&self) -> Offset {
        let (RangeCopy::Intact { end, .. }
        | RangeCopy::Missing { end }
        | RangeCopy::Unreplicated { end }
        | RangeCopy::Deleted { end }) = self;
        *end
    }

    /// Adds what [`Log::salvage_range`] has found to what the log lacks.
    pub fn or_salvaged(self, salvaged: RangeCopy) -> RangeCopy {
        match (self, salvaged) {
            (sound @ RangeCopy::Intact { .. }, _) | (_, sound @ RangeCopy::Intact { .. }) => sound,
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
        let known = |copy| CopyJob(Plan::Known(copy));
        if start < self.state.start {
            return known(RangeCopy::Deleted { end: end.min(self.state.start) });
        }
        if start >= self.state.end
            || self.state.epochs.at(start).unwrap_or(LeaderEpoch(-1)) != epoch
        {
            return known(RangeCopy::Unreplicated { end });
        }
        let segment = &self.state.segments[self.state.segment_after(start)];
        let ranges = self.folder.corruption.ranges(segment.id());
        if let Some(corrupt) = ranges.iter().find(|range| range.holds(start)) {
            return known(RangeCopy::Missing { end: end.min(corrupt.to.end) });
        }
        let read = self.plan_read(start, self.state.end, MAX_COPY_BYTES, true);
        let end = end.min(self.end_offset_for_epoch(epoch).1);
        CopyJob(Plan::Read(Box::new(read), RepairRange { end, ..wanted }))
    }
}

impl CopyJob {
    /// Blocks on the disk. Corruption that was not known yet is an error, since its extent is unknown.
    pub fn run(self) -> Result<RangeCopy, LogError> {
        let (chunk, wanted) = match self.0 {
            Plan::Known(copy) => return Ok(copy),
            Plan::Read(read, wanted) => (read.run()?, wanted),
        };
        let (mut size_bytes, mut end) = (0, wanted.start);
        for (header, _) in batches(&chunk.bytes).flatten() {
            if wanted.holds(&header) {
                (size_bytes, end) = (size_bytes + header.size_bytes, header.end_offset());
                continue;
            }
            // The gap before this batch is a part of the copy.
            end = end.max(header.base_offset.min(wanted.end));
            if end == wanted.start {
                return Ok(RangeCopy::Missing { end: header.end_offset().min(wanted.end) });
            }
            break;
        }
        Ok(RangeCopy::Intact { batches: chunk.bytes.slice(..size_bytes), end })
    }
}
