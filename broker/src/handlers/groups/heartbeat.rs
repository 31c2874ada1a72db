//! Heartbeat.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{HeartbeatRequest, HeartbeatResponse};
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_groups::MemberIdentity;
use millrace_metadata::access::Operation;

use super::checks::check_group;
use super::handlers::GroupHandlers;
use crate::handlers::call::Call;

impl GroupHandlers {
    pub(crate) async fn heartbeat(
        &self,
        call: Call<'_>,
        request: HeartbeatRequest,
    ) -> HeartbeatResponse {
        let group_id = request.group_id.as_str();
        let member = MemberIdentity {
            member_id: &request.member_id,
            instance_id: request.group_instance_id.as_deref(),
            epoch: request.generation_id,
        };
        let result = async {
            check_group(call.caller, Operation::Read, group_id)?;
            let heartbeat = self.groups.request(group_id, Access::Any, |coordinator, context| {
                coordinator.handle_heartbeat(group_id, member, context)
            });
            heartbeat.await
        };
        match result.await.map_err(|error| error.code) {
            // No session expires while its coordinator is loading, so the member may continue.
            Ok(()) | Err(Code::CoordinatorLoadInProgress) => HeartbeatResponse::default(),
            Err(code) => HeartbeatResponse::default().with_error_code(code.code()),
        }
    }
}
