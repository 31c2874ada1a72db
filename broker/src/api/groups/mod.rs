//! The APIs of consumer groups, and FindCoordinator, which leads to them.

pub(super) mod admin;
pub(super) mod classic;
pub(super) mod consumer;
pub(super) mod offsets;
pub(super) mod transactional;

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;
use millrace_cluster::ClusterState;
use millrace_cluster::settings::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use millrace_groups::{GroupError, Surroundings};
use millrace_rpc::proto::NewTopic;
use millrace_wire::response::Endpoint;
use uuid::Uuid;

use super::codes::{Failure, error_of};
use super::{lookup, metadata, topics};
use crate::node::Node;
use crate::shards::{Access, Groups, partition_of, seat_of};

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const FIRST_VERSION_WITH_MANY_KEYS: i16 = 4;
/// A bit for each of Kafka's ACL operations that applies to a group. Nothing is denied.
const GROUP_OPERATIONS: i32 = 0b1101_0100_1000;

pub(super) async fn find_coordinator(
    node: &Node,
    version: i16,
    request: FindCoordinatorRequest,
) -> FindCoordinatorResponse {
    let topic = match request.key_type {
        GROUP => Some(OFFSETS_TOPIC),
        TRANSACTION => Some(TRANSACTIONS_TOPIC),
        _ => None,
    };
    if let Some(topic) = topic {
        ensure_topic(node, topic).await;
    }
    let state = node.state();
    let find = |key: StrBytes| {
        let found = coordinator(&state, topic, &key);
        let (code, message) = error_of(&found);
        let (id, host, port) =
            found.map_or((-1, String::new(), -1), |it| (it.broker.0, it.host, it.port.into()));
        let coordinator =
            Coordinator::default().with_key(key).with_error_code(code).with_error_message(message);
        coordinator.with_node_id(id.into()).with_host(host.into()).with_port(port)
    };
    let response = FindCoordinatorResponse::default();
    if version >= FIRST_VERSION_WITH_MANY_KEYS {
        return response
            .with_coordinators(request.coordinator_keys.into_iter().map(find).collect());
    }
    let Coordinator { error_code, error_message, node_id, host, port, .. } = find(request.key);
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

fn coordinator(state: &ClusterState, topic: Option<&str>, key: &str) -> Result<Endpoint, Failure> {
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
    leader.and_then(|leader| lookup::endpoint(state, leader)).ok_or_else(unled)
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

fn operations(are_asked_for: bool) -> i32 {
    if are_asked_for { GROUP_OPERATIONS } else { i32::MIN }
}

fn nonce() -> String {
    Uuid::new_v4().to_string()
}

/// It no longer shares its request's buffer.
fn owned(text: Option<StrBytes>) -> Option<String> {
    text.map(|text| text.to_string())
}
