//! Moves leadership away from a live leader: back to the preferred replica, or from a leader that
//! reaches too few followers to a member of the ELR. The second kind is called a handover.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_ids::{BrokerId, LeaderEpoch, Moment, PartitionId};
use millrace_metadata::{ClusterState, Partition};

use crate::draft::Draft;
use crate::queries::{is_live, partitions};

/// This delay gives clients time to learn the address of a broker that has just come back.
const PREFERRED_LEADER_DELAY: Duration = Duration::from_secs(3);
/// A member of the ELR already has the records up to the high watermark, so it rejoins the ISR as
/// soon as it reaches the leader. A live member that has not rejoined by now cannot reach it.
const HANDOVER_DELAY: Duration = Duration::from_secs(5);
/// The delay is longer after a handover, because the preferred replica may be the very leader that
/// reached nobody.
const PREFERRED_LEADER_DELAY_AFTER_HANDOVER: Duration = Duration::from_secs(30);
const MAX_DELAY: Duration = Duration::from_secs(300);
/// Handovers that are older than this no longer lengthen the delays.
const HANDOVER_EXPIRY: Duration = Duration::from_secs(900);

#[derive(Debug, Default)]
pub(crate) struct LeaderTransfers {
    /// The planned transfers, each with the time at which it is due.
    planned: BTreeMap<PartitionId, (Transfer, Moment)>,
    /// The number of each partition's recent handovers, and the time of the last one.
    handovers: BTreeMap<PartitionId, (u32, Moment)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Transfer {
    leader_epoch: LeaderEpoch,
    new_leader: BrokerId,
    is_handover: bool,
}

impl LeaderTransfers {
    /// Plans the transfers that a newly stored state needs. A transfer that was already planned
    /// keeps its time.
    pub(crate) fn handle_state(&mut self, now: Moment, stored: &ClusterState) {
        self.handovers.retain(|_, &mut (_, last)| now.since(last) < HANDOVER_EXPIRY);
        let previous = std::mem::take(&mut self.planned);
        for (_, id, partition) in partitions(stored) {
            let Some(transfer) = needed_transfer(stored, partition) else { continue };
            let due = match previous.get(&id) {
                Some(&(planned, due)) if planned == transfer => due,
                _ => now + self.delay(id, transfer),
            };
            self.planned.insert(id, (transfer, due));
        }
    }

    /// Carries out the transfers that are due.
    pub(crate) fn apply(&mut self, now: Moment, draft: &mut Draft) {
        let is_due = |id: &PartitionId, (transfer, due): &mut (Transfer, Moment)| {
            *due <= now && choose_new_leader(draft, *id, *transfer).is_some()
        };
        let due: Vec<_> = self.planned.extract_if(.., is_due).collect();
        for (id, (transfer, _)) in due {
            let needed =
                draft.partition(id).and_then(|partition| needed_transfer(draft, partition));
            if needed != Some(transfer) {
                continue;
            }
            let Some(new_leader) = choose_new_leader(draft, id, transfer) else { continue };
            draft.edit_partition(id, |edit| edit.elect(new_leader));
            if transfer.is_handover {
                let (count, last) = self.handovers.entry(id).or_default();
                *count = count.saturating_add(1);
                *last = now;
            }
        }
    }

    fn delay(&self, id: PartitionId, transfer: Transfer) -> Duration {
        let backoff = |base: Duration, count: u32| (base * 2u32.pow(count.min(8))).min(MAX_DELAY);
        match self.handovers.get(&id).map_or(0, |&(count, _)| count) {
            count if transfer.is_handover => backoff(HANDOVER_DELAY, count),
            0 => PREFERRED_LEADER_DELAY,
            count => backoff(PREFERRED_LEADER_DELAY_AFTER_HANDOVER, count - 1),
        }
    }
}

/// Returns the broker that takes over. It is never a broker that is avoided for its disk: a
/// handover tries another member of the ELR, and otherwise the transfer stays planned.
fn choose_new_leader(draft: &Draft, id: PartitionId, transfer: Transfer) -> Option<BrokerId> {
    if !draft.avoids(transfer.new_leader) {
        return Some(transfer.new_leader);
    }
    if !transfer.is_handover {
        return None;
    }
    let mut elr = draft.partition(id)?.elr.iter().copied();
    elr.find(|&broker| is_live(draft, broker) && !draft.avoids(broker))
}

fn needed_transfer(state: &ClusterState, partition: &Partition) -> Option<Transfer> {
    let leader = partition.leader?;
    let leader_epoch = partition.leader_epoch;
    // The ELR has members only while the ISR is below the minimum. The search starts after the
    // leader and wraps around, so that each member gets a turn.
    let from_leader = partition.brokers().skip_while(|&broker| broker != leader);
    let mut rotation = from_leader.chain(partition.brokers());
    if let Some(new_leader) =
        rotation.find(|broker| partition.elr.contains(broker) && is_live(state, *broker))
    {
        return Some(Transfer { leader_epoch, new_leader, is_handover: true });
    }
    // A reassignment may still be cancelled, which would change the preferred replica again.
    if partition.reassignment.is_some() {
        return None;
    }
    let preferred = partition.brokers().next()?;
    if preferred == leader || !partition.isr.contains(&preferred) {
        return None;
    }
    Some(Transfer { leader_epoch, new_leader: preferred, is_handover: false })
}
