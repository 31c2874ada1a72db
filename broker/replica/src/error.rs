//! Why a replica did not do what a client asked.

use millrace_ids::Offset;
use millrace_log::AppendError;

#[derive(Debug, thiserror::Error)]
pub enum ReplicaError {
    #[error("this broker does not lead the partition")]
    NotLeader,
    #[error("the request's leader epoch is older than the partition's")]
    FencedLeaderEpoch,
    #[error("the request's leader epoch is newer than this broker knows")]
    UnknownLeaderEpoch,
    #[error("{isr_size} replicas are in sync, and min.insync.replicas is {min_isr}")]
    NotEnoughReplicas { isr_size: usize, min_isr: usize },
    #[error("the batch was appended, but too few replicas are in sync to commit it")]
    NotEnoughReplicasAfterAppend,
    #[error("the batch was appended, but not committed within the request's timeout")]
    TimedOut,
    #[error("offset {0} is outside the log")]
    OffsetOutOfRange(Offset),
    #[error("the new leader does not know yet how much is committed")]
    OffsetNotAvailable,
    #[error("a marker came while the transaction's coordinator was being asked")]
    VerificationGuardOutdated,
    #[error("the marker's transaction has ended here, and the next has begun")]
    LateMarker,
    #[error("a later coordinator has written a marker for this producer")]
    TransactionCoordinatorFenced,
    #[error("the topic is a mirror's copy, and takes no records until the mirror is promoted")]
    Mirrored,
    #[error("the log has moved on, or is promoted, since these batches were asked for")]
    MirrorFetchOutdated,
    #[error("the source has deleted the markers of transactions that are open in the copy")]
    MarkersLost,
    #[error(transparent)]
    Append(#[from] AppendError),
}
