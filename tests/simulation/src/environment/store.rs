//! The store of the cluster state, which stands in for the Kubernetes API.

use std::sync::Arc;
use std::time::Duration;

use millrace_coordinator_runtime::{Store, StoreError};
use millrace_ids::{BrokerId, Moment};
use millrace_metadata::{Change, ClusterState, Delta};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use super::executor::{Thread, current, now, timeout};
use super::network::travel;
use super::socket::Machine;
use crate::random;

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct StoreServer {
    pub(crate) machine: Machine,
    /// This stands for the StreamCluster's uid, which no rollback changes.
    deployment_id: String,
    content: Mutex<Content>,
    writes: mpsc::UnboundedSender<StoredWrite>,
}

#[derive(Debug, Default)]
struct Content {
    /// Every state that a backup could bring back, the oldest first.
    history: Vec<Arc<ClusterState>>,
    /// This state outlasts every rollback.
    oldest_backup: Arc<ClusterState>,
    version: u64,
    /// Until this moment, most writes take effect and then time out.
    loses_responses_until: Option<Moment>,
}

/// A write that has taken effect, for the checks to inspect.
#[derive(Debug)]
pub(crate) struct StoredWrite {
    pub(crate) delta: Option<Delta>,
    pub(crate) state: Arc<ClusterState>,
}

impl StoreServer {
    pub(crate) fn new(
        machine: Machine,
        writes: mpsc::UnboundedSender<StoredWrite>,
    ) -> Arc<StoreServer> {
        let deployment_id = format!("{:016x}", random::any());
        Arc::new(StoreServer { machine, deployment_id, content: Mutex::default(), writes })
    }

    pub(crate) fn state(&self) -> Arc<ClusterState> {
        self.content.lock().history.last().cloned().unwrap_or_default()
    }

    /// Returns the oldest state that has topics.
    pub(crate) fn first_state_with_topics(&self) -> Option<Arc<ClusterState>> {
        self.content.lock().history.iter().find(|state| state.topics().next().is_some()).cloned()
    }

    /// Makes `state` the oldest state that a backup can bring back, and the current one.
    pub(crate) fn restore(&self, state: Arc<ClusterState>) {
        let mut content = self.content.lock();
        content.history = vec![state.clone()];
        content.oldest_backup = state;
        content.version += 1;
    }

    pub(crate) fn oldest_backup(&self) -> Arc<ClusterState> {
        self.content.lock().oldest_backup.clone()
    }

    /// Goes back to an earlier state, or to an empty store.
    pub(crate) fn roll_back(&self) {
        let mut content = self.content.lock();
        let kept = if random::percent(25) { 0 } else { random::below(content.history.len() + 1) };
        content.history.truncate(kept);
        content.version += 1;
    }

    pub(crate) fn lose_responses_until(&self, until: Moment) {
        self.content.lock().loses_responses_until = Some(until);
    }

    /// Returns the new version, or `None` if the response is lost.
    fn compare_and_swap(
        &self,
        version: u64,
        write: StoredWrite,
    ) -> Option<Result<u64, StoreError>> {
        let mut content = self.content.lock();
        if content.version != version {
            return Some(Err(StoreError::Conflict));
        }
        content.history.push(write.state.clone());
        content.version += 1;
        log_write(&write);
        _ = self.writes.send(write);
        let loses_responses = content.loses_responses_until.is_some_and(|until| now() < until);
        (!loses_responses || random::percent(40)).then_some(Ok(content.version))
    }
}

fn log_write(StoredWrite { delta, state }: &StoredWrite) {
    if !tracing::enabled!(tracing::Level::INFO) {
        return;
    }
    tracing::info!(position = ?state.position(), "the store is written");
    for change in delta.iter().flat_map(Delta::changes) {
        if let Change::SetPartition(id, partition) = change {
            let topic = state.topic(id.topic).map(|topic| &topic.name);
            let ids = |brokers: &[BrokerId]| {
                Vec::from_iter(brokers.iter().map(ToString::to_string)).join(",")
            };
            tracing::info!(
                leader = partition.leader.map(|leader| leader.0),
                epoch = partition.leader_epoch.0,
                high_watermark = partition.known_high_watermark.0,
                replicas = ids(&Vec::from_iter(partition.brokers())),
                isr = ids(&partition.isr),
                elr = ids(&partition.elr),
                last_known_elr = ids(&partition.last_known_elr),
                "  {}-{}",
                topic.map_or("?", |name| name),
                id.index,
            );
        }
    }
}

/// One coordinator's handle to the store.
#[derive(Debug)]
pub(crate) struct StoreClient {
    machine: Machine,
    server: Arc<StoreServer>,
    known_version: u64,
}

impl StoreClient {
    pub(crate) fn new(machine: Machine, server: Arc<StoreServer>) -> StoreClient {
        StoreClient { machine, server, known_version: 0 }
    }

    /// The request can take effect after its caller has given up, or has ended.
    async fn call<T: Send + 'static>(
        &self,
        handle: impl FnOnce(&StoreServer) -> Option<T> + Send + 'static,
    ) -> Result<T, StoreError> {
        let (client, server) = (self.machine, self.server.clone());
        let (sender, response) = oneshot::channel();
        if current().is_alive() {
            Thread::ROOT.spawn(async move {
                travel((client, server.machine)).await;
                let Some(response) = handle(&server) else { return };
                travel((server.machine, client)).await;
                _ = sender.send(response);
            });
        }
        let response = timeout(TIMEOUT, response).await.and_then(Result::ok);
        response.ok_or_else(|| StoreError::Unavailable("the store does not respond".into()))
    }
}

impl Store for StoreClient {
    async fn deployment_id(&mut self) -> Result<String, StoreError> {
        self.call(|server| Some(server.deployment_id.clone())).await
    }

    async fn read(&mut self) -> Result<Arc<ClusterState>, StoreError> {
        let read = |server: &StoreServer| Some((server.state(), server.content.lock().version));
        let (state, version) = self.call(read).await?;
        self.known_version = version;
        Ok(state)
    }

    async fn write(
        &mut self,
        delta: Option<Delta>,
        state: Arc<ClusterState>,
    ) -> Result<(), StoreError> {
        let (version, write) = (self.known_version, StoredWrite { delta, state });
        self.known_version =
            self.call(move |server| server.compare_and_swap(version, write)).await??;
        Ok(())
    }
}
