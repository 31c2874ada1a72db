//! Takes the metadata that the coordinator pushes: stores it, applies it to the replicas, and publishes it.
//!
//! The broker never acts on metadata that it has not stored, because a recovery of the cluster relies on
//! the brokers' images being at least as new as anything that happened.

use std::sync::Arc;

use millrace_journal::{Error as JournalError, Journal};
use millrace_metadata::{ClusterState, DecodeError, Delta};
use millrace_rpc::proto::{PushRequest, PushResponse};
use tokio::sync::{Mutex, OwnedMutexGuard};
use tonic::Status;

use super::channel::CoordinatorChannel;
use crate::error::Error;
use crate::metadata_cache::MetadataCache;
use crate::replica_manager::{NewReplica, ReplicaManager};
use crate::storage::{CleanShutdown, DiskIo};
use crate::supervisor::Supervisor;

#[derive(Debug)]
pub(crate) struct MetadataLoader {
    pub(crate) supervisor: Supervisor,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) coordinator: Arc<CoordinatorChannel>,
    pub(crate) manager: Arc<ReplicaManager>,
    pub(crate) disk: Arc<DiskIo>,
    /// One push at a time holds this lock. The writer is `None` once the broker is shutting down.
    pub(crate) writer: Arc<Mutex<Option<MetadataWriter>>>,
}

#[derive(Debug)]
pub(crate) struct MetadataWriter {
    pub(crate) journal: Journal,
    /// The last process's marker, until the replicas are opened.
    pub(crate) clean_shutdown: Option<CleanShutdown>,
}

/// What remains to be done for a new image after it has been stored, and before it is published.
enum NextStep {
    /// This is the first image with this process's registration.
    StartReplicas(Option<CleanShutdown>),
    OpenReplicas(Vec<NewReplica>),
}

impl MetadataLoader {
    /// Responds with the position of the broker's image afterwards.
    pub(crate) async fn handle_push(
        self: &Arc<Self>,
        push: PushRequest,
    ) -> Result<PushResponse, Status> {
        let writer = self.writer.clone().lock_owned().await;
        // A coordinator that disconnects must not leave the push half done.
        self.supervisor.runtime().run_to_completion(self.clone().load(writer, push)).await?;
        let image = self.metadata.image();
        Ok(PushResponse { image_position: image.id().map(|_| image.position().into()) })
    }

    /// Waits for the push that is under way, and rejects all later ones.
    pub(crate) async fn close(&self) {
        self.writer.lock().await.take();
    }

    async fn load(
        self: Arc<Self>,
        mut writer: OwnedMutexGuard<Option<MetadataWriter>>,
        push: PushRequest,
    ) -> Result<(), Status> {
        let this = self.clone();
        let store = move || {
            let stored = match writer.as_mut() {
                Some(writer) => this.store_and_update(writer, push),
                None => Err(Status::unavailable("the broker is shutting down")),
            };
            (writer, stored)
        };
        let (_writer, stored) = self.supervisor.runtime().run_blocking(store).await;
        let Some((image, next_step)) = stored? else { return Ok(()) };
        let new_replicas = match next_step {
            NextStep::StartReplicas(clean_shutdown) => self
                .manager
                .start(&image, clean_shutdown)
                .await
                .map_err(|error| self.fail(error))?,
            NextStep::OpenReplicas(new_replicas) => new_replicas,
        };
        self.manager.open_all(new_replicas).await.map_err(|error| self.fail(error))?;
        self.metadata.publish(image);
        Ok(())
    }

    /// Stores the pushed image, and updates the open replicas. Returns `None` if nothing remains to be
    /// done. Blocks.
    fn store_and_update(
        &self,
        writer: &mut MetadataWriter,
        push: PushRequest,
    ) -> Result<Option<(Arc<ClusterState>, NextStep)>, Status> {
        self.metadata.check_coordinator(push.header.as_ref())?;
        let before = self.metadata.image();
        // A broker that cannot follow the metadata must not continue to serve by an outdated image.
        let decoded = decode_push(&before, push)
            .map_err(|error| self.fail(Error::UnreadableMetadata(error)))?;
        let Some((image, deltas)) = decoded else { return Ok(None) };
        if before.id().is_some_and(|cluster_id| image.id() != Some(cluster_id)) {
            return Err(Status::invalid_argument("the snapshot is of another cluster"));
        }

        let stored = self.disk.write_metadata(|| self.store(&mut writer.journal, &image, &deltas));
        let had_failed = self.disk.set_metadata_write_failed(stored.is_err());
        if let Err(error) = stored {
            if !had_failed {
                tracing::error!(%error, "the broker fails its health checks until it can store the cluster state");
            }
            return Err(Status::unavailable(error.to_string()));
        }

        if let Some(address) = image.coordinator_address() {
            self.coordinator.active.set_preferred_address(address);
        }
        let next_step =
            match (self.metadata.identity_in(&before), self.metadata.identity_in(&image)) {
                (None, None) => NextStep::OpenReplicas(Vec::new()),
                (None, Some(_)) => NextStep::StartReplicas(writer.clean_shutdown.take()),
                (Some(_), Some(_)) => NextStep::OpenReplicas(self.manager.update(&before, &image)),
                (Some(_), None) => {
                    return Err(self.fail(Error::Superseded(self.metadata.broker_id())));
                }
            };
        let image = Arc::new(image);
        if matches!(&next_step, NextStep::OpenReplicas(replicas) if replicas.is_empty()) {
            // This thread publishes, because a slow disk can occupy all of the main runtime's threads.
            self.metadata.publish(image);
            return Ok(None);
        }
        Ok(Some((image, next_step)))
    }

    fn store(
        &self,
        journal: &mut Journal,
        image: &ClusterState,
        deltas: &[Delta],
    ) -> Result<(), JournalError> {
        let stored = match deltas {
            _ if journal.has_failed() => journal.start_over(image),
            [] => journal.replace(image),
            deltas => journal.append(deltas, image),
        };
        if !stored.as_ref().is_err_and(JournalError::is_out_of_space) {
            return stored;
        }
        self.disk.faults().release_reserve();
        journal.start_over(image)
    }

    /// Stops the broker, and returns the status for the coordinator.
    fn fail(&self, error: Error) -> Status {
        let status = Status::unavailable(error.to_string());
        self.supervisor.fail(error);
        status
    }
}

/// Returns the image that `push` leads to, if it is new. The deltas are empty if it came as a snapshot.
fn decode_push(
    current: &ClusterState,
    push: PushRequest,
) -> Result<Option<(ClusterState, Vec<Delta>)>, DecodeError> {
    if let Some(snapshot) = push.snapshot {
        let image = ClusterState::decode(&snapshot)?;
        return Ok(image.supersedes(current.position()).then_some((image, Vec::new())));
    }
    let (mut image, mut deltas) = (current.clone(), Vec::new());
    for encoded in push.deltas {
        let delta = Delta::decode(encoded)?;
        if delta.follows(image.position()) {
            image = image.apply(&delta)?;
            deltas.push(delta);
        }
    }
    Ok((!deltas.is_empty()).then_some((image, deltas)))
}
