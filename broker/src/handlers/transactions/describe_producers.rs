//! DescribeProducers.

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_producers_response::{
    PartitionResponse, ProducerState, TopicResponse,
};
use kafka_protocol::messages::{DescribeProducersRequest, DescribeProducersResponse};
use millrace_broker_runtime::ApiError;
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_metadata::access::Operation;
use millrace_metadata::{ClusterState, Topic};

use super::handlers::TransactionHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::duplicates::deduplicate;
use crate::handlers::lookup;

impl TransactionHandlers {
    pub(crate) fn describe_producers(
        &self,
        call: Call<'_>,
        request: DescribeProducersRequest,
    ) -> DescribeProducersResponse {
        let image = self.metadata.image();
        let mut topics = Vec::new();
        let mut remaining_partitions = MAX_ELEMENTS;
        for (requested, _) in deduplicate(request.topics, |topic| topic.name.clone()) {
            let indexes: BTreeSet<i32> =
                requested.partition_indexes.into_iter().take(remaining_partitions).collect();
            remaining_partitions -= indexes.len();
            let topic = readable_topic(&image, call.caller, &requested.name);
            let partitions = indexes.into_iter().map(|index| {
                let result = topic.clone().and_then(|topic| self.active_producers(topic, index));
                let (error_code, error_message) = code_and_message(&result);
                PartitionResponse::default()
                    .with_partition_index(index)
                    .with_error_code(error_code)
                    .with_error_message(error_message)
                    .with_active_producers(result.unwrap_or_default())
            });
            topics.push(
                TopicResponse::default()
                    .with_partitions(partitions.collect())
                    .with_name(requested.name),
            );
        }
        DescribeProducersResponse::default().with_topics(topics)
    }

    fn active_producers(&self, topic: &Topic, index: i32) -> Result<Vec<ProducerState>, ApiError> {
        let replica = lookup::replica(&self.replicas, Ok(topic), index)?;
        let producers = replica.with(|replica| Some(Vec::from_iter(replica.log()?.producers())));
        let producers = producers.ok_or(Code::NotLeaderOrFollower)?.into_iter().map(|producer| {
            let transaction_start_offset =
                producer.transaction_first_offset.map_or(-1, |offset| offset.0);
            ProducerState::default()
                .with_producer_id(producer.id.into())
                .with_producer_epoch(producer.epoch.into())
                .with_last_sequence(producer.last_sequence)
                .with_last_timestamp(producer.last_timestamp.0)
                .with_coordinator_epoch(producer.coordinator_epoch)
                .with_current_txn_start_offset(transaction_start_offset)
        });
        Ok(producers.collect())
    }
}

fn readable_topic<'a>(
    image: &'a ClusterState,
    caller: &Caller,
    name: &str,
) -> Result<&'a Topic, ApiError> {
    lookup::check_name(name)?;
    caller.authorize_topic(Operation::Read, name)?;
    lookup::topic_by_valid_name(image, name)
}
