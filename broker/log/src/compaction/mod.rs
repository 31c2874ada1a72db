//! Keeping only the last record of each key.
//!
//! A pass notes the last offset of each key in what is new to it, and then goes through the closed
//! segments from the oldest, a few at a step. A step writes one new file. The next checkpoint
//! switches to it, so a crash leaves the old segments or the new one. A segment whose records do
//! not fit in the free space is rewritten in parts, from its end.

mod debt;
mod grouping;
mod job;
mod keys;
mod passes;
mod sieve;

use std::time::Duration;

use debt::Debt;
use job::Replacement;
pub use job::{CompactionJob, CompactionOutcome};
pub use keys::COMPACTION_KEY_BYTES;
use millrace_ids::{Offset, Timestamp};
use millrace_metadata::settings::CompactionSettings;
pub(crate) use passes::Passes;

use crate::error::LogError;
use crate::folder::Name;
use crate::log::{Log, is_older_than};
use crate::segment::Segment;

/// What a pass may do.
#[derive(Clone, Copy, Debug)]
pub struct CompactionParameters {
    pub settings: CompactionSettings,
    /// Segments are not joined across more than this, or retention would never find one old enough.
    pub retention_age: Option<Duration>,
    /// Only what ends at or before this, and is in no open transaction, is read or changed.
    pub below: Offset,
    /// Only tombstones below this may go.
    pub tombstones_below: Offset,
    /// With more new keys than this, the pass ends early and the next goes on from there.
    pub max_keys: usize,
    pub space: SpaceLimits,
}

/// What the volume asks of its logs.
#[derive(Clone, Copy, Debug)]
pub struct SpaceLimits {
    /// Space is freed a segment at a time, so none should take a large part of the volume.
    pub max_segment_bytes: u64,
    /// The volume is full or nearly so, and compaction does not wait for its dirty ratio.
    pub is_low: bool,
}

impl SpaceLimits {
    pub const NONE: SpaceLimits = SpaceLimits { max_segment_bytes: u64::MAX, is_low: false };
}

/// When space is low, the last segment is closed for compaction once it holds this much.
const MIN_URGENT_SEGMENT_BYTES: u64 = 64 << 10;

impl Log {
    /// Starts a new segment if the last one holds `size_bytes` or more.
    pub fn roll_at_size(&mut self, size_bytes: u64) -> Result<(), LogError> {
        if self.state.segments.last().is_some_and(|last| last.size_bytes() >= size_bytes.max(1)) {
            self.folder.check_writable()?;
            self.roll()?;
        }
        Ok(())
    }

    /// Plans a pass, if one is due. A last segment that has grown old, or whose space is needed, is
    /// closed for a later pass. `now` is the earliest that the time can be.
    pub fn plan_compaction(
        &mut self,
        terms: CompactionParameters,
        now: Timestamp,
    ) -> Result<Option<CompactionJob>, LogError> {
        self.folder.check_writable()?;
        // What a corrupt batch holds is unknown, so a tombstone that follows it may still be needed.
        if self.needs_repair() {
            return Ok(None);
        }
        self.release_saved();
        let is_old = |time: Option<_>, age| time.is_some_and(|then| is_older_than(age, then, now));
        if self.state.segments.last().is_some_and(|last| {
            last.size_bytes() > 0 && is_old(last.begun_at(), self.config.segment_age)
        }) {
            self.roll()?;
        } else if terms.space.is_low {
            self.roll_at_size(MIN_URGENT_SEGMENT_BYTES)?;
        }

        let CompactionSettings {
            min_dirty_ratio,
            min_lag,
            max_lag,
            delete_retention: tombstone_life,
        } = terms.settings;
        let (passes, checked) = (&self.state.passes, self.folder.durable.lock().checkpoint);
        let is_ripe = |segment: &&Segment| {
            Some(segment.base) < checked.last_segment
                && segment.end() <= self.last_stable_offset(terms.below)
                && (min_lag.is_zero() || is_old(segment.newest(), min_lag))
        };
        let ripe = &self.state.segments[..self.state.segments.iter().take_while(is_ripe).count()];
        let Some(end) = ripe.last().map(Segment::end) else { return Ok(None) };
        let dirty = &ripe[ripe.partition_point(|segment| segment.end() <= passes.compacted())..];
        let size = |segments: &[Segment]| segments.iter().map(Segment::size_bytes).sum::<u64>();
        if passes.debt.is_some_and(|debt| !debt.is_paid(size(dirty), now)) {
            return Ok(None);
        }
        let tombstones_below =
            terms.tombstones_below.min(passes.expired_below(tombstone_life, now)).min(end);
        let is_due = dirty.first().is_some_and(|oldest| {
            terms.space.is_low
                || size(dirty) as f64 >= min_dirty_ratio * size(ripe) as f64
                || is_old(oldest.begun_at(), max_lag)
        }) || passes.first_tombstone.is_some_and(|first| first < tombstones_below);
        Ok(is_due.then(|| {
            CompactionJob::new(self, ripe, CompactionParameters { tombstones_below, ..terms })
        }))
    }

    /// Puts a step's work in place, and returns the next step if there is one. `now` is the latest
    /// that the time can be.
    pub fn finish_compaction(
        &mut self,
        step: CompactionOutcome,
        now: Timestamp,
    ) -> Option<CompactionJob> {
        let CompactionOutcome { mut job, replacement } = step;
        if !self.folder.still_holds(job.generation, job.start) {
            return None;
        }
        if let Some(replacement) = replacement {
            self.replace_segments(replacement)?;
            // Reads that were planned on the old files must not take their loss for damage.
            self.folder.invalidate_jobs();
            job.generation = self.folder.generation();
            // A consumer that is told of one would wait for its marker, and pass over what follows.
            let dropped = job.take_dropped_markers();
            self.state.aborted.forget_markers(&dropped);
        }
        let Some((end, first_tombstone)) = job.conclusion() else { return Some(job) };
        self.state.passes.record(end, now);
        self.state.passes.first_tombstone = first_tombstone;
        self.state.passes.debt = Debt::of(job.work, now);
        None
    }

    fn replace_segments(&mut self, replacement: Replacement) -> Option<()> {
        match replacement {
            Replacement::Joined { count, segment } => {
                let first = self.state.segment_at(segment.base)?;
                self.state.passes.rewrites = segment.version;
                let replaced = self.state.segments.splice(first..first + count, [segment]);
                for (nth, old) in replaced.enumerate() {
                    let snapshot = (nth > 0).then_some(Name::Producers(old.base));
                    let files = [Name::Segment(old.id()), Name::Index(old.id())];
                    self.folder.replaced.lock().extend(files.into_iter().chain(snapshot));
                    self.folder.damaged_indexes.lock().remove(&old.base);
                }
            }
            Replacement::Split { head, tail } => {
                let at = self.state.segment_at(head.base)?;
                self.state.passes.rewrites = tail.version;
                self.state.segments.splice(at..=at, [head, tail]);
            }
        }
        Some(())
    }

    /// Whether the space of what compaction has replaced is still waiting for a checkpoint.
    pub fn has_unsaved_rewrites(&self) -> bool {
        self.folder.durable.lock().checkpoint.rewrites != self.state.passes.rewrites
    }

    /// Makes a step that is running end soon, as [`LogError::Stale`], and reads under way with it.
    pub fn interrupt_compaction(&self) {
        self.folder.invalidate_jobs();
    }

    /// Below this no key has two records, even after a power cut.
    pub fn durable_compacted_offset(&self) -> Offset {
        let checkpoint = self.folder.durable.lock().checkpoint;
        checkpoint.compacted.max(checkpoint.start)
    }
}
