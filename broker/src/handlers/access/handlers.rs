//! The components and the steps that the APIs for ACLs, credentials and quotas share.

use std::sync::Arc;

use kafka_protocol::ResponseError as Code;
use millrace_broker_runtime::coordinator::{CoordinatorChannel, CoordinatorClient};
use millrace_broker_runtime::{ApiError, BrokerRuntime, MetadataCache};
use millrace_metadata::ClusterState;
use millrace_metadata::access::Operation;
use millrace_rpc::proto::alter_access_request::Edit;
use millrace_rpc::proto::alter_access_request::edit::Kind;
use millrace_rpc::proto::{AdminResult, AlterAccessRequest};

use crate::auth::Caller;
use crate::handlers::timeouts::DEFAULT_ADMIN_TIMEOUT;

#[derive(Debug)]
pub(crate) struct AccessHandlers {
    pub(super) metadata: Arc<MetadataCache>,
    coordinator: Arc<CoordinatorChannel>,
}

impl AccessHandlers {
    pub(crate) fn new(broker: &BrokerRuntime) -> AccessHandlers {
        AccessHandlers {
            metadata: broker.foundation.metadata.clone(),
            coordinator: broker.foundation.coordinator.clone(),
        }
    }

    /// Forwards the valid edits to the coordinator, and returns a result for each of `edits`.
    pub(super) async fn alter_access(
        &self,
        edits: Vec<Result<Kind, ApiError>>,
        validate_only: bool,
    ) -> Vec<Result<AdminResult, ApiError>> {
        let edits = edits.into_iter().map(|kind| Ok(Edit { kind: Some(kind?) })).collect();
        let send = |mut client: CoordinatorClient, edits| async move {
            client.alter_access(AlterAccessRequest { edits, validate_only }).await
        };
        self.coordinator.forward(edits, DEFAULT_ADMIN_TIMEOUT, send).await
    }
}

/// Authorizes `operation` on the cluster, and rejects the request if the cluster enforces no ACLs.
pub(super) fn authorize_acl_request(
    image: &ClusterState,
    caller: &Caller,
    operation: Operation,
) -> Result<(), ApiError> {
    caller.authorize_cluster(operation)?;
    if !image.is_secured() {
        return Err(ApiError::new(Code::SecurityDisabled, "no listener authenticates its clients"));
    }
    Ok(())
}

pub(super) fn duplicate_user_error() -> ApiError {
    ApiError::new(Code::DuplicateResource, "the request names this user more than once")
}

pub(super) fn invalid_request(message: impl ToString) -> ApiError {
    ApiError::new(Code::InvalidRequest, message)
}
