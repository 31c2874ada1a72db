//! Repair of corrupt ranges: which replicas are asked for a copy, and when records are declared
//! lost.
//!
//! Only the leader declares records lost, and only after every assigned replica has responded that
//! it lacks them. The followers then copy the leader's placeholder batches, so each loss is
//! reported once.

use std::task::Poll;

use millrace_ids::{BrokerId, Moment, Offset};
use millrace_log::{LogError, RangeCopy, RepairJob, RepairPatch, RepairRange};

use super::{ExclusiveJob, Replica, Role};
use crate::Effect;

impl<W> Replica<W> {
    /// Returns the next job in a round of repairs. A round starts at offset 0. The caller must
    /// return the job through [`Replica::handle_repaired`]. The result is pending while a
    /// compaction step runs.
    pub fn poll_repair(&mut self, from: Offset) -> Poll<Option<RepairJob>> {
        if self.exclusive_job.is_some() {
            self.interrupt_exclusive_job();
            return Poll::Pending;
        }
        let log = self.role.log_mut().filter(|_| !self.is_closing);
        let job = log.and_then(|log| log.plan_repair(from));
        if job.is_some() {
            self.begin_exclusive_job(ExclusiveJob::Repair);
        }
        Poll::Ready(job)
    }

    /// Returns whether another round is needed. If not, the replica emits [`Effect::Repair`] when
    /// it next needs one.
    pub fn handle_repair_round_ended(&mut self) -> bool {
        self.is_repair_requested =
            !self.is_closing && self.log().is_some_and(|log| log.needs_repair());
        self.is_repair_requested
    }

    /// Returns the brokers that may have a copy of a corrupt range.
    pub fn repair_sources(&self) -> Vec<BrokerId> {
        self.shared
            .view
            .partition
            .brokers()
            .filter(|&broker| broker != self.shared.local_broker)
            .collect()
    }

    /// Decides how to repair a range, given the responses that have arrived from the repair
    /// sources, and what this replica's own salvaged segments hold.
    pub fn decide_patch(
        &mut self,
        wanted: RepairRange,
        responses: &[(BrokerId, RangeCopy)],
    ) -> RepairPatch {
        for (_, response) in responses {
            if let RangeCopy::Intact { batches, end } = response {
                return RepairPatch::Copied { batches: batches.clone(), end: *end };
            }
        }
        let Some(log_start_offset) = self.log().map(|log| log.log_start_offset()) else {
            return RepairPatch::Undecided;
        };
        if wanted.end <= log_start_offset {
            return RepairPatch::Deleted { end: wanted.end };
        }
        let partition = &self.shared.view.partition;
        let response_of = |broker| {
            let (_, response) = responses.iter().find(|(source, _)| *source == broker)?;
            Some(response)
        };
        let is_response_missing =
            self.repair_sources().into_iter().any(|source| response_of(source).is_none());
        let uncompacted = responses.iter().find_map(|(_, response)| match response {
            RangeCopy::Uncompacted { batches, end } => Some((batches, *end)),
            _ => None,
        });
        if let Some((batches, end)) = uncompacted {
            // A copy that could bring deleted keys back is used only if it is the last one.
            if is_response_missing {
                return RepairPatch::Undecided;
            }
            return RepairPatch::Copied { batches: batches.clone(), end };
        }
        if !matches!(self.role, Role::Leader(_)) {
            return match partition.leader.and_then(response_of) {
                Some(&RangeCopy::Deleted { end }) => RepairPatch::Deleted { end },
                _ => RepairPatch::Undecided,
            };
        }

        let mut candidates = partition.isr.iter().chain(&partition.elr);
        let is_uncommitted = wanted.start >= self.shared.high_watermark
            && candidates
                .any(|&broker| matches!(response_of(broker), Some(RangeCopy::Unreplicated { .. })));
        if is_uncommitted {
            // Skipping these records would acknowledge them to their producers. With another
            // leader, the producers retry them instead.
            self.fail(&format_args!("offset {} is corrupt before it is committed", wanted.start));
            return RepairPatch::Undecided;
        }
        if is_response_missing {
            return RepairPatch::Undecided;
        }
        let end =
            responses.iter().map(|(_, response)| response.end()).fold(wanted.end, Offset::min);
        if end <= log_start_offset {
            RepairPatch::Deleted { end }
        } else {
            RepairPatch::Lost { end }
        }
    }

    /// Applies a repair job that needs no more patches, and returns the number of ranges that it
    /// repaired. The coordinator must already have stored the job's losses.
    pub fn handle_repaired(&mut self, outcome: Result<RepairJob, LogError>, now: Moment) -> usize {
        self.exclusive_job = None;
        let finished = match (outcome, self.role.log_mut()) {
            (Ok(job), Some(log)) => log.finish_repair(job),
            (outcome, _) => outcome.map(|_| 0),
        };
        let count = finished.inspect_err(|error| self.handle_log_error(error)).unwrap_or(0);
        if count > 0 {
            tracing::info!(partition = %self.shared.id, count, "repaired a corrupt range");
        }
        self.update_role(now);
        count
    }

    /// Schedules any repair or checkpoint that a step of the scrubber has shown to be necessary.
    pub fn handle_scrubbed(&mut self) {
        self.schedule_disk_job();
    }

    pub(super) fn request_repair(&mut self) {
        if !self.is_repair_requested && self.log().is_some_and(|log| log.needs_repair()) {
            self.is_repair_requested = true;
            self.shared.emit(Effect::Repair);
        }
    }
}
