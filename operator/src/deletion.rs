//! What every kind checks before the deletion of a resource deletes anything else.

use k8s_openapi::jiff::Timestamp;
use kube::Resource;

use crate::context::Context;

/// The end of the resource's grace period, or `None` if it is over by `now`. The period exists
/// because a tool that renames a resource may prune the old one before it applies the new one.
pub(crate) fn grace_period_end(
    resource: &impl Resource,
    context: &Context,
    now: Timestamp,
) -> Option<Timestamp> {
    let deleted = resource.meta().deletion_timestamp.as_ref()?.0;
    Some(deleted + context.options.deletion_grace_period).filter(|end| now < *end)
}

/// Whether the kind's CustomResourceDefinition is being deleted, which deletes every resource of
/// the kind.
///
/// Discovery stops listing the verb `create` for such a kind, and reading discovery needs no role.
pub(crate) async fn is_definition_deleted<K: Resource<DynamicType = ()>>(
    context: &Context,
) -> kube::Result<bool> {
    let listed = context.client.list_api_group_resources(&K::api_version(&())).await?;
    let kind = listed.resources.iter().find(|kind| kind.name == K::plural(&()));
    Ok(!kind.is_some_and(|kind| kind.verbs.iter().any(|verb| verb == "create")))
}
