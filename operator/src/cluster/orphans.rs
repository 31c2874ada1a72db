//! Gives the coordinators' store its owner back, after a restore or `--cascade=orphan`.
//!
//! Left without one, it would outlive the cluster, and a later cluster of this name would start from
//! a state whose volumes are gone.

use k8s_openapi::api::apps::v1::StatefulSet;
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Resource, ResourceExt};
use millrace_crds::{CLUSTER_LABEL, StreamCluster, StreamState};
use serde_json::json;

use crate::context::Context;

/// Comes before the StatefulSet is applied, since that one's owner marks the work as done.
pub(super) async fn adopt_store(
    cluster: &StreamCluster,
    context: &Context,
    running: Option<&StatefulSet>,
) -> kube::Result<()> {
    if running.is_some_and(|it| !it.owner_references().is_empty()) {
        return Ok(());
    }
    let states = context.api_beside::<StreamState>(cluster);
    let ours = ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", cluster.name_any()));
    let owned =
        Patch::Merge(json!({ "metadata": { "ownerReferences": [cluster.owner_ref(&())] } }));
    for state in states.list_metadata(&ours).await? {
        if state.owner_references().is_empty() {
            states.patch_metadata(&state.name_any(), &PatchParams::default(), &owned).await?;
        }
    }
    Ok(())
}
