//! Carries out `storage.deletionPolicy`. The garbage collector removes all but the claims and the CAs.

use std::time::Duration;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Secret};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::runtime::events::EventType;
use kube::{Resource, ResourceExt};
use millrace_crds::{CLUSTER_LABEL, DeletionPolicy, StreamCluster};
use serde_json::json;

use super::{reclaim, volumes};
use crate::condition::{Condition, ReconcileError};
use crate::context::Context;
use crate::deletion;
use crate::objects::Component;
use crate::objects::secret::authority_name;
use crate::pki::CaPurpose;
use crate::report::PlannedEvent;

/// A cluster that was created up to this long before another is deleted may be that cluster,
/// renamed.
const RENAME_WINDOW: Duration = Duration::from_secs(10 * 60);
const HOW_TO_KEEP: &str = "To keep them, set spec.storage.deletionPolicy to Retain. Applying the \
    resource again cancels nothing.";

/// What can keep a cluster's data although its policy is `Delete`.
#[derive(Default)]
pub(super) struct Observed {
    pub is_definition_deleted: bool,
    /// All StreamClusters of the namespace.
    pub clusters: Vec<StreamCluster>,
    pub grace_period_end: Option<Timestamp>,
}

#[derive(Debug)]
pub(super) enum Plan {
    /// The Event explains why the data is kept against the policy.
    KeepData(Option<PlannedEvent>),
    DeleteData,
}

/// Succeeds once the finalizer may be removed.
pub(super) async fn run(cluster: &StreamCluster, context: &Context) -> Result<(), ReconcileError> {
    let observed = observe(cluster, context).await?;
    let is_data_deleted = match plan(cluster, &observed)? {
        Plan::DeleteData => {
            stop_brokers(cluster, context).await? && delete_claims(cluster, context).await?
        }
        Plan::KeepData(event) => {
            if let Some(event) = event {
                event.publish(context, cluster).await;
            }
            false
        }
    };
    if !is_data_deleted && let Some(id) = cluster_id(cluster) {
        // The policy may be Delete, or may have been Delete until a moment ago.
        let claims = volumes::list(cluster, context).await?;
        reclaim::follow_policy(cluster, context, &claims, id, DeletionPolicy::Retain).await?;
    }
    Ok(set_ca_ownership(cluster, context, is_data_deleted).await?)
}

async fn observe(cluster: &StreamCluster, context: &Context) -> kube::Result<Observed> {
    if !asks_for_deletion(cluster) {
        return Ok(Observed::default());
    }
    if deletion::is_definition_deleted::<StreamCluster>(context).await? {
        return Ok(Observed { is_definition_deleted: true, ..Observed::default() });
    }
    let clusters =
        context.api_beside::<StreamCluster>(cluster).list(&Default::default()).await?.items;
    let now = context.compare_clocks(cluster).time.earliest;
    let grace_period_end = deletion::grace_period_end(cluster, context, now);
    Ok(Observed { is_definition_deleted: false, clusters, grace_period_end })
}

fn asks_for_deletion(cluster: &StreamCluster) -> bool {
    // `kubectl delete --cascade=orphan` asks for the brokers to keep running.
    let is_orphaning = cluster.finalizers().iter().any(|name| name == "orphan");
    cluster.spec.storage.deletion_policy == DeletionPolicy::Delete && !is_orphaning
}

/// Fails with the condition to report while the grace period lasts.
pub(super) fn plan(cluster: &StreamCluster, observed: &Observed) -> Result<Plan, Condition> {
    if !asks_for_deletion(cluster) {
        return Ok(Plan::KeepData(None));
    }
    let kept_because = if observed.is_definition_deleted {
        "the definition of StreamCluster is being deleted".to_owned()
    } else if let Some(successor) = find_successor(cluster, &observed.clusters) {
        format!(
            "the StreamCluster {successor:?} is new, and may be this cluster under another name"
        )
    } else if let Some(end) = observed.grace_period_end {
        let message = format!("The brokers' volumes will be deleted at {end}. {HOW_TO_KEEP}");
        return Err(Condition::waiting("Deleting", message));
    } else {
        return Ok(Plan::DeleteData);
    };
    let note = format!("The claims and the CAs are kept, because {kept_because}.");
    Ok(Plan::KeepData(Some(PlannedEvent { type_: EventType::Warning, reason: "DataKept", note })))
}

fn find_successor(cluster: &StreamCluster, others: &[StreamCluster]) -> Option<String> {
    let earliest =
        cluster.metadata.deletion_timestamp.as_ref().map(|deleted| deleted.0 - RENAME_WINDOW);
    let successor = others.iter().find(|other| {
        other.metadata.deletion_timestamp.is_none()
            && other.creation_timestamp() > cluster.creation_timestamp()
            && other.creation_timestamp().map(|time| time.0) >= earliest
    });
    successor.map(StreamCluster::name_any)
}

fn cluster_id(cluster: &StreamCluster) -> Option<&str> {
    cluster.status.as_ref()?.cluster_id.as_deref()
}

/// Deletes the StatefulSet, which would otherwise create the claims again. Returns `true` once it is
/// gone, and `false` if it belongs to something else. Fails with a wait while the brokers stop.
async fn stop_brokers(cluster: &StreamCluster, context: &Context) -> Result<bool, ReconcileError> {
    let (api, name) = (context.api_beside::<StatefulSet>(cluster), Component::Broker.name(cluster));
    let Some(brokers) = api.get_opt(&name).await? else { return Ok(true) };
    let mut owners = brokers.owner_references().iter();
    if !owners.any(|owner| Some(&owner.uid) == cluster.metadata.uid.as_ref()) {
        return Ok(false);
    }
    if brokers.metadata.deletion_timestamp.is_none() {
        api.delete(&name, &DeleteParams::foreground()).await?;
    }
    let message =
        format!("Waiting for the brokers to stop, to delete their volumes. {HOW_TO_KEEP}");
    Err(Condition::waiting("Deleting", message).into())
}

/// Returns whether all of the brokers' claims are deleted.
async fn delete_claims(cluster: &StreamCluster, context: &Context) -> kube::Result<bool> {
    let api = context.api_beside::<PersistentVolumeClaim>(cluster);
    let selector = ListParams::default().labels(&Component::Broker.selector_text(cluster));
    let (claims, is_any_kept) = plan_claims(cluster, api.list(&selector).await?.items);
    if let Some(id) = cluster_id(cluster) {
        // The policy may have been Retain until a moment ago.
        reclaim::follow_policy(cluster, context, &claims, id, DeletionPolicy::Delete).await?;
    }
    for claim in claims.iter().map(PersistentVolumeClaim::name_any) {
        api.delete(&claim, &DeleteParams::default()).await?;
        tracing::info!(namespace = cluster.namespace(), claim, "deleted a broker's claim");
    }
    Ok(!is_any_kept)
}

/// Returns the claims to delete, and whether any broker's claim is kept. A resource that never ran,
/// such as one applied by mistake, must not delete the claims of an earlier cluster.
pub(super) fn plan_claims(
    cluster: &StreamCluster,
    labelled: Vec<PersistentVolumeClaim>,
) -> (Vec<PersistentVolumeClaim>, bool) {
    let has_run = cluster_id(cluster).is_some();
    let (deleted, kept): (Vec<_>, Vec<_>) = (labelled.into_iter())
        .filter(|claim| volumes::is_brokers_claim(cluster, claim))
        .partition(|claim| has_run || claim.creation_timestamp() >= cluster.creation_timestamp());
    (deleted, !kept.is_empty())
}

/// The garbage collector deletes a CA's Secret with the cluster only if the cluster owns it. Release
/// 0.1 gave every CA an owner, so keeping one can take a write too.
async fn set_ca_ownership(
    cluster: &StreamCluster,
    context: &Context,
    is_owned: bool,
) -> kube::Result<()> {
    let owners = json!(cluster.controller_owner_ref(&()).filter(|_| is_owned).map(|owner| [owner]));
    let patch = Patch::Merge(json!({ "metadata": { "ownerReferences": owners } }));
    let secrets = context.api_beside::<Secret>(cluster);
    for purpose in [CaPurpose::Internal, CaPurpose::Clients] {
        let name = authority_name(cluster, purpose);
        let Some(secret) = secrets.get_opt(&name).await? else { continue };
        let has_owner = !secret.owner_references().is_empty();
        let is_ours = secret.labels().get(CLUSTER_LABEL) == cluster.metadata.name.as_ref();
        if is_ours && has_owner != is_owned {
            secrets.patch(&name, &PatchParams::default(), &patch).await?;
        }
    }
    Ok(())
}
