//! The broker's copy of the cluster state, which is synced before it is acted on.

use std::sync::Arc;

use millrace_cluster::{ClusterState, Delta};
use millrace_journal::Journal;
use millrace_rpc::proto::PushRequest;
use tokio::sync::Mutex;
use tonic::Status;

use super::admit;
use crate::disk::unblock;
use crate::node::Node;
use crate::volume::CleanShutdown;
use crate::{Error, hosting};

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
        admit(&self.node, push.envelope.as_ref())?;
        let before = self.node.state();
        let Some((state, deltas)) = advance(&before, push)? else { return Ok(()) };
        self.store_and_act(&before, state, &deltas).map_err(|error| {
            let status = Status::unavailable(error.to_string());
            self.node.fail(error);
            status
        })
    }

    fn store_and_act(
        &mut self,
        before: &ClusterState,
        state: ClusterState,
        deltas: &[Delta],
    ) -> Result<(), Error> {
        let (node, journal) = (&self.node, &mut self.journal);
        node.disk.sync_here(|| match deltas {
            [] => journal.replace(&state),
            deltas => journal.append(deltas, &state),
        })?;
        if let Some(address) = state.coordinator_address() {
            node.coordinators.prefer(address);
        }
        match (node.member(before), node.member(&state)) {
            (None, None) => {}
            (None, Some(_)) => hosting::begin(node, &state, self.clean.take())?,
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
) -> Result<Option<(ClusterState, Vec<Delta>)>, Status> {
    fn invalid(error: impl ToString) -> Status {
        Status::invalid_argument(error.to_string())
    }
    if let Some(snapshot) = push.snapshot {
        let state = ClusterState::decode(&snapshot).map_err(invalid)?;
        if copy.id().is_some_and(|ours| state.id() != Some(ours)) {
            return Err(invalid("the snapshot is of another cluster"));
        }
        return Ok(state.supersedes(copy.position()).then_some((state, Vec::new())));
    }
    let (mut state, mut deltas) = (copy.clone(), Vec::new());
    for encoded in push.deltas {
        let delta = Delta::decode(encoded).map_err(invalid)?;
        if delta.follows(state.position()) {
            state = state.apply(&delta).map_err(invalid)?;
            deltas.push(delta);
        }
    }
    Ok((!deltas.is_empty()).then_some((state, deltas)))
}
