//! Keeps the metadata image of one broker process up to date.

use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::{BrokerInfo, CatchUp, MetadataHistory};
use millrace_metadata::{BrokerRegistration, MetadataPosition};
use millrace_rpc::describe_status;
use millrace_rpc::proto::PushRequest;
use millrace_runtime::Runtime;
use tokio::sync::watch;
use tonic::Status;

use crate::broker_client::{BrokerConnection, request_header};

const MIN_BACKOFF: Duration = Duration::from_millis(20);

pub(crate) struct MetadataPusher {
    pub(crate) runtime: Arc<dyn Runtime>,
    pub(crate) connection: BrokerConnection,
    pub(crate) broker: BrokerRegistration,
    pub(crate) max_backoff: Duration,
    pub(crate) history: watch::Receiver<MetadataHistory>,
    /// The position that the broker has acknowledged.
    pub(crate) acknowledged: watch::Sender<MetadataPosition>,
}

impl MetadataPusher {
    /// Pushes each new state, and retries after errors. Returns the broker's information if its
    /// image is not in the store's history, and `None` once no more states will be published.
    pub(crate) async fn run(mut self) -> Option<BrokerInfo> {
        let mut backoff = MIN_BACKOFF;
        loop {
            let position_before = *self.acknowledged.borrow();
            match self.push_until_error().await {
                Ok(unknown_image) => return unknown_image,
                Err(status) => {
                    let cause = describe_status(&status);
                    tracing::debug!(broker = %self.broker.id, cause, "cannot push the cluster state");
                }
            }
            let has_advanced = position_before != *self.acknowledged.borrow();
            backoff = if has_advanced { MIN_BACKOFF } else { self.max_backoff.min(backoff * 2) };
            self.runtime.sleep(backoff).await;
        }
    }

    async fn push_until_error(&mut self) -> Result<Option<BrokerInfo>, Status> {
        let BrokerRegistration { id, incarnation, volume, .. } = self.broker;
        // Inspect first: a snapshot could overwrite the only image that has the latest changes.
        let mut info = self.connection.inspect(false).await?;
        if (info.broker, info.incarnation) != (id, incarnation) {
            return Err(Status::failed_precondition("another process has the broker's address"));
        }
        loop {
            let (catch_up, state) = {
                let history = self.history.borrow_and_update();
                (history.catch_up(info.image_position), history.state().clone())
            };
            let header = Some(request_header(&state, id, incarnation));
            let position = state.position();
            let request = match catch_up {
                CatchUp::UpToDate => {
                    self.acknowledged.send_replace(position);
                    match self.history.changed().await {
                        Ok(()) => continue,
                        Err(_) => return Ok(None),
                    }
                }
                CatchUp::Deltas(deltas) => PushRequest { header, deltas, snapshot: None },
                CatchUp::UnknownHistory if !state.is_volume_lost(volume) => return Ok(Some(info)),
                // The image on a volume that was declared lost is overwritten, so that the broker
                // stops leading the partitions that the image gives it.
                CatchUp::Snapshot | CatchUp::UnknownHistory => {
                    let snapshot = self.runtime.run_blocking(move || state.encode()).await;
                    PushRequest { header, deltas: Vec::new(), snapshot: Some(snapshot) }
                }
            };
            info.image_position = self.connection.push(request).await?;
            if info.image_position != Some(position) {
                return Err(Status::aborted("the broker did not apply the pushed state"));
            }
            self.acknowledged.send_replace(position);
        }
    }
}
