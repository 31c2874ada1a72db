//! Moving leadership away from a live leader: back to the preferred replica, or on from a leader
//! that reaches too few followers.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_ids::{BrokerId, LeaderEpoch, Moment, PartitionId};
use millrace_metadata::{ClusterState, Partition};

use crate::draft::{Draft, is_live, partitions};

/// Gives clients time to learn the way to a broker that has just come back.
const RETURN_DELAY: Duration = Duration::from_secs(3);
/// An eligible replica already holds the high watermark, so it rejoins as soon as it reaches the
/// leader. One that is live and has not done so by now cannot.
const HAND_OVER_DELAY: Duration = Duration::from_secs(5);
/// The preferred replica may be the very leader that reached nobody.
const RETURN_DELAY_AFTER_HAND_OVER: Duration = Duration::from_secs(30);
const MAX_DELAY: Duration = Duration::from_secs(300);
/// Hand-overs longer ago than this no longer lengthen the delays.
const MEMORY: Duration = Duration::from_secs(900);

#[derive(Debug, Default)]
pub(crate) struct Transfers {
    planned: BTreeMap<PartitionId, (Transfer, Moment)>,
    /// How many there were, and when the last was.
    hand_overs: BTreeMap<PartitionId, (u32, Moment)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Transfer {
    from: LeaderEpoch,
    to: BrokerId,
    is_hand_over: bool,
}

impl Transfers {
    /// Plans the transfers that the state calls for. One keeps its time while its cause lasts.
    pub(crate) fn review(&mut self, now: Moment, stored: &ClusterState) {
        self.hand_overs.retain(|_, &mut (_, last)| now.since(last) < MEMORY);
        let earlier = std::mem::take(&mut self.planned);
        for (_, id, partition) in partitions(stored) {
            if let Some(wanted) = wanted(stored, partition) {
                let kept = earlier.get(&id).filter(|(planned, _)| *planned == wanted);
                let due = kept.map_or_else(|| now + self.delay(id, wanted), |&(_, due)| due);
                self.planned.insert(id, (wanted, due));
            }
        }
    }

    pub(crate) fn make_due(&mut self, now: Moment, draft: &mut Draft) {
        let is_due = |id: &PartitionId, (planned, due): &mut (Transfer, Moment)| {
            *due <= now && successor(draft, *id, *planned).is_some()
        };
        for (id, (planned, _)) in Vec::from_iter(self.planned.extract_if(.., is_due)) {
            let is_wanted = draft.partition(id).and_then(|p| wanted(draft, p)) == Some(planned);
            let Some(to) = successor(draft, id, planned).filter(|_| is_wanted) else { continue };
            draft.edit(id, |edit| edit.elect(to));
            if planned.is_hand_over {
                let (count, last) = self.hand_overs.entry(id).or_default();
                (*count, *last) = (count.saturating_add(1), now);
            }
        }
    }

    fn delay(&self, id: PartitionId, planned: Transfer) -> Duration {
        let doubled = |base: Duration, times| (base * 2u32.pow(u32::min(times, 8))).min(MAX_DELAY);
        match self.hand_overs.get(&id).map_or(0, |&(count, _)| count) {
            count if planned.is_hand_over => doubled(HAND_OVER_DELAY, count),
            0 => RETURN_DELAY,
            count => doubled(RETURN_DELAY_AFTER_HAND_OVER, count - 1),
        }
    }
}

/// No transfer goes to a broker that is avoided for its disk. It stays planned until that recovers.
fn successor(draft: &Draft, id: PartitionId, planned: Transfer) -> Option<BrokerId> {
    if !draft.avoids(planned.to) {
        return Some(planned.to);
    }
    let eligible = &draft.partition(id).filter(|_| planned.is_hand_over)?.elr;
    eligible.iter().copied().find(|&broker| is_live(draft, broker) && !draft.avoids(broker))
}

fn wanted(state: &ClusterState, partition: &Partition) -> Option<Transfer> {
    let (leader, from) = (partition.leader?, partition.leader_epoch);
    // Replicas are eligible only below the minimum. Going round gives each of them a turn.
    let after_leader = partition.brokers().skip_while(|&broker| broker != leader);
    let mut round = after_leader.chain(partition.brokers());
    if let Some(to) = round.find(|b| partition.elr.contains(b) && is_live(state, *b)) {
        return Some(Transfer { from, to, is_hand_over: true });
    }
    // A move may yet be cancelled.
    let to = partition.brokers().next().filter(|_| partition.reassignment.is_none())?;
    (to != leader && partition.isr.contains(&to)).then_some(Transfer {
        from,
        to,
        is_hand_over: false,
    })
}
