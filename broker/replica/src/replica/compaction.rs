//! Compaction, which each replica does independently. The caller runs the steps at its own pace.

use millrace_ids::{Moment, Offset, Timestamp};
use millrace_log::{CompactionJob, CompactionOutcome, CompactionParameters, LogError, SpaceLimits};
use millrace_metadata::ClusterTime;

use super::{ExclusiveJob, Replica};
use crate::Effect;

impl<W> Replica<W> {
    /// Passes the cluster's time to [`millrace_log::Log::handle_cluster_time`]. Call this before
    /// each round of retention.
    pub fn handle_cluster_time(&mut self, time: ClusterTime) {
        if let Some(log) = self.role.log_mut() {
            log.handle_cluster_time(time);
        }
    }

    /// Rolls the active segment if it is too large for the volume, whatever the topic's cleanup
    /// policy is.
    pub fn handle_space_limits(&mut self, space: SpaceLimits) {
        let Some(log) = self.role.log_mut().filter(|_| !self.is_closing) else { return };
        if let Err(error) = log.roll_at_size(space.max_segment_bytes) {
            self.handle_log_error(&error);
        }
        self.schedule_disk_job();
    }

    /// Calls [`Replica::poll_compaction_with_limits`] without a limit on memory or disk space.
    pub fn poll_compaction(&mut self, earliest: Timestamp) -> Option<CompactionJob> {
        self.poll_compaction_with_limits(usize::MAX, SpaceLimits::NONE, earliest)
    }

    /// Returns the first step of a compaction pass, if one is due. The caller must pass the step's
    /// outcome to [`Replica::handle_compacted`].
    pub fn poll_compaction_with_limits(
        &mut self,
        max_keys: usize,
        space: SpaceLimits,
        earliest: Timestamp,
    ) -> Option<CompactionJob> {
        if self.exclusive_job.is_some() || self.is_closing {
            return None;
        }
        let settings = self.shared.view.settings;
        let limit = self.compaction_limit.as_ref().filter(|(_, guard)| guard.strong_count() > 0);
        let high_watermark = self.shared.high_watermark;
        let below = limit.map_or(high_watermark, |(offset, _)| high_watermark.min(*offset));
        // A tombstone is still needed for the evicted records, which no pass has seen.
        let has_remote_history = self.log()?.has_remote_history();
        let parameters = CompactionParameters {
            settings: settings.compaction?,
            retention_age: settings.retention_age,
            below,
            tombstones_below: if has_remote_history {
                Offset(0)
            } else {
                self.shared.min_compacted_offset
            },
            max_keys,
            space,
        };
        let job = match self.role.log_mut()?.plan_compaction(parameters, earliest) {
            Ok(job) => job,
            Err(error) => {
                self.handle_log_error(&error);
                None
            }
        };
        if job.is_some() {
            self.begin_exclusive_job(ExclusiveJob::Compaction);
            self.compaction_horizon = self.compaction_horizon.max(below);
        }
        self.schedule_disk_job();
        job
    }

    /// Applies the outcome of a compaction step, and returns the next step if there is one.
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
        if next.is_none() {
            self.exclusive_job = None;
        }
        self.shared.emit(Effect::Compacted);
        self.update_role(now);
        next
    }

    /// Makes the running compaction step or repair end soon, if there is one.
    pub(super) fn interrupt_exclusive_job(&self) {
        if self.exclusive_job.is_some()
            && let Some(log) = self.log()
        {
            log.interrupt_compaction();
        }
    }
}
