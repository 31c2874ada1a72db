//! Applies an administrator's overrides: lost volumes, and accepted losses of data.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::{BrokerId, LeaderEpoch, Moment, PartitionId, VolumeId};
use millrace_metadata::{BrokerStatus, ClusterState, Partition};

use super::ActiveCoordinator;
use crate::description::DataLoss;
use crate::lost_volumes::declare_lost;
use crate::queries::partitions;
use crate::request::{AdminOverride, Rejection, Response};

/// Lost volumes are kept for ever, in the store and in every metadata image.
const MAX_LOST_VOLUMES: usize = 10_000;

impl ActiveCoordinator {
    pub(super) fn apply_override(
        &mut self,
        now: Moment,
        AdminOverride { lost_volumes, accepted_losses }: AdminOverride,
    ) -> Result<Response, Rejection> {
        let validation = self.check_lost_volumes(&lost_volumes);
        if let Some(recovery) = &mut self.recovery {
            // Accepted losses are ignored, because the epochs that they name are about to increase.
            validation?;
            recovery.declare_lost(lost_volumes);
            return Ok(Response::Done);
        }
        // A rejected request also withdraws the losses that were accepted before.
        let mut accepted = BTreeMap::new();
        if validation.is_ok() {
            self.declare_volumes_lost(&lost_volumes);
            accepted
                .extend(accepted_losses.iter().filter_map(|loss| resolve_loss(&self.draft, loss)));
        }
        self.log_elections.accept_losses(now, self.store.stored(), accepted);
        validation.map(|()| Response::Done)
    }

    /// Rejects the whole request if it names a volume that a running broker uses. That must be a
    /// mistake, and the declaration cannot be undone.
    fn check_lost_volumes(&self, volumes: &BTreeSet<VolumeId>) -> Result<(), Rejection> {
        if self.draft.spec().lost_volumes.union(volumes).count() > MAX_LOST_VOLUMES {
            let message = format!("at most {MAX_LOST_VOLUMES} volumes can be declared lost");
            return Err(Rejection::Permanent(message));
        }
        let in_use = match &self.recovery {
            Some(recovery) => recovery.volumes_in_use(),
            None => {
                let live =
                    self.draft.brokers().filter(|broker| broker.status == BrokerStatus::Live);
                live.map(|broker| (broker.id, broker.volume)).collect()
            }
        };
        match in_use.into_iter().find(|(_, volume)| volumes.contains(volume)) {
            Some((broker, volume)) => Err(Rejection::Permanent(format!(
                "the volume {volume} is not lost: broker {broker} is running on it"
            ))),
            None => Ok(()),
        }
    }

    fn declare_volumes_lost(&mut self, volumes: &BTreeSet<VolumeId>) {
        if volumes.is_subset(&self.draft.spec().lost_volumes) {
            return;
        }
        let state: &ClusterState = &self.draft;
        let is_on_lost_volume = |broker: &BrokerId| {
            state.broker(*broker).is_some_and(|broker| volumes.contains(&broker.volume))
        };
        let may_lose_records = |partition: &Partition| {
            partition.leader.is_none()
                && partition.elr.iter().all(is_on_lost_volume)
                && partition.elr.iter().chain(&partition.last_known_elr).any(is_on_lost_volume)
        };
        let at_risk =
            partitions(state).filter(|(_, _, partition)| may_lose_records(partition)).count();
        declare_lost(&mut self.draft, volumes);
        if at_risk > 0 {
            let warning = format!(
                "a volume declared lost may have held the only copy of the last records of \
                 {at_risk} partitions"
            );
            self.warn(self.draft.next_sequence(), warning);
        }
    }
}

/// Returns the partition that `loss` names, if it is still without a leader in that leader epoch.
fn resolve_loss(state: &ClusterState, loss: &DataLoss) -> Option<(PartitionId, LeaderEpoch)> {
    let topic = state.topic_by_name(&loss.topic)?;
    let partition = topic.partition(loss.partition)?;
    if loss.topic_id.is_some_and(|id| id != topic.id)
        || partition.leader.is_some()
        || partition.leader_epoch != loss.leader_epoch
    {
        return None;
    }
    Some((PartitionId { topic: topic.id, index: loss.partition }, loss.leader_epoch))
}
