//! DescribeConfigs and ListConfigResources.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{
    DescribeConfigsRequest, DescribeConfigsResponse, ListConfigResourcesRequest,
    ListConfigResourcesResponse,
};
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::{
    ConfigEntry, ConfigSource, ConfigType, describe_broker, describe_topic, is_dynamic,
};

use super::caller::Caller;
use super::codes::{Failure, error_of};
use super::lookup;
use super::repeats::distinct;
use crate::node::Node;

pub(super) const TOPIC: i8 = 2;
pub(super) const BROKER: i8 = 4;
const GROUP: i8 = 32;
/// Loggers, subscriptions to clients' metrics, and groups. None of them has settings here.
const OTHER_KINDS: [i8; 3] = [8, 16, GROUP];

pub(super) fn describe(
    node: &Node,
    caller: &Caller,
    request: DescribeConfigsRequest,
) -> DescribeConfigsResponse {
    let state = node.state();
    // Each answer is a thousand times its question, so a repeated one is answered once.
    let key = |it: &DescribeConfigsResource| (it.resource_type, it.resource_name.clone());
    let results = distinct(request.resources, key).into_iter().map(|(resource, _)| {
        let found = settings(node, caller, &state, &resource);
        let (code, message) = error_of(&found);
        let keys = resource.configuration_keys.unwrap_or_default();
        let asked = found
            .into_iter()
            .flatten()
            .filter(|it| keys.is_empty() || keys.iter().any(|key| key == it.name));
        let configs = asked.map(|setting| {
            let synonyms = setting.synonyms.into_iter().filter(|_| request.include_synonyms).map(
                |(name, value, from)| {
                    DescribeConfigsSynonym::default()
                        .with_name(name.into())
                        .with_value(Some(value.into()))
                        .with_source(source(from))
                },
            );
            DescribeConfigsResourceResult::default()
                .with_name(setting.name.into())
                .with_value(Some(setting.value.into()))
                .with_read_only(resource.resource_type == BROKER && !is_dynamic(setting.name))
                .with_config_source(source(setting.source))
                .with_synonyms(synonyms.collect())
                .with_config_type(setting.value_type as i8)
                .with_documentation(request.include_documentation.then(|| setting.doc.into()))
        });
        DescribeConfigsResult::default()
            .with_error_code(code)
            .with_error_message(message)
            .with_resource_type(resource.resource_type)
            .with_configs(configs.collect())
            .with_resource_name(resource.resource_name)
    });
    DescribeConfigsResponse::default().with_results(results.collect())
}

fn settings(
    node: &Node,
    caller: &Caller,
    state: &ClusterState,
    resource: &DescribeConfigsResource,
) -> Result<Vec<ConfigEntry>, Failure> {
    let name = &*resource.resource_name;
    admit(caller, Operation::DescribeConfigs, resource.resource_type, name)?;
    match resource.resource_type {
        TOPIC => {
            let topic = lookup::validly_named(state, name)?;
            Ok(describe_topic(
                &state.spec().config,
                &topic.config,
                topic.partitions[0].replication_factor(),
            ))
        }
        BROKER if name.is_empty() => Ok(describe_broker(state, None)),
        BROKER if name.parse() == Ok(node.id.0) => {
            let own = |name, value: String, value_type, doc| {
                let synonyms = vec![(name, value.clone(), ConfigSource::Cluster)];
                ConfigEntry {
                    name,
                    value,
                    source: ConfigSource::Cluster,
                    value_type,
                    doc,
                    synonyms,
                }
            };
            let ids = ["broker.id", "node.id"]
                .map(|name| own(name, node.id.to_string(), ConfigType::Int, "This broker's id."));
            let rack = state.rack(node.id).map(|rack| {
                own("broker.rack", rack.into(), ConfigType::String, "This broker's rack.")
            });
            Ok(describe_broker(state, Some(node.id)).into_iter().chain(ids).chain(rack).collect())
        }
        BROKER => Err(other_broker(node, name)),
        _ => Err(without_settings()),
    }
}

pub(super) fn admit(
    caller: &Caller,
    operation: Operation,
    kind: i8,
    name: &str,
) -> Result<(), Code> {
    match kind {
        TOPIC => caller.on_topic(operation, name),
        GROUP => caller.on_group(operation, name),
        _ => caller.on_cluster(operation),
    }
}

pub(super) fn other_broker(node: &Node, name: &str) -> Failure {
    Failure::new(Code::InvalidRequest, format!("this is broker {}, not {name:?}", node.id))
}

pub(super) fn without_settings() -> Failure {
    Failure::new(Code::InvalidRequest, "only topics and brokers have settings")
}

/// Kafka's `ConfigSource`.
pub(super) fn source(source: ConfigSource) -> i8 {
    match source {
        ConfigSource::Topic => 1,
        ConfigSource::Broker => 2,
        ConfigSource::AllBrokers => 3,
        ConfigSource::Cluster => 4,
        ConfigSource::Default => 5,
    }
}

/// Version 0 asks only for subscriptions to clients' metrics.
pub(super) fn list_resources(
    node: &Node,
    caller: &Caller,
    version: i16,
    request: &ListConfigResourcesRequest,
) -> ListConfigResourcesResponse {
    if let Err(code) = caller.on_cluster(Operation::DescribeConfigs) {
        return ListConfigResourcesResponse::default().with_error_code(code.code());
    }
    let (state, kinds) = (node.state(), &request.resource_types);
    if kinds.iter().any(|kind| ![TOPIC, BROKER].contains(kind) && !OTHER_KINDS.contains(kind)) {
        return ListConfigResourcesResponse::default()
            .with_error_code(Code::UnsupportedVersion.code());
    }
    let brokers = state.brokers().filter(|it| lookup::endpoint(&state, caller, it.id).is_some());
    let brokers = brokers.map(|broker| (BROKER, broker.id.to_string()));
    let all = brokers.chain(state.topics().map(|topic| (TOPIC, topic.name.to_string())));
    let wanted = [TOPIC, BROKER]
        .map(|kind| (version > 0 && (kinds.is_empty() || kinds.contains(&kind))).then_some(kind));
    let resources = all.filter(|(kind, _)| wanted.contains(&Some(*kind)));
    let resources = resources.map(|(kind, name)| {
        ConfigResource::default().with_resource_type(kind).with_resource_name(name.into())
    });
    ListConfigResourcesResponse::default().with_config_resources(resources.collect())
}
