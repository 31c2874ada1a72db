//! ConsumerGroupHeartbeat (KIP-848).

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::consumer_group_heartbeat_request::TopicPartitions as OwnedTopic;
use kafka_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use kafka_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator_runtime::Access;
use millrace_groups::{ConsumerHeartbeatRequest, ConsumerHeartbeatResponse, Partitions};
use millrace_ids::{PartitionId, TopicId};
use millrace_kafka_wire::request::MAX_ELEMENTS;
use millrace_metadata::access::Operation;
use uuid::Uuid;

use super::handlers::GroupHandlers;
use super::responses::indexes_by_topic;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::timeouts::from_millis;

const FIRST_VERSION_WITH_CLIENT_GENERATED_ID: i16 = 1;
const UNCHANGED_REBALANCE_TIMEOUT: i32 = -1;

impl GroupHandlers {
    pub(crate) async fn consumer_group_heartbeat(
        &self,
        call: Call<'_>,
        request: ConsumerGroupHeartbeatRequest,
    ) -> ConsumerGroupHeartbeatResponse {
        let needs_member_id = call.version < FIRST_VERSION_WITH_CLIENT_GENERATED_ID
            && request.member_epoch == 0
            && request.member_id.is_empty();
        let member_id =
            if needs_member_id { self.member_id_nonce() } else { request.member_id.to_string() };
        let arrived_at = self.clock.now();
        let result = self.consumer_heartbeat(call, &member_id, &request).await;
        let (error_code, error_message) = code_and_message(&result);
        let response = ConsumerGroupHeartbeatResponse::default()
            .with_error_code(error_code)
            .with_error_message(error_message);
        let Ok(heartbeat) = result else { return response };
        if let Some(delay) = heartbeat.delay {
            self.runtime.sleep_until(arrived_at + delay).await;
        }
        response
            .with_member_id(Some(member_id.into()))
            .with_member_epoch(heartbeat.member_epoch)
            .with_heartbeat_interval_ms(heartbeat.heartbeat_interval.as_millis() as i32)
            .with_assignment(heartbeat.assignment.as_ref().map(encode_assignment))
    }

    async fn consumer_heartbeat(
        &self,
        call: Call<'_>,
        member_id: &str,
        request: &ConsumerGroupHeartbeatRequest,
    ) -> Result<ConsumerHeartbeatResponse, ApiError> {
        let group_id = request.group_id.as_str();
        call.caller.authorize_group(Operation::Read, group_id)?;
        for name in request.subscribed_topic_names.iter().flatten() {
            call.caller.authorize_topic(Operation::Describe, name)?;
        }
        let owned_topics = request.topic_partitions.iter().flatten();
        if owned_topics.map(|topic| topic.partitions.len()).sum::<usize>() > MAX_ELEMENTS {
            return Err(ApiError::new(
                Code::InvalidRequest,
                "the request names too many partitions",
            ));
        }
        let rebalance_timeout = match request.rebalance_timeout_ms {
            UNCHANGED_REBALANCE_TIMEOUT => None,
            timeout_ms => Some(from_millis(timeout_ms)),
        };
        let topic_names = request.subscribed_topic_names.as_ref();
        let heartbeat = ConsumerHeartbeatRequest {
            member_id: member_id.to_owned(),
            member_epoch: request.member_epoch,
            instance_id: request.instance_id.as_deref().map(str::to_owned),
            rack: request.rack_id.as_deref().map(str::to_owned),
            client: call.client_info(),
            acls: call.caller.acls().cloned(),
            rebalance_timeout,
            topics: topic_names.map(|names| names.iter().map(|name| name.to_string()).collect()),
            regex: request.subscribed_topic_regex.as_deref().map(str::to_owned),
            assignor: request.server_assignor.as_deref().map(str::to_owned),
            owned_partitions: request.topic_partitions.as_deref().map(decode_owned_partitions),
        };
        heartbeat.check(group_id)?;
        let response = self.groups.request(group_id, Access::Any, |coordinator, context| {
            coordinator.handle_consumer_heartbeat(group_id, heartbeat, context)
        });
        response.await
    }
}

fn decode_owned_partitions(topics: &[OwnedTopic]) -> Partitions {
    let partitions = topics.iter().flat_map(|owned| {
        let topic = TopicId(owned.topic_id.as_u128());
        owned.partitions.iter().map(move |&index| PartitionId { topic, index })
    });
    partitions.collect()
}

fn encode_assignment(partitions: &Partitions) -> Assignment {
    let topics = indexes_by_topic(partitions).into_iter().map(|(topic_id, indexes)| {
        TopicPartitions::default()
            .with_topic_id(Uuid::from_u128(topic_id.0))
            .with_partitions(indexes)
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
