//! ConsumerGroupDescribe (KIP-848).

use std::collections::BTreeSet;

use kafka_protocol::messages::consumer_group_describe_response::{
    Assignment, DescribedGroup, Member, TopicPartitions,
};
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, TopicName,
};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_groups::{ConsumerDescription, ConsumerMemberDescription, Partitions};
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use uuid::Uuid;

use super::checks::check_group;
use super::handlers::GroupHandlers;
use super::responses::{authorized_operations, indexes_by_topic};
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::duplicates::deduplicate;

impl GroupHandlers {
    pub(crate) async fn consumer_group_describe(
        &self,
        call: Call<'_>,
        request: ConsumerGroupDescribeRequest,
    ) -> ConsumerGroupDescribeResponse {
        let mut groups = Vec::new();
        for (group_id, _) in deduplicate(request.group_ids, Clone::clone) {
            let result = self.describe_consumer_group(call.caller, &group_id).await;
            let (error_code, error_message) = code_and_message(&result);
            let group = DescribedGroup::default()
                .with_group_id(group_id)
                .with_error_code(error_code)
                .with_error_message(error_message);
            let Ok(description) = result else {
                groups.push(group);
                continue;
            };
            let image = self.metadata.image();
            let members =
                description.members.into_iter().map(|member| encode_member(&image, member));
            let operations = authorized_operations(
                call.caller,
                &group.group_id,
                request.include_authorized_operations,
            );
            groups.push(
                group
                    .with_group_state(description.state.into())
                    .with_group_epoch(description.epoch)
                    .with_assignment_epoch(description.assignment_epoch)
                    .with_assignor_name(description.assignor.into())
                    .with_members(members.collect())
                    .with_authorized_operations(operations),
            );
        }
        ConsumerGroupDescribeResponse::default().with_groups(groups)
    }

    /// The caller must also be allowed to describe every topic that is assigned to a member.
    async fn describe_consumer_group(
        &self,
        caller: &Caller,
        group_id: &str,
    ) -> Result<ConsumerDescription, ApiError> {
        check_group(caller, Operation::Describe, group_id)?;
        let description = self
            .groups
            .request(group_id, Access::Any, |coordinator, _| {
                coordinator.describe_consumer(group_id)
            })
            .await?;
        let assigned = description
            .members
            .iter()
            .flat_map(|member| member.assignment.iter().chain(&member.target_assignment));
        let topic_ids: BTreeSet<_> = assigned.map(|partition| partition.topic).collect();
        let image = self.metadata.image();
        for topic in topic_ids.into_iter().filter_map(|id| image.topic(id)) {
            caller.authorize_topic(Operation::Describe, &topic.name)?;
        }
        Ok(description)
    }
}

fn encode_member(image: &ClusterState, member: ConsumerMemberDescription) -> Member {
    let metadata = member.metadata;
    let topic_names = metadata.topics.into_iter().map(|name| TopicName(name.into()));
    Member::default()
        .with_member_id(member.id.into())
        .with_member_epoch(member.epoch)
        .with_instance_id(metadata.instance_id.map(Into::into))
        .with_rack_id(metadata.rack.map(Into::into))
        .with_client_id(metadata.client.id.into())
        .with_client_host(metadata.client.host.into())
        .with_subscribed_topic_names(topic_names.collect())
        .with_subscribed_topic_regex(Some(metadata.regex.into()))
        .with_assignment(encode_assignment(image, &member.assignment))
        .with_target_assignment(encode_assignment(image, &member.target_assignment))
        .with_member_type(metadata.classic.is_none().into())
}

fn encode_assignment(image: &ClusterState, partitions: &Partitions) -> Assignment {
    let topics = indexes_by_topic(partitions).into_iter().filter_map(|(topic_id, indexes)| {
        let name = TopicName(image.topic(topic_id)?.name.to_string().into());
        let topic = TopicPartitions::default()
            .with_topic_id(Uuid::from_u128(topic_id.0))
            .with_topic_name(name)
            .with_partitions(indexes);
        Some(topic)
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
