//! JoinGroup, SyncGroup, Heartbeat and LeaveGroup.

use std::sync::Arc;

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::join_group_response::JoinGroupResponseMember;
use kafka_protocol::messages::leave_group_response::MemberResponse;
use kafka_protocol::messages::{
    HeartbeatRequest, HeartbeatResponse, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest,
    LeaveGroupResponse, SyncGroupRequest, SyncGroupResponse,
};
use millrace_groups::{
    DelayedResponse, GroupError, JoinRequest, JoinResponse, MemberIdentity, Protocol, SyncRequest,
};
use millrace_metadata::access::Operation;
use millrace_metadata::settings::ClusterSettings;

use super::{ask, check_id, code_of_part, nonce, owned};
use crate::api::caller::Caller;
use crate::api::codes::{Failure, error_of};
use crate::api::dispatch::Call;
use crate::api::millis;
use crate::node::Node;
use crate::shards::{Access, Groups, Unserved, seat_of};

const FIRST_JOIN_WITH_REBALANCE_TIMEOUT: i16 = 1;
const FIRST_JOIN_WITH_INVITATION: i16 = 4;
const FIRST_JOIN_WITH_NULL_PROTOCOL: i16 = 7;
const FIRST_JOIN_WITH_SKIP: i16 = 9;
const FIRST_SYNC_WITH_PROTOCOL: i16 = 5;
const FIRST_LEAVE_WITH_MANY: i16 = 3;

pub(in crate::api) async fn join(
    call: Call<'_>,
    request: JoinGroupRequest,
    hung_up: impl Future<Output = ()>,
) -> JoinGroupResponse {
    let (node, version) = (call.node, call.head.version);
    let protocols = request.protocols.iter().map(|it| Protocol {
        name: it.name.to_string(),
        metadata: Bytes::copy_from_slice(&it.metadata),
    });
    let join = JoinRequest {
        member_id: request.member_id.to_string(),
        nonce: nonce(),
        instance_id: owned(request.group_instance_id.clone()),
        client: call.client(),
        session_timeout: millis(request.session_timeout_ms),
        rebalance_timeout: millis(match version {
            ..FIRST_JOIN_WITH_REBALANCE_TIMEOUT => request.session_timeout_ms,
            _ => request.rebalance_timeout_ms,
        }),
        protocol_type: request.protocol_type.to_string(),
        protocols: protocols.collect(),
        requires_known_member_id: version >= FIRST_JOIN_WITH_INVITATION,
        can_skip_assignment: version >= FIRST_JOIN_WITH_SKIP,
    };
    let group = &request.group_id.to_string();
    // It keeps its frame in memory, which no budget counts during the wait.
    drop(request);
    let failed = |code: i16| {
        JoinGroupResponse::default()
            .with_error_code(code)
            .with_protocol_name((version < FIRST_JOIN_WITH_NULL_PROTOCOL).then(Default::default))
    };
    if let Err(code) = call.caller.on_group(Operation::Read, group) {
        return failed(code.code());
    }
    let answer = match join.check(group, &ClusterSettings::resolve(node.state().spec()).groups) {
        Err(error) => Ok(DelayedResponse::Join(join.member_id, Err(error))),
        Ok(()) => {
            let asking = async {
                seat_of::<Groups>(node, group)?
                    .ask_and_wait(node, |shard, waiter, around| {
                        shard.handle_join(group, join, waiter, around)
                    })
                    .await
            };
            unless(hung_up, asking).await
        }
    };
    let (member, joined) = match answer {
        Ok(DelayedResponse::Join(member, joined)) => (member, joined.map_err(Failure::from)),
        Ok(DelayedResponse::Sync(_)) => {
            unreachable!("each kind of request has its own kind of answer")
        }
        Err(cause) => (String::new(), Err(cause.into())),
    };
    let Ok(JoinResponse { generation, protocol_type, protocol, leader, members, skip_assignment }) =
        joined
    else {
        return failed(error_of(&joined).0).with_member_id(member.into());
    };
    let members = members.into_iter().map(|(id, instance, metadata)| {
        JoinGroupResponseMember::default()
            .with_member_id(id.into())
            .with_group_instance_id(instance.map(Into::into))
            .with_metadata(metadata)
    });
    JoinGroupResponse::default()
        .with_member_id(member.into())
        .with_generation_id(generation)
        .with_protocol_type(Some(protocol_type.into()))
        .with_protocol_name(Some(protocol.into()))
        .with_leader(leader.into())
        .with_skip_assignment(skip_assignment)
        .with_members(members.collect())
}

pub(in crate::api) async fn sync(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: SyncGroupRequest,
    hung_up: impl Future<Output = ()>,
) -> SyncGroupResponse {
    let assignments = request
        .assignments
        .iter()
        .map(|it| (it.member_id.to_string(), Bytes::copy_from_slice(&it.assignment)));
    let (group, member) = (&request.group_id.to_string(), &request.member_id.to_string());
    let [instance, protocol_type, protocol] =
        [&request.group_instance_id, &request.protocol_type, &request.protocol_name]
            .map(|it| owned(it.clone()));
    let sync = SyncRequest {
        from: MemberIdentity {
            member_id: member,
            instance_id: instance.as_deref(),
            epoch: request.generation_id,
        },
        protocol_type: protocol_type.as_deref(),
        protocol: protocol.as_deref(),
        assignments: assignments.collect(),
    };
    // As in `join`.
    drop(request);
    let synced = async {
        if version >= FIRST_SYNC_WITH_PROTOCOL
            && (sync.protocol_type.is_none() || sync.protocol.is_none())
        {
            return Err(GroupError::InconsistentProtocol.into());
        }
        caller.on_group(Operation::Read, group)?;
        check_id(group)?;
        let seat = seat_of::<Groups>(node, group)?;
        let asking = seat.ask_and_wait(node, |shard, waiter, around| {
            shard.handle_sync(group, sync, waiter, around)
        });
        match unless(hung_up, asking).await? {
            DelayedResponse::Sync(synced) => Ok(synced?),
            DelayedResponse::Join(..) => {
                unreachable!("each kind of request has its own kind of answer")
            }
        }
    }
    .await;
    let response = SyncGroupResponse::default().with_error_code(error_of(&synced).0);
    let synced = synced.unwrap_or_default();
    response
        .with_protocol_type(synced.protocol_type.map(Into::into))
        .with_protocol_name(synced.protocol.map(Into::into))
        .with_assignment(synced.assignment)
}

pub(in crate::api) async fn heartbeat(
    node: &Arc<Node>,
    caller: &Caller,
    request: HeartbeatRequest,
) -> HeartbeatResponse {
    let group = &*request.group_id;
    let from = MemberIdentity {
        member_id: &request.member_id,
        instance_id: request.group_instance_id.as_deref(),
        epoch: request.generation_id,
    };
    let outcome = async {
        caller.on_group(Operation::Read, group)?;
        check_id(group)?;
        ask(node, group, Access::Any, |shard, around| shard.handle_heartbeat(group, from, around))
            .await
    };
    // No session runs out while its group is being loaded, so the member may go on.
    let code =
        Some(error_of(&outcome.await).0).filter(|&it| it != Code::CoordinatorLoadInProgress.code());
    HeartbeatResponse::default().with_error_code(code.unwrap_or(0))
}

pub(in crate::api) async fn leave(
    node: &Arc<Node>,
    caller: &Caller,
    version: i16,
    request: LeaveGroupRequest,
) -> LeaveGroupResponse {
    let (group, response) = (&*request.group_id, LeaveGroupResponse::default());
    let one = (version < FIRST_LEAVE_WITH_MANY).then_some((&*request.member_id, None));
    let many = request.members.iter().map(|it| (&*it.member_id, it.group_instance_id.as_deref()));
    let leaving: Vec<_> = many
        .chain(one)
        .map(|(member, instance)| MemberIdentity {
            member_id: member,
            instance_id: instance,
            epoch: -1,
        })
        .collect();
    let outcome = async {
        caller.on_group(Operation::Read, group)?;
        check_id(group)?;
        ask(node, group, Access::Any, |shard, around| {
            Ok(shard.handle_leave(group, &leaving, around))
        })
        .await
    }
    .await;
    if one.is_some() || outcome.is_err() {
        return response.with_error_code(code_of_part(&outcome, 0));
    }
    let members = request.members.into_iter().enumerate().map(|(nth, it)| {
        let member = MemberResponse::default()
            .with_member_id(it.member_id)
            .with_group_instance_id(it.group_instance_id);
        member.with_error_code(code_of_part(&outcome, nth))
    });
    response.with_members(members.collect())
}

/// The member keeps its place if it hangs up, as it may come back on another connection.
async fn unless(
    hung_up: impl Future<Output = ()>,
    asking: impl Future<Output = Result<DelayedResponse, Unserved>>,
) -> Result<DelayedResponse, Unserved> {
    tokio::select! { biased; answer = asking => answer, () = hung_up => Err(Unserved::Elsewhere) }
}
