//! DescribeCluster.

use kafka_protocol::ResponseError as Code;
use kafka_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use kafka_protocol::messages::{DescribeClusterRequest, DescribeClusterResponse};
use millrace_metadata::BrokerStatus;
use millrace_metadata::access::{CLUSTER_RESOURCE_NAME, ResourceKind};

use super::handlers::ClusterHandlers;
use crate::handlers::call::Call;
use crate::handlers::lookup;

const ENDPOINT_TYPE_BROKER: i8 = 1;
const ENDPOINT_TYPE_CONTROLLER: i8 = 2;

impl ClusterHandlers {
    pub(crate) fn describe_cluster(
        &self,
        call: Call<'_>,
        request: DescribeClusterRequest,
    ) -> DescribeClusterResponse {
        if request.endpoint_type != ENDPOINT_TYPE_BROKER {
            let code = match request.endpoint_type {
                ENDPOINT_TYPE_CONTROLLER => Code::MismatchedEndpointType,
                _ => Code::UnsupportedEndpointType,
            };
            return DescribeClusterResponse::default()
                .with_error_code(code.code())
                .with_error_message(Some("only brokers serve clients".into()));
        }
        let image = self.metadata.image();
        let brokers = image.brokers().filter_map(|broker| {
            let is_fenced = broker.status == BrokerStatus::Dead;
            if is_fenced && !request.include_fenced_brokers {
                return None;
            }
            let endpoint = lookup::endpoint(&image, call.caller, broker.id)?;
            let description = DescribeClusterBroker::default()
                .with_broker_id(broker.id.0.into())
                .with_host(endpoint.host.into())
                .with_port(endpoint.port.into())
                .with_rack(endpoint.rack.map(Into::into))
                .with_is_fenced(is_fenced);
            Some(description)
        });
        let operations = if request.include_cluster_authorized_operations {
            call.caller.authorized_operations(ResourceKind::Cluster, CLUSTER_RESOURCE_NAME)
        } else {
            i32::MIN
        };
        let cluster_id = image.id().map(|id| id.to_string()).unwrap_or_default();
        DescribeClusterResponse::default()
            .with_error_message(None)
            .with_cluster_id(cluster_id.into())
            .with_controller_id(lookup::controller_id(&image, call.caller))
            .with_brokers(brokers.collect())
            .with_cluster_authorized_operations(operations)
    }
}
