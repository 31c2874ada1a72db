//! Releases the topics, revokes the users and removes the mirrors whose resource has gone, or
//! whose namespace may no longer have them. No record is deleted.

use kube::ResourceExt;
use millrace_crds::{StreamCluster, StreamMirror, StreamTopic, StreamUser};
use millrace_metadata::proto::OwningResource;
use millrace_rpc::proto::{DescribeResponse, ReleaseTopicRequest, ReleaseUserRequest};

use crate::attachment::{Attached, is_attached};
use crate::cache::Cache;
use crate::context::Context;
use crate::link::Link;
use crate::verdict::Verdict;
use crate::{sharing, user};

/// Returns why a user may be left, if the coordinator did not answer. The next pass finds it again.
pub(super) async fn sweep(
    cluster: &StreamCluster,
    context: &Context,
    link: &Link,
    described: &DescribeResponse,
) -> kube::Result<Option<Verdict>> {
    let (namespace, name) = (cluster.namespace(), cluster.name_any());
    for owned in &described.owned_users {
        let Some(owner) = &owned.owner else { continue };
        // A resource made anew succeeds the owner, but not while it cannot replace the credentials.
        let claims = |it: &StreamUser| {
            is_attached(it, cluster)
                && it.user_name() == owned.name
                && (it.metadata.uid.as_ref() == Some(&owner.uid) || !user::is_held_up(it))
        };
        // By what was applied, since the resource may be paused, or say something else by now.
        if sharing::may_keep_user(cluster, owner, &owned.name)
            && may_be_claimed(context, &context.users, owner, claims).await?
        {
            continue;
        }
        let request = ReleaseUserRequest { name: owned.name.clone(), owner: owned.owner.clone() };
        let result = match link.release_user(request).await {
            Ok(result) => result,
            Err(unanswered) => return Ok(Some(unanswered)),
        };
        if result.rejection.is_none() {
            tracing::info!(namespace, cluster = name, user = owned.name, "revoked a user");
        }
    }
    for mirror in described.mirrors.iter().filter_map(|it| it.mirror.as_ref()) {
        let (namespace, mirror) = (namespace.clone().unwrap_or_default(), mirror.name.clone());
        let owner = OwningResource { namespace, name: mirror.clone(), ..OwningResource::default() };
        let claims = |it: &StreamMirror| is_attached(it, cluster);
        if !may_be_claimed(context, &context.mirrors, &owner, claims).await?
            && link.remove_mirror(mirror.clone()).await.is_ok()
        {
            tracing::info!(namespace = owner.namespace, cluster = name, mirror, "removed a mirror");
        }
    }
    for owned in &described.owned_topics {
        let Some(owner) = &owned.owner else { continue };
        // Whatever its uid: a resource made anew under the same name succeeds the owner.
        let claims = |it: &StreamTopic| is_attached(it, cluster) && it.topic_name() == owned.name;
        if sharing::may_keep_topic(cluster, &owner.namespace, &owned.name)
            && may_be_claimed(context, &context.topics, owner, claims).await?
        {
            continue;
        }
        let request =
            ReleaseTopicRequest { id: owned.id, owner: owned.owner.clone(), delete: false };
        let Ok(result) = link.release_topic(request).await else { break };
        if result.rejection.is_none() {
            tracing::info!(namespace, cluster = name, topic = owned.name, "released a topic");
        }
    }
    Ok(None)
}

/// Only the API server's own word proves a resource absent.
async fn may_be_claimed<K: Attached>(
    context: &Context,
    cache: &Cache<K>,
    owner: &OwningResource,
    claims: impl Fn(&K) -> bool,
) -> kube::Result<bool> {
    if cache.get(&owner.namespace, &owner.name).is_some_and(|it| claims(&it)) {
        return Ok(true);
    }
    match context.api_in::<K>(&owner.namespace).get_opt(&owner.name).await {
        Err(kube::Error::Api(status)) if status.code == 403 => Ok(true),
        found => Ok(found?.is_some_and(|it| claims(&it))),
    }
}
