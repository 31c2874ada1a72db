//! The broker's copy of the cluster state, which is synced before it is acted on.

use std::sync::Arc;

use millrace_journal::{Error as JournalError, Journal};
use millrace_metadata::{ClusterState, DecodeError, Delta};
use millrace_rpc::proto::PushRequest;
use tokio::sync::Mutex;
use tonic::Status;

use super::admit;
use crate::disk::unblock;
use crate::node::Node;
use crate::volume::CleanShutdown;
use crate::{Error, disk_health, hosting};

/// Takes one push at a time; `None` inside once it is closed.
#[derive(Clone, Debug)]
pub(crate) struct StateCopy(Arc<Mutex<Option<Writer>>>);

#[derive(Debug)]
struct Writer {
    node: Arc<Node>,
    journal: Journal,
    /// Until the replicas are opened.
    clean: Option<CleanShutdown>,
}

impl StateCopy {
    pub(crate) fn new(node: Arc<Node>, journal: Journal, clean: Option<CleanShutdown>) -> Self {
        StateCopy(Arc::new(Mutex::new(Some(Writer { node, journal, clean }))))
    }

    pub(crate) async fn accept(&self, push: PushRequest) -> Result<(), Status> {
        let mut guard = self.0.clone().lock_owned().await;
        // The guard goes with the work, so a caller that hangs up cannot leave it half done.
        unblock(move || match guard.as_mut() {
            Some(writer) => writer.accept(push),
            None => Err(Status::unavailable("the broker is shutting down")),
        })
        .await
    }

    /// Waits for the push under way, and refuses all later ones.
    pub(crate) async fn close(&self) {
        self.0.lock().await.take();
    }
}

impl Writer {
    fn accept(&mut self, push: PushRequest) -> Result<(), Status> {
        admit(&self.node, push.header.as_ref())?;
        let before = self.node.state();
        // A broker that cannot follow the state must not go on serving by an outdated one.
        let advanced =
            advance(&before, push).map_err(|error| self.fail(Error::UnreadableState(error)));
        let Some((state, deltas)) = advanced? else { return Ok(()) };
        if before.id().is_some_and(|ours| state.id() != Some(ours)) {
            return Err(Status::invalid_argument("the snapshot is of another cluster"));
        }
        let stored = self.store(&state, &deltas);
        let was_outdated = self.node.contact.set_state_outdated(stored.is_err());
        if let Err(error) = stored {
            if !was_outdated {
                tracing::error!(%error, "the broker fails its health checks until it can store the cluster state");
            }
            return Err(Status::unavailable(error.to_string()));
        }
        self.act(&before, state).map_err(|error| self.fail(error))
    }

    fn fail(&self, error: Error) -> Status {
        let status = Status::unavailable(error.to_string());
        self.node.fail(error);
        status
    }

    fn store(&mut self, state: &ClusterState, deltas: &[Delta]) -> Result<(), JournalError> {
        let (node, journal) = (&self.node, &mut self.journal);
        node.disk.sync_here(|| {
            let stored = match deltas {
                _ if journal.has_failed() => journal.start_over(state),
                [] => journal.replace(state),
                deltas => journal.append(deltas, state),
            };
            if !stored.as_ref().is_err_and(JournalError::is_out_of_space) {
                return stored;
            }
            disk_health::release_reserve(node);
            journal.start_over(state)
        })
    }

    fn act(&mut self, before: &ClusterState, state: ClusterState) -> Result<(), Error> {
        let node = &self.node;
        if let Some(address) = state.coordinator_address() {
            node.coordinators.set_preferred_address(address);
        }
        match (node.member(before), node.member(&state)) {
            (None, None) => {}
            (None, Some(_)) => {
                node.volume.discard_corrupt_state();
                hosting::begin(node, &state, self.clean.take())?;
            }
            (Some(_), Some(_)) => hosting::update(node, before, &state)?,
            (Some(_), None) => return Err(Error::Superseded(node.id)),
        }
        node.state.send_replace(Arc::new(state));
        Ok(())
    }
}

/// The state that `push` leads to, if it is a new one, and the deltas to it unless it came whole.
fn advance(
    copy: &ClusterState,
    push: PushRequest,
) -> Result<Option<(ClusterState, Vec<Delta>)>, DecodeError> {
    if let Some(snapshot) = push.snapshot {
        let state = ClusterState::decode(&snapshot)?;
        return Ok(state.supersedes(copy.position()).then_some((state, Vec::new())));
    }
    let (mut state, mut deltas) = (copy.clone(), Vec::new());
    for encoded in push.deltas {
        let delta = Delta::decode(encoded)?;
        if delta.follows(state.position()) {
            state = state.apply(&delta)?;
            deltas.push(delta);
        }
    }
    Ok((!deltas.is_empty()).then_some((state, deltas)))
}
