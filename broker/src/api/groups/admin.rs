//! DescribeGroups, ListGroups and DeleteGroups.

use std::collections::HashSet;
use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::delete_groups_response::DeletableGroupResult;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::list_groups_response::ListedGroup;
use kafka_protocol::messages::{
    DeleteGroupsRequest, DeleteGroupsResponse, DescribeGroupsRequest, DescribeGroupsResponse,
    GroupId, ListGroupsRequest, ListGroupsResponse,
};
use kafka_protocol::protocol::StrBytes;
use millrace_metadata::access::{Operation, ResourceKind};

use super::{ask, operations};
use crate::api::caller::Caller;
use crate::api::codes::{Failure, error_of};
use crate::api::repeats::distinct;
use crate::node::Node;
use crate::shards::{Access, Groups, Unserved, all_seats};

/// Before it, a group that does not exist is described as dead.
const FIRST_VERSION_WITH_NOT_FOUND: i16 = 6;

pub(in crate::api) async fn describe(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: DescribeGroupsRequest,
) -> DescribeGroupsResponse {
    let mut groups = Vec::new();
    for (id, _) in distinct(request.groups, Clone::clone) {
        let found = async {
            caller.on_group(Operation::Describe, &id)?;
            ask(node, &id, Access::Any, |shard, _| shard.describe_classic(&id)).await
        }
        .await;
        let mut group = DescribedGroup::default().with_group_id(id);
        let is_absent = found.as_ref().is_err_and(|it| it.code == Code::GroupIdNotFound);
        match error_of(&found) {
            error if version >= FIRST_VERSION_WITH_NOT_FOUND => {
                (group.error_code, group.error_message) = error
            }
            (code, _) => group.error_code = if is_absent { 0 } else { code },
        }
        if group.error_code == 0 {
            group.authorized_operations =
                operations(caller, &group.group_id, request.include_authorized_operations);
        }
        let Ok(found) = found else {
            groups.push(group.with_group_state(if is_absent { "Dead" } else { "" }.into()));
            continue;
        };
        let members = found.members.into_iter().map(|member| {
            DescribedGroupMember::default()
                .with_member_id(member.id.into())
                .with_group_instance_id(member.instance_id.map(Into::into))
                .with_client_id(member.client.id.into())
                .with_client_host(member.client.host.into())
                .with_member_metadata(member.metadata)
                .with_member_assignment(member.assignment)
        });
        let group = group
            .with_group_state(found.state.into())
            .with_protocol_type(found.protocol_type.into());
        groups
            .push(group.with_protocol_data(found.protocol.into()).with_members(members.collect()));
    }
    DescribeGroupsResponse::default().with_groups(groups)
}

pub(in crate::api) async fn list(
    node: &Arc<Node>,
    caller: &Caller,
    request: ListGroupsRequest,
) -> ListGroupsResponse {
    let filter = |words: &[StrBytes]| {
        let words: HashSet<_> = words.iter().map(|it| it.trim().to_lowercase()).collect();
        move |word: &str| words.is_empty() || words.contains(&word.to_lowercase())
    };
    let (has_state, has_kind) = (filter(&request.states_filter), filter(&request.types_filter));
    let mut groups = Vec::new();
    for seat in all_seats::<Groups>(node) {
        match seat.ask(node, "", Access::Any, |shard, _| shard.list().collect::<Vec<_>>()).await {
            Ok(listed) => groups.extend(
                listed.into_iter().filter(|it| has_state(it.state) && has_kind(it.group_type)),
            ),
            Err(Unserved::Elsewhere) => {}
            Err(cause) => {
                return ListGroupsResponse::default()
                    .with_error_code(Failure::from(cause).code.code());
            }
        }
    }
    if !caller.may_on_cluster(Operation::Describe) {
        groups.retain(|it| caller.may(Operation::Describe, ResourceKind::Group, &it.id));
    }
    let groups = groups.into_iter().map(|group| {
        ListedGroup::default()
            .with_group_id(GroupId(group.id.into()))
            .with_protocol_type(group.protocol_type.into())
            .with_group_state(group.state.into())
            .with_group_type(group.group_type.into())
    });
    ListGroupsResponse::default().with_groups(groups.collect())
}

pub(in crate::api) async fn delete(
    node: &Arc<Node>,
    caller: &Caller,
    request: DeleteGroupsRequest,
) -> DeleteGroupsResponse {
    let mut results = Vec::new();
    for (id, _) in distinct(request.groups_names, Clone::clone) {
        let outcome = async {
            caller.on_group(Operation::Delete, &id)?;
            ask(node, &id, Access::Write, |shard, around| shard.handle_delete_group(&id, around))
                .await
        }
        .await;
        caller.note_change(&outcome, format_args!("deleted the group {:?}", &**id));
        results.push(
            DeletableGroupResult::default().with_group_id(id).with_error_code(error_of(&outcome).0),
        );
    }
    DeleteGroupsResponse::default().with_results(results)
}
