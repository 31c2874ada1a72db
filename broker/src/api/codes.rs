//! The one place where errors become Kafka's codes.

use kafka_protocol::ResponseError as Code;
use millrace_log::{AppendError, LogError};
use millrace_replica::ReplicaError;
use millrace_rpc::proto::Refusal;
use millrace_rpc::proto::refusal::Reason;
use millrace_wire::batch::BatchError;
use tonic::Status;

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

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Failure {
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
            Reason::Owned => Code::PolicyViolation,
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
