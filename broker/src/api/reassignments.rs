//! AlterPartitionReassignments and ListPartitionReassignments (KIP-455).

use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse,
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse, TopicName,
};
use millrace_ids::{BrokerId, PartitionId};
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_metadata::Topic;
use millrace_metadata::access::Operation;
use millrace_rpc::proto::ReassignRequest;
use millrace_rpc::proto::new_topic::Replicas;
use millrace_rpc::proto::reassign_request::Reassignment;

use super::caller::Caller;
use super::codes::error_of;
use super::forward::forward;
use super::{lookup, millis};
use crate::control::Client;
use crate::node::Node;

pub(super) async fn alter(
    node: &Node,
    caller: &Caller,
    request: AlterPartitionReassignmentsRequest,
) -> AlterPartitionReassignmentsResponse {
    let (state, may_change_factor) = (node.state(), request.allow_replication_factor_change);
    let admitted = caller.on_cluster(Operation::Alter);
    let all =
        request.topics.iter().flat_map(|topic| topic.partitions.iter().map(move |it| (topic, it)));
    let asked = all.map(|(topic, asked)| {
        admitted?;
        let id = PartitionId {
            topic: lookup::named(&state, &topic.name)?.id,
            index: asked.partition_index,
        };
        let target = asked
            .replicas
            .as_ref()
            .map(|it| Replicas { brokers: it.iter().map(|id| id.0).collect() });
        Ok(Reassignment { partition: Some(id.into()), target })
    });
    let call = |mut client: Client, reassignments| async move {
        client
            .reassign(ReassignRequest {
                reassignments,
                allow_replication_factor_change: may_change_factor,
            })
            .await
    };
    let mut outcomes =
        forward(node, asked.collect(), millis(request.timeout_ms), call).await.into_iter();
    let responses = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(outcomes.by_ref()).map(|(asked, outcome)| {
            let target = asked.replicas.as_ref().map(|it| Vec::from_iter(it.iter().map(|id| id.0)));
            caller.note_change(
                &outcome,
                format_args!(
                    "reassigned partition {} of {:?} to {target:?}",
                    asked.partition_index, &**topic.name
                ),
            );
            let (code, message) = error_of(&outcome);
            ReassignablePartitionResponse::default()
                .with_partition_index(asked.partition_index)
                .with_error_code(code)
                .with_error_message(message)
        });
        ReassignableTopicResponse::default()
            .with_partitions(partitions.collect())
            .with_name(topic.name)
    });
    let (code, message) = error_of(&admitted.map_err(Into::into));
    AlterPartitionReassignmentsResponse::default()
        .with_error_code(code)
        .with_allow_replication_factor_change(may_change_factor || admitted.is_err())
        .with_error_message(message)
        .with_responses(responses.collect())
}

pub(super) fn list(
    node: &Node,
    caller: &Caller,
    request: ListPartitionReassignmentsRequest,
) -> ListPartitionReassignmentsResponse {
    if let Err(code) = caller.on_cluster(Operation::Describe) {
        let mut room = MAX_ELEMENTS;
        let echoed = request.topics.into_iter().flatten().map(|asked| {
            let echo = |index| OngoingPartitionReassignment::default().with_partition_index(index);
            let partitions: Vec<_> =
                asked.partition_indexes.into_iter().take(room).map(echo).collect();
            room -= partitions.len();
            OngoingTopicReassignment::default().with_name(asked.name).with_partitions(partitions)
        });
        let (code, message) = error_of::<()>(&Err(code.into()));
        return ListPartitionReassignmentsResponse::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_topics(echoed.collect());
    }
    let state = node.state();
    let topics = match request.topics {
        None => {
            state.topics().filter_map(|it| ongoing(it, 0..it.partitions.len() as i32)).collect()
        }
        Some(asked) => asked
            .into_iter()
            .filter_map(|it| ongoing(state.topic_by_name(&it.name)?, it.partition_indexes))
            .collect(),
    };
    ListPartitionReassignmentsResponse::default().with_error_message(None).with_topics(topics)
}

fn ongoing(
    topic: &Topic,
    indexes: impl IntoIterator<Item = i32>,
) -> Option<OngoingTopicReassignment> {
    let partitions = indexes.into_iter().filter_map(|index| {
        let partition = topic.partition(index)?;
        let moving = partition.reassignment.as_ref()?;
        let except = |list: &[BrokerId]| {
            partition.brokers().filter(|it| !list.contains(it)).map(|it| it.0.into()).collect()
        };
        let listed = OngoingPartitionReassignment::default()
            .with_partition_index(index)
            .with_replicas(except(&[]))
            .with_adding_replicas(except(&moving.original_replicas))
            .with_removing_replicas(except(&moving.target_replicas));
        Some(listed)
    });
    let listed = OngoingTopicReassignment::default().with_partitions(partitions.collect());
    (!listed.partitions.is_empty())
        .then(|| listed.with_name(TopicName(topic.name.to_string().into())))
}
