//! CreateTopics.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse, TopicName};
use millrace_broker_runtime::ApiError;
use millrace_ids::TopicId;
use millrace_metadata::access::{Operation, ResourceKind};
use millrace_metadata::settings::describe_topic;
use millrace_metadata::{ClusterState, Config};
use millrace_rpc::proto::new_topic::Replicas;
use millrace_rpc::proto::{AdminResult, NewTopic};
use uuid::Uuid;

use super::handlers::TopicHandlers;
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::configs::config_source_code;
use crate::handlers::duplicates::{deduplicate, duplicate_topic_error};
use crate::handlers::timeouts::from_millis;

/// As a partition count or a replication factor, this asks for the cluster's default.
const USE_DEFAULT: i32 = -1;

impl TopicHandlers {
    pub(crate) async fn create_topics(
        &self,
        call: Call<'_>,
        request: CreateTopicsRequest,
    ) -> CreateTopicsResponse {
        let (mut names_and_configs, mut new_topics) = (Vec::new(), Vec::new());
        for (topic, is_duplicate) in deduplicate(request.topics, |topic| topic.name.clone()) {
            let name = topic.name.clone();
            let new_topic = if is_duplicate {
                Err(duplicate_topic_error())
            } else {
                check_topic(call.caller, topic)
            };
            let config = new_topic.as_ref().map(|topic| topic.config.clone()).unwrap_or_default();
            names_and_configs.push((name, config));
            new_topics.push(new_topic);
        }
        let timeout = from_millis(request.timeout_ms);
        let results =
            self.coordinator.create_topics(new_topics, request.validate_only, timeout).await;
        let image = self.metadata.image();
        let topics = names_and_configs.into_iter().zip(results).map(|((name, config), result)| {
            if !request.validate_only {
                call.caller
                    .audit_change(&result, format_args!("created the topic {:?}", name.as_str()));
            }
            encode_result(&image, call.caller, name, &config, result)
        });
        CreateTopicsResponse::default().with_topics(topics.collect())
    }
}

fn check_topic(caller: &Caller, topic: CreatableTopic) -> Result<NewTopic, ApiError> {
    caller.authorize_topic_creation(&topic.name)?;
    let mut config = Config::new();
    for entry in topic.configs {
        let Some(value) = entry.value else {
            return Err(ApiError::new(
                Code::InvalidConfig,
                format!("{:?} is null", entry.name.as_str()),
            ));
        };
        config.insert(entry.name.to_string(), value.to_string());
    }
    let mut assignments = topic.assignments;
    assignments.sort_by_key(|assignment| assignment.partition_index);
    if assignments.iter().zip(0..).any(|(assignment, index)| assignment.partition_index != index) {
        let message = "the partitions must be numbered from 0, with no gap or repeat";
        return Err(ApiError::new(Code::InvalidReplicaAssignment, message));
    }
    let assignments = assignments.iter().map(|assignment| Replicas {
        brokers: assignment.broker_ids.iter().map(|broker| broker.0).collect(),
    });
    let unless_default = |count: i32| (count != USE_DEFAULT).then_some(count);
    Ok(NewTopic {
        name: topic.name.to_string(),
        partitions: unless_default(topic.num_partitions),
        replication_factor: unless_default(topic.replication_factor.into()),
        config,
        assignments: assignments.collect(),
    })
}

fn encode_result(
    image: &ClusterState,
    caller: &Caller,
    name: TopicName,
    config: &Config,
    result: Result<AdminResult, ApiError>,
) -> CreatableTopicResult {
    let (error_code, error_message) = code_and_message(&result);
    let response = CreatableTopicResult::default()
        .with_name(name)
        .with_error_code(error_code)
        .with_error_message(error_message);
    let Ok(created) = result else { return response };
    let topic_id = created.id.map_or(0, |id| TopicId::from(id).0);
    let response = response.with_topic_id(Uuid::from_u128(topic_id));
    if !caller.is_allowed(Operation::DescribeConfigs, ResourceKind::Topic, &response.name) {
        return response.with_topic_config_error_code(Code::TopicAuthorizationFailed.code());
    }
    let entries =
        describe_topic(&image.described_config(), config, created.replication_factor as usize);
    let configs = entries.into_iter().map(|entry| {
        CreatableTopicConfigs::default()
            .with_name(entry.name.into())
            .with_value(Some(entry.value.into()))
            .with_config_source(config_source_code(entry.source))
    });
    response
        .with_num_partitions(created.partitions)
        .with_replication_factor(created.replication_factor as i16)
        .with_configs(Some(configs.collect()))
}
