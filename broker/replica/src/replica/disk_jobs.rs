//! Scheduling of the replica's disk jobs, and handling of their failures.

use std::fmt::Display;

use millrace_ids::{Moment, Offset, Timestamp};
use millrace_log::{FlushDepth, Log, LogError};
use millrace_metadata::DiskCondition;
use millrace_metadata::settings::TopicSettings;

use super::{ExclusiveJob, Replica, Role};
use crate::disk_job::{Job, JobResult, RETRY_BACKOFF, Truncation};
use crate::{DiskJob, DiskOutcome, Effect};

impl<W> Replica<W> {
    /// Applies the outcome of the job from the last [`Effect::Disk`].
    pub fn handle_disk(&mut self, DiskOutcome(outcome): DiskOutcome, now: Moment) {
        self.is_disk_job_running = false;
        match outcome {
            Ok(JobResult::Flushed(flushed)) => {
                if let Some(log) = self.role.log_mut() {
                    log.finish_flush(flushed);
                }
            }
            Ok(JobResult::RetentionApplied) => {}
            Ok(JobResult::SalvageRemoved { is_any_left }) => {
                if let Some(log) = self.role.log_mut() {
                    log.finish_salvage_removal(is_any_left);
                }
            }
            Ok(JobResult::TruncationInterrupted(error)) => {
                tracing::warn!(partition = %self.shared.id, %error, "reopening the log to complete an interrupted truncation");
                self.shared.emit(Effect::Reopen);
            }
            Ok(JobResult::Postponed(error)) => self.pause_disk_jobs(&error, now),
            Ok(JobResult::Truncated(log, error)) => {
                if let Some(error) = error {
                    self.pause_disk_jobs(&error, now);
                }
                return self.handle_log_opened(Ok(*log), now);
            }
            // A failed fsync is never retried, because the kernel may have dropped the dirty pages.
            Err(error) => self.fail(&error),
        }
        self.update_role(now);
    }

    /// Schedules a round of retention, which applies the topic's retention settings to the
    /// committed records.
    pub fn handle_retention_due(&mut self, wall_time: Timestamp) {
        self.retention_due = Some(wall_time);
        self.is_salvage_removal_due = true;
        self.schedule_disk_job();
    }

    /// Schedules a checkpoint, even if the log does not ask for one yet.
    pub fn handle_checkpoint_due(&mut self) {
        self.is_checkpoint_due = true;
        self.schedule_disk_job();
    }

    /// Handles an error from the log, or from a read that was planned on the log.
    pub fn handle_log_error(&mut self, error: &LogError) {
        if error.is_fatal() {
            self.fail(error);
        } else if matches!(error, LogError::CorruptRange { .. }) {
            self.request_repair();
        } else if !matches!(error, LogError::Stale) {
            tracing::warn!(partition = %self.shared.id, %error, "a log operation failed");
        }
    }

    /// Records that the coordinator has stored this replica's failure, which allows a rebuild.
    pub fn handle_failure_stored(&mut self, now: Moment) {
        if let Role::Failed { is_stored } = &mut self.role {
            *is_stored = true;
            self.update_role(now);
        }
    }

    /// Attaches a log that the caller has opened or rebuilt. After a non-fatal error the log stays
    /// detached, and the caller must try again.
    pub fn handle_log_opened(&mut self, log: Result<Log, LogError>, now: Moment) {
        match log {
            Ok(mut log) if matches!(self.role, Role::LogDetached) => {
                log.set_config(self.shared.view.log_config());
                self.shared.high_watermark = self.shared.high_watermark.min(log.end_offset());
                self.shared.min_compacted_offset = Offset(0);
                self.role = Role::Idle(log);
                self.update_role(now);
            }
            Ok(_) => self.update_role(now),
            Err(error) => self.handle_log_error(&error),
        }
    }

    fn pause_disk_jobs(&mut self, error: &LogError, now: Moment) {
        self.handle_log_error(error);
        self.disk_jobs_resume_at = Some(now + RETRY_BACKOFF);
        self.shared.wake_by(now + RETRY_BACKOFF);
    }

    /// Stops using the log, and reports the failure to the coordinator.
    pub(super) fn fail(&mut self, error: &dyn Display) {
        if matches!(self.role, Role::Failed { .. } | Role::Closed) {
            return;
        }
        tracing::error!(partition = %self.shared.id, %error, "the replica stops until it is repaired");
        self.take_log();
        self.role = Role::Failed { is_stored: false };
        self.shared.emit(Effect::ReportFailure);
    }

    /// Starts the most urgent disk job, unless one is running. All appends that arrive during a
    /// flush share the next flush.
    pub(super) fn schedule_disk_job(&mut self) {
        self.check_invariants();
        self.request_repair();
        if self.is_disk_job_running || self.is_closing || self.disk_jobs_resume_at.is_some() {
            return;
        }
        if let Role::Follower(follower) = &self.role
            && let Some(truncation) = follower.pending_truncation()
        {
            match self.exclusive_job {
                Some(ExclusiveJob::Compaction) => self.interrupt_exclusive_job(),
                Some(ExclusiveJob::Repair) => {}
                None => self.start_truncation(truncation),
            }
            return;
        }
        // Flushes come last, because a busy replica always has another flush to do.
        let job = self
            .plan_retention()
            .or_else(|| self.plan_salvage_removal())
            .or_else(|| self.plan_flush());
        if let Some(job) = job {
            self.start_disk_job(job);
        }
    }

    pub(super) fn start_truncation(&mut self, truncation: Truncation) {
        let Some(log) = self.take_log() else { return };
        tracing::info!(
            partition = %self.shared.id,
            ?truncation,
            end_offset = %log.end_offset(),
            "truncating the log, which the partition's records do not continue"
        );
        self.rejoined_isr_offset = None;
        self.start_disk_job(Job::Truncate(Box::new(log), truncation));
    }

    fn plan_retention(&mut self) -> Option<Job> {
        if self.exclusive_job.is_some() {
            return None;
        }
        self.log()?;
        let wall_time = self.retention_due.take()?;
        self.evict(wall_time);
        let log = self.role.log_mut()?;
        let TopicSettings { retention_age, retention_bytes, .. } = self.shared.view.settings;
        // The high watermark does not advance while the ISR is below its minimum size. A full
        // volume cannot wait for that, so its retention may also remove uncommitted records.
        let is_stuck = self.shared.disk_condition == DiskCondition::Full
            && self.shared.check_min_isr().is_err();
        let below = if is_stuck { log.end_offset() } else { self.shared.high_watermark };
        log.plan_retention(retention_age, retention_bytes, below, wall_time).map(Job::Retention)
    }

    /// Plans to remove those segments of a failed log whose records the new log holds durably.
    fn plan_salvage_removal(&mut self) -> Option<Job> {
        let log = self.role.log_mut()?;
        let is_due = std::mem::take(&mut self.is_salvage_removal_due);
        if !is_due || !log.has_salvage() || log.needs_repair() {
            return None;
        }
        if self.shared.view.partition.isr.contains(&self.shared.local_broker) {
            self.rejoined_isr_offset.get_or_insert(log.end_offset());
            self.is_checkpoint_due = true;
        }
        let flushed_offset = log.flushed_offset();
        let is_fully_replaced = self
            .rejoined_isr_offset
            .is_some_and(|offset| flushed_offset >= offset.min(log.end_offset()));
        let below = if is_fully_replaced {
            None
        } else {
            Some(flushed_offset.min(self.shared.high_watermark))
        };
        Some(Job::SalvageRemoval(log.plan_salvage_removal(below)))
    }

    fn plan_flush(&mut self) -> Option<Job> {
        let log = self.role.log_mut()?;
        let depth = if std::mem::take(&mut self.is_checkpoint_due) || log.wants_checkpoint() {
            FlushDepth::Checkpoint
        } else if self.shared.wants_flush(log) {
            FlushDepth::Records
        } else {
            return None;
        };
        log.plan_flush(depth).map(Job::Flush)
    }

    fn start_disk_job(&mut self, job: Job) {
        assert!(!self.is_disk_job_running, "a disk job starts while another one runs");
        self.is_disk_job_running = true;
        self.shared.emit(Effect::Disk(DiskJob(Box::new(job))));
    }
}
