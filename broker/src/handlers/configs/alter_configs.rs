//! AlterConfigs and IncrementalAlterConfigs. The first replaces all of a resource's configs, and the second
//! changes only those that it names.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::join;
use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::{
    AlterConfigsRequest, AlterConfigsResponse, IncrementalAlterConfigsRequest,
    IncrementalAlterConfigsResponse, alter_configs_response, incremental_alter_configs_response,
};
use kafka_protocol::protocol::StrBytes;
use millrace_broker_runtime::ApiError;
use millrace_broker_runtime::coordinator::CoordinatorClient;
use millrace_ids::BrokerId;
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::{SettingError, is_dynamic};
use millrace_rpc::proto::alter_topics_request::alteration::Change;
use millrace_rpc::proto::alter_topics_request::edit::Operation as EditOperation;
use millrace_rpc::proto::alter_topics_request::{Alteration, Configure, Edit};
use millrace_rpc::proto::configure_brokers_request::Edit as BrokerEdit;
use millrace_rpc::proto::{AdminResult, AlterTopicsRequest, ConfigureBrokersRequest};

use super::handlers::ConfigHandlers;
use super::resources::{
    BROKER, TOPIC, authorize_resource, parse_broker_name, unsupported_type_error,
};
use crate::auth::Caller;
use crate::handlers::call::Call;
use crate::handlers::codes::code_and_message;
use crate::handlers::duplicates::duplicate_topic_error;
use crate::handlers::lookup;
use crate::handlers::timeouts::DEFAULT_ADMIN_TIMEOUT;

/// What a request of either API asks for one resource.
struct ResourceChange {
    resource_type: i8,
    name: StrBytes,
    configs: Vec<ConfigChange>,
    /// The configs that are not named return to their defaults.
    replaces_all: bool,
}

struct ConfigChange {
    key: StrBytes,
    operation: i8,
    value: Option<StrBytes>,
}

impl ConfigHandlers {
    pub(crate) async fn alter_configs(
        &self,
        call: Call<'_>,
        request: AlterConfigsRequest,
    ) -> AlterConfigsResponse {
        let changes = request.resources.into_iter().map(|resource| {
            let configs = resource.configs.into_iter().map(|config| ConfigChange {
                key: config.name,
                operation: EditOperation::Set as i8,
                value: config.value,
            });
            ResourceChange {
                resource_type: resource.resource_type,
                name: resource.resource_name,
                configs: configs.collect(),
                replaces_all: true,
            }
        });
        let results =
            self.apply_changes(call.caller, changes.collect(), request.validate_only).await;
        let responses = results.into_iter().map(|(change, result)| {
            let (error_code, error_message) = code_and_message(&result);
            alter_configs_response::AlterConfigsResourceResponse::default()
                .with_resource_type(change.resource_type)
                .with_resource_name(change.name)
                .with_error_code(error_code)
                .with_error_message(error_message)
        });
        AlterConfigsResponse::default().with_responses(responses.collect())
    }

    pub(crate) async fn incremental_alter_configs(
        &self,
        call: Call<'_>,
        request: IncrementalAlterConfigsRequest,
    ) -> IncrementalAlterConfigsResponse {
        let changes = request.resources.into_iter().map(|resource| {
            let configs = resource.configs.into_iter().map(|config| ConfigChange {
                key: config.name,
                operation: config.config_operation,
                value: config.value,
            });
            ResourceChange {
                resource_type: resource.resource_type,
                name: resource.resource_name,
                configs: configs.collect(),
                replaces_all: false,
            }
        });
        let results =
            self.apply_changes(call.caller, changes.collect(), request.validate_only).await;
        let responses = results.into_iter().map(|(change, result)| {
            let (error_code, error_message) = code_and_message(&result);
            incremental_alter_configs_response::AlterConfigsResourceResponse::default()
                .with_resource_type(change.resource_type)
                .with_resource_name(change.name)
                .with_error_code(error_code)
                .with_error_message(error_message)
        });
        IncrementalAlterConfigsResponse::default().with_responses(responses.collect())
    }

    /// Forwards the topics' changes and the brokers' changes in one call each, and returns the results in order.
    async fn apply_changes(
        &self,
        caller: &Caller,
        changes: Vec<ResourceChange>,
        validate_only: bool,
    ) -> Vec<(ResourceChange, Result<AdminResult, ApiError>)> {
        let image = self.metadata.image();
        let mut occurrences = BTreeMap::<_, u32>::new();
        for change in &changes {
            *occurrences.entry((change.resource_type, &change.name)).or_default() += 1;
        }
        let (mut topic_edits, mut broker_edits) = (Vec::new(), Vec::new());
        for change in &changes {
            let is_duplicate = occurrences[&(change.resource_type, &change.name)] > 1;
            let checked = check_change(caller, change, is_duplicate);
            match change.resource_type {
                BROKER => broker_edits.push(checked.and_then(|configure| {
                    broker_edit(self.metadata.broker_id(), &change.name, configure)
                })),
                TOPIC => topic_edits.push(
                    checked.and_then(|configure| topic_edit(&image, &change.name, configure)),
                ),
                _ => topic_edits.push(checked.and(Err(unsupported_type_error()))),
            }
        }

        let alter_topics = |mut client: CoordinatorClient, alterations| async move {
            client.alter_topics(AlterTopicsRequest { alterations, validate_only }).await
        };
        let configure_brokers = |mut client: CoordinatorClient, edits| async move {
            client.configure_brokers(ConfigureBrokersRequest { edits, validate_only }).await
        };
        let (topic_results, broker_results) = join(
            self.coordinator.forward(topic_edits, DEFAULT_ADMIN_TIMEOUT, alter_topics),
            self.coordinator.forward(broker_edits, DEFAULT_ADMIN_TIMEOUT, configure_brokers),
        )
        .await;

        let (mut topic_results, mut broker_results) =
            (topic_results.into_iter(), broker_results.into_iter());
        let results = changes.into_iter().filter_map(|change| {
            let (noun, result) = match change.resource_type {
                BROKER => ("broker", broker_results.next()?),
                _ => ("topic", topic_results.next()?),
            };
            if !validate_only {
                let name = change.name.as_str();
                let keys: Vec<&str> =
                    change.configs.iter().map(|config| config.key.as_str()).collect();
                caller.audit_change(
                    &result,
                    format_args!("configured the {noun} {name:?}: {keys:?}"),
                );
            }
            Some((change, result))
        });
        results.collect()
    }
}

fn check_change(
    caller: &Caller,
    change: &ResourceChange,
    is_duplicate: bool,
) -> Result<Configure, ApiError> {
    let edits = parse_edits(&change.configs)?;
    if is_duplicate {
        return Err(duplicate_topic_error());
    }
    authorize_resource(caller, Operation::AlterConfigs, change.resource_type, &change.name)?;
    Ok(Configure { edits, replace: change.replaces_all })
}

fn parse_edits(configs: &[ConfigChange]) -> Result<Vec<Edit>, ApiError> {
    let mut edits = Vec::new();
    let mut seen_keys = BTreeSet::new();
    for config in configs {
        let key = config.key.as_str();
        let invalid = |problem| ApiError::new(Code::InvalidRequest, format!("{key:?} {problem}"));
        if !seen_keys.insert(key) {
            return Err(invalid("is named twice"));
        }
        let Ok(operation) = EditOperation::try_from(i32::from(config.operation)) else {
            return Err(invalid("has an unknown operation"));
        };
        if config.value.is_none() && operation != EditOperation::Delete {
            return Err(invalid("is null"));
        }
        let value = config.value.as_deref().unwrap_or_default().to_owned();
        edits.push(Edit { key: key.to_owned(), operation: operation.into(), value });
    }
    Ok(edits)
}

fn topic_edit(
    image: &ClusterState,
    name: &str,
    configure: Configure,
) -> Result<Alteration, ApiError> {
    if name.is_empty() {
        return Err(ApiError::new(Code::InvalidRequest, "the topic name is empty"));
    }
    let topic = lookup::topic_by_valid_name(image, name)?;
    Ok(Alteration { topic: Some(topic.id.into()), change: Some(Change::Configure(configure)) })
}

fn broker_edit(own_id: BrokerId, name: &str, configure: Configure) -> Result<BrokerEdit, ApiError> {
    let broker = parse_broker_name(own_id, name)?;
    if let Some(edit) = configure.edits.iter().find(|edit| !is_dynamic(&edit.key)) {
        return Err(ApiError::new(
            Code::PolicyViolation,
            SettingError::Declared { key: edit.key.clone() },
        ));
    }
    Ok(BrokerEdit { broker: broker.map(|broker| broker.0), configure: Some(configure) })
}
