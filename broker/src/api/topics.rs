//! CreateTopics and DeleteTopics, which the coordinator decides.

use std::sync::Arc;
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_topics_request::CreatableTopic;
use kafka_protocol::messages::create_topics_response::{
    CreatableTopicConfigs, CreatableTopicResult,
};
use kafka_protocol::messages::delete_topics_response::DeletableTopicResult;
use kafka_protocol::messages::{
    CreateTopicsRequest, CreateTopicsResponse, DeleteTopicsRequest, DeleteTopicsResponse, TopicName,
};
use millrace_ids::TopicId;
use millrace_kafka_wire::request::TopicRef;
use millrace_metadata::access::{Operation, ResourceKind};
use millrace_metadata::settings::describe_topic;
use millrace_metadata::{ClusterState, Config, Topic};
use millrace_rpc::proto::{self, AdminResult, NewTopic, new_topic::Replicas};
use uuid::Uuid;

use super::caller::Caller;
use super::codes::{Failure, error_of};
use super::forward::forward;
use super::repeats::{distinct, repeated};
use super::{configs, lookup, millis};
use crate::control::Client;
use crate::node::Node;

/// Short, since the client's other requests wait behind this one and it will ask again.
pub(super) const AUTO_CREATE_TIMEOUT: Duration = Duration::from_secs(3);

pub(super) async fn create(
    node: &Node,
    caller: &Caller,
    request: CreateTopicsRequest,
) -> CreateTopicsResponse {
    let (mut names, mut asked) = (Vec::new(), Vec::new());
    for (topic, is_repeated) in distinct(request.topics, |topic| topic.name.clone()) {
        names.push(topic.name.clone());
        asked.push(match is_repeated {
            true => Err(repeated()),
            false => caller
                .on_new_topic(&topic.name)
                .map_err(Failure::from)
                .and_then(|()| new_topic(topic)),
        });
    }
    let configs: Vec<_> =
        asked.iter().map(|it| it.as_ref().ok().map(|it| it.config.clone())).collect();
    let timeout = millis(request.timeout_ms);
    let outcomes = request_creation(node, asked, request.validate_only, timeout).await;
    let state = node.state();
    let results = names.into_iter().zip(configs).zip(outcomes).map(|((name, config), outcome)| {
        if !request.validate_only {
            caller.note_change(&outcome, format_args!("created the topic {:?}", &**name));
        }
        let is_hidden = !caller.may(Operation::DescribeConfigs, ResourceKind::Topic, &name);
        let result = CreatableTopicResult::default().with_name(name);
        match outcome {
            Ok(made) if is_hidden => result
                .with_error_message(None)
                .with_topic_id(id_of(&made))
                .with_topic_config_error_code(Code::TopicAuthorizationFailed.code()),
            Ok(made) => result
                .with_error_message(None)
                .with_topic_id(id_of(&made))
                .with_num_partitions(made.partitions)
                .with_replication_factor(made.replication_factor as i16)
                .with_configs(Some(describe_config(&state, &config.unwrap_or_default(), &made))),
            Err(_) => {
                let (code, message) = error_of(&outcome);
                result.with_error_code(code).with_error_message(message)
            }
        }
    });
    CreateTopicsResponse::default().with_topics(results.collect())
}

fn id_of(made: &AdminResult) -> Uuid {
    Uuid::from_u128(made.id.map_or(0, |id| TopicId::from(id).0))
}

fn new_topic(topic: CreatableTopic) -> Result<NewTopic, Failure> {
    let mut config = Config::new();
    for entry in topic.configs {
        let null = || Failure::new(Code::InvalidConfig, format!("{:?} is null", &*entry.name));
        config.insert(entry.name.to_string(), entry.value.as_ref().ok_or_else(null)?.to_string());
    }
    let mut assignments = topic.assignments;
    assignments.sort_by_key(|assignment| assignment.partition_index);
    if assignments.iter().zip(0..).any(|(assignment, index)| assignment.partition_index != index) {
        let reason = "the partitions must be numbered from 0, with no gap or repeat";
        return Err(Failure::new(Code::InvalidReplicaAssignment, reason));
    }
    let replicas = assignments.iter().map(|it| it.broker_ids.iter().map(|id| id.0).collect());
    Ok(NewTopic {
        name: topic.name.to_string(),
        partitions: Some(topic.num_partitions).filter(|&count| count != -1),
        replication_factor: Some(topic.replication_factor.into()).filter(|&factor| factor != -1),
        config,
        assignments: replicas.map(|brokers| Replicas { brokers }).collect(),
    })
}

fn describe_config(
    state: &ClusterState,
    config: &Config,
    made: &AdminResult,
) -> Vec<CreatableTopicConfigs> {
    let settings = describe_topic(&state.spec().config, config, made.replication_factor as usize);
    let described = settings.into_iter().map(|setting| {
        CreatableTopicConfigs::default()
            .with_name(setting.name.into())
            .with_value(Some(setting.value.into()))
            .with_config_source(configs::source(setting.source))
    });
    described.collect()
}

pub(super) async fn request_creation(
    node: &Node,
    asked: Vec<Result<NewTopic, Failure>>,
    validate_only: bool,
    timeout: Duration,
) -> Vec<Result<AdminResult, Failure>> {
    let call = |mut client: Client, topics| async move {
        client.create_topics(proto::CreateTopicsRequest { topics, validate_only }).await
    };
    forward(node, asked, timeout, call).await
}

/// Creates an internal topic that is missing. If this fails, the client is told to ask again.
pub(super) async fn ensure_internal(node: &Node, name: &str) {
    if node.state().topic_by_name(name).is_none() {
        let topic = NewTopic { name: name.into(), ..NewTopic::default() };
        request_creation(node, vec![Ok(topic)], false, AUTO_CREATE_TIMEOUT).await;
    }
}

pub(super) async fn delete(
    node: &Node,
    caller: &Caller,
    request: DeleteTopicsRequest,
) -> DeleteTopicsResponse {
    let by_name = request.topic_names.into_iter().map(|name| (Some(name), Uuid::nil()));
    let either = request.topics.into_iter().map(|topic| (topic.name, topic.topic_id));
    let state = node.state();
    let (mut results, mut asked) = (Vec::new(), Vec::new());
    for ((name, id), is_repeated) in distinct(by_name.chain(either).collect(), Clone::clone) {
        let find = |named| deletable(&state, caller, &named).map_err(Failure::from);
        let found = match (name.clone(), id.is_nil()) {
            _ if is_repeated => Err(repeated()),
            (Some(name), true) => find(TopicRef::Name(name)),
            (None, false) => find(TopicRef::Id(TopicId(id.as_u128()))),
            _ => Err(Failure::new(Code::InvalidRequest, "give either a topic's name or its id")),
        };
        // One who may see a topic is told its name, even if it may not be deleted.
        let seen = state
            .topic(TopicId(id.as_u128()))
            .filter(|it| name.is_none() && !is_repeated && caller.sees(&it.name));
        let (name, id) =
            found.as_ref().ok().copied().or(seen.map(Arc::as_ref)).map_or((name, id), |topic| {
                (Some(TopicName(topic.name.to_string().into())), Uuid::from_u128(topic.id.0))
            });
        results.push(DeletableTopicResult::default().with_name(name).with_topic_id(id));
        asked.push(found.map(|topic| topic.id.into()));
    }
    let call = |mut client: Client, topics| async move {
        client.delete_topics(proto::DeleteTopicsRequest { topics }).await
    };
    let outcomes = forward(node, asked, millis(request.timeout_ms), call).await;
    for (result, outcome) in results.iter_mut().zip(outcomes) {
        let name = result.name.as_deref().map_or("", |name| name.as_str());
        caller.note_change(&outcome, format_args!("deleted the topic {name:?}"));
        (result.error_code, result.error_message) = error_of(&outcome);
    }
    DeleteTopicsResponse::default().with_responses(results)
}

fn deletable<'a>(
    state: &'a ClusterState,
    caller: &Caller,
    named: &TopicRef,
) -> Result<&'a Topic, Code> {
    if caller.may_on_cluster(Operation::Delete) {
        return lookup::topic(state, named);
    } else if let TopicRef::Name(_) = named {
        lookup::allowed(state, caller, Operation::Describe, named)?;
    }
    lookup::allowed(state, caller, Operation::Delete, named)
}
