//! Repairing corrupt ranges: who is asked for a copy, and when records are given up.
//!
//! Only the leader gives records up, and only when every assigned replica has answered that it lacks
//! them. The followers then copy the batches that stand in for them, so a loss is reported once.

use std::task::Poll;

use millrace_ids::{BrokerId, Moment, Offset};
use millrace_log::{LogError, RangeCopy, RepairJob, RepairPatch, RepairRange};

use super::{Replica, Role};
use crate::Effect;

impl<W> Replica<W> {
    /// The next job of a round of repairs, which starts at offset 0. It must come back through
    /// [`Replica::handle_repaired`]. This is pending while compaction has the log.
    pub fn poll_repair(&mut self, from: Offset) -> Poll<Option<RepairJob>> {
        if self.is_compacting {
            self.interrupt_compaction();
            return Poll::Pending;
        }
        let log = self.role.log_mut().filter(|_| !self.is_closing);
        let job = log.and_then(|log| log.plan_repair(from));
        (self.is_compacting, self.is_repairing) = (job.is_some(), job.is_some());
        Poll::Ready(job)
    }

    /// Returns whether another round is due. If not, [`Effect::Repair`] will ask for the next.
    pub fn handle_repair_round_ended(&mut self) -> bool {
        self.is_repair_requested =
            !self.is_closing && self.log().is_some_and(|log| log.needs_repair());
        self.is_repair_requested
    }

    /// The brokers that may have a copy of a corrupt range.
    pub fn repair_sources(&self) -> Vec<BrokerId> {
        self.shared.view.partition.brokers().filter(|&broker| broker != self.shared.me).collect()
    }

    /// Decides what becomes of a range, given the answers of those sources that have answered.
    pub fn decide_patch(
        &mut self,
        wanted: RepairRange,
        answers: &[(BrokerId, RangeCopy)],
    ) -> RepairPatch {
        for (_, answer) in answers {
            if let RangeCopy::Intact { batches, end } = answer {
                return RepairPatch::Copied { batches: batches.clone(), end: *end };
            }
        }
        let Some(floor) = self.log().map(|log| log.log_start_offset()) else {
            return RepairPatch::Undecided;
        };
        if wanted.end <= floor {
            return RepairPatch::Deleted { end: wanted.end };
        }
        let partition = &self.shared.view.partition;
        let answer_of = |broker| answers.iter().find(|(from, _)| *from == broker).map(|it| &it.1);
        if !matches!(self.role, Role::Leader(_)) {
            return match partition.leader.and_then(answer_of) {
                Some(&RangeCopy::Deleted { end }) => RepairPatch::Deleted { end },
                _ => RepairPatch::Undecided,
            };
        }

        let mut successors = partition.isr.iter().chain(&partition.elr);
        let is_uncommitted = wanted.start >= self.shared.high_watermark
            && successors.any(|&it| matches!(answer_of(it), Some(RangeCopy::Unreplicated { .. })));
        if is_uncommitted {
            // Skipping these would acknowledge them. Another leader has their producers retry.
            self.fail(&format_args!("offset {} is corrupt before it is committed", wanted.start));
            return RepairPatch::Undecided;
        }
        let ends =
            self.repair_sources().into_iter().map(|source| answer_of(source).map(RangeCopy::end));
        match ends.into_iter().try_fold(wanted.end, |least, end| Some(least.min(end?))) {
            Some(end) if end <= floor => RepairPatch::Deleted { end },
            Some(end) => RepairPatch::Lost { end },
            None => RepairPatch::Undecided,
        }
    }

    /// Takes a job that wants nothing more, and whose losses the coordinator has stored. Returns how
    /// many ranges it has repaired.
    pub fn handle_repaired(&mut self, outcome: Result<RepairJob, LogError>, now: Moment) -> usize {
        (self.is_compacting, self.is_repairing) = (false, false);
        let finished = match (outcome, self.role.log_mut()) {
            (Ok(job), Some(log)) => log.finish_repair(job),
            (outcome, _) => outcome.map(|_| 0),
        };
        let count = finished.inspect_err(|error| self.handle_log_error(error)).unwrap_or(0);
        if count > 0 {
            tracing::info!(partition = %self.shared.id, count, "repaired a corrupt range");
        }
        self.reconsider(now);
        count
    }

    /// A step of the scrubber has ended, and may have found work for the replica.
    pub fn handle_scrubbed(&mut self) {
        self.plan_disk();
    }

    pub(super) fn request_repair(&mut self) {
        if !self.is_repair_requested && self.log().is_some_and(|log| log.needs_repair()) {
            self.is_repair_requested = true;
            self.shared.emit(Effect::Repair);
        }
    }
}
