//! DeleteTopics.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse, TopicName};
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator::CoordinatorClient;
use millrace_ids::TopicId;
use millrace_kafka_wire::request::TopicRef;
use millrace_metadata::access::Operation;
use millrace_metadata::{ClusterState, Topic};
use millrace_rpc::proto;
use uuid::Uuid;

use super::handlers::TopicHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::duplicates::{deduplicate, duplicate_topic_error};
use crate::handlers::lookup;
use crate::handlers::timeouts::from_millis;

impl TopicHandlers {
    pub(crate) async fn delete_topics(
        &self,
        call: Call<'_>,
        request: DeleteTopicsRequest,
    ) -> DeleteTopicsResponse {
        let caller = call.caller;
        let by_name = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));
        let by_name_or_id = request.topics.into_iter().map(|topic| (topic.name, topic.topic_id));
        let requested = deduplicate(by_name.chain(by_name_or_id).collect(), Clone::clone);
        let image = self.metadata.image();
        let (mut responses, mut topic_ids) = (Vec::new(), Vec::new());
        for ((name, id), is_duplicate) in requested {
            let topic = if is_duplicate {
                Err(duplicate_topic_error())
            } else {
                deletable_topic(&image, caller, name.as_ref(), id)
            };
            let identified = match topic {
                Ok(topic) => Some(topic),
                // A caller that may describe the topic learns its name, even if it may not delete the topic.
                Err(_) if name.is_none() && !is_duplicate => {
                    let topic = image.topic(TopicId(id.as_u128())).map(Arc::as_ref);
                    topic.filter(|topic| caller.can_describe_topic(&topic.name))
                }
                Err(_) => None,
            };
            let (name, id) = match identified {
                Some(topic) => {
                    (Some(TopicName(topic.name.to_string().into())), Uuid::from_u128(topic.id.0))
                }
                None => (name, id),
            };
            responses.push(DeletableTopicResult::default().with_name(name).with_topic_id(id));
            topic_ids.push(topic.map(|topic| topic.id.into()));
        }

        let send = |mut client: CoordinatorClient, topics| async move {
            client.delete_topics(proto::DeleteTopicsRequest { topics }).await
        };
        let results =
            self.coordinator.forward(topic_ids, from_millis(request.timeout_ms), send).await;
        for (response, result) in responses.iter_mut().zip(results) {
            let name = response.name.as_deref().map_or("", |name| name.as_str());
            caller.audit_change(&result, format_args!("deleted the topic {name:?}"));
            (response.error_code, response.error_message) = code_and_message(&result);
        }
        DeleteTopicsResponse::default().with_responses(responses)
    }
}

fn deletable_topic<'a>(
    image: &'a ClusterState,
    caller: &Caller,
    name: Option<&TopicName>,
    id: Uuid,
) -> Result<&'a Topic, ApiError> {
    let reference = match name {
        Some(name) if id.is_nil() => TopicRef::Name(name.clone()),
        None if !id.is_nil() => TopicRef::Id(TopicId(id.as_u128())),
        _ => {
            return Err(ApiError::new(
                Code::InvalidRequest,
                "give either a topic's name or its id",
            ));
        }
    };
    if caller.is_allowed_on_cluster(Operation::Delete) {
        return Ok(lookup::topic(image, &reference)?);
    }
    if let TopicRef::Name(_) = reference {
        lookup::authorized_topic(image, caller, Operation::Describe, &reference)?;
    }
    Ok(lookup::authorized_topic(image, caller, Operation::Delete, &reference)?)
}
