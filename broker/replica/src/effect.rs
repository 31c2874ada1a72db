//! What a replica asks of its surroundings.

use bytes::Bytes;
use millrace_ids::{BrokerEpoch, BrokerId, LeaderEpoch, Moment, Offset, PartitionEpoch};

use crate::{DiskJob, Follow, FollowerState, ReplicaError, ReplicationSession};

/// To be carried out in order. `W` is the caller's handle on a waiting producer.
#[derive(Debug)]
pub enum Effect<W> {
    /// These bytes are now the end of the leader's log, and will be asked for soon.
    Appended {
        base_offset: Offset,
        end_offset: Offset,
        bytes: Bytes,
    },
    /// The leader's high watermark has a new value.
    HighWatermark(LeaderEpoch, Offset),
    /// Leadership has ended: what `Appended` announced may be truncated.
    Resigned,
    /// Compaction may have changed what `Appended` announced.
    Compacted,
    /// What a follower shows its readers has changed.
    ReadableRangeChanged,
    Respond(W, Result<(), ReplicaError>),
    /// [`Replica::poll_send`](crate::Replica::poll_send) has something for this follower.
    SendToFollower(BrokerId, ReplicationSession),
    /// Send [`Replica::pending_isr_change`](crate::Replica::pending_isr_change) to the coordinator, again and again
    /// until there is none. Only a new state closes it: a timeout is not a refusal.
    AlterPartition,

    Follow(BrokerId, StreamKind, Follow),
    /// For the leader of the latest `Follow`.
    Ack(ReplicationSession, Offset, FollowerState),
    /// Ends the latest `Follow`, and shows its leader the leader epoch that we know.
    Leave(ReplicationSession, LeaderEpoch),

    /// Call [`Replica::handle_timer`](crate::Replica::handle_timer) at this time.
    Timer(Moment),
    /// Run it, and pass the outcome to [`Replica::handle_disk`](crate::Replica::handle_disk).
    Disk(DiskJob),
    /// Tell the coordinator that this replica has failed, and once the state shows its decision
    /// call [`Replica::handle_failure_stored`](crate::Replica::handle_failure_stored).
    ReportFailure,
    /// Give the outcome of [`Log::move_to_salvage`](millrace_log::Log::move_to_salvage) to
    /// [`Replica::handle_rebuilt`](crate::Replica::handle_rebuilt).
    Rebuild,
    /// The same, with the outcome of [`Log::open`](millrace_log::Log::open). The files are sound,
    /// but a change to them was left half done.
    Reopen,
    /// Run rounds of [`Replica::poll_repair`](crate::Replica::poll_repair), with pauses, until
    /// [`Replica::handle_repair_round_ended`](crate::Replica::handle_repair_round_ended) wants no more.
    Repair,
}

/// Each pair of brokers has a stream for each, so that catching up never delays a commit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum StreamKind {
    InSync,
    CatchUp,
}

/// The in-sync set that a leader would like (KIP-497, KIP-903).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IsrChange {
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    pub isr: Vec<(BrokerId, BrokerEpoch)>,
}
