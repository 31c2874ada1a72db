//! Registers the broker with the coordinator, and performs its controlled shutdown.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{BrokerEpoch, MetadataSequence};
use millrace_metadata::{BrokerRegistration, ClusterState};
use millrace_rpc::proto::RegisterRequest;
use tonic::{Code, Status};

use super::channel::{CALL_TIMEOUT, CoordinatorChannel, CoordinatorClient, RETRY_PAUSE};
use super::contact::CoordinatorContact;
use crate::error::Error;
use crate::metadata_cache::MetadataCache;
use crate::supervisor::Supervisor;

const FIRST_REGISTER_PAUSE: Duration = Duration::from_millis(10);
const MAX_REGISTER_PAUSE: Duration = Duration::from_millis(250);
const PUSH_TIMEOUT: Duration = Duration::from_secs(2);
const WATCH_INTERVAL: Duration = Duration::from_millis(100);
const CONTROLLED_SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct Registration {
    pub(crate) supervisor: Supervisor,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) coordinator: Arc<CoordinatorChannel>,
    pub(crate) contact: Arc<CoordinatorContact>,
    pub(crate) broker: BrokerRegistration,
    /// The epoch of the last process on this volume, if its shutdown was clean.
    pub(crate) clean_shutdown_epoch: Option<BrokerEpoch>,
    /// The volume belonged to a cluster, but its metadata image was unreadable.
    pub(crate) has_lost_image: bool,
}

impl Registration {
    /// Registers, and does so again whenever the health checks stop. A new coordinator does not dial an
    /// address from its store until it knows that the broker there is its own, and its store may be empty.
    pub(crate) async fn keep_registered(self: Arc<Self>) {
        let (runtime, broker) = (self.supervisor.runtime(), self.broker.id);
        let mut pause = FIRST_REGISTER_PAUSE;
        let mut last_reason = String::new();
        loop {
            let image = self.metadata.image();
            let is_registered = self.metadata.identity_in(&image).is_some();
            if is_registered && !self.contact.is_overdue(runtime.now()) {
                runtime.sleep(WATCH_INTERVAL).await;
                continue;
            }
            match self.register(&image, is_registered).await {
                Ok(epoch) if !is_registered => {
                    tracing::info!(%broker, epoch, clean = self.clean_shutdown_epoch.is_some(), "registered");
                    _ = runtime.timeout(PUSH_TIMEOUT, self.metadata.wait_until_registered()).await;
                }
                Ok(_) => {}
                // A registered broker keeps serving, because the coordinator that rejects it may be wrong.
                Err(status) if status.code() == Code::FailedPrecondition && !is_registered => {
                    return self.supervisor.fail(Error::Rejected(status.message().to_owned()));
                }
                Err(status) if status.message() != last_reason => {
                    last_reason = status.message().to_owned();
                    tracing::info!(%broker, reason = ?last_reason, "waiting to register");
                }
                Err(_) => {}
            }
            runtime.sleep(pause).await;
            pause = (pause * 2).min(MAX_REGISTER_PAUSE);
        }
    }

    /// Returns the broker epoch that the coordinator has given this process.
    async fn register(&self, image: &ClusterState, is_registered: bool) -> Result<i64, Status> {
        // The clean shutdown vouches for the logs only until this process has opened them.
        let clean_shutdown_epoch = self.clean_shutdown_epoch.filter(|_| !is_registered);
        let request = RegisterRequest {
            broker: Some((&self.broker).into()),
            cluster_id: image.id().map(Into::into),
            image_position: image.id().map(|_| image.position().into()),
            clean_shutdown_epoch: clean_shutdown_epoch.map(|epoch| epoch.0),
        };
        let lacks_image = self.has_lost_image && image.id().is_none();
        let register = |mut client: CoordinatorClient| {
            let request = request.clone();
            async move {
                match lacks_image {
                    true => client.register_without_copy(request).await,
                    false => client.register(request).await,
                }
            }
        };
        Ok(self.coordinator.active.call(CALL_TIMEOUT, register).await?.into_inner().epoch)
    }

    /// Returns once other brokers have taken over the leaderships that they can, or after a timeout.
    pub(crate) async fn controlled_shutdown(&self) {
        let runtime = self.supervisor.runtime();
        let transfer_leaderships = async {
            while let Some(identity) = self.metadata.identity() {
                let begin = |mut client: CoordinatorClient| async move {
                    client.begin_shutdown(identity).await
                };
                match self.coordinator.active.call(CALL_TIMEOUT, begin).await {
                    Ok(stored) => {
                        let sequence = MetadataSequence(stored.into_inner().sequence);
                        return self.metadata.wait_for_sequence(sequence).await;
                    }
                    Err(status) if status.code() == Code::FailedPrecondition => return,
                    Err(_) => runtime.sleep(RETRY_PAUSE).await,
                }
            }
        };
        if runtime.timeout(CONTROLLED_SHUTDOWN_TIMEOUT, transfer_leaderships).await.is_err() {
            tracing::warn!(broker = %self.broker.id, "stopping without a controlled shutdown, because no coordinator responded");
        }
    }
}
