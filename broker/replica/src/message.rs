//! The messages between a follower and its leader.

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset, PartitionEpoch};
use millrace_log::RemoteHistory;
use millrace_metadata::ReplicaAssignment;

/// Identifies one period during which a follower replicates from a leader.
///
/// A follower gives its sessions increasing numbers, and only the latest session counts. A delayed
/// or duplicated message from an earlier stream is therefore ignored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplicationSession {
    /// The session is valid only in this leader epoch.
    pub leader_epoch: LeaderEpoch,
    /// The upper 32 bits identify the replica's assignment, and the lower 32 bits count its
    /// sessions.
    pub number: u64,
}

impl ReplicationSession {
    /// Each assignment has its own range of session numbers, above the ranges of earlier
    /// assignments.
    pub(crate) fn first_number(assignment: ReplicaAssignment) -> u64 {
        assignment.assigned_at.0 << 32
    }

    pub(crate) fn belongs_to(self, assignment: ReplicaAssignment) -> bool {
        self.number >> 32 == ReplicationSession::first_number(assignment) >> 32
    }
}

/// A follower's request to start a session. It reports where the follower's log ends, and asks for
/// the records after that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Follow {
    /// The request starts this session.
    pub session: ReplicationSession,
    /// This is the newest partition epoch that the follower knows.
    pub partition_epoch: PartitionEpoch,
    /// This is the leader epoch of the follower's last batch, if it has had any.
    pub last_epoch: Option<LeaderEpoch>,
    /// This is the follower's log end offset.
    pub end_offset: Offset,
    /// The follower acknowledges the records below this offset. It is less than `end_offset` while
    /// the follower still has to flush.
    pub acked_offset: Offset,
    /// This is the follower's [purged offset](millrace_log::Log::purged_offset). A follower of
    /// release 0.1 reports none.
    pub purged_offset: Option<Offset>,
    pub follower_state: FollowerState,
}

/// What a follower reports about its log, apart from the offset that it acknowledges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FollowerState {
    /// The follower serves no record below this offset, even after a power failure.
    pub log_start_offset: Offset,
    /// The follower has compacted its log up to this offset, and has checkpointed the result.
    pub compacted_offset: Offset,
    /// Consumers fetch from the follower, so it needs each new high watermark at once (KIP-392).
    pub has_readers: bool,
    /// The follower has evicted the records below this offset. It is 0 if it has evicted none.
    pub first_stored_offset: Offset,
}

/// The offsets that a leader sends to its followers together with the records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeaderWatermarks {
    /// The records below this offset are committed.
    pub high_watermark: Offset,
    /// The records below this offset are deleted.
    pub log_start_offset: Offset,
    /// Every replica has compacted its log up to this offset, so no replica needs the tombstones
    /// below it.
    pub compacted_offset: Offset,
    /// The leader's log may lack tombstones and transaction markers below this offset.
    pub purged_offset: Offset,
    /// The bucket is confirmed to have the records below this offset.
    pub tiered_offset: Offset,
}

/// A message from a leader to a follower.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FromLeader {
    /// These batches follow the ones that were sent before. There may be none.
    Records { watermarks: LeaderWatermarks, batches: Bytes },
    /// The follower's log diverges. `epoch` is the leader's largest epoch that is not above the
    /// follower's last epoch, and it ends at `end_offset` (KIP-279).
    Diverged { epoch: LeaderEpoch, end_offset: Offset },
    /// No part of the follower's log connects to the leader's log, or the follower has missed
    /// tombstones that the leader no longer has. The follower must empty its log and restart it at
    /// this offset.
    TruncateFullyAndStartAt(Offset),
    /// The bucket has these records, so the follower need not copy them, or cannot. It must empty its
    /// log and restart it after them.
    TruncateFullyAndStartAfter(RemoteHistory),
}

impl FromLeader {
    /// Returns the size of the producer state in the message, which flow control counts like batches.
    pub fn state_bytes(&self) -> usize {
        match self {
            FromLeader::TruncateFullyAndStartAfter(history) => history.state.len(),
            _ => 0,
        }
    }
}

/// The next message that a leader has for a follower.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outgoing {
    /// Read as many batches as fit from `from` up to `below`, call
    /// [`Replica::handle_sent`](crate::Replica::handle_sent), and send them. The range may be
    /// empty.
    Records { from: Offset, below: Offset, watermarks: LeaderWatermarks },
    /// Send this message, which ends the session.
    Final(FromLeader),
}
