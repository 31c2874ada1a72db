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
use crate::coordinator_client::CoordinatorClient;
use crate::metrics::Metrics;
use crate::pki::{CertificateAuthority, Identity};
use crate::topic::successors;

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
    /// The uid of the cluster that is rolling to this operator's version. This covers the time
    /// until its status says so.
    pub rollout_turn: Mutex<Option<String>>,
}

/// The keys are the clusters' uids.
#[derive(Default)]
pub(crate) struct Memories(Mutex<BTreeMap<Option<String>, Arc<Mutex<Memory>>>>);

/// What the operator remembers about a cluster between passes. The first pass after a restart
/// rebuilds it.
#[derive(Default)]
pub(crate) struct Memory {
    pub applied: Applied,
    pub identity: Option<Identity>,
    pub coordinator: Option<CoordinatorClient>,
    /// Whether the coordinator knows the spec, and the rack of each live broker.
    pub may_place_topics: bool,
    pub are_nodes_forbidden: bool,
    /// The last spec that the coordinator accepted. It decides who may share the cluster.
    pub accepted_spec: Option<StreamClusterSpec>,
    /// This field and the next follow the brokers' registrations, which lag behind the spec during
    /// a rolling restart.
    pub served_listeners: BTreeSet<String>,
    pub do_all_brokers_authenticate: bool,
    /// The mirrors' credential files that did not fit into the brokers' Secret.
    pub credentials_left_out: BTreeSet<String>,
    /// The buckets' credential files that the cluster may still need, if the last pass found out.
    pub bucket_files_in_use: Option<BTreeSet<String>>,
    /// The CA that signs the certificates of listeners and users.
    pub clients_ca: Option<CertificateAuthority>,
    /// The trust hashes of the CAs that all pods and users had in the last pass.
    pub delivered_trust_hashes: BTreeSet<u64>,
    /// The certificate that each pod is known to have, by the pod's uid.
    pub up_to_date_pods: BTreeMap<Option<String>, Fingerprint>,
    /// The trust hash of the CA that each user's Secret has, by the user's uid.
    pub user_trust_hashes: BTreeMap<Option<String>, u64>,
    /// When each pod last presented an outdated certificate, by the pod's uid.
    pub lagging_pods: BTreeMap<Option<String>, Timestamp>,
    /// The trust hash of the CA that is being delivered to users, and when that began.
    pub user_delivery: Option<(u64, Instant)>,
    /// The time that the cluster last reported.
    pub cluster_time: Option<ClusterReading>,
    /// When the last pod that checks an image was created.
    pub image_check_began: Option<Instant>,
    /// Who could reach the cluster when a spec was last applied.
    pub exposure: Option<Exposure>,
    /// The time of the last pass in which clients were kept away.
    pub closed_at: Option<Instant>,
    /// The listeners that are in effect, while they differ from those of the spec.
    pub kept_listeners: Option<Vec<Listener>>,
    /// For each listener with its own certificate: the time from which the brokers can be expected
    /// to have the certificate that names their Services.
    pub own_certificates_loaded: BTreeMap<String, Instant>,
    /// The volumes whose reclaim policy follows `storage.deletionPolicy`, by the uid of their claim.
    pub patched_volumes: BTreeMap<Option<String>, (DeletionPolicy, String)>,
    /// Why clients cannot connect, if a listener's certificate has expired.
    pub expired_certificate: Option<String>,
    /// Whether the last pass found the cluster ready.
    pub was_ready: bool,
}

impl Context {
    /// The API for objects in the namespace of `resource`.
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
            // Pruning on each insertion also drops the clusters whose finalizer was removed by
            // force.
            memories.retain(|uid, _| {
                !self.clusters.filter(|cluster| cluster.metadata.uid == *uid).is_empty()
            });
        }
        memories.entry(cluster.uid()).or_default().clone()
    }

    /// Reads from the cache, unless the operator has only just started.
    pub(crate) async fn clusters_in(
        &self,
        namespace: &str,
    ) -> kube::Result<Vec<Arc<StreamCluster>>> {
        if self.clusters.has_listed(namespace) {
            return Ok(self
                .clusters
                .filter(|cluster| cluster.metadata.namespace.as_deref() == Some(namespace)));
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
