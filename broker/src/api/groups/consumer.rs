//! ConsumerGroupHeartbeat and ConsumerGroupDescribe (KIP-848).

use std::collections::BTreeSet;
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, ConsumerGroupHeartbeatRequest,
    ConsumerGroupHeartbeatResponse, TopicName, consumer_group_describe_response as described,
    consumer_group_heartbeat_response as beaten,
};
use millrace_groups::{ConsumerHeartbeatRequest, ConsumerMemberDescription, Partitions};
use millrace_ids::{PartitionId, TopicId};
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use uuid::Uuid;

use super::{ask, check_id, nonce, operations, owned};
use crate::api::caller::Caller;
use crate::api::codes::{Failure, error_of};
use crate::api::dispatch::Call;
use crate::api::millis;
use crate::api::repeats::distinct;
use crate::node::Node;
use crate::shards::Access;

const FIRST_VERSION_WITH_CLIENTS_OWN_ID: i16 = 1;

pub(in crate::api) async fn heartbeat(
    call: Call<'_>,
    request: ConsumerGroupHeartbeatRequest,
) -> ConsumerGroupHeartbeatResponse {
    let group = &*request.group_id;
    let needs_id = call.head.version < FIRST_VERSION_WITH_CLIENTS_OWN_ID
        && request.member_epoch == 0
        && request.member_id.is_empty();
    let member = if needs_id { nonce() } else { request.member_id.to_string() };
    let owned_count: usize =
        request.topic_partitions.iter().flatten().map(|it| it.partitions.len()).sum();
    let outcome = async {
        call.caller.on_group(Operation::Read, group)?;
        for name in request.subscribed_topic_names.iter().flatten() {
            call.caller.on_topic(Operation::Describe, name)?;
        }
        if owned_count > MAX_ELEMENTS {
            return Err(Failure::new(Code::InvalidRequest, "no cluster has so many partitions"));
        }
        let beat = ConsumerHeartbeatRequest {
            member_id: member.clone(),
            member_epoch: request.member_epoch,
            instance_id: owned(request.instance_id),
            rack: owned(request.rack_id),
            client: call.client(),
            acls: call.caller.grants().cloned(),
            rebalance_timeout: (request.rebalance_timeout_ms != -1)
                .then(|| millis(request.rebalance_timeout_ms)),
            topics: request
                .subscribed_topic_names
                .map(|names| names.iter().map(|name| name.to_string()).collect()),
            regex: owned(request.subscribed_topic_regex),
            assignor: owned(request.server_assignor),
            owned_partitions: request.topic_partitions.map(|topics| {
                let all = topics.iter().flat_map(|it| {
                    it.partitions
                        .iter()
                        .map(|&index| PartitionId { topic: TopicId(it.topic_id.as_u128()), index })
                });
                all.collect()
            }),
        };
        beat.check(group)?;
        ask(call.node, group, Access::Any, |shard, around| {
            shard.handle_consumer_heartbeat(group, beat, around)
        })
        .await
    }
    .await;
    let (code, message) = error_of(&outcome);
    let response =
        ConsumerGroupHeartbeatResponse::default().with_error_code(code).with_error_message(message);
    let Ok(beat) = outcome else { return response };
    let assignment = beat.assignment.map(|assigned| {
        let topics = by_topic(&assigned).map(|(id, indexes)| {
            beaten::TopicPartitions::default()
                .with_topic_id(Uuid::from_u128(id.0))
                .with_partitions(indexes)
        });
        beaten::Assignment::default().with_topic_partitions(topics.collect())
    });
    response
        .with_member_id(Some(member.into()))
        .with_member_epoch(beat.member_epoch)
        .with_heartbeat_interval_ms(beat.heartbeat_interval.as_millis() as i32)
        .with_assignment(assignment)
}

pub(in crate::api) async fn describe(
    node: &Arc<Node>,
    caller: &Caller,
    request: ConsumerGroupDescribeRequest,
) -> ConsumerGroupDescribeResponse {
    let mut groups = Vec::new();
    for (id, _) in distinct(request.group_ids, Clone::clone) {
        let found = async {
            caller.on_group(Operation::Describe, &id)?;
            check_id(&id)?;
            let found =
                ask(node, &id, Access::Any, |shard, _| shard.describe_consumer(&id)).await?;
            let held = found
                .members
                .iter()
                .flat_map(|it| it.assignment.iter().chain(&it.target_assignment));
            let (state, topics) = (node.state(), BTreeSet::from_iter(held.map(|it| it.topic)));
            for topic in topics.into_iter().filter_map(|id| state.topic(id)) {
                caller.on_topic(Operation::Describe, &topic.name)?;
            }
            Ok(found)
        }
        .await;
        let (state, (code, message)) = (node.state(), error_of(&found));
        let allowed = operations(caller, &id, request.include_authorized_operations);
        let group = described::DescribedGroup::default()
            .with_group_id(id)
            .with_error_code(code)
            .with_error_message(message);
        groups.push(match found {
            Err(_) => group,
            Ok(found) => group
                .with_group_state(found.state.into())
                .with_group_epoch(found.epoch)
                .with_assignment_epoch(found.assignment_epoch)
                .with_assignor_name(found.assignor.into())
                .with_members(
                    found.members.into_iter().map(|it| describe_member(&state, it)).collect(),
                )
                .with_authorized_operations(allowed),
        });
    }
    ConsumerGroupDescribeResponse::default().with_groups(groups)
}

fn describe_member(state: &ClusterState, member: ConsumerMemberDescription) -> described::Member {
    let assignment = |partitions: &Partitions| {
        let topics = by_topic(partitions).filter_map(|(id, indexes)| {
            let name = TopicName(state.topic(id)?.name.to_string().into());
            Some(
                described::TopicPartitions::default()
                    .with_topic_id(Uuid::from_u128(id.0))
                    .with_topic_name(name)
                    .with_partitions(indexes),
            )
        });
        described::Assignment::default().with_topic_partitions(topics.collect())
    };
    let profile = member.metadata;
    described::Member::default()
        .with_member_id(member.id.into())
        .with_member_epoch(member.epoch)
        .with_instance_id(profile.instance_id.map(Into::into))
        .with_rack_id(profile.rack.map(Into::into))
        .with_client_id(profile.client.id.into())
        .with_client_host(profile.client.host.into())
        .with_subscribed_topic_names(
            profile.topics.into_iter().map(|it| TopicName(it.into())).collect(),
        )
        .with_subscribed_topic_regex(Some(profile.regex.into()))
        .with_assignment(assignment(&member.assignment))
        .with_target_assignment(assignment(&member.target_assignment))
        .with_member_type(profile.classic.is_none().into())
}

fn by_topic(partitions: &Partitions) -> impl Iterator<Item = (TopicId, Vec<i32>)> + use<> {
    let mut topics = std::collections::BTreeMap::<_, Vec<_>>::new();
    partitions.iter().for_each(|it| topics.entry(it.topic).or_default().push(it.index));
    topics.into_iter()
}
