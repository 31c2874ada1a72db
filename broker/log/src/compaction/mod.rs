//! Log compaction, which keeps only the last record of each key.
//!
//! A pass first maps each key in the dirty part of the log to its last offset. It then works
//! through the closed segments from the oldest, a few in each step. A step writes one new segment
//! file. The next checkpoint switches to that file, so a crash leaves either the old segments or
//! the new one. A segment whose live records do not fit in the free space is rewritten in parts,
//! starting from its end.

mod grouping;
mod job;
mod keys;
mod parameters;
mod record_filter;

use job::Replacement;
pub use job::{CompactionJob, CompactionOutcome};
pub use keys::COMPACTION_KEY_BYTES;
use millrace_ids::{Offset, Timestamp};
use millrace_metadata::settings::CompactionSettings;
pub use parameters::{CompactionParameters, SpaceLimits};

use crate::age::is_older_than;
use crate::compaction_debt::Debt;
use crate::error::LogError;
use crate::file_name::{FileName, SegmentId};
use crate::log::Log;
use crate::segment::Segment;

/// When space is low, the active segment is rolled for compaction once it has this size.
const MIN_URGENT_SEGMENT_BYTES: u64 = 64 << 10;

impl Log {
    /// Rolls a new segment if the active segment holds at least `size_bytes`.
    pub fn roll_at_size(&mut self, size_bytes: u64) -> Result<(), LogError> {
        if self.state.segments.last().is_some_and(|last| last.size_bytes() >= size_bytes.max(1)) {
            self.directory.check_writable()?;
            self.roll()?;
        }
        Ok(())
    }

    /// Plans a compaction pass, if one is due. If the active segment is old, or its space is
    /// needed, this also rolls it so that a later pass can compact it. `now` must be the earliest
    /// that the cluster's time can be.
    pub fn plan_compaction(
        &mut self,
        parameters: CompactionParameters,
        now: Timestamp,
    ) -> Result<Option<CompactionJob>, LogError> {
        self.directory.check_writable()?;
        // The keys in a corrupt batch are unknown, so any tombstone after it may still be needed.
        if self.needs_repair() {
            return Ok(None);
        }
        self.release_saved();
        let is_old = |time: Option<_>, age| time.is_some_and(|then| is_older_than(age, then, now));
        if self.state.segments.last().is_some_and(|last| {
            last.size_bytes() > 0 && is_old(last.started_at(), self.config.segment_age)
        }) {
            self.roll()?;
        } else if parameters.space.is_low {
            self.roll_at_size(MIN_URGENT_SEGMENT_BYTES)?;
        }

        let CompactionSettings { min_dirty_ratio, min_lag, max_lag, delete_retention } =
            parameters.settings;
        let history = &self.state.history;
        let checkpoint = self.directory.durable.lock().checkpoint;
        let is_cleanable = |segment: &&Segment| {
            Some(segment.base_offset) < checkpoint.last_segment
                && segment.end_offset() <= self.last_stable_offset(parameters.below)
                && (min_lag.is_zero() || is_old(segment.newest_timestamp(), min_lag))
        };
        let cleanable =
            &self.state.segments[..self.state.segments.iter().take_while(is_cleanable).count()];
        let Some(end) = cleanable.last().map(Segment::end_offset) else { return Ok(None) };
        let dirty = &cleanable
            [cleanable.partition_point(|segment| segment.end_offset() <= history.compacted())..];
        let size = |segments: &[Segment]| segments.iter().map(Segment::size_bytes).sum::<u64>();
        if history.debt.is_some_and(|debt| !debt.is_paid(size(dirty), now)) {
            return Ok(None);
        }
        let tombstones_below =
            parameters.tombstones_below.min(history.expired_below(delete_retention, now)).min(end);
        let has_dirty_work = dirty.first().is_some_and(|oldest| {
            parameters.space.is_low
                || size(dirty) as f64 >= min_dirty_ratio * size(cleanable) as f64
                || is_old(oldest.started_at(), max_lag)
        });
        let has_expired_tombstone =
            history.first_tombstone.is_some_and(|first| first < tombstones_below);
        if !has_dirty_work && !has_expired_tombstone {
            return Ok(None);
        }
        let cleanable_count = cleanable.len();
        let tombstones_below = match self.raise_purged_offset(tombstones_below) {
            Ok(()) => tombstones_below,
            // A full volume still needs the space that the rest of the pass frees.
            Err(error) if has_dirty_work && !error.is_fatal() => Offset(0),
            Err(error) => return Err(error),
        };
        Ok(Some(CompactionJob::new(
            self,
            &self.state.segments[..cleanable_count],
            CompactionParameters { tombstones_below, ..parameters },
        )))
    }

    /// Applies a step's outcome to the log, and returns the next step if there is one. `now` must
    /// be the latest that the cluster's time can be.
    pub fn finish_compaction(
        &mut self,
        step: CompactionOutcome,
        now: Timestamp,
    ) -> Option<CompactionJob> {
        let CompactionOutcome { mut job, replacement } = step;
        if !self.directory.is_unchanged_since(job.generation, job.start) {
            if let Some(replacement) = replacement {
                self.remove_after_checkpoint(replacement.new_segment());
            }
            return None;
        }
        if let Some(replacement) = replacement {
            self.replace_segments(replacement)?;
            self.check_invariants();
            // Reads that were planned on the old files must not report their removal as corruption.
            self.directory.invalidate_jobs();
            job.generation = self.directory.generation();
            // Forget the aborted transactions whose markers are gone. A consumer that was told
            // about one would wait for its marker, and skip that producer's later records.
            let dropped = job.take_dropped_markers();
            self.state.aborted.forget_markers(&dropped);
        }
        let Some((end, first_tombstone)) = job.pass_result() else { return Some(job) };
        self.state.history.record(end, now);
        self.state.history.first_tombstone = first_tombstone;
        self.state.history.debt = Debt::of(job.work, now);
        None
    }

    fn replace_segments(&mut self, replacement: Replacement) -> Option<()> {
        match replacement {
            Replacement::Joined { count, segment } => {
                let first = self.state.segment_at(segment.base_offset)?;
                self.state.history.highest_version = segment.version;
                let replaced = self.state.segments.splice(first..first + count, [segment]);
                for (index, old) in replaced.enumerate() {
                    let snapshot = (index > 0).then_some(FileName::Producers(old.base_offset));
                    let files = [FileName::Segment(old.id()), FileName::Index(old.id())];
                    self.directory.replaced.lock().extend(files.into_iter().chain(snapshot));
                    self.directory.corrupt_indexes.lock().remove(&old.base_offset);
                }
            }
            Replacement::Split { head, tail } => {
                let index = self.state.segment_at(head.base_offset)?;
                self.state.history.highest_version = tail.version;
                self.state.segments.splice(index..=index, [head, tail]);
            }
        }
        Some(())
    }

    /// Lets the next checkpoint remove the files of a segment that a stale job has written. Its
    /// version counts as used, so that no later job writes a file of the same name before then.
    pub(crate) fn remove_after_checkpoint(&mut self, id: SegmentId) {
        let history = &mut self.state.history;
        history.highest_version = history.highest_version.max(id.version);
        self.directory.replaced.lock().extend([FileName::Segment(id), FileName::Index(id)]);
    }

    /// Whether replaced segments still use disk space, because no checkpoint has switched to their
    /// replacements yet.
    pub fn has_uncheckpointed_rewrites(&self) -> bool {
        self.directory.durable.lock().checkpoint.highest_version
            != self.state.history.highest_version
    }

    /// Makes a running step end soon with [`LogError::Stale`]. Reads that are in progress become
    /// stale too.
    pub fn interrupt_compaction(&self) {
        self.directory.invalidate_jobs();
    }

    /// Returns the offset below which no key has two records, even after a power failure.
    pub fn durable_compacted_offset(&self) -> Offset {
        let checkpoint = self.directory.durable.lock().checkpoint;
        checkpoint.compacted_offset.max(checkpoint.first_stored_offset)
    }
}
