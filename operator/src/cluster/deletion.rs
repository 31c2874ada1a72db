//! Carries out `storage.deletionPolicy`. The garbage collector removes all but the claims and the CAs.

use std::time::Duration;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Secret};
use kube::api::{DeleteParams, ListParams, Patch, PatchParams};
use kube::runtime::events::EventType;
use kube::{Resource, ResourceExt};
use millrace_crds::{CLUSTER_LABEL, DeletionPolicy, StreamCluster};
use serde_json::json;

use super::{reclaim, volumes};
use crate::context::Context;
use crate::objects::Component;
use crate::objects::secret::authority_name;
use crate::pki::Purpose;
use crate::verdict::{Interruption, Verdict};
use crate::{deletion, report};

/// A cluster that was created up to this long before another is deleted may be its new name.
const RENAME_WINDOW: Duration = Duration::from_secs(10 * 60);
const HOW_TO_KEEP: &str = "To keep them, set spec.storage.deletionPolicy to Retain. Applying the \
    resource again cancels nothing.";

pub(super) async fn carry_out(
    cluster: &StreamCluster,
    context: &Context,
) -> Result<(), Interruption> {
    let is_deleted =
        must_delete(cluster, context).await? && delete_claims(cluster, context).await?;
    if !is_deleted && let Some(id) = cluster_id(cluster) {
        // The policy may be Delete, or have been so until a moment ago.
        let claims = volumes::list(cluster, context).await?;
        reclaim::follow_policy(cluster, context, &claims, id, DeletionPolicy::Retain).await?;
    }
    // With an owner, a Secret goes when the cluster does. Release 0.1 gave every CA one.
    let owners = json!(cluster.controller_owner_ref(&()).filter(|_| is_deleted).map(|it| [it]));
    let patch = Patch::Merge(json!({ "metadata": { "ownerReferences": owners } }));
    let secrets = context.api_beside::<Secret>(cluster);
    for purpose in [Purpose::Internal, Purpose::Clients] {
        let name = authority_name(cluster, purpose);
        let Some(secret) = secrets.get_opt(&name).await? else { continue };
        let has_owner = !secret.owner_references().is_empty();
        let is_ours = secret.labels().get(CLUSTER_LABEL) == cluster.metadata.name.as_ref();
        if is_ours && has_owner != is_deleted {
            secrets.patch(&name, &PatchParams::default(), &patch).await?;
        }
    }
    Ok(())
}

fn cluster_id(cluster: &StreamCluster) -> Option<&str> {
    cluster.status.as_ref()?.cluster_id.as_deref()
}

async fn must_delete(cluster: &StreamCluster, context: &Context) -> Result<bool, Interruption> {
    // `kubectl delete --cascade=orphan` asks for the brokers to go on running.
    let is_orphaning = cluster.finalizers().iter().any(|name| name == "orphan");
    if cluster.spec.storage.deletion_policy == DeletionPolicy::Retain || is_orphaning {
        return Ok(false);
    }
    let kept_because = if deletion::is_definition_deleted::<StreamCluster>(context).await? {
        "the definition of StreamCluster is being deleted".to_owned()
    } else if let Some(successor) = find_successor(cluster, context).await? {
        format!(
            "the StreamCluster {successor:?} is new, and may be this cluster under another name"
        )
    } else {
        let now = context.compare_clocks(cluster).time.earliest;
        let Some(end) = deletion::grace_period_end(cluster, context, now) else { return Ok(true) };
        let message = format!("The brokers' volumes will be deleted at {end}. {HOW_TO_KEEP}");
        return Err(Verdict::waiting("Deleting", message).into());
    };
    let note = format!("The claims and the CAs are kept, because {kept_because}.");
    report::announce(context, cluster.object_ref(&()), EventType::Warning, "DataKept", &note).await;
    Ok(false)
}

async fn find_successor(
    cluster: &StreamCluster,
    context: &Context,
) -> kube::Result<Option<String>> {
    let deleted = cluster.metadata.deletion_timestamp.as_ref().map(|time| time.0);
    let (created, earliest) = (cluster.creation_timestamp(), deleted.map(|it| it - RENAME_WINDOW));
    let mut others = context.api_beside::<StreamCluster>(cluster).list(&Default::default()).await?;
    others.items.retain(|other| {
        other.metadata.deletion_timestamp.is_none()
            && other.creation_timestamp() > created
            && other.creation_timestamp().map(|time| time.0) >= earliest
    });
    Ok(others.items.first().map(StreamCluster::name_any))
}

/// Returns whether no claim is kept.
async fn delete_claims(cluster: &StreamCluster, context: &Context) -> Result<bool, Interruption> {
    // While the StatefulSet exists, it would make the claims again.
    let (sets, name) =
        (context.api_beside::<StatefulSet>(cluster), Component::Broker.name(cluster));
    if let Some(brokers) = sets.get_opt(&name).await? {
        let mut owners = brokers.owner_references().iter();
        if !owners.any(|owner| Some(&owner.uid) == cluster.metadata.uid.as_ref()) {
            return Ok(false);
        }
        if brokers.metadata.deletion_timestamp.is_none() {
            sets.delete(&name, &DeleteParams::foreground()).await?;
        }
        let message =
            format!("Waiting for the brokers to stop, to delete their volumes. {HOW_TO_KEEP}");
        return Err(Verdict::waiting("Deleting", message).into());
    }

    let api = context.api_beside::<PersistentVolumeClaim>(cluster);
    let ours = ListParams::default().labels(&Component::Broker.selector_text(cluster));
    let mut claims = api.list(&ours).await?.items;
    claims.retain(|claim| volumes::is_brokers_claim(cluster, claim));
    let count = claims.len();
    match cluster_id(cluster) {
        // The policy may have been Retain until a moment ago.
        Some(id) => drop(
            reclaim::follow_policy(cluster, context, &claims, id, DeletionPolicy::Delete).await?,
        ),
        // A resource that never ran, such as one applied by mistake, has no say over an earlier one's.
        None => claims.retain(|claim| claim.creation_timestamp() >= cluster.creation_timestamp()),
    }
    for claim in claims.iter().map(PersistentVolumeClaim::name_any) {
        api.delete(&claim, &DeleteParams::default()).await?;
        tracing::info!(namespace = cluster.namespace(), claim, "deleted a broker's claim");
    }
    Ok(claims.len() == count)
}
