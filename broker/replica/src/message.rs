//! What a follower and its leader tell each other.

use bytes::Bytes;
use millrace_cluster::{LeaderEpoch, Offset, PartitionEpoch};

/// One run of following. A follower numbers them upwards, and only the latest counts, so nothing
/// delayed or repeated from an earlier stream can be mistaken for news.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Subscription {
    pub leader_epoch: LeaderEpoch,
    pub number: u64,
}

/// A follower states where its log ends, and asks for what comes after.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Follow {
    pub subscription: Subscription,
    pub partition_epoch: PartitionEpoch,
    pub last_epoch: Option<LeaderEpoch>,
    pub end: Offset,
    /// Less than `end` while a sync is due.
    pub acked: Offset,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FromLeader {
    Records {
        high_watermark: Offset,
        batches: Bytes,
    },
    /// Where the leader's last epoch at or before the follower's ends (KIP-279).
    Diverged {
        epoch: LeaderEpoch,
        end: Offset,
    },
    /// Nothing in the follower's log can be joined to the leader's, which starts here.
    RestartAt(Offset),
}

/// What a leader has for a follower next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outgoing {
    /// Send the batches from `from`, as many as fit below `below`, and call
    /// [`Replica::handle_sent`](crate::Replica::handle_sent). There may be none.
    Records { from: Offset, below: Offset, high_watermark: Offset },
    /// The last message of the subscription.
    Final(FromLeader),
}
