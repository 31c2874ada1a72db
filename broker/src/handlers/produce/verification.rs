//! Verifies that a Produce request's transactional batches belong to an open transaction.

use std::collections::BTreeMap;
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use millrace_broker_runtime::replica::Replicas;
use millrace_broker_runtime::transactions::TransactionVerifier;
use millrace_broker_runtime::{ApiError, MetadataCache};
use millrace_ids::PartitionId;
use millrace_kafka_wire::batch::BatchHeader;
use millrace_kafka_wire::request::{ProducePartition, ProduceRequest};
use millrace_metadata::access::{Operation, ResourceKind};
use millrace_metadata::settings::is_internal_topic;
use millrace_replica::VerificationGuard;
use millrace_transactions::ProducerIdAndEpoch;

use crate::handlers::call::Call;
use crate::handlers::lookup;

const FIRST_VERSION_WITH_ABORTABLE: i16 = 11;
pub(super) const FIRST_VERSION_THAT_ADDS_PARTITIONS: i16 = 12;

/// A partition in which the transaction is already open needs no guard.
pub(super) type Verification = Result<Option<VerificationGuard>, ApiError>;

pub(super) struct ProduceVerifier {
    pub(super) metadata: Arc<MetadataCache>,
    pub(super) replicas: Arc<Replicas>,
    pub(super) verifier: Arc<TransactionVerifier>,
}

impl ProduceVerifier {
    /// Returns an entry for each transactional batch that the caller may write, or no entries if the
    /// batches are from several producers. Fails if the caller may not write in the transaction.
    pub(super) async fn verify(
        &self,
        Call { caller, version, .. }: Call<'_>,
        request: &ProduceRequest,
    ) -> Result<BTreeMap<PartitionId, Verification>, Code> {
        let Some(transactional_id) = &request.transactional_id else { return Ok(BTreeMap::new()) };
        let (image, mut replicas, mut first_producer) = (self.metadata.image(), Vec::new(), None);
        for requested in &request.topics {
            let writable_topic = lookup::topic(&image, &requested.topic).ok().filter(|topic| {
                !is_internal_topic(&topic.name)
                    && caller.is_allowed(Operation::Write, ResourceKind::Topic, &topic.name)
            });
            for partition in &requested.partitions {
                let Some(producer) = transactional_producer(partition) else { continue };
                if first_producer.is_none() {
                    caller.authorize_transactional_id(Operation::Write, transactional_id)?;
                }
                if *first_producer.get_or_insert(producer) != producer {
                    return Ok(BTreeMap::new());
                }
                if let Some(topic) = writable_topic
                    && let Ok(replica) = lookup::replica(&self.replicas, Ok(topic), partition.index)
                {
                    replicas.push(replica);
                }
            }
        }
        let Some(producer) = first_producer.filter(|_| !replicas.is_empty()) else {
            return Ok(BTreeMap::new());
        };
        let should_add = version >= FIRST_VERSION_THAT_ADDS_PARTITIONS;
        // This is boxed, so that requests without a transaction do not carry its state.
        let guards =
            Box::pin(self.verifier.verify(transactional_id, producer, &replicas, should_add)).await;
        let verifications =
            guards.into_iter().map(|guard| guard.map_err(|code| produce_error(version, code)));
        Ok(replicas.iter().map(|replica| replica.id()).zip(verifications).collect())
    }
}

pub(super) fn producer_of(header: &BatchHeader) -> ProducerIdAndEpoch {
    ProducerIdAndEpoch { id: header.producer_id, epoch: header.producer_epoch }
}

pub(super) fn outside_transaction_error() -> ApiError {
    let message = "the batch is transactional, and the request is not, or is another's";
    ApiError::new(Code::TransactionalIdAuthorizationFailed, message)
}

fn transactional_producer(partition: &ProducePartition) -> Option<ProducerIdAndEpoch> {
    let header = BatchHeader::parse(partition.records.as_deref()?).ok()?;
    header.is_transactional().then(|| producer_of(&header))
}

/// Translates a verification's error into one that a producer of this version understands.
fn produce_error(version: i16, code: Code) -> ApiError {
    let not_added = "the partition has not been added to an open transaction";
    match code {
        // A producer retries after this code, but not after the codes of coordinators.
        Code::CoordinatorNotAvailable => {
            ApiError::new(Code::NotEnoughReplicas, "the transaction's coordinator cannot be asked")
        }
        Code::TransactionAbortable if version < FIRST_VERSION_WITH_ABORTABLE => {
            ApiError::new(Code::InvalidTxnState, not_added)
        }
        Code::TransactionAbortable => ApiError::new(code, not_added),
        Code::InvalidProducerEpoch => {
            ApiError::new(code, "the producer has been fenced, or its transaction has ended")
        }
        code => code.into(),
    }
}
