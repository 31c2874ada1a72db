//! DescribeGroups.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use kafka_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse, GroupId};
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_metadata::access::Operation;

use super::handlers::GroupHandlers;
use super::responses::authorized_operations;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::duplicates::deduplicate;

/// Earlier versions describe a group that does not exist as dead, without an error.
const FIRST_VERSION_WITH_NOT_FOUND: i16 = 6;

impl GroupHandlers {
    pub(crate) async fn describe_groups(
        &self,
        call: Call<'_>,
        request: DescribeGroupsRequest,
    ) -> DescribeGroupsResponse {
        let mut groups = Vec::new();
        for (group_id, _) in deduplicate(request.groups, Clone::clone) {
            let mut group = self.describe_classic_group(call, group_id).await;
            if group.error_code == 0 {
                group.authorized_operations = authorized_operations(
                    call.caller,
                    &group.group_id,
                    request.include_authorized_operations,
                );
            }
            groups.push(group);
        }
        DescribeGroupsResponse::default().with_groups(groups)
    }

    async fn describe_classic_group(&self, call: Call<'_>, group_id: GroupId) -> DescribedGroup {
        let result = async {
            call.caller.authorize_group(Operation::Describe, &group_id)?;
            self.groups
                .request(&group_id, Access::Any, |coordinator, _| {
                    coordinator.describe_classic(&group_id)
                })
                .await
        }
        .await;
        let (error_code, error_message) = code_and_message(&result);
        let is_missing = error_code == Code::GroupIdNotFound.code();
        let mut group = DescribedGroup::default().with_group_id(group_id);
        if call.version >= FIRST_VERSION_WITH_NOT_FOUND {
            (group.error_code, group.error_message) = (error_code, error_message);
        } else if !is_missing {
            group.error_code = error_code;
        }
        let description = match result {
            Ok(description) => description,
            Err(_) if is_missing => return group.with_group_state("Dead".into()),
            Err(_) => return group,
        };
        let members = description.members.into_iter().map(|member| {
            DescribedGroupMember::default()
                .with_member_id(member.id.into())
                .with_group_instance_id(member.instance_id.map(Into::into))
                .with_client_id(member.client.id.into())
                .with_client_host(member.client.host.into())
                .with_member_metadata(member.metadata)
                .with_member_assignment(member.assignment)
        });
        group
            .with_group_state(description.state.into())
            .with_protocol_type(description.protocol_type.into())
            .with_protocol_data(description.protocol.into())
            .with_members(members.collect())
    }
}
