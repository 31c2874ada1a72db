//! Keeping one broker process's copy of the state up to date.

use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_core::{BrokerInfo, CatchUp, MetadataHistory};
use millrace_metadata::{BrokerRegistration, MetadataPosition};
use millrace_rpc::describe_status;
use millrace_rpc::proto::PushRequest;
use tokio::sync::watch;
use tonic::Status;

use crate::brokers::{BrokerLink, envelope};
use crate::context::{Context, joined};

const FIRST_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Pusher {
    pub(crate) context: Arc<Context>,
    pub(crate) broker: BrokerRegistration,
    pub(crate) history: watch::Receiver<MetadataHistory>,
    /// What the broker has acknowledged.
    pub(crate) copy: watch::Sender<MetadataPosition>,
}

impl Pusher {
    /// Runs until the broker shows a foreign copy, or nothing more will be published.
    pub(crate) async fn run(mut self) -> Option<BrokerInfo> {
        let mut link = BrokerLink::new(&self.context, self.broker.peer_address);
        let mut pause = FIRST_PAUSE;
        loop {
            let acknowledged = *self.copy.borrow();
            match self.follow(&mut link).await {
                Ok(foreign) => return foreign,
                Err(status) => {
                    let (broker, cause) = (self.broker.id, describe_status(&status));
                    tracing::debug!(%broker, cause, "cannot push the state");
                }
            }
            let has_advanced = acknowledged != *self.copy.borrow();
            pause = if has_advanced { FIRST_PAUSE } else { self.context.interval().min(pause * 2) };
            tokio::time::sleep(pause).await;
        }
    }

    async fn follow(&mut self, link: &mut BrokerLink) -> Result<Option<BrokerInfo>, Status> {
        let BrokerRegistration { id, incarnation, volume, .. } = self.broker;
        // Always look first: a snapshot would overwrite a copy that may be all that is left.
        let mut seen = link.inspect(false).await?;
        if (seen.broker, seen.incarnation) != (id, incarnation) {
            return Err(Status::failed_precondition("another process has its address"));
        }
        loop {
            let (catch_up, state) = {
                let history = self.history.borrow_and_update();
                (history.catch_up(seen.image_position), history.state().clone())
            };
            let (envelope, position) = (Some(envelope(&state, id, incarnation)), state.position());
            let request = match catch_up {
                // On a lost volume it is overwritten, so that the process stops leading by it.
                CatchUp::UnknownHistory if !state.is_volume_lost(volume) => return Ok(Some(seen)),
                CatchUp::Deltas(deltas) => PushRequest { header: envelope, deltas, snapshot: None },
                CatchUp::Snapshot | CatchUp::UnknownHistory => {
                    let snapshot =
                        joined(tokio::task::spawn_blocking(move || state.encode()).await);
                    PushRequest { header: envelope, deltas: Vec::new(), snapshot }
                }
                CatchUp::UpToDate => {
                    self.copy.send_replace(position);
                    match self.history.changed().await {
                        Ok(()) => continue,
                        Err(_) => return Ok(None),
                    }
                }
            };
            seen.image_position = link.push(request).await?;
            if seen.image_position != Some(position) {
                return Err(Status::aborted("its copy did not take the push"));
            }
            self.copy.send_replace(position);
        }
    }
}
