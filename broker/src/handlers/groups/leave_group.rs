//! LeaveGroup.

use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{LeaveGroupRequest, LeaveGroupResponse};
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_groups::MemberIdentity;
use millrace_metadata::access::Operation;

use super::checks::check_group;
use super::handlers::GroupHandlers;
use super::responses::{ItemResults, item_error_code};
use crate::handlers::call::Call;

const FIRST_VERSION_WITH_BATCHING: i16 = 3;

impl GroupHandlers {
    pub(crate) async fn leave_group(
        &self,
        call: Call<'_>,
        request: LeaveGroupRequest,
    ) -> LeaveGroupResponse {
        let results = self.leave(call, &request).await;
        if call.version < FIRST_VERSION_WITH_BATCHING || results.is_err() {
            return LeaveGroupResponse::default().with_error_code(item_error_code(&results, 0));
        }
        let members = request.members.into_iter().enumerate().map(|(position, member)| {
            MemberResponse::default()
                .with_member_id(member.member_id)
                .with_group_instance_id(member.group_instance_id)
                .with_error_code(item_error_code(&results, position))
        });
        LeaveGroupResponse::default().with_members(members.collect())
    }

    async fn leave(&self, call: Call<'_>, request: &LeaveGroupRequest) -> ItemResults {
        let group_id = request.group_id.as_str();
        check_group(call.caller, Operation::Read, group_id)?;
        let identity =
            |member_id, instance_id| MemberIdentity { member_id, instance_id, epoch: -1 };
        let members = if call.version < FIRST_VERSION_WITH_BATCHING {
            vec![identity(&request.member_id, None)]
        } else {
            let members = request.members.iter();
            members
                .map(|member| identity(&member.member_id, member.group_instance_id.as_deref()))
                .collect()
        };
        let leave = self.groups.request(group_id, Access::Any, |coordinator, context| {
            Ok(coordinator.handle_leave(group_id, &members, context))
        });
        leave.await
    }
}
