//! What the reconcilers share.

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::NamespaceResourceScope;
use kube::runtime::reflector::Store;
use kube::{Api, Client, Resource, ResourceExt};
use millrace_crds::{StreamCluster, StreamTopic};
use parking_lot::Mutex;

use crate::Options;
use crate::certificates::Identity;
use crate::children::Applied;
use crate::link::Link;

pub(crate) struct Context {
    pub client: Client,
    pub options: Options,
    /// These two lag, and start empty: absence from them proves nothing.
    pub clusters: Store<StreamCluster>,
    pub topics: Store<StreamTopic>,
    /// By the cluster's uid.
    memories: Mutex<BTreeMap<Option<String>, Arc<Mutex<Memory>>>>,
}

/// What is kept of a cluster between passes. The first pass after a restart rebuilds it.
#[derive(Default)]
pub(crate) struct Memory {
    pub applied: Applied,
    pub identity: Option<Identity>,
    pub link: Option<Link>,
    /// Whether the coordinator knows the spec, and where each live broker runs.
    pub may_place_topics: bool,
    pub is_denied_nodes: bool,
}

impl Context {
    pub(crate) fn new(
        client: Client,
        options: Options,
        clusters: Store<StreamCluster>,
        topics: Store<StreamTopic>,
    ) -> Self {
        Self { client, options, clusters, topics, memories: Mutex::default() }
    }

    /// For objects in the namespace of `resource`.
    pub(crate) fn api_beside<K>(&self, resource: &impl Resource) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), &resource.namespace().unwrap_or_default())
    }

    pub(crate) fn memory(&self, cluster: &StreamCluster) -> Arc<Mutex<Memory>> {
        let mut memories = self.memories.lock();
        if !memories.contains_key(&cluster.metadata.uid) {
            // Pruning on each addition also catches clusters whose finalizer was forced off.
            memories.retain(|uid, _| self.clusters.find(|it| it.metadata.uid == *uid).is_some());
        }
        memories.entry(cluster.uid()).or_default().clone()
    }

    pub(crate) fn forget(&self, cluster: &StreamCluster) {
        self.memories.lock().remove(&cluster.metadata.uid);
    }
}
