//! Repairing corruption in a log.
//!
//! A [`RepairJob`] names the offsets that it needs. The caller gets them from another replica's
//! [`CopyJob`], or decides that they are lost, and gives the job a [`RepairPatch`].

mod copy;
mod patch;
mod placeholders;
mod producers;
mod rewrite;
mod segment;

use std::ops::Range;
use std::sync::Arc;

use millrace_ids::Offset;

pub(crate) use copy::MAX_COPY_BYTES;
pub use copy::{CopyJob, RangeCopy, RepairRange};
pub use patch::RepairPatch;
use producers::{Replay, rebuild_snapshot};
use segment::SegmentRepair;

use crate::directory::LogDirectory;
use crate::error::LogError;
use crate::log::Log;
use crate::segment::Segment;

/// One attempt to repair one segment, one producer snapshot or the producer state. Like compaction,
/// it may run beside reads, appends and flushes, but beside nothing else.
#[derive(Debug)]
#[must_use]
pub struct RepairJob {
    directory: Arc<LogDirectory>,
    generation: u64,
    task: RepairTask,
    /// The round continues with [`Log::plan_repair`] from this offset.
    next: Offset,
}

#[derive(Debug)]
enum RepairTask {
    Segment(Box<SegmentRepair>),
    /// Rebuild the producer snapshot of the last of these segments.
    Snapshot(Vec<Segment>),
    Replay(Box<Replay>),
}

impl Log {
    /// Whether [`Log::plan_repair`] may have work. This takes no lock.
    pub fn needs_repair(&self) -> bool {
        self.replay_from.is_some() || self.directory.corruption.is_present()
    }

    /// Returns the offsets that are known to be corrupt, in order.
    pub fn corrupt_ranges(&self) -> Vec<Range<Offset>> {
        let ranges = self
            .state
            .segments
            .iter()
            .flat_map(|segment| self.directory.corruption.ranges(segment.id()));
        ranges.map(|range| range.from.end_offset..range.to.end_offset).collect()
    }

    /// Plans the first repair at or after `from`. A round of repairs starts at offset 0, and
    /// continues at each job's [`RepairJob::next`].
    pub fn plan_repair(&mut self, from: Offset) -> Option<RepairJob> {
        self.release_saved();
        let state = &self.state;
        let corruption = &self.directory.corruption;
        let (corrupt, is_any_corrupt, snapshot) = corruption.with(|known| {
            let index_of = |base_offset| state.segment_at(base_offset);
            let segments = &mut known.segments;
            segments.retain(|id, _| {
                index_of(id.base_offset).is_some_and(|index| state.segments[index].id() == *id)
            });
            let corrupt = segments
                .keys()
                .find(|id| id.base_offset >= from)
                .and_then(|id| index_of(id.base_offset));
            // A snapshot gets one repair attempt each time that it is found corrupt.
            let snapshot = if corrupt.is_none() { known.snapshots.pop_first() } else { None };
            (corrupt, !segments.is_empty(), snapshot.and_then(index_of))
        });
        let (task, next) = if let Some(index) = corrupt {
            (
                RepairTask::Segment(Box::new(SegmentRepair::new(self, index))),
                state.segments[index].base_offset.next(),
            )
        } else if let Some(index) = snapshot.filter(|_| self.replay_from.is_none()) {
            (RepairTask::Snapshot(state.segments[..=index].to_vec()), from)
        } else if let Some(start) = self.replay_from.filter(|_| !is_any_corrupt && from < END) {
            (RepairTask::Replay(Box::new(Replay::new(self, start))), END)
        } else {
            return None;
        };
        Some(RepairJob {
            directory: self.directory.clone(),
            generation: self.directory.generation(),
            task,
            next,
        })
    }

    /// Applies a job that needs no more patches to the log. The job's losses must already have been
    /// reported. Returns the number of ranges that were repaired without a loss.
    pub fn finish_repair(&mut self, job: RepairJob) -> Result<usize, LogError> {
        if job.generation != self.directory.generation() {
            if let RepairTask::Segment(repair) = &job.task
                && let Some(id) = repair.new_segment()
            {
                self.remove_after_checkpoint(id);
            }
            return Err(LogError::Stale);
        }
        let result = match job.task {
            RepairTask::Segment(repair) => repair.finish(self),
            RepairTask::Snapshot(_) => Ok(0),
            RepairTask::Replay(replay) => replay.finish(self).map(|()| 0),
        };
        self.check_invariants();
        result
    }
}

/// A round that continues from this offset has no work left.
const END: Offset = Offset(i64::MAX);

impl RepairJob {
    /// Runs the first step, and blocks on the disk. A new segment file may use up to `free_bytes`.
    pub fn start(&mut self, free_bytes: u64) -> Result<(), LogError> {
        self.directory.check_writable()?;
        let result = match &mut self.task {
            RepairTask::Segment(repair) => repair.start(free_bytes),
            RepairTask::Snapshot(segments) => rebuild_snapshot(&self.directory, segments),
            RepairTask::Replay(replay) => replay.run(&self.directory, self.generation),
        };
        self.unless_stale(result)
    }

    /// Returns the range for which the job needs a [`RepairPatch`]. The job is done once this is
    /// `None`.
    pub fn wanted_range(&self) -> Option<RepairRange> {
        if let RepairTask::Segment(repair) = &self.task { repair.wanted() } else { None }
    }

    /// Runs the next step with this patch, and blocks on the disk.
    pub fn apply(&mut self, patch: RepairPatch) -> Result<(), LogError> {
        let RepairTask::Segment(repair) = &mut self.task else { return Ok(()) };
        let result = repair.apply(patch);
        self.unless_stale(result)
    }

    /// Returns the offsets that readers will skip once the job is finished.
    pub fn losses(&self) -> &[Range<Offset>] {
        if let RepairTask::Segment(repair) = &self.task { repair.losses() } else { &[] }
    }

    pub fn next(&self) -> Offset {
        self.next
    }

    fn unless_stale(&mut self, result: Result<(), LogError>) -> Result<(), LogError> {
        if self.directory.generation() == self.generation {
            return result;
        }
        if let RepairTask::Segment(repair) = &mut self.task {
            repair.discard_rewrite();
        }
        Err(LogError::Stale)
    }
}
