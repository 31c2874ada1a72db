//! ListPartitionReassignments (KIP-455).

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::list_partition_reassignments_response::{
    OngoingPartitionReassignment, OngoingTopicReassignment,
};
use kafka_protocol::messages::{
    ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse, TopicName,
};
use millrace_ids::BrokerId;
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_metadata::Topic;
use millrace_metadata::access::Operation;

use super::handlers::TopicHandlers;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;

impl TopicHandlers {
    pub(crate) fn list_partition_reassignments(
        &self,
        call: Call<'_>,
        request: ListPartitionReassignmentsRequest,
    ) -> ListPartitionReassignmentsResponse {
        if let Err(code) = call.caller.authorize_cluster(Operation::Describe) {
            return error_response(request, code);
        }
        let image = self.metadata.image();
        let topics = match request.topics {
            None => image
                .topics()
                .filter_map(|topic| ongoing_reassignments(topic, 0..topic.partitions.len() as i32))
                .collect(),
            Some(topics) => topics
                .into_iter()
                .filter_map(|requested| {
                    ongoing_reassignments(
                        image.topic_by_name(&requested.name)?,
                        requested.partition_indexes,
                    )
                })
                .collect(),
        };
        ListPartitionReassignmentsResponse::default().with_error_message(None).with_topics(topics)
    }
}

/// The response repeats the requested partitions, as Kafka's does.
fn error_response(
    request: ListPartitionReassignmentsRequest,
    code: Code,
) -> ListPartitionReassignmentsResponse {
    let mut remaining_partitions = MAX_ELEMENTS;
    let topics = request.topics.into_iter().flatten().map(|topic| {
        let indexes = topic.partition_indexes.into_iter().take(remaining_partitions);
        let partitions: Vec<_> = indexes
            .map(|index| OngoingPartitionReassignment::default().with_partition_index(index))
            .collect();
        remaining_partitions -= partitions.len();
        OngoingTopicReassignment::default().with_name(topic.name).with_partitions(partitions)
    });
    let (error_code, error_message) = code_and_message::<()>(&Err(code.into()));
    ListPartitionReassignmentsResponse::default()
        .with_error_code(error_code)
        .with_error_message(error_message)
        .with_topics(topics.collect())
}

/// Returns `None` if none of the partitions is being reassigned.
fn ongoing_reassignments(
    topic: &Topic,
    indexes: impl IntoIterator<Item = i32>,
) -> Option<OngoingTopicReassignment> {
    let partitions: Vec<_> =
        indexes.into_iter().filter_map(|index| ongoing_reassignment(topic, index)).collect();
    if partitions.is_empty() {
        return None;
    }
    let name = TopicName(topic.name.to_string().into());
    Some(OngoingTopicReassignment::default().with_name(name).with_partitions(partitions))
}

fn ongoing_reassignment(topic: &Topic, index: i32) -> Option<OngoingPartitionReassignment> {
    let partition = topic.partition(index)?;
    let reassignment = partition.reassignment.as_ref()?;
    let replicas_except = |excluded: &[BrokerId]| {
        partition
            .brokers()
            .filter(|broker| !excluded.contains(broker))
            .map(|broker| broker.0.into())
            .collect()
    };
    let ongoing = OngoingPartitionReassignment::default()
        .with_partition_index(index)
        .with_replicas(replicas_except(&[]))
        .with_adding_replicas(replicas_except(&reassignment.original_replicas))
        .with_removing_replicas(replicas_except(&reassignment.target_replicas));
    Some(ongoing)
}
