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

use crate::condition::Condition;
use crate::confirmation::{self, NOT_CONFIRMED};
use crate::context::Context;
use crate::identity;
use crate::objects::claims_selector;

const NAMESPACE_LABEL: &str = "millrace.dev/namespace";
const CLUSTER_ID: &str = "millrace.dev/cluster-id";
/// The reclaim policy that the operator has replaced.
const FORMER_POLICY: &str = "millrace.dev/reclaim-policy";

/// The policy that a running cluster's volumes are to follow. A spec that is paused or invalid may
/// still ask to keep more, but not to keep less.
pub(super) fn policy_in_effect(
    cluster: &StreamCluster,
    is_spec_applied: bool,
) -> Option<DeletionPolicy> {
    let policy = cluster.spec.storage.deletion_policy;
    (policy == DeletionPolicy::Retain || is_spec_applied).then_some(policy)
}

/// Sets the volumes' reclaim policies. Returns a warning if a volume would be deleted with its claim
/// although the policy is `Retain`.
pub(super) async fn follow_policy(
    cluster: &StreamCluster,
    context: &Context,
    claims: &[Claim],
    cluster_id: &str,
    policy: DeletionPolicy,
) -> kube::Result<Option<String>> {
    let api = Api::<PersistentVolume>::all(context.client.clone());
    let (memory, wanted) = (context.memory(cluster), (policy, cluster_id.to_owned()));
    let mut pending = Vec::from_iter(claims);
    {
        let patched = &mut memory.lock().patched_volumes;
        patched.retain(|uid, _| claims.iter().any(|claim| claim.metadata.uid == *uid));
        pending.retain(|claim| patched.get(&claim.metadata.uid) != Some(&wanted));
    }
    let observed = observe_volumes(&api, pending).await?;
    let mut at_risk = Vec::new();
    for (claim, volume) in &observed.volumes {
        let patch = Patch::Merge(plan_patch(cluster, volume, cluster_id, policy));
        let patched =
            unless_denied(api.patch(&volume.name_any(), &PatchParams::default(), &patch).await)?;
        if patched.is_none() && reclaim_policy(volume) != "Retain" {
            at_risk.push(volume.name_any());
        } else {
            memory.lock().patched_volumes.insert(claim.uid(), wanted.clone());
        }
    }
    Ok(policy_warning(policy, at_risk, observed.unreadable))
}

#[derive(Default)]
struct ObservedVolumes<'a> {
    volumes: Vec<(&'a Claim, PersistentVolume)>,
    /// The names of the volumes that the operator may not read.
    unreadable: Vec<String>,
}

async fn observe_volumes<'a>(
    api: &Api<PersistentVolume>,
    claims: Vec<&'a Claim>,
) -> kube::Result<ObservedVolumes<'a>> {
    let mut observed = ObservedVolumes::default();
    for claim in claims {
        let Some(name) = claim.spec.as_ref().and_then(|spec| spec.volume_name.clone()) else {
            continue;
        };
        match unless_denied(api.get_opt(&name).await)? {
            Some(volume) => observed.volumes.extend(volume.map(|volume| (claim, volume))),
            None => observed.unreadable.push(name),
        }
    }
    Ok(observed)
}

fn policy_warning(
    policy: DeletionPolicy,
    at_risk: Vec<String>,
    unreadable: Vec<String>,
) -> Option<String> {
    let (names, state) = match (at_risk.is_empty(), unreadable.is_empty()) {
        _ if policy == DeletionPolicy::Delete => return None,
        (true, true) => return None,
        (false, _) => (at_risk, "will be deleted with their claims"),
        (true, false) => (unreadable, "cannot be read, and may be deleted with their claims"),
    };
    Some(format!(
        "the volumes {} {state}, as when the namespace is deleted, although \
         spec.storage.deletionPolicy is Retain: set their persistentVolumeReclaimPolicy to Retain",
        names.join(", ")
    ))
}

pub(super) fn plan_patch(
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
pub(super) fn check_start(
    cluster: &StreamCluster,
    volumes: &[PersistentVolume],
) -> Result<(), Condition> {
    let mut volumes = Vec::from_iter(volumes);
    volumes.sort_by_key(|volume| volume.creation_timestamp());
    let claim_name =
        |volume: &PersistentVolume| volume.spec.as_ref()?.claim_ref.as_ref()?.name.clone();
    let newest =
        BTreeMap::from_iter(volumes.into_iter().map(|volume| (claim_name(volume), volume)));
    let released =
        Vec::from_iter(newest.into_values().filter(|volume| is_kept_without_claim(volume)));
    let Some(id) = released.iter().find_map(|volume| volume.annotations().get(CLUSTER_ID)) else {
        return Ok(());
    };
    let value = identity::confirmation_value(id);
    if confirmation::is_given(cluster, &value) {
        return Ok(());
    }
    let alternative = match cluster.spec.restore {
        Some(_) => "restore from the bucket, which may lack the newest records,",
        None => "start empty",
    };
    let message = format!(
        "The claims of an earlier cluster of this name were deleted, but its volumes still hold \
         its data. To use them again, remove spec.claimRef.uid from each. To {alternative} \
         instead, {}. The PersistentVolumes: {}.",
        confirmation::instruction(&value),
        names(released)
    );
    Err(Condition::stalled(NOT_CONFIRMED, message))
}

/// Data that is kept, and that no cluster uses.
pub(super) struct Leftovers {
    /// The volumes that carry this cluster's name, whether or not they are in use.
    volumes: Vec<PersistentVolume>,
    /// The name of a deleted cluster in this namespace whose claims still exist.
    deleted_cluster: Option<String>,
}

pub(super) async fn observe_leftovers(
    cluster: &StreamCluster,
    context: &Context,
) -> kube::Result<Leftovers> {
    let volumes = list_volumes(cluster, context).await?;
    let clusters = context.clusters_in(&cluster.namespace().unwrap_or_default()).await?;
    let selector = ListParams::default().labels(&claims_selector());
    let claims = context.api_beside::<Claim>(cluster).list_metadata(&selector).await?;
    let exists =
        |name: &String| clusters.iter().any(|cluster| cluster.metadata.name.as_ref() == Some(name));
    let owners = claims.iter().filter_map(|claim| claim.labels().get(CLUSTER_LABEL));
    Ok(Leftovers { volumes, deleted_cluster: owners.filter(|name| !exists(name)).min().cloned() })
}

pub(super) fn leftover_warnings(leftovers: &Leftovers) -> Vec<String> {
    let mut warnings = Vec::new();
    let released = names(leftovers.volumes.iter().filter(|volume| is_kept_without_claim(volume)));
    if !released.is_empty() {
        warnings.push(format!(
            "the volumes {released} were kept when their claims were deleted, and may hold the \
             only copy of some records: once they are not needed, set their \
             persistentVolumeReclaimPolicy to Delete"
        ));
    }
    if let Some(name) = &leftovers.deleted_cluster {
        warnings.push(format!(
            "the claims of the deleted StreamCluster {name:?} still hold its data, which a cluster \
             of another name does not get: apply it under its old name again, or delete the claims \
             and Secrets labelled {CLUSTER_LABEL}={name}"
        ));
    }
    warnings
}

/// Lists the volumes that a cluster of this name has labelled.
pub(super) async fn list_volumes(
    cluster: &StreamCluster,
    context: &Context,
) -> kube::Result<Vec<PersistentVolume>> {
    let (name, namespace) = (cluster.name_any(), cluster.namespace().unwrap_or_default());
    let ours = format!("{CLUSTER_LABEL}={name},{NAMESPACE_LABEL}={namespace}");
    let api = Api::<PersistentVolume>::all(context.client.clone());
    // This reads the API server's cache, since etcd would read every volume of the Kubernetes
    // cluster.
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

/// Returns `None` if the request is denied. An operator that serves only some namespaces has few
/// permissions on volumes, or none.
fn unless_denied<T>(outcome: kube::Result<T>) -> kube::Result<Option<T>> {
    match outcome {
        Err(kube::Error::Api(status)) if matches!(status.code, 400 | 403 | 422) => Ok(None),
        outcome => outcome.map(Some),
    }
}
