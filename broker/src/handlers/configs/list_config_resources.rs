//! ListConfigResources.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::list_config_resources_response::ConfigResource;
use kafka_protocol::messages::{ListConfigResourcesRequest, ListConfigResourcesResponse};
use millrace_metadata::access::Operation;

use super::handlers::ConfigHandlers;
use super::resources::{BROKER, KNOWN_TYPES, TOPIC};
use crate::handlers::call::Call;
use crate::handlers::lookup;

/// Version 0 asks only for client metrics subscriptions, of which there are none.
const FIRST_VERSION_WITH_RESOURCE_TYPES: i16 = 1;

impl ConfigHandlers {
    pub(crate) fn list_config_resources(
        &self,
        call: Call<'_>,
        request: ListConfigResourcesRequest,
    ) -> ListConfigResourcesResponse {
        let response = ListConfigResourcesResponse::default();
        if let Err(code) = call.caller.authorize_cluster(Operation::DescribeConfigs) {
            return response.with_error_code(code.code());
        }
        if call.version < FIRST_VERSION_WITH_RESOURCE_TYPES {
            return response;
        }
        let types = &request.resource_types;
        if !types.iter().all(|resource_type| KNOWN_TYPES.contains(resource_type)) {
            return response.with_error_code(Code::UnsupportedVersion.code());
        }
        let image = self.metadata.image();
        let mut resources = Vec::new();
        if types.is_empty() || types.contains(&BROKER) {
            let brokers = image
                .brokers()
                .filter(|broker| lookup::live_endpoint(&image, call.caller, broker.id).is_some());
            resources.extend(brokers.map(|broker| encode_resource(BROKER, broker.id.to_string())));
        }
        if types.is_empty() || types.contains(&TOPIC) {
            resources
                .extend(image.topics().map(|topic| encode_resource(TOPIC, topic.name.to_string())));
        }
        response.with_config_resources(resources)
    }
}

fn encode_resource(resource_type: i8, name: String) -> ConfigResource {
    ConfigResource::default().with_resource_type(resource_type).with_resource_name(name.into())
}
