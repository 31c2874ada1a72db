//! FindCoordinator: the broker that serves a group or a transactional id.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;
use millrace_kafka_wire::response::Endpoint;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};

use super::caller::Caller;
use super::codes::{Failure, error_of};
use super::{lookup, topics};
use crate::node::Node;
use crate::shards::leader_of;

const GROUP: i8 = 0;
const TRANSACTION: i8 = 1;
const FIRST_VERSION_WITH_MANY_KEYS: i16 = 4;

pub(super) async fn find(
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
        topics::ensure_internal(node, topic).await;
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

fn coordinator(
    state: &ClusterState,
    caller: &Caller,
    topic: Option<&str>,
    key: &str,
) -> Result<Endpoint, Failure> {
    let unknown =
        || Failure::new(Code::InvalidRequest, "only groups and transactions have coordinators");
    let topic = topic.ok_or_else(unknown)?;
    let leader = leader_of(state, topic, key);
    let unled = || {
        Failure::new(
            Code::CoordinatorNotAvailable,
            format!("its partition of {topic} has no leader yet"),
        )
    };
    leader.and_then(|leader| lookup::endpoint(state, caller, leader)).ok_or_else(unled)
}
