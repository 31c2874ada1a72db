//! FindCoordinator: finds the group coordinator or the transaction coordinator for a key.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::find_coordinator_response::Coordinator;
use kafka_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::coordinator_for;
use millrace_kafka_wire::response::Endpoint;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};

use super::handlers::ClusterHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::lookup;

const KEY_TYPE_GROUP: i8 = 0;
const KEY_TYPE_TRANSACTION: i8 = 1;
const FIRST_VERSION_WITH_BATCHING: i16 = 4;

impl ClusterHandlers {
    pub(crate) async fn find_coordinator(
        &self,
        call: Call<'_>,
        request: FindCoordinatorRequest,
    ) -> FindCoordinatorResponse {
        if call.version >= FIRST_VERSION_WITH_BATCHING {
            let coordinators = self
                .find_coordinators(call.caller, request.key_type, request.coordinator_keys)
                .await;
            return FindCoordinatorResponse::default().with_coordinators(coordinators);
        }
        let mut coordinators =
            self.find_coordinators(call.caller, request.key_type, vec![request.key]).await;
        let coordinator = coordinators.remove(0);
        FindCoordinatorResponse::default()
            .with_error_code(coordinator.error_code)
            .with_error_message(coordinator.error_message)
            .with_node_id(coordinator.node_id)
            .with_host(coordinator.host)
            .with_port(coordinator.port)
    }

    /// Creates the internal topic if it is missing, but only for a caller that may describe one of the keys.
    async fn find_coordinators(
        &self,
        caller: &Caller,
        key_type: i8,
        keys: Vec<StrBytes>,
    ) -> Vec<Coordinator> {
        let topics: Vec<_> =
            keys.iter().map(|key| authorized_internal_topic(caller, key_type, key)).collect();
        if let Some(&topic) = topics.iter().flatten().next() {
            self.coordinator.ensure_internal_topic(topic).await;
        }
        let image = self.metadata.image();
        let coordinators = keys.into_iter().zip(topics).map(|(key, topic)| {
            let result = topic.and_then(|topic| coordinator_endpoint(&image, caller, topic, &key));
            let (error_code, error_message) = code_and_message(&result);
            let coordinator = Coordinator::default()
                .with_key(key)
                .with_error_code(error_code)
                .with_error_message(error_message);
            match result {
                Ok(endpoint) => coordinator
                    .with_node_id(endpoint.broker.0.into())
                    .with_host(endpoint.host.into())
                    .with_port(endpoint.port.into()),
                Err(_) => coordinator.with_node_id((-1).into()).with_port(-1),
            }
        });
        coordinators.collect()
    }
}

/// Returns the internal topic that holds the key, if the caller may describe the key.
fn authorized_internal_topic(
    caller: &Caller,
    key_type: i8,
    key: &str,
) -> Result<&'static str, ApiError> {
    match key_type {
        KEY_TYPE_GROUP => {
            caller.authorize_group(Operation::Describe, key)?;
            Ok(OFFSETS_TOPIC)
        }
        KEY_TYPE_TRANSACTION => {
            caller.authorize_transactional_id(Operation::Describe, key)?;
            Ok(TRANSACTIONS_TOPIC)
        }
        _ => Err(ApiError::new(
            Code::InvalidRequest,
            "only groups and transactions have coordinators",
        )),
    }
}

fn coordinator_endpoint(
    image: &ClusterState,
    caller: &Caller,
    topic: &str,
    key: &str,
) -> Result<Endpoint, ApiError> {
    let leader = coordinator_for(image, topic, key);
    let endpoint = leader.and_then(|leader| lookup::live_endpoint(image, caller, leader));
    endpoint.ok_or_else(|| {
        ApiError::new(
            Code::CoordinatorNotAvailable,
            format!("the key's partition of {topic} has no leader yet"),
        )
    })
}
