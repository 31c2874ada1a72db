//! Taking the owner's word on what may be given up.

use std::collections::{BTreeMap, BTreeSet};

use millrace_ids::{BrokerId, LeaderEpoch, Moment, PartitionId, VolumeId};
use millrace_metadata::{BrokerStatus, ClusterState, Partition};

use super::ActiveCoordinator;
use crate::draft::partitions;
use crate::{AdminOverride, DataLoss, Rejection, Response, lost};

/// They are kept for ever, in every copy of the state.
const MAX_LOST_VOLUMES: usize = 10_000;

impl ActiveCoordinator {
    pub(super) fn take_consent(
        &mut self,
        now: Moment,
        AdminOverride { lost_volumes, accepted_losses }: AdminOverride,
    ) -> Result<Response, Rejection> {
        let checked = self.check_volumes(&lost_volumes);
        if let Some(recovery) = &mut self.recovery {
            // No loss is taken: the epochs that it could name are about to be raised.
            checked?;
            recovery.give_up(lost_volumes);
            return Ok(Response::Done);
        }
        let mut accepted = BTreeMap::new();
        if checked.is_ok() {
            self.give_up(&lost_volumes);
            accepted.extend(accepted_losses.iter().filter_map(|it| current(&self.draft, it)));
        }
        self.log_elections.accept_losses(now, self.ledger.stored(), accepted);
        checked.map(|()| Response::Done)
    }

    /// The word cannot be taken back, and one that names a volume at work is a mistake.
    fn check_volumes(&self, volumes: &BTreeSet<VolumeId>) -> Result<(), Rejection> {
        if self.draft.spec().lost_volumes.union(volumes).count() > MAX_LOST_VOLUMES {
            let message = format!("at most {MAX_LOST_VOLUMES} volumes can be declared lost");
            return Err(Rejection::Permanent(message));
        }
        let in_use: Vec<(BrokerId, VolumeId)> = match &self.recovery {
            Some(recovery) => recovery.volumes_heard(),
            None => (self.draft.brokers().filter(|it| it.status == BrokerStatus::Live))
                .map(|it| (it.id, it.volume))
                .collect(),
        };
        match in_use.into_iter().find(|(_, volume)| volumes.contains(volume)) {
            Some((broker, volume)) => Err(Rejection::Permanent(format!(
                "the volume {volume} is not lost: broker {broker} is running on it"
            ))),
            None => Ok(()),
        }
    }

    fn give_up(&mut self, volumes: &BTreeSet<VolumeId>) {
        if volumes.is_subset(&self.draft.spec().lost_volumes) {
            return;
        }
        let state: &ClusterState = &self.draft;
        let is_given_up = |broker: &BrokerId| {
            state.broker(*broker).is_some_and(|it| volumes.contains(&it.volume))
        };
        let is_exposed = |p: &Partition| {
            p.leader.is_none()
                && p.elr.iter().all(is_given_up)
                && p.elr.iter().chain(&p.last_known_elr).any(is_given_up)
        };
        let exposed = partitions(state).filter(|(_, _, partition)| is_exposed(partition)).count();
        lost::give_up(&mut self.draft, volumes);
        if exposed > 0 {
            let warning = format!(
                "a volume declared lost may have held the only copy of the last records of \
                 {exposed} partitions"
            );
            self.warn(self.draft.next_sequence(), warning);
        }
    }
}

/// The partition that `loss` names, if that very spell without a leader still lasts.
fn current(state: &ClusterState, loss: &DataLoss) -> Option<(PartitionId, LeaderEpoch)> {
    let topic = state.topic_by_name(&loss.topic)?;
    let partition = topic.partition(loss.partition)?;
    let is_current = loss.topic_id.is_none_or(|id| id == topic.id)
        && (partition.leader, partition.leader_epoch) == (None, loss.leader_epoch);
    is_current
        .then_some((PartitionId { topic: topic.id, index: loss.partition }, loss.leader_epoch))
}
