//! The replica's disk work, and what it does when that fails.

use std::fmt::Display;

use millrace_ids::{Moment, Offset, Timestamp};
use millrace_log::{FlushDepth, Log, LogError};
use millrace_metadata::DiskCondition;
use millrace_metadata::settings::TopicSettings;

use super::{Replica, Role};
use crate::disk::{Done, Job, RETRY_PAUSE};
use crate::{DiskJob, DiskOutcome, Effect};

impl<W> Replica<W> {
    pub fn handle_disk(&mut self, DiskOutcome(outcome): DiskOutcome, now: Moment) {
        self.disk_busy = false;
        match outcome {
            Ok(Done::Synced(synced)) => {
                if let Some(log) = self.role.log_mut() {
                    log.finish_flush(synced);
                }
            }
            Ok(Done::Retained) => {}
            Ok(Done::SalvageRemoved { is_any_left }) => {
                if let Some(log) = self.role.log_mut() {
                    log.finish_salvage_removal(is_any_left);
                }
            }
            Ok(Done::CutInterrupted(error)) => {
                tracing::warn!(partition = %self.shared.id, %error, "opening the log again");
                self.shared.emit(Effect::Reopen);
            }
            Ok(Done::Postponed(error)) => self.pause_disk(&error, now),
            Ok(Done::Cut(log, obstacle)) => {
                if let Some(error) = obstacle {
                    self.pause_disk(&error, now);
                }
                return self.handle_rebuilt(Ok(*log), now);
            }
            // A failed sync is never retried: the kernel may have dropped the dirty pages.
            Err(error) => self.fail(&error),
        }
        self.reconsider(now);
    }

    /// Applies the topic's retention to what is committed.
    pub fn handle_retention_due(&mut self, wall: Timestamp) {
        (self.retention_due, self.salvage_removal_due) = (Some(wall), true);
        self.plan_disk();
    }

    /// Makes one sooner than the log itself would ask for it.
    pub fn handle_checkpoint_due(&mut self) {
        self.checkpoint_due = true;
        self.plan_disk();
    }

    /// An error from the log, or from a read that was planned on it.
    pub fn handle_log_error(&mut self, error: &LogError) {
        if error.is_fatal() {
            self.fail(error);
        } else if matches!(error, LogError::CorruptRange { .. }) {
            self.request_repair();
        } else if !matches!(error, LogError::Stale) {
            tracing::warn!(partition = %self.shared.id, %error, "a log operation failed");
        }
    }

    pub fn handle_failure_stored(&mut self, now: Moment) {
        if let Role::Failed { stored } = &mut self.role {
            *stored = true;
            self.reconsider(now);
        }
    }

    /// The log that was away is back. After an error that is not fatal it stays away, and the caller
    /// tries again.
    pub fn handle_rebuilt(&mut self, log: Result<Log, LogError>, now: Moment) {
        match log {
            Ok(mut log) if matches!(self.role, Role::Lent) => {
                log.set_config(self.shared.view.log_config());
                self.shared.high_watermark = self.shared.high_watermark.min(log.end_offset());
                self.shared.compacted_everywhere = Offset(0);
                self.role = Role::Idle(log);
                self.reconsider(now);
            }
            Ok(_) => self.reconsider(now),
            Err(error) => self.handle_log_error(&error),
        }
    }

    fn pause_disk(&mut self, error: &LogError, now: Moment) {
        self.handle_log_error(error);
        self.disk_resumes = Some(now + RETRY_PAUSE);
        self.shared.wake_by(now + RETRY_PAUSE);
    }

    pub(super) fn fail(&mut self, error: &dyn Display) {
        if matches!(self.role, Role::Failed { .. } | Role::Closed) {
            return;
        }
        tracing::error!(partition = %self.shared.id, %error, "the replica stops until it is repaired");
        self.take_log();
        self.role = Role::Failed { stored: false };
        self.shared.emit(Effect::ReportFailure);
    }

    /// Starts the most urgent disk work. Appends that come during a sync share the next one.
    pub(super) fn plan_disk(&mut self) {
        self.request_repair();
        if self.disk_busy || self.is_closing || self.disk_resumes.is_some() {
            return;
        }
        if self.is_compacting && matches!(&self.role, Role::Follower(it) if it.due_cut().is_some())
        {
            if !self.is_repairing {
                self.interrupt_compaction();
            }
            return;
        }
        if let Role::Follower(follower) = &self.role
            && let Some(cut) = follower.due_cut()
            && let Some(log) = self.take_log()
        {
            tracing::info!(partition = %self.shared.id, ?cut, end = %log.end_offset(), "cutting the log to agree with the leader's");
            return self.start_disk(Job::Cut(Box::new(log), cut));
        }
        let Some(log) = self.role.log_mut() else { return };
        // Before syncs, of which a busy replica always has another.
        if let Some(wall) = self.retention_due.take_if(|_| !self.is_compacting) {
            let TopicSettings { retention_age, retention_bytes, .. } = self.shared.view.settings;
            // Below the minimum ISR the high watermark stands still, and a full volume cannot wait.
            let is_stuck = self.shared.disk_condition == DiskCondition::Full
                && self.shared.check_enough_in_sync().is_err();
            let below = if is_stuck { log.end_offset() } else { self.shared.high_watermark };
            if let Some(job) = log.plan_retention(retention_age, retention_bytes, below, wall) {
                return self.start_disk(Job::Retention(job));
            }
        }
        // The failed log's segments go as the records that replace them become safe.
        if std::mem::take(&mut self.salvage_removal_due) && log.has_salvage() && !log.needs_repair()
        {
            if self.shared.view.partition.isr.contains(&self.shared.me) {
                self.rejoined_at.get_or_insert(log.end_offset());
                self.checkpoint_due = true;
            }
            let is_replaced = self
                .rejoined_at
                .is_some_and(|end| log.flushed_offset() >= end.min(log.end_offset()));
            let below = log.flushed_offset().min(self.shared.high_watermark);
            let job = log.plan_salvage_removal(Some(below).filter(|_| !is_replaced));
            return self.start_disk(Job::SalvageRemoval(job));
        }
        let depth = if std::mem::take(&mut self.checkpoint_due) || log.wants_checkpoint() {
            FlushDepth::Checkpoint
        } else if self.shared.wants_sync(log) {
            FlushDepth::Records
        } else {
            return;
        };
        if let Some(job) = log.plan_flush(depth) {
            self.start_disk(Job::Sync(job));
        }
    }

    fn start_disk(&mut self, job: Job) {
        self.disk_busy = true;
        self.shared.emit(Effect::Disk(DiskJob(Box::new(job))));
    }
}
