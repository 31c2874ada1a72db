//! SyncGroup.

use bytes::Bytes;
use kafka_protocol::messages::{SyncGroupRequest, SyncGroupResponse};
use millrace_broker_runtime::ApiError;
use millrace_groups::{DelayedResponse, GroupError, MemberIdentity, SyncRequest, SyncResponse};
use millrace_metadata::access::Operation;

use super::checks::check_group;
use super::handlers::GroupHandlers;
use super::responses::wait_while_connected;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;

const FIRST_VERSION_WITH_PROTOCOL: i16 = 5;

impl GroupHandlers {
    pub(crate) async fn sync_group(
        &self,
        call: Call<'_>,
        request: SyncGroupRequest,
        disconnected: impl Future<Output = ()>,
    ) -> SyncGroupResponse {
        let group_id = request.group_id.to_string();
        let member_id = request.member_id.to_string();
        let instance_id = request.group_instance_id.as_deref().map(str::to_owned);
        let protocol_type = request.protocol_type.as_deref().map(str::to_owned);
        let protocol = request.protocol_name.as_deref().map(str::to_owned);
        let assignments = request.assignments.iter().map(|member| {
            (member.member_id.to_string(), Bytes::copy_from_slice(&member.assignment))
        });
        let sync = SyncRequest {
            from: MemberIdentity {
                member_id: &member_id,
                instance_id: instance_id.as_deref(),
                epoch: request.generation_id,
            },
            protocol_type: protocol_type.as_deref(),
            protocol: protocol.as_deref(),
            assignments: assignments.collect(),
        };
        // The request keeps its frame in memory, which no budget counts during the wait.
        drop(request);

        let result = self.sync(call, &group_id, sync, disconnected).await;
        let (error_code, _) = code_and_message(&result);
        let synced = result.unwrap_or_default();
        SyncGroupResponse::default()
            .with_error_code(error_code)
            .with_protocol_type(synced.protocol_type.map(Into::into))
            .with_protocol_name(synced.protocol.map(Into::into))
            .with_assignment(synced.assignment)
    }

    async fn sync(
        &self,
        call: Call<'_>,
        group_id: &str,
        sync: SyncRequest<'_>,
        disconnected: impl Future<Output = ()>,
    ) -> Result<SyncResponse, ApiError> {
        let has_protocol = sync.protocol_type.is_some() && sync.protocol.is_some();
        if call.version >= FIRST_VERSION_WITH_PROTOCOL && !has_protocol {
            return Err(GroupError::InconsistentProtocol.into());
        }
        check_group(call.caller, Operation::Read, group_id)?;
        let partition = self.groups.for_key(group_id)?;
        let response = partition.request_delayed(|coordinator, waiter, context| {
            coordinator.handle_sync(group_id, sync, waiter, context)
        });
        match wait_while_connected(response, disconnected).await? {
            DelayedResponse::Sync(result) => Ok(result?),
            DelayedResponse::Join(..) => {
                unreachable!("a SyncGroup request gets a SyncGroup response")
            }
        }
    }
}
