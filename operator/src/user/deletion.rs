//! Revokes the credentials of a StreamUser that is being deleted. The garbage collector deletes its
//! Secret.

use kube::ResourceExt;
use millrace_crds::{StreamCluster, StreamUser};
use millrace_metadata::proto::OwningResource;
use millrace_rpc::proto::{DescribeResponse, ReleaseUserRequest};

use super::check_result;
use crate::attachment;
use crate::condition::{Condition, ReconcileError};
use crate::context::Context;

/// Succeeds once the finalizer may be removed, which is when the credentials no longer work.
pub(super) async fn run(user: &StreamUser, context: &Context) -> Result<(), ReconcileError> {
    let Some(cluster) = attachment::fetch(user, context).await? else { return Ok(()) };
    let was_applied = user.status.as_ref().is_some_and(|status| status.principal.is_some());
    match revoke(user, &cluster, context).await {
        Err(Condition { message, .. }) if was_applied => {
            let message = format!("The user is not revoked yet. {message}");
            Err(Condition::waiting("Deleting", message).into())
        }
        // The cluster's reconciler revokes a user whose resource is gone.
        Ok(()) | Err(_) => Ok(()),
    }
}

async fn revoke(
    user: &StreamUser,
    cluster: &StreamCluster,
    context: &Context,
) -> Result<(), Condition> {
    let (coordinator, described) = attachment::describe(cluster, context).await?;
    for request in plan(user, described) {
        check_result(coordinator.release_user(request).await?)?;
    }
    Ok(())
}

/// The uid is ignored: this resource may have been deleted before it could take the user over from
/// an earlier resource of the same name.
fn plan(user: &StreamUser, described: DescribeResponse) -> Vec<ReleaseUserRequest> {
    let is_this_resource = |owner: &OwningResource| {
        Some(&owner.namespace) == user.metadata.namespace.as_ref() && owner.name == user.name_any()
    };
    (described.owned_users.into_iter())
        .filter(|owned| owned.owner.as_ref().is_some_and(is_this_resource))
        .map(|owned| ReleaseUserRequest { name: owned.name, owner: owned.owner })
        .collect()
}
