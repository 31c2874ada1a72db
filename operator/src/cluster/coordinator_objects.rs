//! The coordinators' objects that need no valid spec, and the ownership of their store.

use k8s_openapi::api::apps::v1::StatefulSet;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Resource, ResourceExt};
use millrace_crds::{CLUSTER_LABEL, StreamCluster, StreamState};
use serde_json::json;

use super::observed::Observed;
use crate::children::Children;
use crate::condition::ReconcileError;
use crate::context::Context;
use crate::objects::{disruption_budget, rbac, service};

pub(super) async fn apply(
    children: &Children<'_>,
    observed: &Observed,
) -> Result<(), ReconcileError> {
    let cluster = children.parent;
    let deployment = observed.coordinators.as_ref().and_then(|running| running.spec.as_ref());
    let template = deployment.and_then(|spec| spec.template.spec.as_ref());
    let pods = observed.pods.coordinators.iter().filter_map(|pod| pod.spec.as_ref());
    let running = Vec::from_iter(pods.chain(template));
    children.apply(&rbac::account(cluster)).await?;
    children.apply(&rbac::role(cluster)).await?;
    children.apply(&rbac::binding(cluster, &running)).await?;
    children.apply(&service::coordinators(cluster)).await?;
    children.apply(&disruption_budget::coordinators(cluster)).await?;
    Ok(())
}

/// Lists the StreamStates that have lost their owner in a restore or by `--cascade=orphan`.
///
/// A StatefulSet that has an owner shows that they are adopted already. So the adoption must come
/// before the StatefulSet is applied.
pub(super) async fn observe_orphaned_states(
    cluster: &StreamCluster,
    context: &Context,
    brokers: Option<&StatefulSet>,
) -> kube::Result<Vec<String>> {
    if brokers.is_some_and(|brokers| !brokers.owner_references().is_empty()) {
        return Ok(Vec::new());
    }
    let selector = ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", cluster.name_any()));
    let states = context.api_beside::<StreamState>(cluster).list_metadata(&selector).await?;
    let orphans = states.iter().filter(|state| state.owner_references().is_empty());
    Ok(orphans.map(ResourceExt::name_any).collect())
}

/// Without an owner, a StreamState would outlive the cluster. A later cluster of the same name would
/// then start from metadata whose volumes are gone.
pub(super) async fn adopt_states(
    cluster: &StreamCluster,
    context: &Context,
    names: &[String],
) -> kube::Result<()> {
    let states = context.api_beside::<StreamState>(cluster);
    let patch =
        Patch::Merge(json!({ "metadata": { "ownerReferences": [cluster.owner_ref(&())] } }));
    for name in names {
        states.patch_metadata(name, &PatchParams::default(), &patch).await?;
    }
    Ok(())
}
