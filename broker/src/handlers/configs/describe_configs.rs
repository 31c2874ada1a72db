//! DescribeConfigs.

use kafka_protocol::messages::describe_configs_request::DescribeConfigsResource;
use kafka_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use kafka_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use millrace_broker_runtime::ApiError;
use millrace_ids::BrokerId;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::{
    ConfigEntry, ConfigSource, ConfigType, describe_broker, describe_topic, is_dynamic,
};

use super::handlers::ConfigHandlers;
use super::resources::{
    BROKER, TOPIC, authorize_resource, config_source_code, parse_broker_name,
    unsupported_type_error,
};
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::duplicates::deduplicate;
use crate::handlers::lookup;

impl ConfigHandlers {
    pub(crate) fn describe_configs(
        &self,
        call: Call<'_>,
        mut request: DescribeConfigsRequest,
    ) -> DescribeConfigsResponse {
        let image = self.metadata.image();
        // A resource's response is a thousand times the size of its request, so a duplicate gets none.
        let resources = deduplicate(std::mem::take(&mut request.resources), |resource| {
            (resource.resource_type, resource.resource_name.clone())
        });
        let results = resources.into_iter().map(|(resource, _)| {
            let result = self.config_entries(&image, call.caller, &resource);
            let (error_code, error_message) = code_and_message(&result);
            let mut entries = result.unwrap_or_default();
            let keys = resource.configuration_keys.unwrap_or_default();
            if !keys.is_empty() {
                entries.retain(|entry| keys.iter().any(|key| key == entry.name));
            }
            let configs = entries
                .into_iter()
                .map(|entry| encode_entry(entry, resource.resource_type, &request));
            DescribeConfigsResult::default()
                .with_error_code(error_code)
                .with_error_message(error_message)
                .with_resource_type(resource.resource_type)
                .with_configs(configs.collect())
                .with_resource_name(resource.resource_name)
        });
        DescribeConfigsResponse::default().with_results(results.collect())
    }

    fn config_entries(
        &self,
        image: &ClusterState,
        caller: &Caller,
        resource: &DescribeConfigsResource,
    ) -> Result<Vec<ConfigEntry>, ApiError> {
        let name = resource.resource_name.as_str();
        authorize_resource(caller, Operation::DescribeConfigs, resource.resource_type, name)?;
        match resource.resource_type {
            TOPIC => {
                let topic = lookup::topic_by_valid_name(image, name)?;
                let replication_factor = topic.partitions[0].replication_factor();
                Ok(describe_topic(&image.described_config(), &topic.config, replication_factor))
            }
            BROKER => {
                let broker = parse_broker_name(self.metadata.broker_id(), name)?;
                let mut entries = describe_broker(image, broker);
                if let Some(broker) = broker {
                    entries.extend(identity_entries(image, broker));
                }
                Ok(entries)
            }
            _ => Err(unsupported_type_error()),
        }
    }
}

/// Returns the entries for the broker's id and rack, which are not settings of the cluster.
fn identity_entries(image: &ClusterState, broker: BrokerId) -> Vec<ConfigEntry> {
    let entry = |name, value: String, value_type, doc| {
        let source = ConfigSource::Cluster;
        let synonyms = vec![(name, value.clone(), source)];
        ConfigEntry { name, value, source, value_type, doc, synonyms }
    };
    let mut entries = Vec::new();
    for name in ["broker.id", "node.id"] {
        entries.push(entry(name, broker.to_string(), ConfigType::Int, "This broker's id."));
    }
    if let Some(rack) = image.rack(broker) {
        entries.push(entry("broker.rack", rack.into(), ConfigType::String, "This broker's rack."));
    }
    entries
}

fn encode_entry(
    entry: ConfigEntry,
    resource_type: i8,
    request: &DescribeConfigsRequest,
) -> DescribeConfigsResourceResult {
    let synonyms = if request.include_synonyms { entry.synonyms } else { Vec::new() };
    let synonyms = synonyms.into_iter().map(|(name, value, source)| {
        DescribeConfigsSynonym::default()
            .with_name(name.into())
            .with_value(Some(value.into()))
            .with_source(config_source_code(source))
    });
    DescribeConfigsResourceResult::default()
        .with_name(entry.name.into())
        .with_value(Some(entry.value.into()))
        .with_read_only(resource_type == BROKER && !is_dynamic(entry.name))
        .with_config_source(config_source_code(entry.source))
        .with_synonyms(synonyms.collect())
        .with_config_type(entry.value_type as i8)
        .with_documentation(request.include_documentation.then(|| entry.doc.into()))
}
