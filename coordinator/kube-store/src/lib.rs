//! The cluster state in the Kubernetes API, as `StreamState` objects.
//!
//! One small *head* holds the recent deltas and the names of the immutable *chunks* of a snapshot.
//! A commit is one update of the head, conditional on its `resourceVersion`. This crate decides
//! nothing about the state. The only other resource that it knows is the owner of its objects.

mod layout;
mod objects;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use kube::Client;
use millrace_coordinator_runtime::{Store, StoreError};
use millrace_crds::{StreamState, StreamStateSpec};
use millrace_metadata::{ClusterState, Delta};
use objects::Objects;
use tokio::task::JoinSet;

#[derive(Debug)]
pub struct KubeStore {
    objects: Objects,
    /// The head as it was last read or written. If there was none, `state` is the default.
    head: Option<StreamState>,
    state: Arc<ClusterState>,
    /// Old chunks are deleted in the background, so that no commit waits for that.
    garbage_collection: JoinSet<()>,
}

impl KubeStore {
    /// Finds the API server as `kubectl` would, or from inside a pod. It sends no request yet, so
    /// a coordinator can start while the API server is unavailable.
    pub async fn connect(namespace: &str, cluster_name: &str) -> Result<KubeStore, StoreError> {
        let unconfigured =
            |error| StoreError::Broken(format!("cannot find the Kubernetes API: {error}"));
        let client = Client::try_default().await.map_err(unconfigured)?;
        Ok(KubeStore::new(client, namespace, cluster_name))
    }

    pub fn new(client: Client, namespace: &str, cluster_name: &str) -> KubeStore {
        KubeStore {
            objects: Objects::new(client, namespace, cluster_name),
            head: None,
            state: Arc::default(),
            garbage_collection: JoinSet::new(),
        }
    }

    async fn rebuild(&self, head: &StreamStateSpec) -> Result<ClusterState, StoreError> {
        let deltas = layout::deltas(head)?;
        // Usually the head has only grown, and the chunks need not be fetched.
        let next = deltas.iter().position(|delta| delta.follows(self.state.position()));
        if let Some(next) = next {
            return layout::replay(head, ClusterState::clone(&self.state), &deltas[next..]);
        }
        let mut chunks = Vec::new();
        for name in &head.chunks {
            match self.objects.get(name).await? {
                Some(chunk) => chunks.push(chunk.spec),
                None => return Err(self.missing_chunk_error(head, name).await?),
            }
        }
        layout::replay(head, layout::snapshot(&chunks)?, &deltas)
    }

    /// A missing chunk is fatal only if the head is unchanged. Otherwise the active coordinator has
    /// just written a newer snapshot, which the next read will find.
    async fn missing_chunk_error(
        &self,
        head: &StreamStateSpec,
        chunk: &str,
    ) -> Result<StoreError, StoreError> {
        let name = self.objects.head_name();
        let missing = format!("the StreamState {chunk:?} is missing");
        Ok(match self.objects.get(name).await?.filter(|current| current.spec == *head) {
            Some(_) => StoreError::Broken(format!(
                "{missing}: delete the StreamState {name:?}, and the brokers' volumes will rebuild it"
            )),
            None => StoreError::Unavailable(missing),
        })
    }

    async fn write_snapshot(
        &mut self,
        state: &ClusterState,
    ) -> Result<StreamStateSpec, StoreError> {
        let mut names = Vec::new();
        for (name, chunk) in layout::chunks(self.objects.head_name(), state) {
            match self.objects.create(&name, chunk).await {
                // The name determines the contents, so an existing chunk is from an earlier attempt.
                Ok(_) | Err(StoreError::Conflict) => names.push(name),
                Err(error) => return Err(error),
            }
        }
        Ok(layout::head(state.position(), names, Vec::new()))
    }
}

impl Store for KubeStore {
    async fn deployment_id(&mut self) -> Result<String, StoreError> {
        self.objects.cluster_uid().await
    }

    async fn read(&mut self) -> Result<Arc<ClusterState>, StoreError> {
        let head = self.objects.get(self.objects.head_name()).await?;
        // The contents are compared, because a restored etcd can repeat a `resourceVersion`.
        match head.as_ref().map(|head| &head.spec) {
            spec if spec == self.head.as_ref().map(|stored| &stored.spec) => {}
            Some(spec) => self.state = Arc::new(self.rebuild(spec).await?),
            None => self.state = Arc::default(),
        }
        self.head = head;
        Ok(self.state.clone())
    }

    async fn write(
        &mut self,
        delta: Option<Delta>,
        state: Arc<ClusterState>,
    ) -> Result<(), StoreError> {
        let stored = self.head.as_ref().map(|head| &head.spec);
        // A new format level is written as a snapshot, from which an older release can report that
        // the level is too high.
        let delta = delta.filter(|delta| !delta.raises_format_level());
        let (spec, is_snapshot) = match delta.and_then(|delta| layout::append(stored, &delta)) {
            Some(spec) => (spec, false),
            None => (self.write_snapshot(&state).await?, true),
        };
        let starts_term = self.state.position().term != state.position().term;
        let head = match &self.head {
            Some(head) => self.objects.replace(StreamState { spec, ..head.clone() }).await?,
            None => self.objects.create_head(spec).await?,
        };
        // A new term collects garbage too, since the previous coordinator may have died before it did.
        if is_snapshot || starts_term {
            self.garbage_collection = JoinSet::new();
            self.garbage_collection.spawn(self.objects.clone().collect_garbage(head.spec.clone()));
        }
        self.head = Some(head);
        self.state = state;
        Ok(())
    }
}
