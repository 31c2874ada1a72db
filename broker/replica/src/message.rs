//! What a follower and its leader tell each other.

use bytes::Bytes;
use millrace_ids::{LeaderEpoch, Offset, PartitionEpoch};
use millrace_metadata::ReplicaAssignment;

/// One run of following. A follower numbers them upwards, and only the latest counts, so nothing
/// delayed or repeated from an earlier stream can be mistaken for news.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ReplicationSession {
    pub leader_epoch: LeaderEpoch,
    pub number: u64,
}

impl ReplicationSession {
    /// Each assignment has its own numbers, above those of the earlier ones.
    pub(crate) fn first_number(assignment: ReplicaAssignment) -> u64 {
        assignment.assigned_at.0 << 32
    }

    pub(crate) fn is_of(self, assignment: ReplicaAssignment) -> bool {
        self.number >> 32 == ReplicationSession::first_number(assignment) >> 32
    }
}

/// A follower states where its log ends, and asks for what comes after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Follow {
    pub session: ReplicationSession,
    pub partition_epoch: PartitionEpoch,
    pub last_epoch: Option<LeaderEpoch>,
    pub end_offset: Offset,
    /// Less than `end_offset` while a sync is due.
    pub acked_offset: Offset,
    pub follower_state: FollowerState,
}

/// What a follower has done with its log, besides appending.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FollowerState {
    /// Durably, it shows no record below this.
    pub log_start_offset: Offset,
    /// Durably, it has compacted up to this.
    pub compacted_offset: Offset,
    /// Consumers read from it, so it wants to hear of each commit at once (KIP-392).
    pub has_readers: bool,
}

/// What a leader tells its followers, besides records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LeaderWatermarks {
    pub high_watermark: Offset,
    /// The records below this are deleted.
    pub log_start_offset: Offset,
    /// Every replica has compacted up to this, so no tombstone below it is needed by any.
    pub compacted_offset: Offset,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FromLeader {
    Records {
        watermarks: LeaderWatermarks,
        batches: Bytes,
    },
    /// Where the leader's last epoch at or before the follower's ends (KIP-279).
    Diverged {
        epoch: LeaderEpoch,
        end_offset: Offset,
    },
    /// Nothing in the follower's log can be joined to the leader's, which starts here.
    RestartAt(Offset),
}

/// What a leader has for a follower next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outgoing {
    /// Send the batches from `from`, as many as fit below `below`, and call
    /// [`Replica::handle_sent`](crate::Replica::handle_sent). There may be none.
    Records { from: Offset, below: Offset, watermarks: LeaderWatermarks },
    /// The last message of the subscription.
    Final(FromLeader),
}
