//! The errors with which a replica rejects a request.

use millrace_ids::Offset;
use millrace_log::AppendError;

#[derive(Debug, thiserror::Error)]
pub enum ReplicaError {
    #[error("this broker is not the leader of the partition")]
    NotLeader,
    #[error("the request's leader epoch is older than the partition's leader epoch")]
    FencedLeaderEpoch,
    #[error("the request's leader epoch is newer than any that this broker knows")]
    UnknownLeaderEpoch,
    #[error("the ISR has {isr_size} replicas, but min.insync.replicas is {min_isr}")]
    NotEnoughReplicas { isr_size: usize, min_isr: usize },
    #[error("the batch was appended, but the ISR has too few replicas to commit it")]
    NotEnoughReplicasAfterAppend,
    #[error("the batch was appended, but not committed within the request's timeout")]
    TimedOut,
    #[error("offset {0} is outside the log")]
    OffsetOutOfRange(Offset),
    #[error("the new leader's high watermark has not caught up yet")]
    OffsetNotAvailable,
    #[error("a transaction marker arrived while the transaction was being verified")]
    VerificationGuardOutdated,
    #[error("the marker's transaction has already ended, and the producer has begun another")]
    LateMarker,
    #[error("a newer transaction coordinator has written a marker for this producer")]
    TransactionCoordinatorFenced,
    #[error("the topic is a mirror's copy, and takes no records until the mirror is promoted")]
    Mirrored,
    #[error("this cluster serves a backup with restore mode ReadOnly, and takes no records")]
    ReadOnly,
    #[error("the log end offset changed, or the mirror was promoted, during the mirror's fetch")]
    MirrorFetchOutdated,
    #[error("the source has deleted the markers of transactions that are open in the copy")]
    MarkersLost,
    #[error(transparent)]
    Append(#[from] AppendError),
}
