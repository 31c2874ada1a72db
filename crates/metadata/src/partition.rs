//! The metadata of one partition: its replicas, its leader, its ISR and its ELR.

use millrace_ids::{BrokerId, LeaderEpoch, MetadataSequence, Offset, PartitionEpoch};

use crate::object_storage::RestorePoint;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Partition {
    /// The assigned replicas. The first is the preferred leader.
    pub replicas: Vec<ReplicaAssignment>,
    /// The leader, or `None` while the partition is offline.
    pub leader: Option<BrokerId>,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    /// The in-sync replicas (ISR).
    pub isr: Vec<BrokerId>,
    /// The eligible leader replicas (ELR) of KIP-966. They have left the ISR, but are certain to
    /// hold every committed record.
    pub elr: Vec<BrokerId>,
    /// The replicas that were in the ISR or the ELR, but have since restarted after an unclean
    /// shutdown. An election that compares logs waits for them.
    pub last_known_elr: Vec<BrokerId>,
    /// A high watermark from before the last leader change. Every record below it is committed, and
    /// the leader holds those records.
    pub known_high_watermark: Offset,
    /// Whether two diverged metadata histories may both have written to the partition, with no
    /// leader elected since.
    pub has_forked_history: bool,
    /// The reassignment that is in progress, if any.
    pub reassignment: Option<Box<OngoingReassignment>>,
    /// Whether a client chose the partition's brokers. Balancing then leaves the partition alone
    /// until the cluster is resized.
    pub is_pinned: bool,
    /// While this is set, the leader loads records from the bucket, and no replica serves or
    /// replicates.
    pub restore_point: Option<Box<RestorePoint>>,
}

impl Partition {
    pub fn brokers(&self) -> impl Iterator<Item = BrokerId> {
        self.replicas.iter().map(|replica| replica.broker)
    }

    /// Returns the replicas from before the ongoing reassignment, or the current ones if there is
    /// none.
    pub fn original_replicas(&self) -> Vec<BrokerId> {
        match &self.reassignment {
            Some(reassignment) => reassignment.original_replicas.clone(),
            None => self.brokers().collect(),
        }
    }

    /// Returns the replicas after the ongoing reassignment, or the current ones if there is none.
    pub fn target_replicas(&self) -> Vec<BrokerId> {
        match &self.reassignment {
            Some(reassignment) => reassignment.target_replicas.clone(),
            None => self.brokers().collect(),
        }
    }

    /// Returns the replication factor that `min.insync.replicas` depends on. A reassignment changes
    /// it only when the reassignment completes.
    pub fn replication_factor(&self) -> usize {
        match &self.reassignment {
            Some(reassignment) => reassignment.original_replicas.len(),
            None => self.replicas.len(),
        }
    }

    pub fn target_replication_factor(&self) -> usize {
        match &self.reassignment {
            Some(reassignment) => reassignment.target_replicas.len(),
            None => self.replicas.len(),
        }
    }

    /// Whether a reassignment has added this replica, and the replica has not joined the ISR yet.
    pub fn is_new_replica_catching_up(&self, broker: BrokerId) -> bool {
        let Some(reassignment) = &self.reassignment else { return false };
        !reassignment.original_replicas.contains(&broker) && !self.isr.contains(&broker)
    }

    /// Returns the replicas that should be in the ISR, but are not.
    pub fn out_of_sync_replicas(&self) -> impl Iterator<Item = BrokerId> {
        self.brokers().filter(|&broker| {
            !self.isr.contains(&broker) && !self.is_new_replica_catching_up(broker)
        })
    }

    /// Whether a leader election would consider this replica.
    pub fn is_election_candidate(&self, broker: BrokerId) -> bool {
        [&self.isr, &self.elr, &self.last_known_elr].iter().any(|brokers| brokers.contains(&broker))
    }

    pub fn assignment(&self, broker: BrokerId) -> Option<ReplicaAssignment> {
        self.replicas.iter().copied().find(|replica| replica.broker == broker)
    }
}

/// The assignment of a replica to a broker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplicaAssignment {
    pub broker: BrokerId,
    /// The delta that made the assignment. A later assignment to the same broker starts with an
    /// empty log.
    pub assigned_at: MetadataSequence,
}

/// A reassignment that is in progress. Until it completes, the replicas of both lists are assigned.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct OngoingReassignment {
    pub original_replicas: Vec<BrokerId>,
    pub target_replicas: Vec<BrokerId>,
}
