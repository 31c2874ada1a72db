//! One partition's leader, and its in-sync, eligible and last-known replicas (KIP-966).
//!
//! Everything rests on one fact: below `min.insync.replicas` the high watermark stands still. So a
//! replica whose leaving takes the set below the minimum goes on holding every committed record,
//! until the set is back at the minimum or the replica's own log becomes doubtful.

use millrace_ids::{BrokerId, MetadataSequence, Offset};
use millrace_metadata::{ClusterState, OngoingReassignment, Partition, ReplicaAssignment};

use crate::draft::{Draft, is_live};

/// A change in the making. The steps may leave the partition leaderless; [`Edit::finish`] elects.
pub(crate) struct Edit<'a> {
    state: &'a Draft,
    before: &'a Partition,
    after: Partition,
    min_in_sync: usize,
    /// The highest offset known to be committed.
    committed: Offset,
    /// The leadership ended, even if the same broker is elected again.
    is_vacated: bool,
    is_touched: bool,
}

impl<'a> Edit<'a> {
    pub(crate) fn new(
        state: &'a Draft,
        before: &'a Partition,
        min_in_sync: usize,
        reported: Option<Offset>,
    ) -> Edit<'a> {
        let committed = before.known_high_watermark.max(reported.unwrap_or_default());
        let after = before.clone();
        Edit { state, before, after, min_in_sync, committed, is_vacated: false, is_touched: false }
    }

    /// The broker leaves the in-sync set with its log intact.
    pub(crate) fn leave(&mut self, broker: BrokerId) {
        if remove(&mut self.after.isr, broker) {
            self.after.elr.push(broker);
        }
        if self.after.leader == Some(broker) {
            (self.after.leader, self.is_vacated) = (None, true);
        }
    }

    /// The broker's log may have lost its tail.
    pub(crate) fn distrust(&mut self, broker: BrokerId) {
        self.leave(broker);
        if remove(&mut self.after.elr, broker) {
            self.after.last_known_elr.push(broker);
        }
    }

    /// The broker's log is gone.
    pub(crate) fn forget(&mut self, broker: BrokerId) {
        self.distrust(broker);
        remove(&mut self.after.last_known_elr, broker);
    }

    /// Under a new minimum the high watermark may move without the eligible replicas. They are
    /// kept as last known, or a partition with no leader would be left with no candidate.
    pub(crate) fn clear_eligible(&mut self) {
        self.after.last_known_elr.append(&mut self.after.elr);
    }

    /// `members` includes the leader.
    pub(crate) fn set_in_sync(&mut self, members: &[BrokerId]) {
        let Partition { isr: in_sync, elr: eligible, last_known_elr: last_known, .. } =
            &mut self.after;
        eligible.append(in_sync);
        in_sync.extend(members);
        eligible.retain(|broker| !members.contains(broker));
        last_known.retain(|broker| !members.contains(broker));
    }

    /// A broker from outside the in-sync set starts a set of its own: the others may hold
    /// uncommitted records that it lacks, or lack some that it holds.
    pub(crate) fn elect(&mut self, broker: BrokerId) {
        if !self.after.isr.contains(&broker) {
            self.set_in_sync(&[broker]);
        }
        self.after.leader = Some(broker);
    }

    /// Elects a broker that may lack committed records, and whose log ends at `end`.
    ///
    /// Two lines of history may have given one leader epoch to two leaders, whose logs would pass
    /// for alike. So after a fork the other replicas start empty, as the delta `since` takes effect.
    pub(crate) fn elect_by_log(&mut self, broker: BrokerId, end: Offset, since: MetadataSequence) {
        for other in
            self.before.brokers().filter(|&it| self.before.has_forked_history && it != broker)
        {
            self.assign_anew(other, since);
            self.forget(other);
        }
        self.elect(broker);
        self.committed = self.committed.min(end);
        self.after.has_forked_history = false;
    }

    /// The owner has given up whatever only the replicas outside the in-sync set hold.
    pub(crate) fn forget_others(&mut self) {
        self.after.elr.clear();
        self.after.last_known_elr.clear();
    }

    /// Has the broker discard its log and start an empty one, as the delta `since` takes effect.
    pub(crate) fn assign_anew(&mut self, broker: BrokerId, since: MetadataSequence) {
        let replicas = self.after.replicas.iter_mut();
        replicas.filter(|it| it.broker == broker).for_each(|it| it.assigned_at = since);
    }

    /// Starts a move, or redirects the one under way. New replicas start as the delta `since` takes
    /// effect.
    pub(crate) fn move_to(&mut self, target: Vec<BrokerId>, since: MetadataSequence) {
        let (after, origin) = (&mut self.after, self.before.original_replicas());
        let assign = |&broker| {
            after.assignment(broker).unwrap_or(ReplicaAssignment { broker, assigned_at: since })
        };
        let others = after.replicas.iter().copied().filter(|it| !target.contains(&it.broker));
        after.replicas = target.iter().map(assign).chain(others).collect();
        after.reassignment = Some(Box::new(OngoingReassignment {
            original_replicas: origin,
            target_replicas: target,
        }));
    }

    pub(crate) fn set_pinned(&mut self, is_pinned: bool) {
        self.after.is_pinned = is_pinned;
    }

    /// Raises the partition epoch even if nothing else changes.
    pub(crate) fn touch(&mut self) {
        self.is_touched = true;
    }

    /// The partition with its epochs raised, or `None` if it is as before.
    pub(crate) fn finish(mut self) -> Option<Partition> {
        if self.after.leader.is_none()
            && let Some(broker) = self.candidate()
        {
            self.elect(broker);
        }
        let Edit { before, mut after, .. } = self;
        if after.isr.len() >= self.min_in_sync {
            after.elr.clear();
            after.last_known_elr.clear();
        }
        advance_move(&mut after);
        let Partition { replicas, isr: in_sync, elr: eligible, last_known_elr: last_known, .. } =
            &mut after;
        for list in [in_sync, eligible, last_known] {
            *list = replicas.iter().map(|it| it.broker).filter(|it| list.contains(it)).collect();
        }
        if self.is_vacated || after.leader != before.leader {
            after.leader_epoch = before.leader_epoch.next();
            after.known_high_watermark = self.committed;
        }
        (self.is_touched || after != *before)
            .then(|| Partition { partition_epoch: before.partition_epoch.next(), ..after })
    }

    fn candidate(&self) -> Option<BrokerId> {
        let first_live = |list: &[BrokerId]| {
            let live = self.after.brokers().filter(|b| list.contains(b) && is_live(self.state, *b));
            live.min_by_key(|&broker| self.state.avoids(broker))
        };
        first_live(&self.after.isr).or_else(|| first_live(&self.after.elr))
    }
}

/// Drops the replicas that a move no longer needs. One that can be relied on goes only when every
/// replica that stays is in sync, and so holds all that is committed under any minimum.
fn advance_move(partition: &mut Partition) {
    let Some(OngoingReassignment { original_replicas: origin, target_replicas: target }) =
        partition.reassignment.as_deref().cloned()
    else {
        return;
    };
    // Without a leader, any log may turn out to be the best.
    let is_spare = |broker| partition.leader.is_some() && !partition.is_election_candidate(broker);
    let is_in_sync = |broker| partition.isr.contains(broker);
    let is_complete = target.iter().all(is_in_sync)
        || (target.len() == origin.len()
            && target.iter().all(|it| origin.contains(it) || is_in_sync(it))
            && partition.brokers().all(|it| target.contains(&it) || is_spare(it)));
    let stays = |it: &ReplicaAssignment| {
        target.contains(&it.broker)
            || !(is_complete || (is_spare(it.broker) && !origin.contains(&it.broker)))
    };
    let replicas = partition.replicas.iter().copied().filter(stays).collect();
    if is_complete {
        if partition.leader.is_some_and(|leader| !target.contains(&leader)) {
            partition.leader = target.first().copied();
        }
        partition.reassignment = None;
    }
    partition.replicas = replicas;
}

/// A new partition, at least one of whose replicas is live.
///
/// The others start outside the in-sync set. If the live ones are below the minimum, nothing can be
/// committed, so an empty log holds every committed record and they are eligible. Otherwise records
/// are committed without them, and they must catch up like any other follower.
pub(crate) fn new_partition(
    state: &ClusterState,
    replicas: Vec<ReplicaAssignment>,
    min_in_sync: usize,
) -> Partition {
    let brokers = replicas.iter().map(|replica| replica.broker);
    let (in_sync, mut eligible): (Vec<_>, Vec<_>) = brokers.partition(|&b| is_live(state, b));
    if in_sync.len() >= min_in_sync {
        eligible.clear();
    }
    let leader = Some(*in_sync.first().expect("placement chose a live broker"));
    Partition { replicas, leader, isr: in_sync, elr: eligible, ..Partition::default() }
}

fn remove(list: &mut Vec<BrokerId>, broker: BrokerId) -> bool {
    let length = list.len();
    list.retain(|&other| other != broker);
    list.len() < length
}
