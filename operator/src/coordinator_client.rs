//! The operator's requests to one cluster's active coordinator.

use std::time::Duration;

use millrace_metadata::mirror::Mirror;
use millrace_rpc::Channel;
use millrace_rpc::proto::admin_rejection::Reason;
use millrace_rpc::proto::coordinator_client::CoordinatorClient as GrpcClient;
use millrace_rpc::proto::{
    AcknowledgeLossesRequest, AdminRejection, AdminResult, ApplySpecRequest, ApplySpecResponse,
    ApplyTopicRequest, ApplyUserRequest, ConfirmRequest, DescribeRequest, DescribeResponse,
    RecoverRequest, ReleaseTopicRequest, ReleaseUserRequest, RemoveMirrorRequest, StoredResponse,
};
use millrace_rpc::{ActiveCoordinatorClient, Security};
use tonic::{Code, Response, Status};

use crate::condition::Condition;

/// The timeout for each coordinator that is tried. All requests are idempotent.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(crate) struct CoordinatorClient {
    /// The addresses of the pods themselves, since DNS lags behind them.
    pub addresses: Vec<String>,
    coordinators: ActiveCoordinatorClient,
}

impl CoordinatorClient {
    pub(crate) fn new(addresses: Vec<String>, security: Security) -> Self {
        Self {
            coordinators: ActiveCoordinatorClient::over_tcp(addresses.clone(), security),
            addresses,
        }
    }

    pub(crate) async fn describe(&self) -> Result<DescribeResponse, Condition> {
        self.call(DescribeRequest {}, |mut client, request| async move {
            client.describe(request).await
        })
        .await
    }

    pub(crate) async fn apply_spec(
        &self,
        request: ApplySpecRequest,
    ) -> Result<ApplySpecResponse, Condition> {
        self.call(request, |mut client, request| async move { client.apply_spec(request).await })
            .await
    }

    pub(crate) async fn recover(
        &self,
        request: RecoverRequest,
    ) -> Result<StoredResponse, Condition> {
        self.call(request, |mut client, request| async move { client.recover(request).await }).await
    }

    pub(crate) async fn acknowledge_losses(
        &self,
        ids: Vec<String>,
    ) -> Result<StoredResponse, Condition> {
        let request = AcknowledgeLossesRequest { ids };
        self.call(
            request,
            |mut client, request| async move { client.acknowledge_losses(request).await },
        )
        .await
    }

    pub(crate) async fn confirm(&self, confirmation: String) -> Result<StoredResponse, Condition> {
        let request = ConfirmRequest { confirmation };
        self.call(request, |mut client, request| async move { client.confirm(request).await }).await
    }

    pub(crate) async fn apply_topic(
        &self,
        request: ApplyTopicRequest,
    ) -> Result<AdminResult, Condition> {
        self.call(request, |mut client, request| async move { client.apply_topic(request).await })
            .await
    }

    pub(crate) async fn release_topic(
        &self,
        request: ReleaseTopicRequest,
    ) -> Result<AdminResult, Condition> {
        self.call(request, |mut client, request| async move { client.release_topic(request).await })
            .await
    }

    pub(crate) async fn apply_user(
        &self,
        request: ApplyUserRequest,
    ) -> Result<AdminResult, Condition> {
        self.call(request, |mut client, request| async move { client.apply_user(request).await })
            .await
    }

    pub(crate) async fn release_user(
        &self,
        request: ReleaseUserRequest,
    ) -> Result<AdminResult, Condition> {
        self.call(request, |mut client, request| async move { client.release_user(request).await })
            .await
    }

    pub(crate) async fn apply_mirror(&self, request: Mirror) -> Result<AdminResult, Condition> {
        self.call(request, |mut client, request| async move { client.apply_mirror(request).await })
            .await
    }

    pub(crate) async fn remove_mirror(&self, name: String) -> Result<StoredResponse, Condition> {
        let request = RemoveMirrorRequest { name };
        self.call(request, |mut client, request| async move { client.remove_mirror(request).await })
            .await
    }

    async fn call<Q: Clone, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        request: Q,
        send: fn(GrpcClient<Channel>, Q) -> F,
    ) -> Result<A, Condition> {
        if self.addresses.is_empty() {
            return Err(coordinator_unavailable("no coordinator pod is running"));
        }
        match self.coordinators.call(TIMEOUT, move |client| send(client, request.clone())).await {
            Ok(response) => Ok(response.into_inner()),
            Err(status) if status.code() == Code::FailedPrecondition => {
                Err(Condition::stalled("RefusedByCoordinator", status.message()))
            }
            Err(status) => Err(coordinator_unavailable(status.message())),
        }
    }
}

pub(crate) fn coordinator_unavailable(cause: &str) -> Condition {
    Condition::waiting("AwaitingCoordinator", format!("Waiting for an active coordinator: {cause}"))
}

/// The condition of a topic or a mirror that the coordinator has rejected.
pub(crate) fn rejection_condition(rejection: AdminRejection) -> Condition {
    let reason = match rejection.reason() {
        Reason::AwaitingBrokers => return Condition::waiting("AwaitingBrokers", rejection.message),
        Reason::InvalidName => "InvalidName",
        Reason::InvalidPartitions => "InvalidPartitions",
        Reason::InvalidReplicationFactor => "InvalidReplicationFactor",
        Reason::InvalidConfig => "InvalidConfig",
        Reason::Owned | Reason::AlreadyExists => "NameTaken",
        _ => "RefusedByCoordinator",
    };
    Condition::stalled(reason, rejection.message)
}
