//! The operator's requests to one cluster's active coordinator.

use std::time::Duration;

use millrace_metadata::mirror::Mirror;
use millrace_rpc::Channel;
use millrace_rpc::proto::admin_rejection::Reason;
use millrace_rpc::proto::coordinator_client::CoordinatorClient;
use millrace_rpc::proto::{
    AcknowledgeLossesRequest, AdminRejection, AdminResult, ApplySpecRequest, ApplySpecResponse,
    ApplyTopicRequest, ApplyUserRequest, DescribeRequest, DescribeResponse, RecoverRequest,
    ReleaseTopicRequest, ReleaseUserRequest, RemoveMirrorRequest, StoredResponse,
};
use millrace_rpc::{ActiveCoordinatorClient, Security};
use tonic::{Code, Response, Status};

use crate::verdict::Verdict;

/// For each coordinator that is tried. All requests may be repeated.
const TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(crate) struct Link {
    /// Of the pods themselves: DNS lags behind them.
    pub addresses: Vec<String>,
    coordinators: ActiveCoordinatorClient,
}

impl Link {
    pub(crate) fn new(addresses: Vec<String>, security: Security) -> Self {
        Self {
            coordinators: ActiveCoordinatorClient::over_tcp(addresses.clone(), security),
            addresses,
        }
    }

    pub(crate) async fn describe(&self) -> Result<DescribeResponse, Verdict> {
        self.call(DescribeRequest {}, |mut to, it| async move { to.describe(it).await }).await
    }

    pub(crate) async fn apply_spec(
        &self,
        it: ApplySpecRequest,
    ) -> Result<ApplySpecResponse, Verdict> {
        self.call(it, |mut to, it| async move { to.apply_spec(it).await }).await
    }

    pub(crate) async fn recover(&self, it: RecoverRequest) -> Result<StoredResponse, Verdict> {
        self.call(it, |mut to, it| async move { to.recover(it).await }).await
    }

    pub(crate) async fn acknowledge_losses(
        &self,
        ids: Vec<String>,
    ) -> Result<StoredResponse, Verdict> {
        let request = AcknowledgeLossesRequest { ids };
        self.call(request, |mut to, it| async move { to.acknowledge_losses(it).await }).await
    }

    pub(crate) async fn apply_topic(&self, it: ApplyTopicRequest) -> Result<AdminResult, Verdict> {
        self.call(it, |mut to, it| async move { to.apply_topic(it).await }).await
    }

    pub(crate) async fn release_topic(
        &self,
        it: ReleaseTopicRequest,
    ) -> Result<AdminResult, Verdict> {
        self.call(it, |mut to, it| async move { to.release_topic(it).await }).await
    }

    pub(crate) async fn apply_user(&self, it: ApplyUserRequest) -> Result<AdminResult, Verdict> {
        self.call(it, |mut to, it| async move { to.apply_user(it).await }).await
    }

    pub(crate) async fn release_user(
        &self,
        it: ReleaseUserRequest,
    ) -> Result<AdminResult, Verdict> {
        self.call(it, |mut to, it| async move { to.release_user(it).await }).await
    }

    pub(crate) async fn apply_mirror(&self, it: Mirror) -> Result<AdminResult, Verdict> {
        self.call(it, |mut to, it| async move { to.apply_mirror(it).await }).await
    }

    pub(crate) async fn remove_mirror(&self, name: String) -> Result<StoredResponse, Verdict> {
        let request = RemoveMirrorRequest { name };
        self.call(request, |mut to, it| async move { to.remove_mirror(it).await }).await
    }

    async fn call<Q: Clone, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        request: Q,
        send: fn(CoordinatorClient<Channel>, Q) -> F,
    ) -> Result<A, Verdict> {
        if self.addresses.is_empty() {
            return Err(unanswered("no coordinator pod is running"));
        }
        match self.coordinators.call(TIMEOUT, move |to| send(to, request.clone())).await {
            Ok(response) => Ok(response.into_inner()),
            Err(status) if status.code() == Code::FailedPrecondition => {
                Err(Verdict::stalled("RefusedByCoordinator", status.message()))
            }
            Err(status) => Err(unanswered(status.message())),
        }
    }
}

pub(crate) fn unanswered(cause: &str) -> Verdict {
    Verdict::waiting("AwaitingCoordinator", format!("Waiting for an active coordinator: {cause}"))
}

/// Of a topic or a mirror.
pub(crate) fn refused(refusal: AdminRejection) -> Verdict {
    let reason = match refusal.reason() {
        Reason::AwaitingBrokers => return Verdict::waiting("AwaitingBrokers", refusal.message),
        Reason::InvalidName => "InvalidName",
        Reason::InvalidPartitions => "InvalidPartitions",
        Reason::InvalidReplicationFactor => "InvalidReplicationFactor",
        Reason::InvalidConfig => "InvalidConfig",
        Reason::Owned | Reason::AlreadyExists => "NameTaken",
        _ => "RefusedByCoordinator",
    };
    Verdict::stalled(reason, refusal.message)
}
