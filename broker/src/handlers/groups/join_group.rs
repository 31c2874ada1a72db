//! JoinGroup.

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::{JoinGroupRequest, JoinGroupResponse};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::CoordinatorError;
use millrace_groups::{DelayedResponse, JoinRequest, JoinResponse, Protocol};
use millrace_metadata::access::Operation;
use millrace_metadata::settings::ClusterSettings;

use super::handlers::GroupHandlers;
use super::responses::wait_while_connected;
use crate::handlers::call::Call;
use crate::handlers::timeouts::from_millis;

const FIRST_VERSION_WITH_REBALANCE_TIMEOUT: i16 = 1;
const FIRST_VERSION_WITH_MEMBER_ID_REQUIRED: i16 = 4;
const FIRST_VERSION_WITH_NULL_PROTOCOL: i16 = 7;
const FIRST_VERSION_WITH_SKIP_ASSIGNMENT: i16 = 9;

impl GroupHandlers {
    pub(crate) async fn join_group(
        &self,
        call: Call<'_>,
        request: JoinGroupRequest,
        disconnected: impl Future<Output = ()>,
    ) -> JoinGroupResponse {
        let group_id = request.group_id.to_string();
        let join = self.copy_join_request(call, &request);
        // The request keeps its frame in memory, which no budget counts during the wait.
        drop(request);
        if let Err(code) = call.caller.authorize_group(Operation::Read, &group_id) {
            return error_response(call.version, code);
        }
        match self.join(&group_id, join, disconnected).await {
            Ok(DelayedResponse::Join(member_id, Ok(joined))) => success_response(member_id, joined),
            Ok(DelayedResponse::Join(member_id, Err(error))) => {
                error_response(call.version, ApiError::from(error).code)
                    .with_member_id(member_id.into())
            }
            Ok(DelayedResponse::Sync(_)) => {
                unreachable!("a JoinGroup request gets a JoinGroup response")
            }
            Err(error) => error_response(call.version, ApiError::from(error).code),
        }
    }

    /// The result shares no buffer with the request.
    fn copy_join_request(&self, call: Call<'_>, request: &JoinGroupRequest) -> JoinRequest {
        let protocols = request.protocols.iter().map(|protocol| Protocol {
            name: protocol.name.to_string(),
            metadata: Bytes::copy_from_slice(&protocol.metadata),
        });
        let rebalance_timeout_ms = match call.version {
            ..FIRST_VERSION_WITH_REBALANCE_TIMEOUT => request.session_timeout_ms,
            _ => request.rebalance_timeout_ms,
        };
        JoinRequest {
            member_id: request.member_id.to_string(),
            nonce: self.member_id_nonce(),
            instance_id: request.group_instance_id.as_deref().map(str::to_owned),
            client: call.client_info(),
            session_timeout: from_millis(request.session_timeout_ms),
            rebalance_timeout: from_millis(rebalance_timeout_ms),
            protocol_type: request.protocol_type.to_string(),
            protocols: protocols.collect(),
            requires_known_member_id: call.version >= FIRST_VERSION_WITH_MEMBER_ID_REQUIRED,
            can_skip_assignment: call.version >= FIRST_VERSION_WITH_SKIP_ASSIGNMENT,
        }
    }

    async fn join(
        &self,
        group_id: &str,
        join: JoinRequest,
        disconnected: impl Future<Output = ()>,
    ) -> Result<DelayedResponse, CoordinatorError> {
        let settings = ClusterSettings::resolve(self.metadata.image().spec()).groups;
        if let Err(error) = join.check(group_id, &settings) {
            return Ok(DelayedResponse::Join(join.member_id, Err(error)));
        }
        let partition = self.groups.for_key(group_id)?;
        let response = partition.request_delayed(|coordinator, waiter, context| {
            coordinator.handle_join(group_id, join, waiter, context)
        });
        wait_while_connected(response, disconnected).await
    }
}

fn success_response(member_id: String, joined: JoinResponse) -> JoinGroupResponse {
    let members = joined.members.into_iter().map(|(member_id, instance_id, metadata)| {
        JoinGroupResponseMember::default()
            .with_member_id(member_id.into())
            .with_group_instance_id(instance_id.map(Into::into))
            .with_metadata(metadata)
    });
    JoinGroupResponse::default()
        .with_member_id(member_id.into())
        .with_generation_id(joined.generation)
        .with_protocol_type(Some(joined.protocol_type.into()))
        .with_protocol_name(Some(joined.protocol.into()))
        .with_leader(joined.leader.into())
        .with_skip_assignment(joined.skip_assignment)
        .with_members(members.collect())
}

fn error_response(version: i16, code: Code) -> JoinGroupResponse {
    let protocol_name = (version < FIRST_VERSION_WITH_NULL_PROTOCOL).then(Default::default);
    JoinGroupResponse::default().with_error_code(code.code()).with_protocol_name(protocol_name)
}
