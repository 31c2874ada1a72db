//! Keeps the partitions that are being restored moving, until their leaders have loaded them.

use millrace_ids::{LeaderEpoch, PartitionId};
use millrace_metadata::ClusterState;
use millrace_metadata::object_storage::{BucketMode, ProblemReason, RestorePoint};

use super::monitor::BucketMonitor;
use super::status::broker_problems;
use crate::broker_reports::BrokerReports;
use crate::broker_requests::check_sender;
use crate::draft::Draft;
use crate::queries::is_live;
use crate::request::{BrokerIdentity, Rejection, Response};

/// Lets each leader serve the partitions that it has loaded. A report for an old epoch is ignored.
pub(crate) fn report_restored(
    draft: &mut Draft,
    sender: BrokerIdentity,
    restored: Vec<(PartitionId, LeaderEpoch)>,
) -> Result<Response, Rejection> {
    check_sender(draft, sender)?;
    for (id, leader_epoch) in restored {
        let is_current = draft.partition(id).is_some_and(|partition| {
            partition.restore_point.is_some()
                && (partition.leader, partition.leader_epoch) == (Some(sender.broker), leader_epoch)
        });
        if is_current {
            draft.edit_partition(id, |edit| {
                edit.set_restore_point(None);
                // An earlier leader has loaded only a part of the records.
                edit.remove_candidates_outside_isr();
            });
        }
    }
    Ok(Response::Done)
}

impl BucketMonitor {
    pub(super) fn advance_restores(&self, reports: &BrokerReports, draft: &mut Draft) {
        if self.restoring.is_empty() {
            return;
        }
        let is_discarding =
            draft.bucket().is_none_or(|bucket| bucket.mode() == BucketMode::Discarding);
        let may_skip_damage = self.damage_confirmation(draft).as_ref() == Some(&self.confirmation)
            && broker_problems(reports, draft)
                .any(|(_, problem)| problem.reason() == ProblemReason::RestoreDamaged);
        let sequence = draft.next_sequence();
        for &id in &self.restoring {
            let Some(partition) = draft.partition(id) else { continue };
            let Some(&point) = partition.restore_point.as_deref() else { continue };
            let candidates = Vec::from_iter(
                partition.brokers().filter(|&broker| partition.is_election_candidate(broker)),
            );
            // The bucket has all that the partition will have, so an empty replica can lead.
            let successor = partition
                .brokers()
                .find(|&broker| is_live(draft, broker) && !candidates.contains(&broker));
            if is_discarding {
                // The election that follows records what the logs lack as lost.
                draft.edit_partition(id, |edit| {
                    edit.set_restore_point(None);
                    candidates.into_iter().for_each(|broker| edit.mark_unclean(broker));
                });
            } else if let (None, Some(successor)) = (partition.leader, successor) {
                draft.edit_partition(id, |edit| {
                    edit.reset_replica(successor, sequence);
                    edit.elect(successor);
                });
            } else if may_skip_damage && !point.may_skip_damage {
                draft.edit_partition(id, |edit| {
                    edit.set_restore_point(Some(RestorePoint { may_skip_damage, ..point }))
                });
            }
        }
    }

    /// Returns the value that lets the current restores go on without their damaged objects. It names
    /// their catalog, so that it confirms nothing for a later restore.
    pub(super) fn damage_confirmation(&self, state: &ClusterState) -> Option<String> {
        let points =
            self.restoring.iter().filter_map(|&id| state.partition(id)?.restore_point.as_ref());
        let catalog =
            points.filter_map(|point| point.catalog).max_by_key(|catalog| catalog.round)?;
        Some(format!("skip-damage-{}-{:016x}", catalog.round, catalog.suffix))
    }
}
