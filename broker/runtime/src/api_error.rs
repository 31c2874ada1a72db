//! The one place where errors become Kafka's error codes.

use kafka_protocol::ResponseError as Code;
use millrace_groups::GroupError;
use millrace_kafka_wire::batch::{BatchError, InvalidRecords};
use millrace_log::{AppendError, LogError};
use millrace_replica::ReplicaError;
use millrace_rpc::proto::AdminRejection;
use millrace_rpc::proto::admin_rejection::Reason;
use millrace_transactions::TransactionError;
use tonic::Status;

use crate::coordinator_runtime::CoordinatorError;

/// Why a request, or its part for one topic or partition, was not carried out.
#[derive(Clone, Debug)]
pub struct ApiError {
    pub code: Code,
    pub message: Option<String>,
    /// The records of a rejected batch that are at fault.
    pub invalid_records: Option<Box<InvalidRecords>>,
}

impl ApiError {
    pub fn new(code: Code, message: impl ToString) -> ApiError {
        ApiError { code, message: Some(message.to_string()), invalid_records: None }
    }
}

impl From<Code> for ApiError {
    fn from(code: Code) -> ApiError {
        ApiError { code, message: None, invalid_records: None }
    }
}

impl From<ReplicaError> for ApiError {
    fn from(error: ReplicaError) -> ApiError {
        let code = match &error {
            ReplicaError::NotLeader => Code::NotLeaderOrFollower,
            ReplicaError::FencedLeaderEpoch => Code::FencedLeaderEpoch,
            ReplicaError::UnknownLeaderEpoch => Code::UnknownLeaderEpoch,
            ReplicaError::NotEnoughReplicas { .. } => Code::NotEnoughReplicas,
            // A producer retries after this code, and the transaction is then verified again.
            ReplicaError::VerificationGuardOutdated => Code::NotEnoughReplicas,
            ReplicaError::Mirrored | ReplicaError::ReadOnly => Code::PolicyViolation,
            // Only a mirror gets these errors.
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
        ApiError::new(code, error)
    }
}

/// The details name the broker's files, so they are logged and never sent to a client.
impl From<LogError> for ApiError {
    fn from(_: LogError) -> ApiError {
        Code::KafkaStorageError.into()
    }
}

impl From<BatchError> for ApiError {
    fn from(error: BatchError) -> ApiError {
        let described = ApiError::new(error.code(), &error);
        match error {
            BatchError::InvalidRecords(invalid) => {
                ApiError { invalid_records: Some(invalid), ..described }
            }
            _ => described,
        }
    }
}

impl From<GroupError> for ApiError {
    fn from(error: GroupError) -> ApiError {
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
            GroupError::UnknownMemberId | GroupError::IncompleteJoin => Code::UnknownMemberId,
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
        ApiError::new(code, error)
    }
}

impl From<TransactionError> for ApiError {
    fn from(error: TransactionError) -> ApiError {
        let code = match error {
            TransactionError::InvalidProducerIdMapping => Code::InvalidProducerIdMapping,
            TransactionError::ProducerFenced => Code::ProducerFenced,
            TransactionError::ConcurrentTransactions => Code::ConcurrentTransactions,
            TransactionError::InvalidState => Code::InvalidTxnState,
            TransactionError::PartitionNotAdded => Code::TransactionAbortable,
            TransactionError::OutOfProducerIds => Code::CoordinatorLoadInProgress,
            TransactionError::OverBudget => Code::PolicyViolation,
        };
        ApiError::new(code, error)
    }
}

impl From<CoordinatorError> for ApiError {
    fn from(cause: CoordinatorError) -> ApiError {
        match cause {
            CoordinatorError::NotCoordinator => {
                ApiError::new(Code::NotCoordinator, "another broker is the coordinator")
            }
            CoordinatorError::Loading => ApiError::new(
                Code::CoordinatorLoadInProgress,
                "the coordinator is loading its state",
            ),
            CoordinatorError::Uncommitted => ApiError::new(
                Code::CoordinatorNotAvailable,
                "its partition of the internal topic has too few replicas in sync, or no room",
            ),
            CoordinatorError::Unreadable => ApiError::new(
                Code::CoordinatorNotAvailable,
                "its partition of the internal topic holds a record that this release cannot read",
            ),
        }
    }
}

impl From<AdminRejection> for ApiError {
    fn from(rejection: AdminRejection) -> ApiError {
        let code = match rejection.reason() {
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
        ApiError::new(code, rejection.message)
    }
}

/// A call to the coordinator that failed may still have taken effect, which is what a timeout means to a client.
impl From<Status> for ApiError {
    fn from(status: Status) -> ApiError {
        ApiError::new(
            Code::RequestTimedOut,
            format!("no coordinator answered: {}", status.message()),
        )
    }
}
