//! Requests to a cluster's active coordinator, such as the operator makes on Kubernetes.

use std::time::Duration;

use millrace_crds::manifest::Origin;
use millrace_metadata::mirror::Mirror;
use millrace_rpc::ActiveCoordinatorClient;
use millrace_rpc::Channel;
use millrace_rpc::proto::coordinator_client::CoordinatorClient;
use millrace_rpc::proto::{
    AcknowledgeLossesRequest, AdminResult, AdminResults, AlterAccessRequest, ApplyTopicRequest,
    DescribeRequest, DescribeResponse, FinalizeRequest, RecoverRequest, ReleaseTopicRequest,
    RemoveMirrorRequest,
};
use tokio::time::{Instant, sleep};
use tonic::{Code, Response, Status};

use crate::failure::Failure;

const RETRY_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Link {
    pub coordinators: ActiveCoordinatorClient,
    /// For each coordinator that is tried.
    pub timeout: Duration,
    /// How long a request is repeated while none is active.
    pub patience: Duration,
}

impl Link {
    pub(crate) async fn describe(&self) -> Result<DescribeResponse, Failure> {
        self.call(&DescribeRequest {}, |mut to, it| async move { to.describe(it).await }).await
    }

    pub(crate) async fn recover(&self, it: &RecoverRequest) -> Result<(), Failure> {
        self.call(it, |mut to, it| async move { to.recover(it).await }).await.map(drop)
    }

    pub(crate) async fn finalize(&self) -> Result<(), Failure> {
        let request = FinalizeRequest {};
        self.call(&request, |mut to, it| async move { to.finalize(it).await }).await.map(drop)
    }

    pub(crate) async fn acknowledge_losses(&self, ids: Vec<String>) -> Result<(), Failure> {
        let request = AcknowledgeLossesRequest { ids };
        let send =
            |mut to: CoordinatorClient<_>, it| async move { to.acknowledge_losses(it).await };
        self.call(&request, send).await.map(drop)
    }

    pub(crate) async fn alter_access(&self, it: &AlterAccessRequest) -> Result<(), Failure> {
        let AdminResults { results } =
            self.call(it, |mut to, it| async move { to.alter_access(it).await }).await?;
        results.into_iter().try_for_each(accepted)
    }

    /// A refusal is a fault of the manifest at `origin`.
    pub(crate) async fn apply_topic(
        &self,
        it: &ApplyTopicRequest,
        origin: &Origin,
    ) -> Result<(), Failure> {
        let result = self.call(it, |mut to, it| async move { to.apply_topic(it).await }).await?;
        applied(result, origin)
    }

    pub(crate) async fn release_topic(&self, it: &ReleaseTopicRequest) -> Result<(), Failure> {
        accepted(self.call(it, |mut to, it| async move { to.release_topic(it).await }).await?)
    }

    /// A refusal is a fault of the manifest at `origin`.
    pub(crate) async fn apply_mirror(&self, it: &Mirror, origin: &Origin) -> Result<(), Failure> {
        let result = self.call(it, |mut to, it| async move { to.apply_mirror(it).await }).await?;
        applied(result, origin)
    }

    pub(crate) async fn remove_mirror(&self, name: String) -> Result<(), Failure> {
        let request = RemoveMirrorRequest { name };
        self.call(&request, |mut to, it| async move { to.remove_mirror(it).await }).await.map(drop)
    }

    async fn call<Q: Clone, A, F: Future<Output = Result<Response<A>, Status>>>(
        &self,
        request: &Q,
        send: fn(CoordinatorClient<Channel>, Q) -> F,
    ) -> Result<A, Failure> {
        let deadline = Instant::now() + self.patience;
        loop {
            match self.coordinators.call(self.timeout, |to| send(to, request.clone())).await {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) if status.code() != Code::Unavailable => {
                    return Err(Failure::Refused(status.message().to_owned()));
                }
                Err(_) if Instant::now() < deadline => sleep(RETRY_PAUSE).await,
                Err(status) => return Err(Failure::Unanswered(status.message().to_owned())),
            }
        }
    }
}

fn accepted(result: AdminResult) -> Result<(), Failure> {
    result.rejection.map_or(Ok(()), |it| Err(Failure::Refused(it.message)))
}

fn applied(result: AdminResult, origin: &Origin) -> Result<(), Failure> {
    for omission in result.omitted_settings {
        tracing::warn!("{}", origin.diagnostic(omission));
    }
    result.rejection.map_or(Ok(()), |it| Err(origin.diagnostic(it.message).into()))
}
