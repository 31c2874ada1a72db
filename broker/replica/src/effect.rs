//! The actions that a replica asks its caller to carry out.

use bytes::Bytes;
use millrace_ids::{BrokerEpoch, BrokerId, LeaderEpoch, Moment, Offset, PartitionEpoch};

use crate::{DiskJob, Follow, FollowerState, ReplicaError, ReplicationSession};

/// An action that the caller must carry out, in the order in which the replica emits them. `W` is
/// the caller's handle for a waiting request.
#[derive(Debug)]
pub enum Effect<W> {
    /// The leader has appended these bytes. Followers and consumers will soon ask for them, so the
    /// caller may cache them.
    Appended { base_offset: Offset, end_offset: Offset, bytes: Bytes },
    /// The leader's high watermark has a new value.
    HighWatermark(LeaderEpoch, Offset),
    /// The replica no longer leads. The batches that `Appended` announced may be truncated.
    Resigned,
    /// Compaction may have changed the batches that `Appended` announced.
    Compacted,
    /// The range of offsets that this follower serves to consumers has changed.
    ReadableRangeChanged,
    /// Complete this waiting request with this result.
    Respond(W, Result<(), ReplicaError>),
    /// [`Replica::poll_send`](crate::Replica::poll_send) has a message for this follower.
    SendToFollower(BrokerId, ReplicationSession),
    /// Send [`Replica::pending_isr_change`](crate::Replica::pending_isr_change) to the coordinator,
    /// and retry until no change is pending. Only a new partition epoch ends a pending change,
    /// because a request that timed out may still be applied.
    AlterPartition,

    /// Start a replication session with this leader, on this kind of stream.
    Follow(BrokerId, StreamKind, Follow),
    /// Acknowledge this offset to the leader of the latest `Follow`.
    Ack(ReplicationSession, Offset, FollowerState),
    /// End the session of the latest `Follow`, and tell its leader the newest leader epoch that
    /// this replica knows.
    EndSession(ReplicationSession, LeaderEpoch),

    /// Call [`Replica::handle_timer`](crate::Replica::handle_timer) at this time.
    Timer(Moment),
    /// Run the job, and pass its outcome to [`Replica::handle_disk`](crate::Replica::handle_disk).
    Disk(DiskJob),
    /// Tell the coordinator that this replica has failed. Once the cluster state shows the
    /// coordinator's decision, call
    /// [`Replica::handle_failure_stored`](crate::Replica::handle_failure_stored).
    ReportFailure,
    /// Call [`Log::move_to_salvage`](millrace_log::Log::move_to_salvage), and pass its result to
    /// [`Replica::handle_log_opened`](crate::Replica::handle_log_opened).
    Rebuild,
    /// Call [`Log::open`](millrace_log::Log::open), and pass its result to
    /// [`Replica::handle_log_opened`](crate::Replica::handle_log_opened). The log's files are intact,
    /// but a truncation stopped halfway.
    Reopen,
    /// Run rounds of [`Replica::poll_repair`](crate::Replica::poll_repair), with a pause between
    /// them, until
    /// [`Replica::handle_repair_round_ended`](crate::Replica::handle_repair_round_ended) returns
    /// `false`.
    Repair,
}

/// Each pair of brokers has one replication stream of each kind, so that a follower that is
/// catching up never delays a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum StreamKind {
    /// The stream for followers that are in the ISR.
    InSync,
    /// The stream for followers that are outside the ISR.
    CatchUp,
}

/// A leader's request to change the ISR, like Kafka's AlterPartition (KIP-497, KIP-903).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IsrChange {
    /// The leader made the request in this leader epoch.
    pub leader_epoch: LeaderEpoch,
    /// The coordinator applies the change only if the partition still has this epoch.
    pub partition_epoch: PartitionEpoch,
    /// The proposed ISR names each member with the broker epoch that the leader knows.
    pub isr: Vec<(BrokerId, BrokerEpoch)>,
}
