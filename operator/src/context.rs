//! What the reconcilers share.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::jiff::Timestamp;
use kube::{Api, Client, Resource, ResourceExt};
use millrace_crds::{
    DeletionPolicy, Listener, StreamCluster, StreamClusterSpec, StreamMirror, StreamTopic,
    StreamUser,
};
use millrace_metadata::access::Fingerprint;
use parking_lot::Mutex;

use crate::Options;
use crate::cache::Cache;
use crate::children::Applied;
use crate::clock::{Clocks, ClusterReading, Comparison};
use crate::cluster::Exposure;
use crate::connect;
use crate::link::Link;
use crate::metrics::Metrics;
use crate::pki::{Authority, Identity};
use crate::successors;

pub(crate) struct Context {
    pub client: Client,
    pub options: Options,
    pub metrics: Arc<Metrics>,
    pub clocks: Arc<Clocks>,
    pub clusters: Cache<StreamCluster>,
    pub mirrors: Cache<StreamMirror>,
    pub topics: Cache<StreamTopic>,
    pub users: Cache<StreamUser>,
    pub connect: connect::Shared,
    pub memories: Memories,
    pub topic_lists: successors::Lists,
    /// The uid of the cluster that rolls to this operator's version, before its status says so.
    pub rollout_turn: Mutex<Option<String>>,
}

/// By the cluster's uid.
#[derive(Default)]
pub(crate) struct Memories(Mutex<BTreeMap<Option<String>, Arc<Mutex<Memory>>>>);

/// What is kept of a cluster between passes. The first pass after a restart rebuilds it.
#[derive(Default)]
pub(crate) struct Memory {
    pub applied: Applied,
    pub identity: Option<Identity>,
    pub link: Option<Link>,
    /// Whether the coordinator knows the spec, and where each live broker runs.
    pub may_place_topics: bool,
    pub is_denied_nodes: bool,
    /// Who may share the cluster, by the last spec that the coordinator took.
    pub declared: Option<StreamClusterSpec>,
    /// These two are by what the brokers have registered, which trails the spec during a roll.
    pub served_listeners: BTreeSet<String>,
    pub do_all_brokers_authenticate: bool,
    /// The files of the mirrors whose credentials found no room in the brokers' Secret.
    pub credentials_left_out: BTreeSet<String>,
    /// The authority that signs for users.
    pub clients: Option<Authority>,
    /// The stamps of the authorities that all holders followed, as of the last pass.
    pub delivered: BTreeSet<u64>,
    /// By uid: the leaf that each pod has, and the stamp that each user's Secret follows.
    pub settled_pods: BTreeMap<Option<String>, Fingerprint>,
    pub briefed_users: BTreeMap<Option<String>, u64>,
    /// By uid: when each pod last showed an earlier leaf.
    pub lagging_pods: BTreeMap<Option<String>, Timestamp>,
    /// The stamp that users are being given, and since when.
    pub briefing: Option<(u64, Instant)>,
    /// The time that the cluster last reported.
    pub cluster_time: Option<ClusterReading>,
    /// When the last pod that checks an image was created.
    pub image_check_began: Option<Instant>,
    /// Who could reach the cluster when a spec was last applied.
    pub exposure: Option<Exposure>,
    /// The last pass in which clients were kept away.
    pub closed_at: Option<Instant>,
    /// The listeners that are in effect, while they differ from those of the spec.
    pub kept_listeners: Option<Vec<Listener>>,
    /// By listener: from when the brokers can be expected to have the owner's certificate for the
    /// names of their Services.
    pub own_certificates_loaded: BTreeMap<String, Instant>,
    /// The volumes whose reclaim policy follows `storage.deletionPolicy`, by the uid of their claim.
    pub settled_volumes: BTreeMap<Option<String>, (DeletionPolicy, String)>,
    /// Why clients cannot connect, if a listener's certificate has expired.
    pub expired_certificate: Option<String>,
    /// Whether the last pass found the cluster ready.
    pub was_ready: bool,
}

impl Context {
    /// For objects in the namespace of `resource`.
    pub(crate) fn api_beside<K>(&self, resource: &impl Resource) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        self.api_in(&resource.namespace().unwrap_or_default())
    }

    pub(crate) fn api_in<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), namespace)
    }

    pub(crate) fn memory(&self, cluster: &StreamCluster) -> Arc<Mutex<Memory>> {
        let mut memories = self.memories.0.lock();
        if !memories.contains_key(&cluster.metadata.uid) {
            // Pruning on each addition also catches clusters whose finalizer was forced off.
            memories
                .retain(|uid, _| !self.clusters.filter(|it| it.metadata.uid == *uid).is_empty());
        }
        memories.entry(cluster.uid()).or_default().clone()
    }

    /// From the cache, unless the operator has only just started.
    pub(crate) async fn clusters_in(
        &self,
        namespace: &str,
    ) -> kube::Result<Vec<Arc<StreamCluster>>> {
        if self.clusters.has_listed(namespace) {
            return Ok(self
                .clusters
                .filter(|it| it.metadata.namespace.as_deref() == Some(namespace)));
        }
        let listed = self.api_in::<StreamCluster>(namespace).list(&Default::default()).await?;
        Ok(listed.into_iter().map(Arc::new).collect())
    }

    pub(crate) fn compare_clocks(&self, cluster: &StreamCluster) -> Comparison {
        let reading = self.memory(cluster).lock().cluster_time;
        self.clocks.compare(reading)
    }

    pub(crate) fn forget(&self, cluster: &StreamCluster) {
        self.memories.0.lock().remove(&cluster.metadata.uid);
    }
}
