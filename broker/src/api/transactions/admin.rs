//! ListTransactions, DescribeTransactions and DescribeProducers.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::{
    DescribeProducersRequest, DescribeProducersResponse, DescribeTransactionsRequest,
    DescribeTransactionsResponse, ListTransactionsRequest, ListTransactionsResponse, TopicName,
    TransactionalId, describe_transactions_response as described,
    list_transactions_response as listed,
};
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_metadata::access::{Operation, ResourceKind};
use millrace_transactions::TransactionMetadata;

use super::ask;
use crate::api::caller::Caller;
use crate::api::codes::{Failure, error_of};
use crate::api::lookup;
use crate::api::repeats::distinct;
use crate::node::Node;
use crate::shards::{Access, Transactions, Unserved, all_seats};

/// As Kafka spells them. The last two are never shown.
const STATES: [&str; 8] = [
    "Empty",
    "Ongoing",
    "PrepareCommit",
    "PrepareAbort",
    "CompleteCommit",
    "CompleteAbort",
    "Dead",
    "PrepareEpochFence",
];

pub(in crate::api) async fn list(
    node: &Arc<Node>,
    caller: &Caller,
    request: ListTransactionsRequest,
) -> ListTransactionsResponse {
    let failed = |code: Code| ListTransactionsResponse::default().with_error_code(code.code());
    let pattern = request.transactional_id_pattern.as_deref().filter(|it| !it.is_empty());
    let Ok(pattern) = pattern.map(millrace_metadata::pattern::compile_full_match).transpose()
    else {
        return failed(Code::InvalidRegularExpression);
    };
    let states: BTreeSet<_> = request.state_filters.into_iter().collect();
    let producers: HashSet<i64> =
        request.producer_id_filters.iter().map(|id| id.0).take(MAX_ELEMENTS).collect();
    let now = node.clock.wall();
    let is_wanted = |id: &str, it: &TransactionMetadata| {
        (states.is_empty() || states.contains(it.state_name().as_bytes()))
            && (producers.is_empty() || producers.contains(&it.producer.id))
            && (request.duration_filter < 0
                || now.0 - it.start_timestamp.map_or(-1, |at| at.0) > request.duration_filter)
            && caller.may(Operation::Describe, ResourceKind::TransactionalId, id)
            && pattern.as_ref().is_none_or(|pattern| pattern.is_match(id.as_bytes()))
    };
    let mut response = ListTransactionsResponse::default();
    for seat in all_seats::<Transactions>(node) {
        let asking = seat.ask(node, "", Access::Any, |shard, _| {
            for (id, it) in shard.all().filter(|(id, it)| is_wanted(id, it)) {
                let listed = listed::TransactionState::default()
                    .with_transactional_id(TransactionalId(id.clone().into()));
                response.transaction_states.push(
                    listed
                        .with_producer_id(it.producer.id.into())
                        .with_transaction_state(it.state_name().into()),
                );
            }
        });
        match asking.await {
            Ok(()) | Err(Unserved::Elsewhere) => {}
            Err(cause) => return failed(Failure::from(cause).code),
        }
    }
    response.with_unknown_state_filters(
        states.into_iter().filter(|it| !STATES.contains(&&**it)).collect(),
    )
}

pub(in crate::api) async fn describe(
    node: &Arc<Node>,
    caller: &Caller,
    request: DescribeTransactionsRequest,
) -> DescribeTransactionsResponse {
    let mut response = DescribeTransactionsResponse::default();
    for (id, _) in distinct(request.transactional_ids, Clone::clone) {
        let found = async {
            caller.on_transaction(Operation::Describe, &id)?;
            ask(node, &id, Access::Any, |shard, _| Ok(shard.get(&id).cloned())).await
        }
        .await;
        let found = found.and_then(|it| Ok(it.ok_or(Code::TransactionalIdNotFound)?));
        let mut entry = described::TransactionState::default()
            .with_transactional_id(id)
            .with_error_code(error_of(&found).0);
        if let Ok(it) = found {
            let (state, mut topics) = (node.state(), BTreeMap::<_, Vec<i32>>::new());
            for (topic, index) in
                it.partitions.iter().filter_map(|it| Some((state.topic(it.topic)?, it.index)))
            {
                topics.entry(topic.name.to_string()).or_default().push(index);
            }
            let topics =
                topics.into_iter().filter(|(name, _)| caller.sees(name)).map(|(name, indexes)| {
                    described::TopicData::default()
                        .with_topic(TopicName(name.into()))
                        .with_partitions(indexes)
                });
            entry = entry
                .with_transaction_state(it.state_name().into())
                .with_transaction_timeout_ms(it.timeout_ms)
                .with_transaction_start_time_ms(it.start_timestamp.map_or(-1, |at| at.0))
                .with_producer_id(it.producer.id.into())
                .with_producer_epoch(it.producer.epoch)
                .with_topics(topics.collect());
        }
        response.transaction_states.push(entry);
    }
    response
}

pub(in crate::api) fn describe_producers(
    node: &Arc<Node>,
    caller: &Caller,
    request: DescribeProducersRequest,
) -> DescribeProducersResponse {
    let (state, mut room) = (node.state(), MAX_ELEMENTS);
    let topics =
        distinct(request.topics, |topic| topic.name.clone()).into_iter().map(|(asked, _)| {
            let indexes = BTreeSet::from_iter(asked.partition_indexes.into_iter().take(room));
            room -= indexes.len();
            let admitted = lookup::check_name(&asked.name)
                .and_then(|()| Ok(caller.on_topic(Operation::Read, &asked.name)?));
            let partitions = indexes.into_iter().map(|index| {
                let found = admitted
                    .clone()
                    .and(lookup::validly_named(&state, &asked.name))
                    .and_then(|topic| {
                        let producers = lookup::replica(node, Ok(topic), index)?
                            .with(node, |it| Some(it.log()?.producers().collect::<Vec<_>>()));
                        Ok(producers.ok_or(Code::NotLeaderOrFollower)?)
                    });
                let (code, message) = error_of(&found);
                let producers = found.into_iter().flatten().map(|it| {
                    ProducerState::default()
                        .with_producer_id(it.id.into())
                        .with_producer_epoch(it.epoch.into())
                        .with_last_sequence(it.last_sequence)
                        .with_last_timestamp(it.last_timestamp.0)
                        .with_coordinator_epoch(it.coordinator_epoch)
                        .with_current_txn_start_offset(
                            it.transaction_first_offset.map_or(-1, |first| first.0),
                        )
                });
                PartitionResponse::default()
                    .with_partition_index(index)
                    .with_error_code(code)
                    .with_error_message(message)
                    .with_active_producers(producers.collect())
            });
            TopicResponse::default().with_partitions(partitions.collect()).with_name(asked.name)
        });
    DescribeProducersResponse::default().with_topics(topics.collect())
}
