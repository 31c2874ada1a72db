//! One partition's replicas, and which of them can be relied on.

use millrace_ids::{BrokerId, LeaderEpoch, MetadataSequence, Offset, PartitionEpoch};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Partition {
    /// The first is the preferred leader.
    pub replicas: Vec<Assignment>,
    pub leader: Option<BrokerId>,
    pub leader_epoch: LeaderEpoch,
    pub epoch: PartitionEpoch,
    pub in_sync: Vec<BrokerId>,
    /// Out of sync, yet certain to hold every committed record (KIP-966).
    pub eligible: Vec<BrokerId>,
    /// Once in sync or eligible, but since restarted uncleanly: an election by log waits for them.
    pub last_known: Vec<BrokerId>,
    /// Everything below was committed before the last leader change, and the leader holds it.
    pub committed: Offset,
    /// Two lines of history may both have written to it, and no leader has been elected since.
    pub is_forked: bool,
    pub moving: Option<Box<Move>>,
    /// A client chose its brokers, so balancing leaves it alone until the cluster is resized.
    pub is_pinned: bool,
}

impl Partition {
    pub fn brokers(&self) -> impl Iterator<Item = BrokerId> {
        self.replicas.iter().map(|replica| replica.broker)
    }

    /// Its brokers before the move under way, if there is one.
    pub fn origin(&self) -> Vec<BrokerId> {
        self.moving.as_ref().map_or_else(|| self.brokers().collect(), |it| it.origin.clone())
    }

    /// Its brokers after that move.
    pub fn target(&self) -> Vec<BrokerId> {
        self.moving.as_ref().map_or_else(|| self.brokers().collect(), |it| it.target.clone())
    }

    /// What `min.insync.replicas` depends on. A move changes it only by ending.
    pub fn factor(&self) -> usize {
        self.moving.as_ref().map_or(self.replicas.len(), |it| it.origin.len())
    }

    pub fn target_factor(&self) -> usize {
        self.moving.as_ref().map_or(self.replicas.len(), |it| it.target.len())
    }

    /// Whether a move has added this replica, and it is not in sync yet.
    pub fn is_filling(&self, broker: BrokerId) -> bool {
        self.moving.as_ref().is_some_and(|it| !it.origin.contains(&broker))
            && !self.in_sync.contains(&broker)
    }

    /// The replicas that should be in sync, and are not.
    pub fn lagging(&self) -> impl Iterator<Item = BrokerId> {
        self.brokers().filter(|&it| !self.in_sync.contains(&it) && !self.is_filling(it))
    }

    /// Whether an election would count on this replica.
    pub fn trusts(&self, broker: BrokerId) -> bool {
        [&self.in_sync, &self.eligible, &self.last_known].iter().any(|it| it.contains(&broker))
    }

    pub fn assignment(&self, broker: BrokerId) -> Option<Assignment> {
        self.replicas.iter().copied().find(|replica| replica.broker == broker)
    }
}

/// A replica's place on a broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Assignment {
    pub broker: BrokerId,
    /// The delta that made it. A later assignment to the same broker starts with an empty log.
    pub since: MetadataSequence,
}

/// Replicas on their way from some brokers to others. Those of both lists are assigned meanwhile.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Move {
    pub origin: Vec<BrokerId>,
    pub target: Vec<BrokerId>,
}
