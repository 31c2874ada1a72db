//! CreatePartitions, AlterConfigs and IncrementalAlterConfigs, which the coordinator decides.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, CreatePartitionsRequest, CreatePartitionsResponse,
    IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse, alter_configs_response,
    incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation::{Alter, AlterConfigs};
use millrace_metadata::settings::{SettingError, is_dynamic};
use millrace_rpc::proto::alter_topics_request::alteration::Change;
use millrace_rpc::proto::alter_topics_request::edit::Operation;
use millrace_rpc::proto::alter_topics_request::{Alteration, Configure, Edit, Grow};
use millrace_rpc::proto::configure_brokers_request::Edit as BrokerEdit;
use millrace_rpc::proto::new_topic::Replicas;
use millrace_rpc::proto::{AdminResult, AlterTopicsRequest, ConfigureBrokersRequest};

use super::caller::Caller;
use super::codes::{Failure, error_of};
use super::configs::{BROKER, TOPIC, admit, other_broker, without_settings};
use super::forward::{UNSTATED_TIMEOUT, forward};
use super::repeats::{distinct, repeated};
use super::{lookup, millis};
use crate::control::Client;
use crate::node::Node;

/// A resource's kind and name, and for each key an operation and a value.
type Edits = (i8, StrBytes, Vec<(StrBytes, i8, Option<StrBytes>)>);

pub(super) async fn create_partitions(
    node: &Node,
    caller: &Caller,
    request: CreatePartitionsRequest,
) -> CreatePartitionsResponse {
    let (state, topics) = (node.state(), distinct(request.topics, |topic| topic.name.clone()));
    let asked = topics.iter().map(|(asked, is_repeated)| {
        if *is_repeated {
            return Err(repeated());
        }
        caller.on_topic(Alter, &asked.name)?;
        let topic = Some(lookup::named(&state, &asked.name)?.id.into());
        let assignments = asked.assignments.iter().flatten();
        let assignments = assignments
            .map(|it| Replicas { brokers: it.broker_ids.iter().map(|id| id.0).collect() });
        let grow = Grow {
            partitions: asked.count,
            is_assigned: asked.assignments.is_some(),
            assignments: assignments.collect(),
        };
        Ok(Alteration { topic, change: Some(Change::Grow(grow)) })
    });
    let outcomes =
        alter(node, asked.collect(), request.validate_only, millis(request.timeout_ms)).await;
    let results = topics.into_iter().zip(outcomes).map(|((asked, _), outcome)| {
        if !request.validate_only {
            caller.note_change(
                &outcome,
                format_args!("grew the topic {:?} to {} partitions", &**asked.name, asked.count),
            );
        }
        let (code, message) = error_of(&outcome);
        CreatePartitionsTopicResult::default()
            .with_name(asked.name)
            .with_error_code(code)
            .with_error_message(message)
    });
    CreatePartitionsResponse::default().with_results(results.collect())
}

pub(super) async fn replace_configs(
    node: &Node,
    caller: &Caller,
    request: AlterConfigsRequest,
) -> AlterConfigsResponse {
    let resources = request.resources.into_iter().map(|it| {
        let edits = it.configs.into_iter().map(|it| (it.name, Operation::Set as i8, it.value));
        (it.resource_type, it.resource_name, edits.collect())
    });
    let outcomes = configure(node, caller, resources.collect(), true, request.validate_only).await;
    let responses = outcomes.map(|(kind, name, (code, message))| {
        let response = alter_configs_response::AlterConfigsResourceResponse::default();
        response
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_error_code(code)
            .with_error_message(message)
    });
    AlterConfigsResponse::default().with_responses(responses.collect())
}

pub(super) async fn edit_configs(
    node: &Node,
    caller: &Caller,
    request: IncrementalAlterConfigsRequest,
) -> IncrementalAlterConfigsResponse {
    let resources = request.resources.into_iter().map(|it| {
        let edits = it.configs.into_iter().map(|it| (it.name, it.config_operation, it.value));
        (it.resource_type, it.resource_name, edits.collect())
    });
    let outcomes = configure(node, caller, resources.collect(), false, request.validate_only).await;
    let responses = outcomes.map(|(kind, name, (code, message))| {
        let response = incremental_alter_configs_response::AlterConfigsResourceResponse::default();
        response
            .with_resource_type(kind)
            .with_resource_name(name)
            .with_error_code(code)
            .with_error_message(message)
    });
    IncrementalAlterConfigsResponse::default().with_responses(responses.collect())
}

async fn configure(
    node: &Node,
    caller: &Caller,
    resources: Vec<Edits>,
    replace: bool,
    validate_only: bool,
) -> impl Iterator<Item = (i8, StrBytes, (i16, Option<StrBytes>))> {
    let (state, mut mentions) = (node.state(), HashMap::<_, u32>::new());
    resources.iter().for_each(|(kind, name, _)| *mentions.entry((kind, name)).or_default() += 1);
    let (mut of_topics, mut of_brokers) = (Vec::new(), Vec::new());
    for (kind, name, edits) in &resources {
        let configure =
            check_edits(edits).and_then(|edits| match mentions[&(kind, name)] {
                1 => Ok(admit(caller, AlterConfigs, *kind, name)
                    .map(|()| Configure { edits, replace })?),
                _ => Err(repeated()),
            });
        match *kind {
            BROKER => of_brokers.push(configure.and_then(|it| of_broker(node, name, it))),
            TOPIC => of_topics.push(configure.and_then(|it| of_topic(&state, name, it))),
            _ => of_topics.push(configure.and(Err(without_settings()))),
        }
    }
    let call = |mut client: Client, edits| async move {
        client.configure_brokers(ConfigureBrokersRequest { edits, validate_only }).await
    };
    let (of_topics, of_brokers) = tokio::join!(
        alter(node, of_topics, validate_only, UNSTATED_TIMEOUT),
        forward(node, of_brokers, UNSTATED_TIMEOUT, call)
    );
    let (mut of_topics, mut of_brokers) = (of_topics.into_iter(), of_brokers.into_iter());
    resources.into_iter().filter_map(move |(kind, name, edits)| {
        let (what, outcome) = if kind == BROKER {
            ("broker", of_brokers.next()?)
        } else {
            ("topic", of_topics.next()?)
        };
        if !validate_only {
            let keys: Vec<&str> = edits.iter().map(|(key, ..)| &**key).collect();
            caller.note_change(
                &outcome,
                format_args!("configured the {what} {:?}: {keys:?}", &*name),
            );
        }
        Some((kind, name, error_of(&outcome)))
    })
}

fn of_topic(state: &ClusterState, name: &str, configure: Configure) -> Result<Alteration, Failure> {
    if name.is_empty() {
        return Err(Failure::new(Code::InvalidRequest, "no topic is named"));
    }
    let topic = Some(lookup::validly_named(state, name)?.id.into());
    Ok(Alteration { topic, change: Some(Change::Configure(configure)) })
}

/// An empty name stands for all brokers.
fn of_broker(node: &Node, name: &str, configure: Configure) -> Result<BrokerEdit, Failure> {
    if !name.is_empty() && name.parse() != Ok(node.id.0) {
        return Err(other_broker(node, name));
    } else if let Some(Edit { key, .. }) = configure.edits.iter().find(|it| !is_dynamic(&it.key)) {
        return Err(Failure::new(
            Code::PolicyViolation,
            SettingError::Declared { key: key.clone() },
        ));
    }
    Ok(BrokerEdit { broker: name.parse().ok(), configure: Some(configure) })
}

fn check_edits(edits: &[(StrBytes, i8, Option<StrBytes>)]) -> Result<Vec<Edit>, Failure> {
    let mut seen = HashSet::new();
    let checked = edits.iter().map(|(key, operation, value)| {
        let fault = match Operation::try_from(i32::from(*operation)) {
            _ if !seen.insert(key) => "is named twice",
            Err(_) => "has an unknown operation",
            Ok(operation) if value.is_none() && operation != Operation::Delete => "is null",
            Ok(operation) => {
                let value = value.as_deref().unwrap_or_default().to_owned();
                return Ok(Edit { key: key.to_string(), operation: operation.into(), value });
            }
        };
        Err(Failure::new(Code::InvalidRequest, format!("{:?} {fault}", &**key)))
    });
    checked.collect()
}

async fn alter(
    node: &Node,
    asked: Vec<Result<Alteration, Failure>>,
    validate_only: bool,
    timeout: Duration,
) -> Vec<Result<AdminResult, Failure>> {
    let call = |mut client: Client, alterations| async move {
        client.alter_topics(AlterTopicsRequest { alterations, validate_only }).await
    };
    forward(node, asked, timeout, call).await
}
