//! The calls to the Kubernetes API.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::{DeleteParams, ListParams, PostParams};
use kube::{Api, Client, Resource};
use millrace_coordinator_runtime::StoreError;
use millrace_crds::{CLUSTER_LABEL, StreamCluster, StreamState, StreamStateSpec};

use crate::layout;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub(crate) struct Objects {
    states: Api<StreamState>,
    clusters: Api<StreamCluster>,
    cluster_name: String,
    head_name: String,
}

impl Objects {
    pub(crate) fn new(client: Client, namespace: &str, cluster_name: &str) -> Objects {
        Objects {
            states: Api::namespaced(client.clone(), namespace),
            clusters: Api::namespaced(client, namespace),
            cluster_name: cluster_name.to_owned(),
            head_name: format!("{cluster_name}-state"),
        }
    }

    pub(crate) fn head_name(&self) -> &str {
        &self.head_name
    }

    /// The request names no `resourceVersion`, which makes the read consistent.
    pub(crate) async fn get(&self, name: &str) -> Result<Option<StreamState>, StoreError> {
        call(self.states.get_opt(name)).await
    }

    pub(crate) async fn create_head(
        &self,
        spec: StreamStateSpec,
    ) -> Result<StreamState, StoreError> {
        self.create(&self.head_name, spec).await
    }

    pub(crate) async fn create(
        &self,
        name: &str,
        spec: StreamStateSpec,
    ) -> Result<StreamState, StoreError> {
        let mut object = StreamState::new(name, spec);
        object.metadata.labels = Some([(CLUSTER_LABEL.into(), self.cluster_name.clone())].into());
        object.metadata.owner_references = self.owners().await?;
        call(self.states.create(&PostParams::default(), &object)).await
    }

    /// Returns the owner references for a new object. They are looked up each time, because
    /// Kubernetes deletes an object whose owner's uid is gone. The head's references take precedence:
    /// after `kubectl delete --cascade=orphan`, the head has no owner.
    async fn owners(&self) -> Result<Option<Vec<OwnerReference>>, StoreError> {
        if let Some(head) = call(self.states.get_metadata_opt(&self.head_name)).await? {
            return Ok(head.metadata.owner_references);
        }
        let cluster = call(self.clusters.get_metadata(&self.cluster_name)).await?;
        Ok(cluster.owner_ref(&()).map(|owner| vec![owner]))
    }

    pub(crate) async fn cluster_uid(&self) -> Result<String, StoreError> {
        let cluster = call(self.clusters.get_metadata(&self.cluster_name)).await?;
        cluster
            .metadata
            .uid
            .ok_or_else(|| StoreError::Unavailable("the StreamCluster has no uid".to_owned()))
    }

    /// Updates the head, on condition that it still has the `resourceVersion` and the uid of `head`.
    pub(crate) async fn replace(&self, head: StreamState) -> Result<StreamState, StoreError> {
        call(self.states.replace(&self.head_name, &PostParams::default(), &head)).await
    }

    /// Deletes the chunks that `head` has made garbage. The next collection deletes any that remain.
    pub(crate) async fn collect_garbage(self, head: StreamStateSpec) {
        let collection = async {
            let selector =
                ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", self.cluster_name));
            let objects = call(self.states.list_metadata(&selector)).await?;
            for name in objects.into_iter().filter_map(|object| object.metadata.name) {
                if layout::is_garbage(&self.head_name, &head, &name) {
                    call(self.states.delete(&name, &DeleteParams::default())).await?;
                }
            }
            Ok::<_, StoreError>(())
        };
        if let Err(error) = collection.await {
            tracing::info!(%error, "cannot delete old chunks of the state");
        }
    }
}

async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, StoreError> {
    let cause = match tokio::time::timeout(CALL_TIMEOUT, request).await {
        Ok(Ok(response)) => return Ok(response),
        Ok(Err(kube::Error::Api(status))) if status.code == 409 => {
            return Err(StoreError::Conflict);
        }
        Ok(Err(kube::Error::Api(status))) => status.message,
        Ok(Err(error)) => error.to_string(),
        Err(_) => format!("no response in {CALL_TIMEOUT:?}"),
    };
    Err(StoreError::Unavailable(format!("the Kubernetes API: {cause}")))
}
