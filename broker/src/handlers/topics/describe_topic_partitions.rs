//! DescribeTopicPartitions: topic metadata in pages, with the eligible leader replicas (KIP-966).

use std::collections::BTreeSet;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use kafka_protocol::messages::{
    DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, TopicName,
};
use millrace_ids::{BrokerId, PartitionId};
use millrace_metadata::access::{Operation, ResourceKind};
use millrace_metadata::settings::is_internal_topic;
use millrace_metadata::{ClusterState, Partition};
use uuid::Uuid;

use super::handlers::TopicHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::lookup;

/// This is Kafka's `max.request.partition.size.limit`.
const MAX_PAGE_PARTITIONS: i32 = 2000;

impl TopicHandlers {
    pub(crate) fn describe_topic_partitions(
        &self,
        call: Call<'_>,
        request: DescribeTopicPartitionsRequest,
    ) -> DescribeTopicPartitionsResponse {
        let (image, caller) = (self.metadata.image(), call.caller);
        let mut response = DescribeTopicPartitionsResponse::default();
        if !has_valid_cursor(&request) {
            let topics = request.topics.iter().map(|topic| {
                topic_response(&topic.name).with_error_code(Code::InvalidRequest.code())
            });
            return response.with_topics(topics.collect());
        }
        let names: BTreeSet<&str> = if request.topics.is_empty() {
            image
                .topics()
                .map(|topic| &*topic.name)
                .filter(|name| caller.can_describe_topic(name))
                .collect()
        } else {
            request.topics.iter().map(|topic| topic.name.as_str()).collect()
        };
        let (first_name, first_index) = match &request.cursor {
            Some(cursor) => (cursor.topic_name.as_str(), cursor.partition_index as usize),
            None => ("", 0),
        };
        // Every page reports all of the remaining topics that the caller may not describe.
        let mut authorized_names = Vec::new();
        for &name in names.range(first_name..) {
            match caller.authorize_topic(Operation::Describe, name) {
                Ok(()) => authorized_names.push(name),
                Err(code) => {
                    response.topics.push(topic_response(name).with_error_code(code.code()))
                }
            }
        }

        let mut remaining_partitions =
            request.response_partition_limit.clamp(1, MAX_PAGE_PARTITIONS) as usize;
        for name in authorized_names {
            if remaining_partitions == 0 {
                return response.with_next_cursor(Some(cursor_at(name, 0)));
            }
            let topic = lookup::topic_by_valid_name(&image, name);
            let skipped = if name == first_name { first_index } else { 0 };
            let mut partitions =
                topic.iter().flat_map(|topic| topic.partitions_by_id()).skip(skipped);
            let page: Vec<_> = partitions
                .by_ref()
                .take(remaining_partitions)
                .map(|(id, partition)| self.describe_partition(caller, &image, id, partition))
                .collect();
            remaining_partitions -= page.len();
            let (error_code, _) = code_and_message(&topic);
            response.topics.push(
                topic_response(name)
                    .with_error_code(error_code)
                    .with_is_internal(is_internal_topic(name))
                    .with_topic_id(Uuid::from_u128(topic.as_ref().map_or(0, |topic| topic.id.0)))
                    .with_topic_authorized_operations(
                        caller.authorized_operations(ResourceKind::Topic, name),
                    )
                    .with_partitions(page),
            );
            if let Some((next, _)) = partitions.next() {
                return response.with_next_cursor(Some(cursor_at(name, next.index)));
            }
        }
        response
    }

    fn describe_partition(
        &self,
        caller: &Caller,
        image: &ClusterState,
        id: PartitionId,
        partition: &Partition,
    ) -> DescribeTopicPartitionsResponsePartition {
        let metadata = self.describer.describe(caller, image, id, partition);
        let encode_brokers =
            |brokers: &[BrokerId]| brokers.iter().map(|broker| broker.0.into()).collect();
        DescribeTopicPartitionsResponsePartition::default()
            .with_partition_index(id.index)
            .with_leader_id(metadata.leader_id)
            .with_leader_epoch(metadata.leader_epoch)
            .with_replica_nodes(metadata.replica_nodes)
            .with_isr_nodes(metadata.isr_nodes)
            .with_offline_replicas(metadata.offline_replicas)
            .with_eligible_leader_replicas(Some(encode_brokers(&partition.elr)))
            .with_last_known_elr(Some(encode_brokers(&partition.last_known_elr)))
    }
}

/// If the request names topics, its cursor must be in one of them.
fn has_valid_cursor(request: &DescribeTopicPartitionsRequest) -> bool {
    let Some(cursor) = &request.cursor else { return true };
    let is_requested = request.topics.is_empty()
        || request.topics.iter().any(|topic| topic.name == cursor.topic_name);
    cursor.partition_index >= 0 && is_requested
}

fn topic_response(name: &str) -> DescribeTopicPartitionsResponseTopic {
    DescribeTopicPartitionsResponseTopic::default()
        .with_name(Some(TopicName(name.to_owned().into())))
}

fn cursor_at(name: &str, index: i32) -> Cursor {
    Cursor::default().with_topic_name(TopicName(name.to_owned().into())).with_partition_index(index)
}
