//! Kafka's config resources: their types, their names, and who may access them.

use kafka_protocol::ResponseError as Code;
use millrace_broker_runtime::ApiError;
use millrace_ids::BrokerId;
use millrace_metadata::access::Operation;
use millrace_metadata::settings::ConfigSource;

use crate::auth::Caller;

pub(super) const TOPIC: i8 = 2;
pub(super) const BROKER: i8 = 4;
const BROKER_LOGGER: i8 = 8;
const CLIENT_METRICS: i8 = 16;
const GROUP: i8 = 32;
/// Only topics and brokers have configs here.
pub(super) const KNOWN_TYPES: [i8; 5] = [TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP];

pub(super) fn authorize_resource(
    caller: &Caller,
    operation: Operation,
    resource_type: i8,
    name: &str,
) -> Result<(), Code> {
    match resource_type {
        TOPIC => caller.authorize_topic(operation, name),
        GROUP => caller.authorize_group(operation, name),
        _ => caller.authorize_cluster(operation),
    }
}

/// Returns `None` for the empty name, which stands for all brokers. Any other name must be this broker's id.
pub(super) fn parse_broker_name(
    own_id: BrokerId,
    name: &str,
) -> Result<Option<BrokerId>, ApiError> {
    if name.is_empty() {
        Ok(None)
    } else if name.parse() == Ok(own_id.0) {
        Ok(Some(own_id))
    } else {
        Err(ApiError::new(Code::InvalidRequest, format!("this is broker {own_id}, not {name:?}")))
    }
}

pub(super) fn unsupported_type_error() -> ApiError {
    ApiError::new(Code::InvalidRequest, "only topics and brokers have settings")
}

/// Returns the code of Kafka's `ConfigSource`.
pub(crate) fn config_source_code(source: ConfigSource) -> i8 {
    match source {
        ConfigSource::Topic => 1,
        ConfigSource::Broker => 2,
        ConfigSource::AllBrokers => 3,
        ConfigSource::Cluster => 4,
        ConfigSource::Default => 5,
    }
}
