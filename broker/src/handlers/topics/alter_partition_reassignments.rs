//! AlterPartitionReassignments (KIP-455).

use kafka_protocol::messages::alter_partition_reassignments_request::ReassignablePartition;
use kafka_protocol::messages::alter_partition_reassignments_response::{
    ReassignablePartitionResponse, ReassignableTopicResponse,
};
use kafka_protocol::messages::{
    AlterPartitionReassignmentsRequest, AlterPartitionReassignmentsResponse,
};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator::CoordinatorClient;
use millrace_ids::PartitionId;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use millrace_rpc::proto::ReassignRequest;
use millrace_rpc::proto::new_topic::Replicas;
use millrace_rpc::proto::reassign_request::Reassignment;

use super::handlers::TopicHandlers;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::lookup;
use crate::handlers::timeouts::from_millis;

impl TopicHandlers {
    pub(crate) async fn alter_partition_reassignments(
        &self,
        call: Call<'_>,
        request: AlterPartitionReassignmentsRequest,
    ) -> AlterPartitionReassignmentsResponse {
        let image = self.metadata.image();
        let authorization = call.caller.authorize_cluster(Operation::Alter).map_err(ApiError::from);
        let mut reassignments = Vec::new();
        for topic in &request.topics {
            for partition in &topic.partitions {
                reassignments.push(
                    authorization
                        .clone()
                        .and_then(|()| parse_reassignment(&image, &topic.name, partition)),
                );
            }
        }
        let allow_replication_factor_change = request.allow_replication_factor_change;
        let send = |mut client: CoordinatorClient, reassignments| async move {
            client
                .reassign(ReassignRequest { reassignments, allow_replication_factor_change })
                .await
        };
        let mut results = self
            .coordinator
            .forward(reassignments, from_millis(request.timeout_ms), send)
            .await
            .into_iter();

        let topics = request.topics.into_iter().map(|topic| {
            let partitions =
                topic.partitions.iter().zip(results.by_ref()).map(|(partition, result)| {
                    let (name, index) = (topic.name.as_str(), partition.partition_index);
                    let target = target_replicas(partition);
                    call.caller.audit_change(
                        &result,
                        format_args!("reassigned partition {index} of {name:?} to {target:?}"),
                    );
                    let (error_code, error_message) = code_and_message(&result);
                    ReassignablePartitionResponse::default()
                        .with_partition_index(index)
                        .with_error_code(error_code)
                        .with_error_message(error_message)
                });
            ReassignableTopicResponse::default()
                .with_partitions(partitions.collect())
                .with_name(topic.name)
        });
        let (error_code, error_message) = code_and_message(&authorization);
        AlterPartitionReassignmentsResponse::default()
            .with_error_code(error_code)
            .with_error_message(error_message)
            .with_allow_replication_factor_change(
                allow_replication_factor_change || authorization.is_err(),
            )
            .with_responses(topics.collect())
    }
}

fn parse_reassignment(
    image: &ClusterState,
    topic_name: &str,
    partition: &ReassignablePartition,
) -> Result<Reassignment, ApiError> {
    let topic = lookup::topic_by_name(image, topic_name)?;
    let id = PartitionId { topic: topic.id, index: partition.partition_index };
    let target = target_replicas(partition).map(|brokers| Replicas { brokers });
    Ok(Reassignment { partition: Some(id.into()), target })
}

/// Returns `None` if the request cancels the partition's reassignment.
fn target_replicas(partition: &ReassignablePartition) -> Option<Vec<i32>> {
    Some(partition.replicas.as_ref()?.iter().map(|broker| broker.0).collect())
}
