//! The APIs by which a producer runs its transactions.

pub(super) mod admin;
pub(super) mod enlist;
pub(super) mod markers;
pub(super) mod writes;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{
    AddOffsetsToTxnRequest, AddOffsetsToTxnResponse, AddPartitionsToTxnRequest,
    AddPartitionsToTxnResponse, EndTxnRequest, EndTxnResponse, InitProducerIdRequest,
};
use millrace_groups::GroupContext;
use millrace_ids::PartitionId;
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_metadata::access::Operation;
use millrace_metadata::proto;
use millrace_metadata::settings::{ClusterSettings, OFFSETS_TOPIC, is_internal_topic};
use millrace_transactions::{ProducerIdAndEpoch, TransactionError};
use tonic::Status;

use super::codes::{Failure, error_of};
use super::producer_id::next_producer_id;
use super::{lookup, millis, topics};
use crate::api::caller::Caller;
use crate::node::Node;
use crate::shards::{Access, Transactions, context_of, partition_of, seat_of};

/// The last transaction's markers mostly take a round trip, far less than a client's backoff.
const PAUSES_MS: [u64; 12] = [1, 1, 2, 2, 4, 8, 16, 32, 64, 128, 256, 512];
/// Of AddPartitionsToTxn, AddOffsetsToTxn and EndTxn. For InitProducerId it is 4.
const FIRST_VERSION_WITH_FENCED: i16 = 2;
const FIRST_END_WITH_BUMP: i16 = 5;

/// Puts a request to the shard that holds `id`, again while its last transaction is ending.
async fn ask<T>(
    node: &Arc<Node>,
    id: &str,
    access: Access,
    ask: impl Fn(&mut Transactions, GroupContext<'_>) -> Result<T, TransactionError>,
) -> Result<T, Failure> {
    if id.is_empty() {
        return Err(Failure::new(Code::InvalidRequest, "a transactional id cannot be empty"));
    }
    let mut pauses_ms = PAUSES_MS.into_iter();
    loop {
        let outcome = seat_of::<Transactions>(node, id)?.ask(node, id, access, &ask).await?;
        let is_early = matches!(outcome, Err(TransactionError::ConcurrentTransactions));
        let Some(ms) = pauses_ms.next().filter(|_| is_early) else { return Ok(outcome?) };
        tokio::time::sleep(Duration::from_millis(ms)).await;
    }
}

pub(super) async fn init(
    node: &Arc<Node>,
    id: &str,
    request: &InitProducerIdRequest,
) -> Result<ProducerIdAndEpoch, Failure> {
    let timeout_ms = request.transaction_timeout_ms;
    if !id.is_empty()
        && (timeout_ms <= 0
            || millis(timeout_ms)
                > ClusterSettings::resolve(node.state().spec()).transaction_max_timeout)
    {
        return Err(Code::InvalidTransactionTimeout.into());
    }
    let stated =
        Some(ProducerIdAndEpoch { id: request.producer_id.0, epoch: request.producer_epoch })
            .filter(|it| it.id != -1);
    ask(node, id, Access::Write, |shard, around| {
        shard.handle_init_producer_id(
            id,
            stated,
            timeout_ms,
            || next_producer_id(node),
            context_of(around),
        )
    })
    .await
}

pub(super) async fn add_partitions(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: AddPartitionsToTxnRequest,
) -> AddPartitionsToTxnResponse {
    let (state, id, mut room) =
        (node.state(), &*request.v3_and_below_transactional_id, MAX_ELEMENTS);
    let from = ProducerIdAndEpoch {
        id: request.v3_and_below_producer_id.0,
        epoch: request.v3_and_below_producer_epoch,
    };
    let (admitted, mut topics) = (caller.on_transaction(Operation::Write, id), Vec::new());
    for asked in request.v3_and_below_topics.iter().filter(|it| !it.partitions.is_empty()) {
        let indexes = BTreeSet::from_iter(asked.partitions.iter().copied().take(room));
        room -= indexes.len();
        let topic = admitted.and_then(|()| {
            caller.on_topic(Operation::Write, &asked.name)?;
            match is_internal_topic(&asked.name) {
                true if state.is_secured() => Err(Code::TopicAuthorizationFailed),
                true => Err(Code::UnknownTopicOrPartition),
                false => lookup::named(&state, &asked.name),
            }
        });
        let find = |index| {
            let id = topic.and_then(|it| {
                it.partition(index).ok_or(Code::UnknownTopicOrPartition)?;
                Ok(PartitionId { topic: it.id, index })
            });
            (index, id)
        };
        topics.push((asked.name.clone(), Vec::from_iter(indexes.into_iter().map(find))));
    }
    let all: Option<Vec<PartitionId>> =
        topics.iter().flat_map(|(_, partitions)| partitions).map(|(_, id)| id.ok()).collect();
    let added = match all.filter(|_| admitted.is_ok()) {
        Some(all) => {
            ask(node, id, Access::Write, |shard, around| {
                shard.handle_add_partitions(id, from, &all, context_of(around))
            })
            .await
        }
        None => Err(Code::OperationNotAttempted.into()),
    };
    let results = topics.into_iter().map(|(name, partitions)| {
        let partitions = partitions.into_iter().map(|(index, id)| {
            let code = id.map_or_else(
                |code| code.code(),
                |_| code_in(version >= FIRST_VERSION_WITH_FENCED, &added),
            );
            AddPartitionsToTxnPartitionResult::default()
                .with_partition_index(index)
                .with_partition_error_code(code)
        });
        AddPartitionsToTxnTopicResult::default()
            .with_name(name)
            .with_results_by_partition(partitions.collect())
    });
    AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(results.collect())
}

pub(super) async fn add_offsets(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: AddOffsetsToTxnRequest,
) -> AddOffsetsToTxnResponse {
    let (id, from) = (
        &*request.transactional_id,
        ProducerIdAndEpoch { id: request.producer_id.0, epoch: request.producer_epoch },
    );
    let admitted = caller.on_transaction(Operation::Write, id);
    if let Err(code) = admitted.and_then(|()| caller.on_group(Operation::Read, &request.group_id)) {
        return AddOffsetsToTxnResponse::default().with_error_code(code.code());
    }
    topics::ensure_internal(node, OFFSETS_TOPIC).await;
    let added = match partition_of(&node.state(), OFFSETS_TOPIC, &request.group_id) {
        Some(home) => {
            ask(node, id, Access::Write, |shard, around| {
                shard.handle_add_partitions(id, from, &[home], context_of(around))
            })
            .await
        }
        None => Err(Code::CoordinatorNotAvailable.into()),
    };
    AddOffsetsToTxnResponse::default()
        .with_error_code(code_in(version >= FIRST_VERSION_WITH_FENCED, &added))
}

/// Answered once the outcome is committed. The markers follow.
pub(super) async fn end(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: EndTxnRequest,
) -> EndTxnResponse {
    let (id, from) = (
        &*request.transactional_id,
        ProducerIdAndEpoch { id: request.producer_id.0, epoch: request.producer_epoch },
    );
    if let Err(code) = caller.on_transaction(Operation::Write, id) {
        return EndTxnResponse::default().with_error_code(code.code());
    }
    let (commits, bumps) = (request.committed, version >= FIRST_END_WITH_BUMP);
    let ended = ask(node, id, Access::Write, |shard, around| {
        shard.handle_end_transaction(
            id,
            from,
            commits,
            bumps,
            || next_producer_id(node),
            context_of(around),
        )
    })
    .await;
    let response = EndTxnResponse::default()
        .with_error_code(code_in(version >= FIRST_VERSION_WITH_FENCED, &ended));
    match ended {
        Ok(next) if bumps => {
            response.with_producer_id(next.id.into()).with_producer_epoch(next.epoch)
        }
        _ => response,
    }
}

pub(super) fn code_in<T>(knows_fenced: bool, outcome: &Result<T, Failure>) -> i16 {
    match outcome {
        Err(Failure { code: Code::ProducerFenced, .. }) if !knows_fenced => {
            Code::InvalidProducerEpoch.code()
        }
        outcome => error_of(outcome).0,
    }
}

/// Returns the producer's epoch, if the call is from our own cluster.
fn admit_peer(node: &Node, cluster: Option<proto::Uuid>, epoch: i32) -> Result<i16, Status> {
    node.admit_peer(cluster)?;
    epoch.try_into().map_err(|_| Status::invalid_argument("the producer's epoch is out of range"))
}
