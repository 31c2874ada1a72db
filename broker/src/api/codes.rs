//! The one place where errors become Kafka's codes.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::protocol::StrBytes;
use millrace_groups::GroupError;
use millrace_kafka_wire::batch::BatchError;
use millrace_log::{AppendError, LogError};
use millrace_replica::ReplicaError;
use millrace_rpc::proto::AdminRejection;
use millrace_rpc::proto::admin_rejection::Reason;
use millrace_transactions::TransactionError;
use tonic::Status;

use crate::shards::Unserved;

/// Why a request, or its part for one topic or partition, was not carried out.
#[derive(Clone, Debug)]
pub(super) struct Failure {
    pub(super) code: Code,
    pub(super) message: Option<String>,
    /// The record of a batch that is at fault.
    pub(super) record: Option<i32>,
}

impl Failure {
    pub(super) fn new(code: Code, message: impl ToString) -> Failure {
        Failure { code, message: Some(message.to_string()), record: None }
    }
}

/// The code and the message that a response gives for an outcome.
pub(super) fn error_of<T>(outcome: &Result<T, Failure>) -> (i16, Option<StrBytes>) {
    /// A message may quote the request, and must fit a string of any version.
    const MAX_BYTES: usize = 4096;
    let Err(Failure { code, message, .. }) = outcome else { return (0, None) };
    let message = message.as_deref().or(match code {
        Code::UnknownTopicOrPartition | Code::UnknownTopicId => {
            Some("there is no such topic or partition")
        }
        Code::TopicAuthorizationFailed => Some("the ACLs do not allow this on the topic"),
        Code::GroupAuthorizationFailed => Some("the ACLs do not allow this on the group"),
        Code::ClusterAuthorizationFailed => Some("the ACLs do not allow this on the cluster"),
        Code::TransactionalIdAuthorizationFailed => {
            Some("the ACLs do not allow this on the transactional id")
        }
        _ => None,
    });
    (code.code(), message.map(|it| it[..it.floor_char_boundary(MAX_BYTES)].to_owned().into()))
}

impl From<Code> for Failure {
    fn from(code: Code) -> Failure {
        Failure { code, message: None, record: None }
    }
}

impl From<ReplicaError> for Failure {
    fn from(error: ReplicaError) -> Failure {
        let code = match &error {
            ReplicaError::NotLeader => Code::NotLeaderOrFollower,
            ReplicaError::FencedLeaderEpoch => Code::FencedLeaderEpoch,
            ReplicaError::UnknownLeaderEpoch => Code::UnknownLeaderEpoch,
            ReplicaError::NotEnoughReplicas { .. } => Code::NotEnoughReplicas,
            // A producer knows to retry this, and its coordinator is then asked again.
            ReplicaError::VerificationGuardOutdated => Code::NotEnoughReplicas,
            ReplicaError::Mirrored => Code::PolicyViolation,
            // Only a mirror is told these.
            ReplicaError::MirrorFetchOutdated | ReplicaError::MarkersLost => {
                Code::UnknownServerError
            }
            ReplicaError::LateMarker => Code::InvalidProducerEpoch,
            ReplicaError::TransactionCoordinatorFenced => Code::TransactionCoordinatorFenced,
            ReplicaError::NotEnoughReplicasAfterAppend => Code::NotEnoughReplicasAfterAppend,
            ReplicaError::TimedOut => Code::RequestTimedOut,
            ReplicaError::OffsetOutOfRange(_) => Code::OffsetOutOfRange,
            ReplicaError::OffsetNotAvailable => Code::OffsetNotAvailable,
            ReplicaError::Append(AppendError::OutOfOrderSequence { .. }) => {
                Code::OutOfOrderSequenceNumber
            }
            ReplicaError::Append(AppendError::StaleProducerEpoch { .. }) => {
                Code::InvalidProducerEpoch
            }
            ReplicaError::Append(AppendError::OutsideTransaction(_)) => Code::InvalidTxnState,
            ReplicaError::Append(AppendError::Log(_)) => return Code::KafkaStorageError.into(),
        };
        Failure::new(code, error)
    }
}

/// The details name our files, and are for the broker's log alone.
impl From<LogError> for Failure {
    fn from(_: LogError) -> Failure {
        Code::KafkaStorageError.into()
    }
}

impl From<BatchError> for Failure {
    fn from(error: BatchError) -> Failure {
        Failure { record: error.record(), ..Failure::new(error.code(), error) }
    }
}

impl From<GroupError> for Failure {
    fn from(error: GroupError) -> Failure {
        let code = match error {
            GroupError::InvalidGroupId => Code::InvalidGroupId,
            GroupError::InvalidRequest(_) => Code::InvalidRequest,
            GroupError::InvalidSessionTimeout => Code::InvalidSessionTimeout,
            GroupError::InvalidRegex(_) => Code::InvalidRegularExpression,
            GroupError::UnsupportedAssignor(_) => Code::UnsupportedAssignor,
            GroupError::NotFound(_) => Code::GroupIdNotFound,
            GroupError::NotEmpty => Code::NonEmptyGroup,
            GroupError::MaxSizeReached | GroupError::TooManyGroups | GroupError::OverBudget => {
                Code::GroupMaxSizeReached
            }
            GroupError::InconsistentProtocol => Code::InconsistentGroupProtocol,
            GroupError::MemberIdRequired => Code::MemberIdRequired,
            GroupError::UnknownMemberId => Code::UnknownMemberId,
            GroupError::FencedInstanceId => Code::FencedInstanceId,
            GroupError::UnreleasedInstanceId => Code::UnreleasedInstanceId,
            GroupError::IllegalGeneration => Code::IllegalGeneration,
            GroupError::FencedMemberEpoch { .. } => Code::FencedMemberEpoch,
            GroupError::StaleMemberEpoch => Code::StaleMemberEpoch,
            GroupError::CommitVersionTooOld => Code::UnsupportedVersion,
            GroupError::RebalanceInProgress => Code::RebalanceInProgress,
            GroupError::MetadataTooLarge => Code::OffsetMetadataTooLarge,
            GroupError::CommitTooLarge => Code::InvalidCommitOffsetSize,
            GroupError::SubscribedToTopic => Code::GroupSubscribedToTopic,
        };
        Failure::new(code, error)
    }
}

impl From<TransactionError> for Failure {
    fn from(error: TransactionError) -> Failure {
        let code = match error {
            TransactionError::InvalidProducerIdMapping => Code::InvalidProducerIdMapping,
            TransactionError::ProducerFenced => Code::ProducerFenced,
            TransactionError::ConcurrentTransactions => Code::ConcurrentTransactions,
            TransactionError::InvalidState => Code::InvalidTxnState,
            TransactionError::PartitionNotAdded => Code::TransactionAbortable,
            TransactionError::OutOfProducerIds => Code::CoordinatorLoadInProgress,
            TransactionError::OverBudget => Code::PolicyViolation,
        };
        Failure::new(code, error)
    }
}

impl From<Unserved> for Failure {
    fn from(cause: Unserved) -> Failure {
        match cause {
            Unserved::Elsewhere => Failure::new(Code::NotCoordinator, "another broker serves it"),
            Unserved::Loading => {
                Failure::new(Code::CoordinatorLoadInProgress, "it is being loaded")
            }
            Unserved::Uncommitted => Failure::new(
                Code::CoordinatorNotAvailable,
                "its partition of the internal topic has too few replicas in sync, or no room",
            ),
            Unserved::Unreadable => Failure::new(
                Code::CoordinatorNotAvailable,
                "its partition of the internal topic holds a record that this release cannot read",
            ),
        }
    }
}

impl From<AdminRejection> for Failure {
    fn from(refusal: AdminRejection) -> Failure {
        let code = match refusal.reason() {
            Reason::InvalidRequest => Code::InvalidRequest,
            Reason::InvalidName => Code::InvalidTopicException,
            Reason::InvalidPartitions => Code::InvalidPartitions,
            Reason::InvalidReplicationFactor | Reason::AwaitingBrokers => {
                Code::InvalidReplicationFactor
            }
            Reason::InvalidAssignment => Code::InvalidReplicaAssignment,
            Reason::InvalidConfig => Code::InvalidConfig,
            Reason::AlreadyExists => Code::TopicAlreadyExists,
            Reason::UnknownTopic => Code::UnknownTopicId,
            Reason::UnknownPartition => Code::UnknownTopicOrPartition,
            Reason::UnknownCredential => Code::ResourceNotFound,
            Reason::NotMoving => Code::NoReassignmentInProgress,
            Reason::Owned => Code::PolicyViolation,
            Reason::ElectionNotNeeded => Code::ElectionNotNeeded,
            Reason::PreferredUnavailable => Code::PreferredLeaderNotAvailable,
        };
        Failure::new(code, refusal.message)
    }
}

/// A call to the coordinator that failed may still have taken effect, which a timeout says.
impl From<Status> for Failure {
    fn from(status: Status) -> Failure {
        Failure::new(
            Code::RequestTimedOut,
            format!("no coordinator answered: {}", status.message()),
        )
    }
}
