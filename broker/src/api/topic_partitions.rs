//! DescribeTopicPartitions: Metadata in pages, with the eligible replicas (KIP-966).

use std::collections::BTreeSet;
use std::sync::Arc;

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

use super::caller::Caller;
use super::codes::error_of;
use super::{lookup, metadata};
use crate::node::Node;

/// Kafka's `max.request.partition.size.limit`.
const MAX_PAGE: i32 = 2000;

pub(super) fn describe(
    node: &Arc<Node>,
    caller: &Caller,
    request: DescribeTopicPartitionsRequest,
) -> DescribeTopicPartitionsResponse {
    let (state, mut response) = (node.state(), DescribeTopicPartitionsResponse::default());
    let entry = |name: &str| {
        DescribeTopicPartitionsResponseTopic::default()
            .with_name(Some(TopicName(name.to_owned().into())))
    };
    let names: BTreeSet<&str> = match request.topics.is_empty() {
        true => state.topics().map(|topic| &*topic.name).filter(|it| caller.sees(it)).collect(),
        false => request.topics.iter().map(|topic| topic.name.as_str()).collect(),
    };
    let (from_name, from_index) =
        request.cursor.as_ref().map_or(("", 0), |it| (it.topic_name.as_str(), it.partition_index));
    if from_index < 0
        || (request.cursor.is_some() && !request.topics.is_empty() && !names.contains(from_name))
    {
        let refused = request
            .topics
            .iter()
            .map(|it| entry(&it.name).with_error_code(Code::InvalidRequest.code()));
        return response.with_topics(refused.collect());
    }
    let mut room = request.response_partition_limit.clamp(1, MAX_PAGE) as usize;
    let cursor = |name: &str, index| {
        Cursor::default()
            .with_topic_name(TopicName(name.to_owned().into()))
            .with_partition_index(index)
    };
    // Every page tells of those that are denied.
    let allowed = names.range(from_name..).filter(|name| {
        let denial = caller.on_topic(Operation::Describe, name).err();
        response.topics.extend(denial.map(|code| entry(name).with_error_code(code.code())));
        denial.is_none()
    });
    for &name in allowed.collect::<Vec<_>>() {
        if room == 0 {
            return response.with_next_cursor(Some(cursor(name, 0)));
        }
        let found = lookup::validly_named(&state, name);
        let described = entry(name)
            .with_error_code(error_of(&found).0)
            .with_is_internal(is_internal_topic(name))
            .with_topic_id(Uuid::from_u128(found.as_ref().map_or(0, |topic| topic.id.0)))
            .with_topic_authorized_operations(caller.operations(ResourceKind::Topic, name));
        let skipped = if name == from_name { from_index as usize } else { 0 };
        let mut rest = found.iter().flat_map(|topic| topic.partitions_by_id()).skip(skipped);
        let page: Vec<_> = rest
            .by_ref()
            .take(room)
            .map(|(id, it)| describe_partition(node, caller, &state, id, it))
            .collect();
        room -= page.len();
        response.topics.push(described.with_partitions(page));
        if let Some((next, _)) = rest.next() {
            return response.with_next_cursor(Some(cursor(name, next.index)));
        }
    }
    response
}

fn describe_partition(
    node: &Arc<Node>,
    caller: &Caller,
    state: &ClusterState,
    id: PartitionId,
    partition: &Partition,
) -> DescribeTopicPartitionsResponsePartition {
    let basics = metadata::describe_partition(node, caller, state, id, partition);
    let ids = |brokers: &[BrokerId]| Some(brokers.iter().map(|broker| broker.0.into()).collect());
    DescribeTopicPartitionsResponsePartition::default()
        .with_partition_index(id.index)
        .with_leader_id(basics.leader_id)
        .with_leader_epoch(basics.leader_epoch)
        .with_replica_nodes(basics.replica_nodes)
        .with_isr_nodes(basics.isr_nodes)
        .with_offline_replicas(basics.offline_replicas)
        .with_eligible_leader_replicas(ids(&partition.elr))
        .with_last_known_elr(ids(&partition.last_known_elr))
}
