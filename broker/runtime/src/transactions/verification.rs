//! Ensures that no batch opens a transaction in a partition unless the transaction coordinator will also
//! end it there (KIP-890).

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use millrace_ids::PartitionId;
use millrace_metadata::settings::TRANSACTIONS_TOPIC;
use millrace_replica::VerificationGuard;
use millrace_rpc::proto::{AddPartitionsRequest, PartitionErrorCodes};
use millrace_transactions::ProducerIdAndEpoch;
use millrace_transactions::TransactionError::ConcurrentTransactions;
use tonic::Status;

use super::coordinator::TransactionRequests;
use super::markers::decode_producer_epoch;
use crate::api_error::ApiError;
use crate::coordinator_runtime::{Access, partition_for_key};
use crate::metadata_cache::MetadataCache;
use crate::peers::{PartitionResults, Peers, encode_results};
use crate::replica::LocalReplica;

/// The marker of the producer's last transaction often arrives while the coordinator is being asked,
/// which invalidates the guard. The verification is then repeated.
const MAX_ROUNDS: usize = 3;

/// A result for each replica. A replica in which the transaction is already open needs no guard.
type Guards = Vec<Result<Option<VerificationGuard>, Code>>;

#[derive(Debug)]
pub struct TransactionVerifier {
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) transactions: TransactionRequests,
}

#[derive(Clone, Copy)]
struct Verification<'a> {
    transactional_id: &'a str,
    producer: ProducerIdAndEpoch,
    should_add: bool,
}

impl TransactionVerifier {
    /// Returns a verification guard for each replica, which the append must present. With `should_add`, the
    /// partitions are added to the transaction. Otherwise the producer must have added them.
    pub async fn verify(
        &self,
        transactional_id: &str,
        producer: ProducerIdAndEpoch,
        replicas: &[Arc<LocalReplica>],
        should_add: bool,
    ) -> Guards {
        let current_guards = || {
            let guard_of = |replica: &Arc<LocalReplica>| {
                let guard = replica.with(|replica| {
                    replica.serving(None)?.verification_guard(producer.id, producer.epoch)
                });
                guard.map_err(|error| ApiError::from(error).code)
            };
            Guards::from_iter(replicas.iter().map(guard_of))
        };
        let verification = Verification { transactional_id, producer, should_add };
        let mut guards = current_guards();
        for round in 1..=MAX_ROUNDS {
            let before = guards.clone();
            self.confirm(verification, replicas, &mut guards).await;
            let after = current_guards();
            if after == before || round == MAX_ROUNDS {
                break;
            }
            guards = after;
        }
        guards
    }

    /// Asks the transaction coordinator in one call, and replaces each guard that it rejects with the error.
    async fn confirm(
        &self,
        verification: Verification<'_>,
        replicas: &[Arc<LocalReplica>],
        guards: &mut Guards,
    ) {
        let unverified =
            replicas.iter().zip(&*guards).filter(|(_, guard)| matches!(guard, Ok(Some(_))));
        let partitions: Vec<PartitionId> = unverified.map(|(replica, _)| replica.id()).collect();
        if partitions.is_empty() {
            return;
        }
        let results = self.ask_coordinator(verification, &partitions).await;
        let results =
            results.unwrap_or_else(|| vec![Err(Code::CoordinatorNotAvailable); partitions.len()]);
        for (guard, result) in
            guards.iter_mut().filter(|guard| matches!(guard, Ok(Some(_)))).zip(results)
        {
            match result {
                Ok(()) => {}
                Err(Code::ProducerFenced) => *guard = Err(Code::InvalidProducerEpoch),
                Err(
                    Code::NotCoordinator
                    | Code::CoordinatorLoadInProgress
                    | Code::ConcurrentTransactions,
                ) => {
                    *guard = Err(Code::CoordinatorNotAvailable);
                }
                Err(code) => *guard = Err(code),
            }
        }
    }

    async fn ask_coordinator(
        &self,
        verification: Verification<'_>,
        partitions: &[PartitionId],
    ) -> Option<PartitionResults> {
        let Verification { transactional_id, producer, should_add } = verification;
        let image = self.metadata.image();
        let Some(state_partition) = partition_for_key(&image, TRANSACTIONS_TOPIC, transactional_id)
        else {
            return Some(vec![Err(Code::InvalidProducerIdMapping); partitions.len()]);
        };
        let coordinator = image.partition(state_partition)?.leader?;
        if coordinator == self.metadata.broker_id() {
            return Some(self.verify_as_coordinator(verification, partitions).await);
        }
        let request = AddPartitionsRequest {
            cluster_id: image.id().map(Into::into),
            transactional_id: transactional_id.to_owned(),
            producer_id: producer.id,
            producer_epoch: producer.epoch.into(),
            partitions: partitions.iter().map(|&id| id.into()).collect(),
            should_add,
        };
        self.peers
            .write(coordinator, partitions.len(), |mut client| async move {
                client.enlist(request).await
            })
            .await
    }

    pub(crate) async fn serve(
        &self,
        request: AddPartitionsRequest,
    ) -> Result<PartitionErrorCodes, Status> {
        self.metadata.check_cluster_id(request.cluster_id)?;
        let verification = Verification {
            transactional_id: &request.transactional_id,
            producer: ProducerIdAndEpoch {
                id: request.producer_id,
                epoch: decode_producer_epoch(request.producer_epoch)?,
            },
            should_add: request.should_add,
        };
        let partitions: Vec<PartitionId> = request.partitions.into_iter().map(Into::into).collect();
        Ok(encode_results(self.verify_as_coordinator(verification, &partitions).await))
    }

    async fn verify_as_coordinator(
        &self,
        verification: Verification<'_>,
        partitions: &[PartitionId],
    ) -> PartitionResults {
        let Verification { transactional_id, producer, should_add } = verification;
        let verified =
            self.transactions.request(transactional_id, Access::Any, |coordinator, context| {
                if should_add {
                    coordinator.handle_add_partitions(
                        transactional_id,
                        producer,
                        partitions,
                        context,
                    )?;
                }
                let results = coordinator.verify_partitions(transactional_id, producer, partitions);
                // This error concerns the producer, so it is the same for every partition.
                if results.first() == Some(&Err(ConcurrentTransactions)) {
                    return Err(ConcurrentTransactions);
                }
                Ok(results)
            });
        match verified.await {
            Ok(results) => results
                .into_iter()
                .map(|result| result.map_err(|error| ApiError::from(error).code))
                .collect(),
            Err(error) => vec![Err(error.code); partitions.len()],
        }
    }
}
