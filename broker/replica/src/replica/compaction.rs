//! Compaction, which each replica does for itself. The caller runs the steps, at its own pace.

use millrace_cluster::{ClusterTime, Moment, Timestamp};
use millrace_log::{Compacted, CompactionJob, CompactionTerms, LogError};

use super::Replica;
use crate::Effect;

/// The table of keys then takes 60 MiB.
const MAX_KEYS_A_PASS: usize = 2 << 20;

impl<W> Replica<W> {
    /// Due before each round of retention: see [`millrace_log::Log::handle_cluster_time`].
    pub fn handle_cluster_time(&mut self, time: ClusterTime) {
        if let Some(log) = self.role.log_mut() {
            log.handle_cluster_time(time);
        }
    }

    /// The first step of a pass, if one is due. Its outcome must come back through
    /// [`Replica::handle_compacted`].
    pub fn poll_compaction(&mut self, earliest: Timestamp) -> Option<CompactionJob> {
        let settings = self.shared.view.settings;
        let terms = CompactionTerms {
            settings: settings.compaction.filter(|_| !self.is_compacting && !self.is_closing)?,
            retention_age: settings.retention_age,
            below: self.shared.high_watermark,
            tombstones_below: self.shared.compacted_everywhere,
            max_keys: MAX_KEYS_A_PASS,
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
        outcome: Result<Compacted, LogError>,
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
