//! How a topic, a user or a mirror finds its cluster, and is let in.

use std::fmt::Debug;
use std::sync::Arc;

use k8s_openapi::NamespaceResourceScope;
use kube::{Resource, ResourceExt};
use millrace_crds::status::{READY, RECONCILING};
use millrace_crds::{
    ClusterRef, StreamCluster, StreamClusterSpec, StreamMirror, StreamTopic, StreamUser,
};
use millrace_metadata::proto::OwningResource;
use millrace_rpc::proto::DescribeResponse;
use serde::de::DeserializeOwned;

use crate::context::Context;
use crate::link::{Link, unanswered};
use crate::report::HasProgress;
use crate::sharing::{self, Claim};
use crate::verdict::{Interruption, Verdict};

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

/// Whether it names the cluster. It need not be allowed to.
pub(crate) fn is_attached(resource: &impl Attached, cluster: &StreamCluster) -> bool {
    sharing::is_home(cluster, resource.cluster_namespace())
        && Some(&resource.cluster_ref().name) == cluster.metadata.name.as_ref()
}

/// The cluster, with the listeners that are in effect, and its coordinators, once they are ready for
/// the claim and allow it.
pub(crate) async fn attach(
    resource: &impl Attached,
    context: &Context,
    claim: Claim<'_>,
) -> Result<(Arc<StreamCluster>, Link), Interruption> {
    let (name, own) = (&resource.cluster_ref().name, resource.namespace().unwrap_or_default());
    let is_guest = resource.cluster_namespace() != own;
    let cluster = match context.clusters.get(resource.cluster_namespace(), name) {
        Some(cluster) => Some(cluster).filter(|it| it.metadata.deletion_timestamp.is_none()),
        None => fetch(resource, context).await?.map(Arc::new),
    };
    let Some(cluster) = cluster else {
        let message = format!(
            "There is no StreamCluster {name:?} in the namespace {own:?}. Create it, or create \
             this resource anew with another clusterRef."
        );
        let absent = Verdict::stalled(CLUSTER_NOT_FOUND, message);
        return Err(if is_guest { sharing::not_allowed(&own) } else { absent }.into());
    };
    if is_guest {
        sharing::admit(&cluster.spec, &own, claim)?;
    }

    let memory = context.memory(&cluster);
    let memory = memory.lock();
    // A topic's defaults come from the cluster's spec, which may have been applied a moment ago.
    let observed = cluster.status.as_ref().map(|it| it.progress.observed_generation);
    let is_ready = memory.may_place_topics && observed == cluster.metadata.generation;
    // The spec may be paused or refused, and the brokers may not have restarted for it yet.
    let is_in_effect = || {
        memory.do_all_brokers_authenticate
            && memory.declared.as_ref().is_some_and(|it| sharing::admit(it, &own, claim).is_ok())
    };
    let cluster = match &memory.kept_listeners {
        Some(listeners) => {
            let spec = StreamClusterSpec { listeners: listeners.clone(), ..cluster.spec.clone() };
            Arc::new(StreamCluster { spec, ..StreamCluster::clone(&cluster) })
        }
        None => cluster,
    };
    match memory.link.clone() {
        Some(link) if is_ready && (!is_guest || is_in_effect()) => Ok((cluster, link)),
        _ => Err(awaiting(&cluster).into()),
    }
}

pub(crate) fn awaiting(cluster: &StreamCluster) -> Verdict {
    let name = cluster.name_any();
    let message = format!("Waiting for the StreamCluster {name:?}; its status says why.");
    Verdict::waiting("AwaitingCluster", message)
}

/// From the API server itself. `None` if it is gone or going.
pub(crate) async fn fetch(
    resource: &impl Attached,
    context: &Context,
) -> kube::Result<Option<StreamCluster>> {
    if !context.clusters.covers(resource.cluster_namespace()) {
        return Ok(None);
    }
    let clusters = context.api_in::<StreamCluster>(resource.cluster_namespace());
    let cluster = clusters.get_opt(&resource.cluster_ref().name).await?;
    Ok(cluster.filter(|it| it.metadata.deletion_timestamp.is_none()))
}

/// The coordinator's word on who owns what, since a status may be stale or restored from elsewhere.
pub(crate) async fn describe(
    cluster: &StreamCluster,
    context: &Context,
) -> Result<(Link, DescribeResponse), Verdict> {
    let link = context.memory(cluster).lock().link.clone();
    let link = link.ok_or_else(|| unanswered("none has been reached yet"))?;
    let described = link.describe().await?;
    if !described.waiting_for.is_empty() {
        return Err(unanswered(&described.waiting_for));
    }
    Ok((link, described))
}

/// Brokers go on serving while the coordinator is away, so a wait for the coordinator does not
/// replace what it last said about this same spec.
pub(crate) fn still_stands(resource: &impl Attached, verdict: &Verdict) -> bool {
    let Some(progress) = resource.progress() else { return false };
    let is_detached = |reason: &str| {
        matches!(reason, CLUSTER_NOT_FOUND | "NamespaceNotAllowed" | "NameNotAllowed")
    };
    matches!(verdict.reason, "AwaitingCluster" | "AwaitingCoordinator")
        && Some(progress.observed_generation) == resource.meta().generation
        && progress.condition(RECONCILING).is_some_and(|it| it.status == "False")
        && progress.condition(READY).is_some_and(|it| !is_detached(&it.reason))
}
