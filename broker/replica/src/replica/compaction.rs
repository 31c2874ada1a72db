//! Compaction, which each replica does for itself. The caller runs the steps, at its own pace.

use millrace_ids::{Moment, Timestamp};
use millrace_log::{CompactionJob, CompactionOutcome, CompactionParameters, LogError, SpaceLimits};
use millrace_metadata::ClusterTime;

use super::Replica;
use crate::Effect;

impl<W> Replica<W> {
    /// Due before each round of retention: see [`millrace_log::Log::handle_cluster_time`].
    pub fn handle_cluster_time(&mut self, time: ClusterTime) {
        if let Some(log) = self.role.log_mut() {
            log.handle_cluster_time(time);
        }
    }

    /// Closes the last segment if it has outgrown the volume, whatever the topic's cleanup policy.
    pub fn handle_space_limits(&mut self, space: SpaceLimits) {
        let Some(log) = self.role.log_mut().filter(|_| !self.is_closing) else { return };
        if let Err(error) = log.roll_at_size(space.max_segment_bytes) {
            self.handle_log_error(&error);
        }
        self.plan_disk();
    }

    /// [`Replica::poll_compaction_with_limits`] for a disk and a memory that have no limits of their own.
    pub fn poll_compaction(&mut self, earliest: Timestamp) -> Option<CompactionJob> {
        self.poll_compaction_with_limits(usize::MAX, SpaceLimits::NONE, earliest)
    }

    /// The first step of a pass, if one is due. Its outcome must come back through
    /// [`Replica::handle_compacted`].
    pub fn poll_compaction_with_limits(
        &mut self,
        max_keys: usize,
        space: SpaceLimits,
        earliest: Timestamp,
    ) -> Option<CompactionJob> {
        let settings = self.shared.view.settings;
        let terms = CompactionParameters {
            settings: settings.compaction.filter(|_| !self.is_compacting && !self.is_closing)?,
            retention_age: settings.retention_age,
            below: self.shared.high_watermark,
            tombstones_below: self.shared.compacted_everywhere,
            max_keys,
            space,
        };
        let planned = self.role.log_mut()?.plan_compaction(terms, earliest);
        let job = planned.inspect_err(|error| self.handle_log_error(error)).ok().flatten();
        self.is_compacting = job.is_some();
        self.plan_disk();
        job
    }

    /// Returns the next step, if there is one.
    pub fn handle_compacted(
        &mut self,
        outcome: Result<CompactionOutcome, LogError>,
        now: Moment,
        latest: Timestamp,
    ) -> Option<CompactionJob> {
        let next = match outcome {
            Ok(step) => self.role.log_mut().and_then(|log| log.finish_compaction(step, latest)),
            Err(error) => {
                self.handle_log_error(&error);
                None
            }
        };
        let next = next.filter(|_| self.shared.view.settings.compaction.is_some());
        self.is_compacting = next.is_some();
        self.shared.emit(Effect::Compacted);
        self.reconsider(now);
        next
    }

    pub(super) fn interrupt_compaction(&self) {
        if let Some(log) = self.log().filter(|_| self.is_compacting) {
            log.interrupt_compaction();
        }
    }
}
