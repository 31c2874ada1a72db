//! AddPartitionsToTxn, in the versions that clients send.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnTopicResult,
};
use kafka_protocol::messages::{AddPartitionsToTxnRequest, AddPartitionsToTxnResponse, TopicName};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_ids::PartitionId;
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::is_internal_topic;
use millrace_metadata::{ClusterState, Topic};
use millrace_transactions::ProducerIdAndEpoch;

use super::fencing::error_code;
use super::handlers::TransactionHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::lookup;

const FIRST_VERSION_WITH_PRODUCER_FENCED: i16 = 2;

struct CheckedTopic {
    name: TopicName,
    /// Each requested index, with its partition or the reason why it cannot be added.
    partitions: Vec<(i32, Result<PartitionId, Code>)>,
}

impl TransactionHandlers {
    pub(crate) async fn add_partitions_to_txn(
        &self,
        call: Call<'_>,
        request: AddPartitionsToTxnRequest,
    ) -> AddPartitionsToTxnResponse {
        let authorization = call
            .caller
            .authorize_transactional_id(Operation::Write, &request.v3_and_below_transactional_id);
        let topics = check_topics(&self.metadata.image(), call.caller, authorization, &request);
        let result = match authorization {
            Ok(()) => self.add_all_or_none(&request, &topics).await,
            Err(code) => Err(code.into()),
        };
        let request_error_code =
            error_code(&result, call.version >= FIRST_VERSION_WITH_PRODUCER_FENCED);
        let results = topics.into_iter().map(|topic| {
            let partitions = topic.partitions.into_iter().map(|(index, partition)| {
                let error_code = match partition {
                    Ok(_) => request_error_code,
                    Err(code) => code.code(),
                };
                AddPartitionsToTxnPartitionResult::default()
                    .with_partition_index(index)
                    .with_partition_error_code(error_code)
            });
            AddPartitionsToTxnTopicResult::default()
                .with_name(topic.name)
                .with_results_by_partition(partitions.collect())
        });
        AddPartitionsToTxnResponse::default().with_results_by_topic_v3_and_below(results.collect())
    }

    async fn add_all_or_none(
        &self,
        request: &AddPartitionsToTxnRequest,
        topics: &[CheckedTopic],
    ) -> Result<(), ApiError> {
        let mut partitions = Vec::new();
        for topic in topics {
            for (_, partition) in &topic.partitions {
                partitions.push(partition.map_err(|_| Code::OperationNotAttempted)?);
            }
        }
        let transactional_id = request.v3_and_below_transactional_id.as_str();
        let producer = ProducerIdAndEpoch {
            id: request.v3_and_below_producer_id.0,
            epoch: request.v3_and_below_producer_epoch,
        };
        let addition =
            self.transactions.request(transactional_id, Access::Write, |coordinator, context| {
                coordinator.handle_add_partitions(transactional_id, producer, &partitions, context)
            });
        addition.await
    }
}

fn check_topics(
    image: &ClusterState,
    caller: &Caller,
    authorization: Result<(), Code>,
    request: &AddPartitionsToTxnRequest,
) -> Vec<CheckedTopic> {
    let mut topics = Vec::new();
    let mut remaining_partitions = MAX_ELEMENTS;
    for requested in request.v3_and_below_topics.iter().filter(|topic| !topic.partitions.is_empty())
    {
        let indexes: BTreeSet<i32> =
            requested.partitions.iter().copied().take(remaining_partitions).collect();
        remaining_partitions -= indexes.len();
        let topic = authorization.and_then(|()| writable_topic(image, caller, &requested.name));
        let find_partition = |index| {
            let topic = topic?;
            topic.partition(index).ok_or(Code::UnknownTopicOrPartition)?;
            Ok(PartitionId { topic: topic.id, index })
        };
        let partitions = indexes.into_iter().map(|index| (index, find_partition(index)));
        topics
            .push(CheckedTopic { name: requested.name.clone(), partitions: partitions.collect() });
    }
    topics
}

fn writable_topic<'a>(
    image: &'a ClusterState,
    caller: &Caller,
    name: &str,
) -> Result<&'a Topic, Code> {
    caller.authorize_topic(Operation::Write, name)?;
    if !is_internal_topic(name) {
        lookup::topic_by_name(image, name)
    } else if image.is_secured() {
        Err(Code::TopicAuthorizationFailed)
    } else {
        Err(Code::UnknownTopicOrPartition)
    }
}
