//! Repairing what is corrupt in a log.
//!
//! A [`RepairJob`] says which offsets it wants. Its owner gets them from another replica's
//! [`CopyJob`], or decides that they are lost, and gives the job a [`RepairPatch`].

mod copy;
mod placeholders;
mod producers;
mod rewrite;
mod segment;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use millrace_ids::Offset;

pub(crate) use copy::MAX_COPY_BYTES;
pub use copy::{CopyJob, RangeCopy, RepairRange};
use producers::{Replay, rebuild_snapshot};
use segment::SegmentRepair;

use crate::error::LogError;
use crate::folder::Folder;
use crate::log::Log;
use crate::segment::Segment;

/// One attempt to repair one segment, or the producers. Like compaction, it may run beside reads,
/// appends and syncs, and beside nothing else.
#[derive(Debug)]
#[must_use]
pub struct RepairJob {
    folder: Arc<Folder>,
    generation: u64,
    task: Task,
    /// Where [`Log::plan_repair`] goes on after this job.
    next: Offset,
}

#[derive(Debug)]
enum Task {
    Segment(Box<SegmentRepair>),
    /// Of the last of these segments.
    Snapshot(Vec<Segment>),
    Replay(Box<Replay>),
}

/// What becomes of the offsets from the start of a [`RepairRange`] up to `end`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RepairPatch {
    /// Another replica's copy. Compaction may have left it with gaps, or without batches.
    Copied { batches: Bytes, end: Offset },
    /// No replica has a sound copy.
    Lost { end: Offset },
    /// They are below the log start offset, so nobody needs them.
    Deleted { end: Offset },
    /// Nothing is decided yet. A job that wants nothing more gives up its work for this.
    Undecided,
}

impl Log {
    /// Whether [`Log::plan_repair`] may have work. This takes no lock.
    pub fn needs_repair(&self) -> bool {
        self.replay_from.is_some() || self.folder.corruption.is_present()
    }

    /// The offsets that are known to be corrupt, in order.
    pub fn corrupt_ranges(&self) -> Vec<Range<Offset>> {
        let ranges =
            self.state.segments.iter().flat_map(|it| self.folder.corruption.ranges(it.id()));
        ranges.map(|range| range.from.end..range.to.end).collect()
    }

    /// Plans the first repair at or after `from`. A round of repairs starts at offset 0, and goes on
    /// at each job's [`RepairJob::next`].
    pub fn plan_repair(&mut self, from: Offset) -> Option<RepairJob> {
        self.release_saved();
        let (state, corruption) = (&self.state, &self.folder.corruption);
        let (corrupt, is_any_corrupt, snapshot) = corruption.with(|findings| {
            let index_of = |base| state.segment_at(base);
            let segments = &mut findings.segments;
            segments
                .retain(|id, _| index_of(id.base).is_some_and(|at| state.segments[at].id() == *id));
            let corrupt =
                segments.keys().find(|id| id.base >= from).and_then(|id| index_of(id.base));
            // A snapshot gets one attempt each time that it is found corrupt.
            let snapshot = if corrupt.is_none() { findings.snapshots.pop_first() } else { None };
            (corrupt, !segments.is_empty(), snapshot.and_then(index_of))
        });
        let (task, next) = if let Some(at) = corrupt {
            (Task::Segment(Box::new(SegmentRepair::new(self, at))), state.segments[at].base.next())
        } else if let Some(at) = snapshot.filter(|_| self.replay_from.is_none()) {
            (Task::Snapshot(state.segments[..=at].to_vec()), from)
        } else if let Some(start) = self.replay_from.filter(|_| !is_any_corrupt && from < END) {
            (Task::Replay(Box::new(Replay::new(self, start))), END)
        } else {
            return None;
        };
        let (folder, generation) = (self.folder.clone(), self.folder.generation());
        Some(RepairJob { folder, generation, task, next })
    }

    /// Puts the work of a job that wants nothing more in place. Its losses must have been reported.
    /// Returns how many ranges it has repaired without a loss.
    pub fn finish_repair(&mut self, job: RepairJob) -> Result<usize, LogError> {
        if job.generation != self.folder.generation() {
            return Err(LogError::Stale);
        }
        match job.task {
            Task::Segment(repair) => repair.finish(self),
            Task::Snapshot(_) => Ok(0),
            Task::Replay(replay) => replay.finish(self).map(|()| 0),
        }
    }
}

const END: Offset = Offset(i64::MAX);

impl RepairJob {
    /// Takes the first step, blocking on the disk. A new file may take up to `room_bytes`.
    pub fn start(&mut self, room_bytes: u64) -> Result<(), LogError> {
        self.folder.check_writable()?;
        let result = match &mut self.task {
            Task::Segment(repair) => repair.start(room_bytes),
            Task::Snapshot(segments) => rebuild_snapshot(&self.folder, segments),
            Task::Replay(replay) => replay.run(&self.folder, self.generation),
        };
        self.unless_stale(result)
    }

    /// What the job needs a [`RepairPatch`] for. It is done once this is `None`.
    pub fn wanted_range(&self) -> Option<RepairRange> {
        if let Task::Segment(repair) = &self.task { repair.wanted() } else { None }
    }

    /// Takes the next step, blocking on the disk.
    pub fn apply(&mut self, patch: RepairPatch) -> Result<(), LogError> {
        let Task::Segment(repair) = &mut self.task else { return Ok(()) };
        let result = repair.apply(patch);
        self.unless_stale(result)
    }

    /// The offsets that readers will skip once this job is finished.
    pub fn losses(&self) -> &[Range<Offset>] {
        if let Task::Segment(repair) = &self.task { repair.losses() } else { &[] }
    }

    pub fn next(&self) -> Offset {
        self.next
    }

    fn unless_stale(&self, result: Result<(), LogError>) -> Result<(), LogError> {
        if self.folder.generation() == self.generation { result } else { Err(LogError::Stale) }
    }
}
