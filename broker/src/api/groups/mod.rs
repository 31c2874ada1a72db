//! The APIs of consumer groups, and FindCoordinator, which leads to them.

pub(super) mod admin;
pub(super) mod classic;
pub(super) mod consumer;
pub(super) mod mirrored;
pub(super) mod offsets;
pub(super) mod transactional;

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;
use millrace_cluster::ClusterState;
use millrace_cluster::access::{Operation, ResourceKind};
use millrace_cluster::settings::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use millrace_groups::{GroupError, Surroundings};
use millrace_rpc::proto::NewTopic;
use millrace_wire::response::Endpoint;
use uuid::Uuid;

use super::codes::{Failure, error_of};
use super::{lookup, metadata, topics};
use crate::api::caller::Caller;
use crate::node::Node;
use crate::shards::{Access, Groups, partition_of, seat_of};

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const FIRST_VERSION_WITH_MANY_KEYS: i16 = 4;

pub(super) async fn find_coordinator(
    node: &Node,
    caller: &Caller,
    version: i16,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let topic = match request.key_type {
        GROUP => Some(OFFSETS_TOPIC),
        TRANSACTION => Some(TRANSACTIONS_TOPIC),
        _ => None,
    };
    let admit = |key: StrBytes| match request.key_type {
        GROUP => (caller.on_group(Operation::Describe, &key), key),
        TRANSACTION => (caller.on_transaction(Operation::Describe, &key), key),
        _ => (Ok(()), key),
    };
    let has_many = version >= FIRST_VERSION_WITH_MANY_KEYS;
    let keys = if has_many { request.coordinator_keys } else { vec![request.key] };
    let keys: Vec<_> = keys.into_iter().map(admit).collect();
    if let Some(topic) = topic.filter(|_| keys.iter().any(|(admitted, _)| admitted.is_ok())) {
        ensure_topic(node, topic).await;
    }
    let state = node.state();
    let find = |(admitted, key): (Result<(), Code>, StrBytes)| {
        let found =
            admitted.map_err(Failure::from).and_then(|()| coordinator(&state, caller, topic, &key));
        let (code, message) = error_of(&found);
        let (id, host, port) =
            found.map_or((-1, String::new(), -1), |it| (it.broker.0, it.host, it.port.into()));
        let coordinator =
            Coordinator::default().with_key(key).with_error_code(code).with_error_message(message);
        coordinator.with_node_id(id.into()).with_host(host.into()).with_port(port)
    };
    let response = FindCoordinatorResponse::default();
    let mut found: Vec<_> = keys.into_iter().map(find).collect();
    if has_many {
        return response.with_coordinators(found);
    }
    let Coordinator { error_code, error_message, node_id, host, port, .. } = found.remove(0);
    response
        .with_error_code(error_code)
        .with_error_message(error_message)
        .with_node_id(node_id)
        .with_host(host)
        .with_port(port)
}

/// If this fails, the client is told to ask again.
pub(super) async fn ensure_topic(node: &Node, name: &str) {
    if node.state().topic_named(name).is_none() {
        let topic = NewTopic { name: name.into(), ..NewTopic::default() };
        topics::request_creation(node, vec![Ok(topic)], false, metadata::AUTO_CREATE_TIMEOUT).await;
    }
}

fn coordinator(
    state: &ClusterState,
    caller: &Caller,
    topic: Option<&str>,
    key: &str,
) -> Result<Endpoint, Failure> {
    let unknown =
        || Failure::new(Code::InvalidRequest, "only groups and transactions have coordinators");
    let topic = topic.ok_or_else(unknown)?;
    let leader = partition_of(state, topic, key).and_then(|id| state.partition(id)?.leader);
    let unled = || {
        Failure::new(
            Code::CoordinatorNotAvailable,
            format!("its partition of {topic} has no leader yet"),
        )
    };
    leader.and_then(|leader| lookup::endpoint(state, caller, leader)).ok_or_else(unled)
}

/// Puts a request to the shard that holds `group`.
async fn ask<T>(
    node: &Arc<Node>,
    group: &str,
    access: Access,
    ask: impl FnOnce(&mut Groups, Surroundings<'_>) -> Result<T, GroupError>,
) -> Result<T, Failure> {
    Ok(seat_of::<Groups>(node, group)?.ask(node, group, access, ask).await??)
}

/// An empty id can only keep offsets.
fn check_id(group: &str) -> Result<(), Failure> {
    if group.is_empty() { Err(GroupError::InvalidGroupId.into()) } else { Ok(()) }
}

/// The code for the `nth` part of a request that may also have failed as a whole.
fn code_of_part(outcome: &Result<Vec<Result<(), GroupError>>, Failure>, nth: usize) -> i16 {
    let part = outcome.as_ref().map_err(Failure::clone).and_then(|parts| Ok(parts[nth].clone()?));
    error_of(&part).0
}

fn operations(caller: &Caller, group: &str, are_asked_for: bool) -> i32 {
    if are_asked_for { caller.operations(ResourceKind::Group, group) } else { i32::MIN }
}

fn nonce() -> String {
    Uuid::new_v4().to_string()
}

/// It no longer shares its request's buffer.
fn owned(text: Option<StrBytes>) -> Option<String> {
    text.map(|text| text.to_string())
}
