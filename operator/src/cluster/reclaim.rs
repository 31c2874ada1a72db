//! Makes the volumes outlive their claims while `storage.deletionPolicy` is `Retain`.
//!
//! Deleting a namespace deletes its claims, and most StorageClasses then delete the volumes. The
//! operator never deletes a released volume: somebody may be moving it to another claim.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim as Claim};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use millrace_crds::{CLUSTER_LABEL, DeletionPolicy, StreamCluster};
use serde_json::{Value, json};

use crate::confirmation::{self, NOT_CONFIRMED};
use crate::context::Context;
use crate::identity;
use crate::objects::claims_selector;
use crate::verdict::{Interruption, Verdict};

const NAMESPACE_LABEL: &str = "millrace.dev/namespace";
const CLUSTER_ID: &str = "millrace.dev/cluster-id";
/// The reclaim policy that the operator has replaced.
const FORMER_POLICY: &str = "millrace.dev/reclaim-policy";

/// Follows the policy, and returns the warnings about volumes and claims. Even a spec that is not
/// applied may ask to keep more.
pub(super) async fn look_after(
    cluster: &StreamCluster,
    context: &Context,
    claims: &[Claim],
    cluster_id: Option<&str>,
    is_spec_applied: bool,
) -> kube::Result<Vec<String>> {
    let mut warnings = leftovers(cluster, context).await?;
    let policy = cluster.spec.storage.deletion_policy;
    if let Some(id) = cluster_id.filter(|_| policy == DeletionPolicy::Retain || is_spec_applied) {
        warnings.extend(follow_policy(cluster, context, claims, id, policy).await?);
    }
    Ok(warnings)
}

/// Sets the reclaim policies. Returns a warning if a volume would go with its claim under `Retain`.
pub(super) async fn follow_policy(
    cluster: &StreamCluster,
    context: &Context,
    claims: &[Claim],
    cluster_id: &str,
    policy: DeletionPolicy,
) -> kube::Result<Option<String>> {
    let api = Api::<PersistentVolume>::all(context.client.clone());
    let memory = context.memory(cluster);
    let settled = (policy, cluster_id.to_owned());
    memory.lock().settled_volumes.retain(|uid, _| claims.iter().any(|it| it.metadata.uid == *uid));
    let (mut at_risk, mut unreadable) = (Vec::new(), Vec::new());
    for claim in claims {
        let Some(name) = claim.spec.as_ref().and_then(|it| it.volume_name.clone()) else {
            continue;
        };
        if memory.lock().settled_volumes.get(&claim.metadata.uid) == Some(&settled) {
            continue;
        }
        let Some(volume) = unless_denied(api.get_opt(&name).await)? else {
            unreadable.push(name);
            continue;
        };
        let Some(volume) = volume else { continue };
        let patch = Patch::Merge(patch(cluster, &volume, cluster_id, policy));
        let patched = unless_denied(api.patch(&name, &PatchParams::default(), &patch).await)?;
        if patched.is_none() && reclaim_policy(&volume) != "Retain" {
            at_risk.push(name);
        } else {
            memory.lock().settled_volumes.insert(claim.uid(), settled.clone());
        }
    }
    let (names, state) = match (at_risk.is_empty(), unreadable.is_empty()) {
        _ if policy == DeletionPolicy::Delete => return Ok(None),
        (true, true) => return Ok(None),
        (false, _) => (at_risk, "will be deleted with their claims"),
        (true, false) => (unreadable, "cannot be read, and may be deleted with their claims"),
    };
    Ok(Some(format!(
        "the volumes {} {state}, as when the namespace is deleted, although \
         spec.storage.deletionPolicy is Retain: set their persistentVolumeReclaimPolicy to Retain",
        names.join(", ")
    )))
}

fn patch(
    cluster: &StreamCluster,
    volume: &PersistentVolume,
    cluster_id: &str,
    policy: DeletionPolicy,
) -> Value {
    let present = reclaim_policy(volume);
    let former = volume.annotations().get(FORMER_POLICY).map(String::as_str);
    let (wanted, former) = match policy {
        DeletionPolicy::Retain if present == "Retain" => (present, former),
        DeletionPolicy::Retain => ("Retain", Some(present)),
        DeletionPolicy::Delete => (former.unwrap_or(present), None),
    };
    json!({
        "metadata": {
            "resourceVersion": volume.resource_version(),
            "labels": { CLUSTER_LABEL: cluster.name_any(), NAMESPACE_LABEL: cluster.namespace() },
            "annotations": { CLUSTER_ID: cluster_id, FORMER_POLICY: former },
        },
        "spec": { "persistentVolumeReclaimPolicy": wanted },
    })
}

/// Keeps a cluster without claims from starting empty while its earlier volumes could be bound again.
pub(super) async fn check_start(
    cluster: &StreamCluster,
    context: &Context,
) -> Result<(), Interruption> {
    let mut volumes = list(cluster, context).await?;
    volumes.sort_by_key(PersistentVolume::creation_timestamp);
    let claim_name = |it: &PersistentVolume| it.spec.as_ref()?.claim_ref.as_ref()?.name.clone();
    let newest = BTreeMap::from_iter(volumes.iter().map(|it| (claim_name(it), it)));
    let released = Vec::from_iter(newest.into_values().filter(|it| is_kept_without_claim(it)));
    let Some(id) = released.iter().find_map(|it| it.annotations().get(CLUSTER_ID)) else {
        return Ok(());
    };
    let value = identity::confirmation_value(id);
    if confirmation::is_given(cluster, &value) {
        return Ok(());
    }
    let message = format!(
        "The claims of an earlier cluster of this name were deleted, but its volumes still hold \
         its data. To take them up again, remove spec.claimRef.uid from each. To start empty \
         instead, {}. The PersistentVolumes: {}.",
        confirmation::instruction(&value),
        names(released)
    );
    Err(Verdict::stalled(NOT_CONFIRMED, message).into())
}

/// Names the data that is kept, and that no cluster uses.
async fn leftovers(cluster: &StreamCluster, context: &Context) -> kube::Result<Vec<String>> {
    let mut warnings = Vec::new();
    let volumes = list(cluster, context).await?;
    let released = names(volumes.iter().filter(|it| is_kept_without_claim(it)));
    if !released.is_empty() {
        warnings.push(format!(
            "the volumes {released} were kept when their claims were deleted, and may hold the \
             only copy of some records: once they are not needed, set their \
             persistentVolumeReclaimPolicy to Delete"
        ));
    }

    let clusters = context.clusters_in(&cluster.namespace().unwrap_or_default()).await?;
    let all = ListParams::default().labels(&claims_selector());
    let claims = context.api_beside::<Claim>(cluster).list_metadata(&all).await?;
    let is_used = |name: &String| clusters.iter().any(|it| it.metadata.name.as_ref() == Some(name));
    let owners = claims.iter().filter_map(|claim| claim.labels().get(CLUSTER_LABEL));
    if let Some(name) = owners.filter(|name| !is_used(name)).min() {
        warnings.push(format!(
            "the claims of the deleted StreamCluster {name:?} still hold its data, which a cluster \
             of another name does not get: apply it under its old name again, or delete the claims \
             and Secrets labelled {CLUSTER_LABEL}={name}"
        ));
    }
    Ok(warnings)
}

async fn list(cluster: &StreamCluster, context: &Context) -> kube::Result<Vec<PersistentVolume>> {
    let (name, namespace) = (cluster.name_any(), cluster.namespace().unwrap_or_default());
    let ours = format!("{CLUSTER_LABEL}={name},{NAMESPACE_LABEL}={namespace}");
    let api = Api::<PersistentVolume>::all(context.client.clone());
    // From the API server's cache, since etcd would read every volume of the Kubernetes cluster.
    let listed = unless_denied(api.list(&ListParams::default().labels(&ours).match_any()).await)?;
    Ok(listed.map(|list| list.items).unwrap_or_default())
}

fn is_kept_without_claim(volume: &PersistentVolume) -> bool {
    let phase = volume.status.as_ref().and_then(|status| status.phase.as_deref());
    let claim = volume.spec.as_ref().and_then(|spec| spec.claim_ref.as_ref());
    phase == Some("Released")
        && claim.is_some_and(|claim| claim.uid.is_some())
        && reclaim_policy(volume) == "Retain"
}

fn reclaim_policy(volume: &PersistentVolume) -> &str {
    let spec = volume.spec.as_ref();
    spec.and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref()).unwrap_or("Retain")
}

fn names<'a>(volumes: impl IntoIterator<Item = &'a PersistentVolume>) -> String {
    Vec::from_iter(volumes.into_iter().map(PersistentVolume::name_any)).join(", ")
}

/// An operator that serves only some namespaces has few rights on volumes, or none.
fn unless_denied<T>(outcome: kube::Result<T>) -> kube::Result<Option<T>> {
    match outcome {
        Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422) => Ok(None),
        outcome => outcome.map(Some),
    }
}
