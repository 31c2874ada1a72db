//! Does for the manifests' topics what the operator does for resources.

use std::time::Duration;

use millrace_rpc::proto::coordinator_client::CoordinatorClient;
use millrace_rpc::proto::{
    ApplyTopicRequest, DescribeRequest, DescribeResponse, NewTopic, ReleaseTopicRequest,
};
use millrace_rpc::{Coordinators, explain};
use tokio::time::{Instant, sleep};
use tonic::transport::Channel;
use tonic::{Code, Response, Status};

use super::plan::PlannedTopic;
use crate::failure::Failure;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
const RETRY_PAUSE: Duration = Duration::from_millis(20);
const PATIENCE: Duration = Duration::from_secs(10);

/// Also releases the topics whose resources are no longer given. It never deletes one.
pub(super) async fn apply(
    coordinators: &Coordinators,
    topics: &[PlannedTopic],
) -> Result<(), Failure> {
    for owned in describe(coordinators).await?.owned_topics {
        let is_declared = |topic: &PlannedTopic| {
            topic.declared.name == owned.name && owned.owner == Some(topic.owner.clone().into())
        };
        if !topics.iter().any(is_declared) {
            let request = &ReleaseTopicRequest { id: owned.id, owner: owned.owner, delete: false };
            let release = |mut c: Client| async move { c.release_topic(request.clone()).await };
            if let Some(refusal) = call(coordinators, release).await?.refusal {
                return Err(Failure::Refused(refusal.message));
            }
        }
    }
    for topic in topics {
        let declared = topic.declared.clone();
        let request = &ApplyTopicRequest {
            topic: Some(NewTopic {
                name: declared.name,
                partitions: declared.partitions,
                replication_factor: declared.replication_factor,
                config: declared.config,
                assignments: Vec::new(),
            }),
            owner: Some(topic.owner.clone().into()),
        };
        let apply = |mut c: Client| async move { c.apply_topic(request.clone()).await };
        if let Some(refusal) = call(coordinators, apply).await?.refusal {
            return Err(topic.fault(refusal.message));
        }
    }
    Ok(())
}

/// After a crash, elections by log follow the brokers' registrations. A partition that cannot get
/// a leader must not keep the rest from being used.
pub(super) async fn await_leaders(coordinators: &Coordinators) -> Result<(), Failure> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match describe(coordinators).await?.offline_partitions {
            0 => return Ok(()),
            partitions if Instant::now() >= deadline => {
                tracing::warn!(partitions, "some partitions have no leader");
                return Ok(());
            }
            _ => sleep(RETRY_PAUSE).await,
        }
    }
}

pub(super) type Client = CoordinatorClient<Channel>;

pub(super) async fn describe(coordinators: &Coordinators) -> Result<DescribeResponse, Failure> {
    call(coordinators, |mut c| async move { c.describe(DescribeRequest {}).await }).await
}

pub(super) async fn call<T, F>(
    coordinators: &Coordinators,
    request: impl Fn(Client) -> F,
) -> Result<T, Failure>
where
    F: Future<Output = Result<Response<T>, Status>>,
{
    let deadline = Instant::now() + PATIENCE;
    loop {
        match coordinators.call(CALL_TIMEOUT, &request).await {
            Ok(response) => return Ok(response.into_inner()),
            Err(status) if status.code() == Code::Unavailable && Instant::now() < deadline => {
                sleep(RETRY_PAUSE).await;
            }
            Err(status) => return Err(Failure::Refused(explain(&status))),
        }
    }
}
