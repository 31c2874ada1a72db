//! Sends administrative requests to a cluster's active coordinator, as the operator does on
//! Kubernetes.

use std::time::Duration;

use millrace_crds::manifest::Origin;
use millrace_metadata::mirror::Mirror;
use millrace_rpc::ActiveCoordinatorClient;
use millrace_rpc::Channel;
use millrace_rpc::proto::coordinator_client::CoordinatorClient;
use millrace_rpc::proto::{
    AcknowledgeLossesRequest, AdminResult, AdminResults, AlterAccessRequest, ApplyTopicRequest,
    ConfirmRequest, DescribeRequest, DescribeResponse, FinalizeRequest, RecoverRequest,
    ReleaseTopicRequest, RemoveMirrorRequest,
};
use tokio::time::{Instant, sleep};
use tonic::{Code, Response, Status};

use crate::failure::Failure;

const RETRY_BACKOFF: Duration = Duration::from_millis(20);

pub(crate) struct AdminClient {
    pub coordinators: ActiveCoordinatorClient,
    /// The timeout of one request to one coordinator.
    pub request_timeout: Duration,
    /// How long a request is retried while no coordinator is active.
    pub retry_timeout: Duration,
}

impl AdminClient {
    pub(crate) async fn describe(&self) -> Result<DescribeResponse, Failure> {
        self.call(&DescribeRequest {}, |mut client, request| async move {
            client.describe(request).await
        })
        .await
    }

    pub(crate) async fn recover(&self, request: &RecoverRequest) -> Result<(), Failure> {
        self.call(request, |mut client, request| async move { client.recover(request).await })
            .await?;
        Ok(())
    }

    pub(crate) async fn finalize(&self) -> Result<(), Failure> {
        self.call(&FinalizeRequest {}, |mut client, request| async move {
            client.finalize(request).await
        })
        .await?;
        Ok(())
    }

    pub(crate) async fn acknowledge_losses(&self, ids: Vec<String>) -> Result<(), Failure> {
        let request = AcknowledgeLossesRequest { ids };
        self.call(&request, |mut client, request| async move {
            client.acknowledge_losses(request).await
        })
        .await?;
        Ok(())
    }

    pub(crate) async fn confirm(&self, confirmation: String) -> Result<(), Failure> {
        let request = ConfirmRequest { confirmation };
        self.call(&request, |mut client, request| async move { client.confirm(request).await })
            .await?;
        Ok(())
    }

    pub(crate) async fn alter_access(&self, request: &AlterAccessRequest) -> Result<(), Failure> {
        let response = self
            .call(request, |mut client, request| async move { client.alter_access(request).await });
        let AdminResults { results } = response.await?;
        results.into_iter().try_for_each(check_result)
    }

    /// A rejection is reported as an error in the manifest at `origin`.
    pub(crate) async fn apply_topic(
        &self,
        request: &ApplyTopicRequest,
        origin: &Origin,
    ) -> Result<(), Failure> {
        let result = self
            .call(request, |mut client, request| async move { client.apply_topic(request).await });
        check_manifest_result(result.await?, origin)
    }

    pub(crate) async fn release_topic(&self, request: &ReleaseTopicRequest) -> Result<(), Failure> {
        let result =
            self.call(
                request,
                |mut client, request| async move { client.release_topic(request).await },
            );
        check_result(result.await?)
    }

    /// A rejection is reported as an error in the manifest at `origin`.
    pub(crate) async fn apply_mirror(
        &self,
        mirror: &Mirror,
        origin: &Origin,
    ) -> Result<(), Failure> {
        let result = self
            .call(mirror, |mut client, mirror| async move { client.apply_mirror(mirror).await });
        check_manifest_result(result.await?, origin)
    }

    pub(crate) async fn remove_mirror(&self, name: String) -> Result<(), Failure> {
        let request = RemoveMirrorRequest { name };
        self.call(
            &request,
            |mut client, request| async move { client.remove_mirror(request).await },
        )
        .await?;
        Ok(())
    }

    async fn call<Req: Clone, Resp, Fut: Future<Output = Result<Response<Resp>, Status>>>(
        &self,
        request: &Req,
        send: fn(CoordinatorClient<Channel>, Req) -> Fut,
    ) -> Result<Resp, Failure> {
        let deadline = Instant::now() + self.retry_timeout;
        loop {
            let attempt = self
                .coordinators
                .call(self.request_timeout, |client| send(client, request.clone()));
            match attempt.await {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) if status.code() != Code::Unavailable => {
                    return Err(Failure::Rejected(status.message().to_owned()));
                }
                Err(_) if Instant::now() < deadline => sleep(RETRY_BACKOFF).await,
                Err(status) => {
                    return Err(Failure::NoActiveCoordinator(status.message().to_owned()));
                }
            }
        }
    }
}

fn check_result(result: AdminResult) -> Result<(), Failure> {
    match result.rejection {
        Some(rejection) => Err(Failure::Rejected(rejection.message)),
        None => Ok(()),
    }
}

fn check_manifest_result(result: AdminResult, origin: &Origin) -> Result<(), Failure> {
    for omission in result.omitted_settings {
        tracing::warn!("{}", origin.diagnostic(omission));
    }
    match result.rejection {
        Some(rejection) => Err(origin.diagnostic(rejection.message).into()),
        None => Ok(()),
    }
}
