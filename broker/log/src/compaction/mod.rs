//! Keeping only the last record of each key.
//!
//! A pass notes the last offset of each key in what is new to it, and then goes through the closed
//! segments from the oldest, a few at a step. A step writes one new file and touches no other. The
//! next checkpoint switches to it, so a crash leaves the old segments or the new one.

mod job;
mod keys;
mod passes;
mod sieve;

use std::time::Duration;

use millrace_cluster::settings::Compaction;
use millrace_cluster::{Offset, Timestamp};

pub use job::{Compacted, CompactionJob};
pub(crate) use passes::Passes;

use crate::error::LogError;
use crate::folder::Name;
use crate::log::{Log, is_older_than};
use crate::segment::Segment;

/// What a pass may do.
#[derive(Clone, Copy, Debug)]
pub struct CompactionTerms {
    pub settings: Compaction,
    /// Segments are not joined across more than this, or retention would never find one old enough.
    pub retention_age: Option<Duration>,
    /// Only what ends at or before this, and is in no open transaction, is read or changed.
    pub below: Offset,
    /// Only tombstones below this may go.
    pub tombstones_below: Offset,
    /// With more new keys than this, the pass ends early and the next goes on from there.
    pub max_keys: usize,
}

impl Log {
    /// Plans a pass, if one is due. A last segment that has grown old is closed, for a later pass.
    pub fn plan_compaction(
        &mut self,
        terms: CompactionTerms,
        now: Timestamp,
    ) -> Result<Option<CompactionJob>, LogError> {
        self.folder.check_writable()?;
        self.release_saved();
        let is_old = |time: Option<_>, age| time.is_some_and(|then| is_older_than(age, then, now));
        if self.state.segments.last().is_some_and(|last| {
            last.size_bytes() > 0 && is_old(last.begun_at(), self.config.segment_age)
        }) {
            self.roll()?;
        }

        let Compaction { min_dirty_ratio, min_lag, max_lag, tombstone_life } = terms.settings;
        let (passes, checked) = (&self.state.passes, self.folder.durable.lock().checkpoint);
        let is_ripe = |segment: &&Segment| {
            Some(segment.base) < checked.last_segment
                && segment.end() <= self.stable_offset(terms.below)
                && (min_lag.is_zero() || is_old(segment.newest(), min_lag))
        };
        let ripe = &self.state.segments[..self.state.segments.iter().take_while(is_ripe).count()];
        let Some(end) = ripe.last().map(Segment::end) else { return Ok(None) };
        let dirty = &ripe[ripe.partition_point(|segment| segment.end() <= passes.compacted())..];
        let size =
            |segments: &[Segment]| segments.iter().map(Segment::size_bytes).sum::<u64>() as f64;
        let tombstones_below =
            terms.tombstones_below.min(passes.expired_below(tombstone_life, now)).min(end);
        let is_due = dirty.first().is_some_and(|oldest| {
            size(dirty) >= min_dirty_ratio * size(ripe) || is_old(oldest.begun_at(), max_lag)
        }) || passes.first_tombstone.is_some_and(|first| first < tombstones_below);
        Ok(is_due
            .then(|| CompactionJob::new(self, ripe, CompactionTerms { tombstones_below, ..terms })))
    }

    /// Puts a step's work in place, and returns the next step if there is one.
    pub fn finish_compaction(&mut self, step: Compacted, now: Timestamp) -> Option<CompactionJob> {
        let Compacted { mut job, replacement } = step;
        if !self.folder.still_holds(job.generation, job.start) {
            return None;
        }
        if let Some((count, segment)) = replacement {
            let first = self.state.segment_at(segment.base)?;
            // Reads that were planned on the old files must not take their loss for damage.
            self.folder.invalidate_jobs();
            job.generation = self.folder.generation();
            self.state.passes.rewrites = segment.version;
            // A consumer that is told of one would wait for its marker, and pass over what follows.
            let dropped = job.take_dropped_markers();
            self.state.aborted.retain(|aborted| !dropped.contains(&aborted.marker));
            for (nth, old) in
                self.state.segments.splice(first..first + count, [segment]).enumerate()
            {
                let snapshot = (nth > 0).then_some(Name::Producers(old.base));
                let files = [Name::Segment(old.id()), Name::Index(old.id())];
                self.folder.replaced.lock().extend(files.into_iter().chain(snapshot));
                self.folder.damaged_indexes.lock().remove(&old.base);
            }
        }
        let Some((end, first_tombstone)) = job.conclusion() else { return Some(job) };
        self.state.passes.record(end, now);
        self.state.passes.first_tombstone = first_tombstone;
        None
    }

    /// Makes a step that is running end soon, as [`LogError::Stale`], and reads under way with it.
    pub fn interrupt_compaction(&self) {
        self.folder.invalidate_jobs();
    }

    /// Below this no key has two records, even after a power cut.
    pub fn durably_compacted(&self) -> Offset {
        let checkpoint = self.folder.durable.lock().checkpoint;
        checkpoint.compacted.max(checkpoint.start)
    }
}
