//! Carries out `storage.deletionPolicy`. The garbage collector removes everything but the claims.

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use kube::api::{DeleteParams, ListParams};
use millrace_crds::{DeletionPolicy, StreamCluster};

use crate::context::Context;
use crate::objects::Component;
use crate::verdict::{Interruption, Verdict};

pub(super) async fn carry_out(
    cluster: &StreamCluster,
    context: &Context,
) -> Result<(), Interruption> {
    // `kubectl delete --cascade=orphan` asks for the brokers to go on running.
    let is_orphaning = cluster.finalizers().iter().any(|name| name == "orphan");
    if cluster.spec.storage.deletion_policy == DeletionPolicy::Retain || is_orphaning {
        return Ok(());
    }

    // While the StatefulSet exists, it would make the claims again.
    let (sets, name) =
        (context.api_beside::<StatefulSet>(cluster), Component::Broker.name(cluster));
    if let Some(brokers) = sets.get_opt(&name).await? {
        let mut owners = brokers.owner_references().iter();
        if !owners.any(|owner| Some(&owner.uid) == cluster.metadata.uid.as_ref()) {
            return Ok(());
        }
        if brokers.metadata.deletion_timestamp.is_none() {
            sets.delete(&name, &DeleteParams::foreground()).await?;
        }
        let message = "Waiting for the brokers to stop, to delete their volumes. To keep those, \
                       set spec.storage.deletionPolicy to Retain.";
        return Err(Verdict::waiting("Deleting", message).into());
    }

    let claims = context.api_beside::<PersistentVolumeClaim>(cluster);
    let ours = ListParams::default().labels(&Component::Broker.selector_text(cluster));
    // A resource that never ran, such as one applied by mistake, has no say over an earlier one's.
    let has_run = cluster.status.as_ref().is_some_and(|it| it.cluster_id.is_some());
    for claim in claims.list(&ours).await? {
        if !has_run && claim.creation_timestamp() < cluster.creation_timestamp() {
            continue;
        }
        // A copy that somebody made of a claim may bear its labels.
        let claim = claim.name_any();
        if claim.strip_prefix(&format!("data-{name}-")).is_some_and(|id| id.parse::<u32>().is_ok())
        {
            claims.delete(&claim, &DeleteParams::default()).await?;
            tracing::info!(namespace = cluster.namespace(), claim, "deleted a broker's claim");
        }
    }
    Ok(())
}
