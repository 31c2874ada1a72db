//! Releases the topics, revokes the users and removes the mirrors whose resource is gone, or whose
//! namespace may no longer have them. No record is deleted.
//!
//! Nothing that a restore has brought back is collected before a resource has claimed it.

use kube::ResourceExt;
use millrace_crds::{StreamCluster, StreamMirror, StreamTopic, StreamUser};
use millrace_metadata::proto::OwningResource;
use millrace_rpc::proto::{DescribeResponse, ReleaseTopicRequest, ReleaseUserRequest};

use super::restored_mirrors::RestoredMirrors;
use crate::attachment::{Attached, is_attached};
use crate::cache::Cache;
use crate::condition::Condition;
use crate::context::Context;
use crate::coordinator_client::CoordinatorClient;
use crate::{sharing, user};

/// Handles one owner at a time, so that each release follows right after the read that justifies it.
/// Returns the coordinator's error if a user may be left unrevoked. The next pass finds it again.
pub(super) async fn run(
    cluster: &StreamCluster,
    context: &Context,
    coordinator: &CoordinatorClient,
    described: &DescribeResponse,
    restored: Option<&RestoredMirrors>,
) -> kube::Result<Option<Condition>> {
    let (namespace, name) = (cluster.namespace(), cluster.name_any());
    for owned in &described.owned_users {
        let Some(owner) = &owned.owner else { continue };
        let claims = |resource: &StreamUser| claims_user(resource, cluster, owner, &owned.name);
        // This checks what was applied, since the resource may be paused, or may have been edited.
        if sharing::may_keep_user(cluster, owner, &owned.name)
            && may_be_claimed(context, &context.users, owner, claims).await?
        {
            continue;
        }
        let request = ReleaseUserRequest { name: owned.name.clone(), owner: owned.owner.clone() };
        let result = match coordinator.release_user(request).await {
            Ok(result) => result,
            Err(unavailable) => return Ok(Some(unavailable)),
        };
        if result.rejection.is_none() {
            tracing::info!(namespace, cluster = name, user = owned.name, "revoked a user");
        }
    }
    for mirror in described.mirrors.iter().filter_map(|entry| entry.mirror.as_ref()) {
        if restored.is_some_and(|restored| restored.unclaimed.contains(&mirror.name)) {
            continue;
        }
        let (namespace, mirror) = (namespace.clone().unwrap_or_default(), mirror.name.clone());
        let owner = OwningResource { namespace, name: mirror.clone(), ..OwningResource::default() };
        let claims = |resource: &StreamMirror| is_attached(resource, cluster);
        if !may_be_claimed(context, &context.mirrors, &owner, claims).await?
            && coordinator.remove_mirror(mirror.clone()).await.is_ok()
        {
            tracing::info!(namespace = owner.namespace, cluster = name, mirror, "removed a mirror");
        }
    }
    for owned in &described.owned_topics {
        let Some(owner) = &owned.owner else { continue };
        // The uid is ignored: a resource that is recreated under the same name takes the topic
        // over.
        let claims = |resource: &StreamTopic| {
            is_attached(resource, cluster) && resource.topic_name() == owned.name
        };
        if sharing::may_keep_topic(cluster, &owner.namespace, &owned.name)
            && may_be_claimed(context, &context.topics, owner, claims).await?
        {
            continue;
        }
        let request =
            ReleaseTopicRequest { id: owned.id, owner: owned.owner.clone(), delete: false };
        let Ok(result) = coordinator.release_topic(request).await else { break };
        if result.rejection.is_none() {
            tracing::info!(namespace, cluster = name, topic = owned.name, "released a topic");
        }
    }
    Ok(None)
}

/// A recreated resource takes the user over, but not while it is unable to replace the credentials.
pub(super) fn claims_user(
    resource: &StreamUser,
    cluster: &StreamCluster,
    owner: &OwningResource,
    user_name: &str,
) -> bool {
    is_attached(resource, cluster)
        && resource.user_name() == user_name
        && (resource.metadata.uid.as_ref() == Some(&owner.uid) || !user::is_blocked(resource))
}

/// The cache can prove that a resource exists, but only the API server can prove that it does not.
async fn may_be_claimed<K: Attached>(
    context: &Context,
    cache: &Cache<K>,
    owner: &OwningResource,
    claims: impl Fn(&K) -> bool,
) -> kube::Result<bool> {
    if cache.get(&owner.namespace, &owner.name).is_some_and(|resource| claims(&resource)) {
        return Ok(true);
    }
    match context.api_in::<K>(&owner.namespace).get_opt(&owner.name).await {
        Err(kube::Error::Api(status)) if status.code == 403 => Ok(true),
        found => Ok(found?.is_some_and(|resource| claims(&resource))),
    }
}
