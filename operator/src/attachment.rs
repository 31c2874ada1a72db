//! How a topic, a user or a mirror finds its cluster, and whether it may use that cluster.

use std::fmt::Debug;
use std::sync::Arc;

use k8s_openapi::NamespaceResourceScope;
use kube::{Resource, ResourceExt};
use millrace_crds::status::{READY, RECONCILING};
use millrace_crds::{
    ClusterRef, Listener, StreamCluster, StreamClusterSpec, StreamMirror, StreamTopic, StreamUser,
};
use millrace_metadata::proto::OwningResource;
use millrace_rpc::proto::DescribeResponse;
use serde::de::DeserializeOwned;

use crate::condition::{Condition, ReconcileError, TransientError, separate_transient};
use crate::context::Context;
use crate::coordinator_client::{CoordinatorClient, coordinator_unavailable};
use crate::report::HasProgress;
use crate::sharing::{self, Usage};

pub(crate) const CLUSTER_NOT_FOUND: &str = "ClusterNotFound";

/// A kind with a `clusterRef`.
pub(crate) trait Attached:
    Resource<DynamicType = (), Scope = NamespaceResourceScope>
    + HasProgress
    + Clone
    + Debug
    + DeserializeOwned
    + 'static
{
    fn cluster_ref(&self) -> &ClusterRef;

    fn cluster_namespace(&self) -> &str {
        let named = self.cluster_ref().namespace.as_deref();
        named.or(self.meta().namespace.as_deref()).unwrap_or_default()
    }

    fn as_owner(&self) -> OwningResource {
        let (namespace, uid) =
            (self.namespace().unwrap_or_default(), self.uid().unwrap_or_default());
        OwningResource { namespace, name: self.name_any(), uid, ..OwningResource::default() }
    }
}

impl Attached for StreamTopic {
    fn cluster_ref(&self) -> &ClusterRef {
        &self.spec.cluster_ref
    }
}

impl Attached for StreamUser {
    fn cluster_ref(&self) -> &ClusterRef {
        &self.spec.cluster_ref
    }
}

impl Attached for StreamMirror {
    fn cluster_ref(&self) -> &ClusterRef {
        &self.spec.cluster_ref
    }
}

/// Whether the resource names the cluster, whether or not it is allowed to use it.
pub(crate) fn is_attached(resource: &impl Attached, cluster: &StreamCluster) -> bool {
    sharing::is_own_namespace(cluster, resource.cluster_namespace())
        && Some(&resource.cluster_ref().name) == cluster.metadata.name.as_ref()
}

/// The cluster that a resource names, and what the cluster's own reconciler knows about it.
pub(crate) struct ObservedCluster {
    pub cluster: Arc<StreamCluster>,
    pub coordinator: Option<CoordinatorClient>,
    pub may_place_topics: bool,
    /// The spec that decides what other namespaces may do. It is absent until the coordinator has
    /// accepted a spec, and until every broker authenticates all clients.
    pub sharing_spec: Option<StreamClusterSpec>,
    /// The listeners that are in effect, while they differ from those of the spec.
    pub kept_listeners: Option<Vec<Listener>>,
    pub expired_certificate: Option<String>,
}

/// A cluster that is ready for a resource and allows it.
pub(crate) struct Attachment {
    /// The cluster, with the listeners that are in effect.
    pub cluster: Arc<StreamCluster>,
    pub coordinator: CoordinatorClient,
    pub expired_certificate: Option<String>,
}

/// Reads the resource's cluster. The inner error says why the resource has none.
pub(crate) async fn observe(
    resource: &impl Attached,
    context: &Context,
) -> Result<Result<ObservedCluster, Condition>, TransientError> {
    let cluster = separate_transient(find_cluster(resource, context).await)?;
    Ok(cluster.map(|cluster| {
        let memory = context.memory(&cluster);
        let memory = memory.lock();
        ObservedCluster {
            coordinator: memory.coordinator.clone(),
            may_place_topics: memory.may_place_topics,
            sharing_spec: memory
                .accepted_spec
                .clone()
                .filter(|_| memory.do_all_brokers_authenticate),
            kept_listeners: memory.kept_listeners.clone(),
            expired_certificate: memory.expired_certificate.clone(),
            cluster,
        }
    }))
}

async fn find_cluster(
    resource: &impl Attached,
    context: &Context,
) -> Result<Arc<StreamCluster>, ReconcileError> {
    let name = &resource.cluster_ref().name;
    let cluster = match context.clusters.get(resource.cluster_namespace(), name) {
        Some(cluster) => {
            Some(cluster).filter(|cluster| cluster.metadata.deletion_timestamp.is_none())
        }
        None => fetch(resource, context).await?.map(Arc::new),
    };
    cluster.ok_or_else(|| cluster_not_found(resource).into())
}

fn cluster_not_found(resource: &impl Attached) -> Condition {
    let (name, namespace) =
        (&resource.cluster_ref().name, resource.namespace().unwrap_or_default());
    if resource.cluster_namespace() != namespace {
        return sharing::not_allowed(&namespace);
    }
    let message = format!(
        "There is no StreamCluster {name:?} in the namespace {namespace:?}. Create it, or create \
         this resource again with another clusterRef."
    );
    Condition::stalled(CLUSTER_NOT_FOUND, message)
}

/// Decides whether the resource may use the cluster now.
pub(crate) fn attach(
    resource: &impl Attached,
    observed: ObservedCluster,
    usage: Usage<'_>,
) -> Result<Attachment, Condition> {
    let (mut cluster, namespace) = (observed.cluster, resource.namespace().unwrap_or_default());
    if resource.cluster_namespace() != namespace {
        sharing::admit(&cluster.spec, &namespace, usage)?;
        // The spec may be paused or rejected, and the brokers may not have restarted for it yet.
        if observed
            .sharing_spec
            .is_none_or(|spec| sharing::admit(&spec, &namespace, usage).is_err())
        {
            return Err(awaiting(&cluster));
        }
    }
    // A topic's defaults come from the cluster's spec, which may have been edited a moment ago.
    let generation = cluster.status.as_ref().map(|status| status.progress.observed_generation);
    let is_ready = observed.may_place_topics && generation == cluster.metadata.generation;
    let Some(coordinator) = observed.coordinator.filter(|_| is_ready) else {
        return Err(awaiting(&cluster));
    };
    if let Some(listeners) = observed.kept_listeners {
        Arc::make_mut(&mut cluster).spec.listeners = listeners;
    }
    Ok(Attachment { cluster, coordinator, expired_certificate: observed.expired_certificate })
}

pub(crate) fn awaiting(cluster: &StreamCluster) -> Condition {
    let name = cluster.name_any();
    let message = format!("Waiting for the StreamCluster {name:?}; its status says why.");
    Condition::waiting("AwaitingCluster", message)
}

/// Reads the resource's cluster from the API server. Returns `None` if it is gone or being deleted.
pub(crate) async fn fetch(
    resource: &impl Attached,
    context: &Context,
) -> kube::Result<Option<StreamCluster>> {
    if !context.clusters.covers(resource.cluster_namespace()) {
        return Ok(None);
    }
    let clusters = context.api_in::<StreamCluster>(resource.cluster_namespace());
    let cluster = clusters.get_opt(&resource.cluster_ref().name).await?;
    Ok(cluster.filter(|cluster| cluster.metadata.deletion_timestamp.is_none()))
}

/// Asks the coordinator who owns what. A resource's status may be stale, or restored from
/// elsewhere.
pub(crate) async fn describe(
    cluster: &StreamCluster,
    context: &Context,
) -> Result<(CoordinatorClient, DescribeResponse), Condition> {
    let coordinator = context.memory(cluster).lock().coordinator.clone();
    let coordinator =
        coordinator.ok_or_else(|| coordinator_unavailable("none has been reached yet"))?;
    let described = coordinator.describe().await?;
    if !described.waiting_for.is_empty() {
        return Err(coordinator_unavailable(&described.waiting_for));
    }
    Ok((coordinator, described))
}

/// Brokers keep serving while the coordinator is unavailable. So a wait for the coordinator does
/// not replace the status that it last gave for the same generation.
pub(crate) fn keeps_previous_status(resource: &impl Attached, condition: &Condition) -> bool {
    let Some(progress) = resource.progress() else { return false };
    let is_detached = |reason: &str| {
        matches!(reason, CLUSTER_NOT_FOUND | "NamespaceNotAllowed" | "NameNotAllowed")
    };
    matches!(condition.reason, "AwaitingCluster" | "AwaitingCoordinator")
        && Some(progress.observed_generation) == resource.meta().generation
        && progress.condition(RECONCILING).is_some_and(|reconciling| reconciling.status == "False")
        && progress.condition(READY).is_some_and(|ready| !is_detached(&ready.reason))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{cluster, observed_cluster, user};

    #[test]
    fn another_namespace_waits_until_its_permission_is_in_effect() {
        let shared = cluster(json!({
            "listeners": [{ "name": "a", "port": 9092, "authentication": { "type": "Scram" } }],
            "allowedNamespaces": [{ "name": "pay", "prefixes": ["pay-"] }],
        }));
        let mut guest = user(json!({ "clusterRef": { "namespace": "shop" } }));
        guest.metadata.namespace = Some("pay".into());
        for (sharing_spec, topic, reason) in [
            (Some(shared.spec.clone()), "pay-in", None),
            (Some(shared.spec.clone()), "tax-in", Some("NameNotAllowed")),
            (Some(StreamClusterSpec::default()), "pay-in", Some("AwaitingCluster")),
            (None, "pay-in", Some("AwaitingCluster")),
        ] {
            let observed = ObservedCluster { sharing_spec, ..observed_cluster(shared.clone()) };
            let attached = attach(&guest, observed, Usage::Topic(topic));
            assert_eq!(attached.err().map(|condition| condition.reason), reason, "{topic}");
        }
        assert_eq!(cluster_not_found(&guest).reason, "NamespaceNotAllowed");
    }

    #[test]
    fn a_resource_waits_for_an_edit_of_its_cluster_and_sees_the_listeners_in_effect() {
        let (user, mut observed) = (user(json!({})), observed_cluster(cluster(json!({}))));
        observed.kept_listeners = Some(vec![Listener::plain()]);
        let attachment = attach(&user, observed, Usage::Mirror).unwrap();
        assert_eq!(attachment.cluster.spec.listeners, [Listener::plain()]);

        let mut edited = observed_cluster(cluster(json!({})));
        Arc::make_mut(&mut edited.cluster).metadata.generation = Some(2);
        assert_eq!(attach(&user, edited, Usage::Mirror).err().unwrap().reason, "AwaitingCluster");
    }
}
