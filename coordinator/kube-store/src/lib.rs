//! The cluster state in the Kubernetes API, as `StreamState` objects.
//!
//! One small *head* holds the recent deltas and the names of the immutable *chunks* of a snapshot.
//! A commit is one update of the head, conditional on its `resourceVersion`. This crate decides
//! nothing about the state, and knows no other resource but the one that owns its objects.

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
    /// As last read or written. Absent if there was none, and the state is then the default.
    head: Option<StreamState>,
    state: Arc<ClusterState>,
    /// Collecting old chunks must not delay a commit.
    collector: JoinSet<()>,
}

impl KubeStore {
    /// Finds the API server as `kubectl` would, or from inside a pod. It asks nothing of it yet, so
    /// a coordinator can start while the API is away.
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
            collector: JoinSet::new(),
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
                None => return Err(self.explain_missing(head, name).await?),
            }
        }
        layout::replay(head, layout::snapshot(&chunks)?, &deltas)
    }

    /// The holder may have just written a newer snapshot, which the next read will find.
    async fn explain_missing(
        &self,
        head: &StreamStateSpec,
        chunk: &str,
    ) -> Result<StoreError, StoreError> {
        let (name, missing) =
            (self.objects.head_name(), format!("the StreamState {chunk:?} is missing"));
        Ok(match self.objects.get(name).await?.filter(|now| now.spec == *head) {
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
                // The name fixes the contents, so this is an earlier attempt's.
                Ok(_) | Err(StoreError::Conflict) => names.push(name),
                Err(error) => return Err(error),
            }
        }
        Ok(layout::head(state.position(), names, Vec::new()))
    }
}

impl Store for KubeStore {
    async fn read(&mut self) -> Result<Arc<ClusterState>, StoreError> {
        let head = self.objects.get(self.objects.head_name()).await?;
        // By contents: after etcd is restored, a `resourceVersion` can come round again.
        match head.as_ref().map(|head| &head.spec) {
            spec if spec == self.head.as_ref().map(|known| &known.spec) => {}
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
        let known = self.head.as_ref().map(|head| &head.spec);
        // From a snapshot, an older release can tell its user that the level is too high.
        let delta = delta.filter(|delta| !delta.raises_format_level());
        let (spec, is_snapshot) = match delta.and_then(|delta| layout::append(known, &delta)) {
            Some(spec) => (spec, false),
            None => (self.write_snapshot(&state).await?, true),
        };
        let starts_term = self.state.position().term != state.position().term;
        let head = match &self.head {
            Some(head) => self.objects.replace(StreamState { spec, ..head.clone() }).await?,
            None => self.objects.create_head(spec).await?,
        };
        // A new holder also clears up after the last, which may have died between two steps.
        if is_snapshot || starts_term {
            self.collector = JoinSet::new();
            self.collector.spawn(self.objects.clone().collect(head.spec.clone()));
        }
        (self.head, self.state) = (Some(head), state);
        Ok(())
    }
}
