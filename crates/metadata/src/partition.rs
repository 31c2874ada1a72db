//! One partition's replicas, and which of them can be relied on.

use millrace_ids::{BrokerId, LeaderEpoch, MetadataSequence, Offset, PartitionEpoch};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Partition {
    /// The first is the preferred leader.
    pub replicas: Vec<ReplicaAssignment>,
    pub leader: Option<BrokerId>,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    pub isr: Vec<BrokerId>,
    /// Out of sync, yet certain to hold every committed record (KIP-966).
    pub elr: Vec<BrokerId>,
    /// Once in sync or eligible, but since restarted uncleanly: an election by log waits for them.
    pub last_known_elr: Vec<BrokerId>,
    /// Everything below was committed before the last leader change, and the leader holds it.
    pub known_high_watermark: Offset,
    /// Two lines of history may both have written to it, and no leader has been elected since.
    pub has_forked_history: bool,
    pub reassignment: Option<Box<OngoingReassignment>>,
    /// A client chose its brokers, so balancing leaves it alone until the cluster is resized.
    pub is_pinned: bool,
}

impl Partition {
    pub fn brokers(&self) -> impl Iterator<Item = BrokerId> {
        self.replicas.iter().map(|replica| replica.broker)
    }

    /// Its brokers before the move under way, if there is one.
    pub fn original_replicas(&self) -> Vec<BrokerId> {
        self.reassignment
            .as_ref()
            .map_or_else(|| self.brokers().collect(), |it| it.original_replicas.clone())
    }

    /// Its brokers after that move.
    pub fn target_replicas(&self) -> Vec<BrokerId> {
        self.reassignment
            .as_ref()
            .map_or_else(|| self.brokers().collect(), |it| it.target_replicas.clone())
    }

    /// What `min.insync.replicas` depends on. A move changes it only by ending.
    pub fn replication_factor(&self) -> usize {
        self.reassignment.as_ref().map_or(self.replicas.len(), |it| it.original_replicas.len())
    }

    pub fn target_replication_factor(&self) -> usize {
        self.reassignment.as_ref().map_or(self.replicas.len(), |it| it.target_replicas.len())
    }

    /// Whether a move has added this replica, and it is not in sync yet.
    pub fn is_new_replica_catching_up(&self, broker: BrokerId) -> bool {
        self.reassignment.as_ref().is_some_and(|it| !it.original_replicas.contains(&broker))
            && !self.isr.contains(&broker)
    }

    /// The replicas that should be in sync, and are not.
    pub fn out_of_sync_replicas(&self) -> impl Iterator<Item = BrokerId> {
        self.brokers().filter(|&it| !self.isr.contains(&it) && !self.is_new_replica_catching_up(it))
    }

    /// Whether an election would count on this replica.
    pub fn is_election_candidate(&self, broker: BrokerId) -> bool {
        [&self.isr, &self.elr, &self.last_known_elr].iter().any(|it| it.contains(&broker))
    }

    pub fn assignment(&self, broker: BrokerId) -> Option<ReplicaAssignment> {
        self.replicas.iter().copied().find(|replica| replica.broker == broker)
    }
}

/// A replica's place on a broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaAssignment {
    pub broker: BrokerId,
    /// The delta that made it. A later assignment to the same broker starts with an empty log.
    pub assigned_at: MetadataSequence,
}

/// Replicas on their way from some brokers to others. Those of both lists are assigned meanwhile.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OngoingReassignment {
    pub original_replicas: Vec<BrokerId>,
    pub target_replicas: Vec<BrokerId>,
}
