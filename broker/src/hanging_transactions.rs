//! Ending the transactions that a loss has left open, which would block `read_committed` for ever.
//!
//! A leader asks every transaction coordinator about each transaction that stays open. It writes a
//! marker itself only if all of them respond, and none is going to write one.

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
use millrace_transactions::{OpenTransaction, ProducerIdAndEpoch, Resolution};
use tokio::time::{sleep, timeout};
use tonic::Status;

use crate::hosted::Hosted;
use crate::node::Node;
use crate::shards::{Access, Transactions, seat_at, write_marker};

/// A transaction is checked once two searches in a row have found it open.
const SEARCH_INTERVAL: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(8);
const MAX_CHECKED_TOGETHER: usize = 10_000;

/// A transaction that is open in a partition that this broker leads.
struct Candidate {
    hosted: Arc<Hosted>,
    leader_epoch: LeaderEpoch,
    producer: ProducerState,
}

pub(crate) async fn run(node: Arc<Node>) {
    let mut seen = BTreeSet::new();
    loop {
        sleep(SEARCH_INTERVAL).await;
        let mut candidates = find_open(&node).await;
        let earlier = std::mem::replace(&mut seen, candidates.iter().map(Candidate::id).collect());
        candidates.retain(|candidate| earlier.contains(&candidate.id()));
        for candidates in candidates.chunks(MAX_CHECKED_TOGETHER) {
            let Some(resolutions) = ask_coordinators(&node, candidates).await else { break };
            let resolved = candidates.iter().zip(resolutions);
            join_all(resolved.map(|(candidate, resolution)| candidate.end(&node, resolution)))
                .await;
        }
    }
}

async fn find_open(node: &Arc<Node>) -> Vec<Candidate> {
    let mut candidates = Vec::new();
    for hosted in node.all_replicas().into_iter().filter(|hosted| hosted.is_leading()) {
        hosted.with(node, |replica| {
            let Ok(ServingReplica { log, leader_epoch, .. }) = replica.serving(None) else {
                return;
            };
            // The transactions that a mirror has copied are ended by its source, or by its promotion.
            for producer in log
                .producers_with_open_transaction()
                .filter(|it| it.id & MIRRORED_PRODUCER_BIT == 0)
            {
                candidates.push(Candidate { hosted: hosted.clone(), leader_epoch, producer });
            }
        });
        tokio::task::consume_budget().await;
    }
    candidates
}

/// `None` unless every partition of `__transaction_state` has been searched.
///
/// The state is read after the candidates were found. So it names no transaction coordinator from
/// before the one that admitted them, which might not know of them.
async fn ask_coordinators(node: &Arc<Node>, candidates: &[Candidate]) -> Option<Vec<Resolution>> {
    let (state, mut by_leader) = (node.state(), BTreeMap::<BrokerId, Vec<i32>>::new());
    for (id, partition) in state.topic_by_name(TRANSACTIONS_TOPIC)?.partitions_by_id() {
        by_leader.entry(partition.leader?).or_default().push(id.index);
    }
    let transactions = Vec::from_iter(candidates.iter().map(Candidate::to_proto));
    let calls = by_leader.into_iter().map(|(leader, coordinator_partitions)| {
        let request = CheckTransactionsRequest {
            cluster_id: state.id().map(Into::into),
            sequence: state.position().sequence.0,
            coordinator_partitions,
            transactions: transactions.clone(),
        };
        timeout(CALL_TIMEOUT, call(node, leader, request))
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
    node: &Arc<Node>,
    broker: BrokerId,
    request: CheckTransactionsRequest,
) -> Option<CheckTransactionsResponse> {
    if broker == node.id {
        return serve_check(node, request).await.ok();
    }
    let mut client = node.peers.client(node, node.state().broker(broker)?);
    Some(client.check_transactions(request).await.ok()?.into_inner())
}

pub(crate) async fn serve_check(
    node: &Arc<Node>,
    request: CheckTransactionsRequest,
) -> Result<CheckTransactionsResponse, Status> {
    node.admit_peer(request.cluster_id)?;
    let open: Option<Vec<_>> = request.transactions.into_iter().map(from_proto).collect();
    let open = open.ok_or_else(|| Status::invalid_argument("a transaction is malformed"))?;
    let unserved = || Status::unavailable("this broker does not serve those transactional ids");
    let caught_up =
        timeout(CALL_TIMEOUT, node.await_sequence(MetadataSequence(request.sequence))).await;
    caught_up.map_err(|_| unserved())?;
    let (state, mut response) = (node.state(), CheckTransactionsResponse::default());
    let topic = state.topic_by_name(TRANSACTIONS_TOPIC).ok_or_else(unserved)?.id;
    for index in request.coordinator_partitions {
        let seat = seat_at::<Transactions>(node, &state, PartitionId { topic, index });
        let seat = seat.ok_or_else(unserved)?;
        let resolutions =
            seat.ask(node, "", Access::Any, |shard, _| shard.resolve_hanging(&open)).await;
        for (index, resolution) in (0..).zip(resolutions.map_err(|_| unserved())?) {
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

fn from_proto(asked: check_transactions_request::Transaction) -> Option<OpenTransaction> {
    let producer =
        ProducerIdAndEpoch { id: asked.producer_id, epoch: asked.producer_epoch.try_into().ok()? };
    Some(OpenTransaction { partition: asked.partition?.into(), producer })
}

impl Candidate {
    fn id(&self) -> (PartitionId, Option<Offset>) {
        (self.hosted.id(), self.producer.transaction_first_offset)
    }

    fn to_proto(&self) -> check_transactions_request::Transaction {
        check_transactions_request::Transaction {
            partition: Some(self.hosted.id().into()),
            producer_id: self.producer.id,
            producer_epoch: self.producer.epoch.into(),
        }
    }

    /// If this fails, the next search finds the transaction again.
    async fn end(&self, node: &Arc<Node>, resolution: Resolution) {
        if resolution == Resolution::Wait {
            return;
        }
        let ProducerState { id, epoch, end_offset: end, coordinator_epoch, .. } = self.producer;
        // It keeps both epochs, so that it fences neither the producer nor a transaction coordinator.
        let commits = resolution == Resolution::Commit;
        let marker = TransactionMarker {
            producer_id: id,
            producer_epoch: epoch,
            is_commit: commits,
            coordinator_epoch,
        };
        // A marker or a batch that has come since would make the resolution one of another transaction.
        let check = |serving: ServingReplica<'_>| {
            let is_unchanged = serving.leader_epoch == self.leader_epoch
                && serving.log.producer(id).is_some_and(|present| present.end_offset == end);
            if is_unchanged { Ok(()) } else { Err(ReplicaError::LateMarker) }
        };
        if let Ok(Ok(())) = write_marker(node, &self.hosted, marker, check).await {
            tracing::warn!(
                partition = %self.hosted.id(),
                producer = id,
                first_offset = self.producer.transaction_first_offset.map(|offset| offset.0),
                commits,
                "ended a transaction that a loss had left open"
            );
        }
    }
}
