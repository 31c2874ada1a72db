//! Ends the transactions that a loss of records has left open, which would block `read_committed` for ever.
//!
//! A partition's leader asks every transaction coordinator about each transaction that stays open. It writes
//! a marker itself only if all of them respond, and none of them is going to write one.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use millrace_ids::{BrokerId, LeaderEpoch, MetadataSequence, Offset, PartitionId};
use millrace_kafka_wire::batch::{MIRRORED_PRODUCER_BIT, TransactionMarker};
use millrace_log::ProducerState;
use millrace_metadata::settings::TRANSACTIONS_TOPIC;
use millrace_replica::{ReplicaError, ServingReplica};
use millrace_rpc::proto::{
    CheckTransactionsRequest, CheckTransactionsResponse, check_transactions_request,
};
use millrace_runtime::Runtime;
use millrace_transactions::{OpenTransaction, ProducerIdAndEpoch, Resolution};
use tonic::Status;

use super::coordinator::TransactionCoordinators;
use super::markers::MarkerWriter;
use crate::coordinator_runtime::Access;
use crate::metadata_cache::MetadataCache;
use crate::peers::Peers;
use crate::replica::{LocalReplica, Replicas};

/// A transaction is checked once two searches in a row have found it open.
const SEARCH_INTERVAL: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_CHECKED_TOGETHER: usize = 10_000;

#[derive(Debug)]
pub(crate) struct HangingTransactions {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) coordinators: Arc<TransactionCoordinators>,
    pub(crate) markers: Arc<MarkerWriter>,
}

/// A transaction that is open in a partition that this broker leads.
struct Candidate {
    replica: Arc<LocalReplica>,
    leader_epoch: LeaderEpoch,
    producer: ProducerState,
}

impl HangingTransactions {
    pub(crate) async fn run(self: Arc<Self>) {
        let mut seen = BTreeSet::new();
        loop {
            self.runtime.sleep(SEARCH_INTERVAL).await;
            let mut candidates = self.find_open().await;
            let seen_before =
                std::mem::replace(&mut seen, candidates.iter().map(Candidate::id).collect());
            candidates.retain(|candidate| seen_before.contains(&candidate.id()));
            for candidates in candidates.chunks(MAX_CHECKED_TOGETHER) {
                let Some(resolutions) = self.ask_coordinators(candidates).await else { break };
                let resolved = candidates.iter().zip(resolutions);
                join_all(resolved.map(|(candidate, resolution)| self.end(candidate, resolution)))
                    .await;
            }
        }
    }

    async fn find_open(&self) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for local in self.replicas.all().into_iter().filter(|replica| replica.is_leader()) {
            local.with(|replica| {
                let Ok(ServingReplica { log, leader_epoch, .. }) = replica.serving(None) else {
                    return;
                };
                for producer in log.producers_with_open_transaction() {
                    // A transaction that a mirror has copied is ended by the source, or by the mirror's promotion.
                    if producer.id & MIRRORED_PRODUCER_BIT == 0 {
                        candidates.push(Candidate {
                            replica: local.clone(),
                            leader_epoch,
                            producer,
                        });
                    }
                }
            });
            tokio::task::consume_budget().await;
        }
        candidates
    }

    /// Returns `None` unless every partition of `__transaction_state` has been searched.
    ///
    /// The metadata image is read after the candidates were found. So it names no transaction coordinator
    /// older than the one that verified them, which might not know of them.
    async fn ask_coordinators(&self, candidates: &[Candidate]) -> Option<Vec<Resolution>> {
        let image = self.metadata.image();
        let mut by_leader = BTreeMap::<BrokerId, Vec<i32>>::new();
        for (id, partition) in image.topic_by_name(TRANSACTIONS_TOPIC)?.partitions_by_id() {
            by_leader.entry(partition.leader?).or_default().push(id.index);
        }
        let transactions = Vec::from_iter(candidates.iter().map(Candidate::encode));
        let calls = by_leader.into_iter().map(|(leader, coordinator_partitions)| {
            let request = CheckTransactionsRequest {
                cluster_id: image.id().map(Into::into),
                sequence: image.position().sequence.0,
                coordinator_partitions,
                transactions: transactions.clone(),
            };
            self.runtime.timeout(CALL_TIMEOUT, self.call(leader, request))
        });
        let mut resolutions = vec![Resolution::Abort; candidates.len()];
        for response in join_all(calls).await {
            let CheckTransactionsResponse { pending, committed } = response.ok()??;
            for (indexes, found) in [(pending, Resolution::Wait), (committed, Resolution::Commit)] {
                for index in indexes {
                    let resolution = resolutions.get_mut(index as usize)?;
                    *resolution = found.max(*resolution);
                }
            }
        }
        Some(resolutions)
    }

    async fn call(
        &self,
        broker: BrokerId,
        request: CheckTransactionsRequest,
    ) -> Option<CheckTransactionsResponse> {
        if broker == self.metadata.broker_id() {
            return self.serve(request).await.ok();
        }
        let mut client = self.peers.client(self.metadata.image().broker(broker)?);
        Some(client.check_transactions(request).await.ok()?.into_inner())
    }

    /// Responds as the transaction coordinator.
    pub(crate) async fn serve(
        &self,
        request: CheckTransactionsRequest,
    ) -> Result<CheckTransactionsResponse, Status> {
        self.metadata.check_cluster_id(request.cluster_id)?;
        let open: Option<Vec<_>> =
            request.transactions.into_iter().map(decode_transaction).collect();
        let open = open.ok_or_else(|| Status::invalid_argument("a transaction is malformed"))?;
        let not_coordinator =
            || Status::unavailable("this broker is not the coordinator of those transactional ids");
        let caught_up = self.metadata.wait_for_sequence(MetadataSequence(request.sequence));
        self.runtime.timeout(CALL_TIMEOUT, caught_up).await.map_err(|_| not_coordinator())?;
        let image = self.metadata.image();
        let topic = image.topic_by_name(TRANSACTIONS_TOPIC).ok_or_else(not_coordinator)?.id;
        let mut response = CheckTransactionsResponse::default();
        for index in request.coordinator_partitions {
            let partition = self.coordinators.for_partition(&image, PartitionId { topic, index });
            let partition = partition.ok_or_else(not_coordinator)?;
            let resolutions = partition
                .request("", Access::Any, |coordinator, _| coordinator.resolve_hanging(&open))
                .await;
            for (index, resolution) in (0..).zip(resolutions.map_err(|_| not_coordinator())?) {
                match resolution {
                    Resolution::Wait => response.pending.push(index),
                    Resolution::Commit => response.committed.push(index),
                    Resolution::Abort => {}
                }
            }
            tokio::task::consume_budget().await;
        }
        Ok(response)
    }

    /// If this fails, the next search finds the transaction again.
    async fn end(&self, candidate: &Candidate, resolution: Resolution) {
        if resolution == Resolution::Wait {
            return;
        }
        let ProducerState { id, epoch, end_offset, coordinator_epoch, .. } = candidate.producer;
        let is_commit = resolution == Resolution::Commit;
        // The marker keeps both epochs, so that it fences neither the producer nor a transaction coordinator.
        let marker = TransactionMarker {
            producer_id: id,
            producer_epoch: epoch,
            is_commit,
            coordinator_epoch,
        };
        // After a later marker or batch, the resolution would apply to another transaction.
        let check = |serving: ServingReplica<'_>| {
            let is_unchanged = serving.leader_epoch == candidate.leader_epoch
                && serving.log.producer(id).is_some_and(|present| present.end_offset == end_offset);
            if is_unchanged { Ok(()) } else { Err(ReplicaError::LateMarker) }
        };
        if self.markers.write_if(&candidate.replica, marker, check).await.is_ok() {
            tracing::warn!(
                partition = %candidate.replica.id(),
                producer = id,
                first_offset = candidate.producer.transaction_first_offset.map(|offset| offset.0),
                commits = is_commit,
                "ended a transaction that a loss had left open"
            );
        }
    }
}

impl Candidate {
    fn id(&self) -> (PartitionId, Option<Offset>) {
        (self.replica.id(), self.producer.transaction_first_offset)
    }

    fn encode(&self) -> check_transactions_request::Transaction {
        check_transactions_request::Transaction {
            partition: Some(self.replica.id().into()),
            producer_id: self.producer.id,
            producer_epoch: self.producer.epoch.into(),
        }
    }
}

fn decode_transaction(
    transaction: check_transactions_request::Transaction,
) -> Option<OpenTransaction> {
    let producer = ProducerIdAndEpoch {
        id: transaction.producer_id,
        epoch: transaction.producer_epoch.try_into().ok()?,
    };
    Some(OpenTransaction { partition: transaction.partition?.into(), producer })
}
