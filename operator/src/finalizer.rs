//! Holds a deleted resource until its deletion policy has been carried out.
//!
//! Every resource gets the finalizer, whatever its policy. Otherwise a deletion that closely
//! followed a change of policy would obey the old one.

use std::fmt::Debug;

use k8s_openapi::NamespaceResourceScope;
use kube::api::{Patch, PatchParams};
use kube::runtime::controller::Action;
use kube::{Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::condition::TransientError;
use crate::context::Context;
use crate::objects::OPERATOR_NAME;

const FINALIZER: &str = "millrace.dev/deletion-policy";

/// Where a resource stands between its creation and its removal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lifecycle {
    /// The resource needs the finalizer before anything is created for it.
    New,
    Live,
    /// The resource is deleted, and the finalizer still holds it.
    Deleting,
    /// The resource is deleted, and only other finalizers hold it.
    Finalized,
}

impl Lifecycle {
    pub(crate) fn of(resource: &impl Resource) -> Self {
        let has_finalizer = resource.finalizers().iter().any(|name| name == FINALIZER);
        match (resource.meta().deletion_timestamp.is_some(), has_finalizer) {
            (false, false) => Self::New,
            (false, true) => Self::Live,
            (true, true) => Self::Deleting,
            (true, false) => Self::Finalized,
        }
    }
}

pub(crate) trait Finalizable:
    Resource<DynamicType = (), Scope = NamespaceResourceScope> + Clone + Debug + DeserializeOwned
{
}

impl<K> Finalizable for K where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
        + Clone
        + Debug
        + DeserializeOwned
{
}

/// Adds the finalizer and ends the pass. The change triggers the next pass.
pub(crate) async fn add(
    resource: &impl Finalizable,
    context: &Context,
) -> Result<Action, TransientError> {
    replace(resource, context, Some(FINALIZER)).await
}

/// Removes the finalizer and ends the pass.
pub(crate) async fn remove(
    resource: &impl Finalizable,
    context: &Context,
) -> Result<Action, TransientError> {
    replace(resource, context, None).await
}

async fn replace<K: Finalizable>(
    resource: &K,
    context: &Context,
    finalizer: Option<&str>,
) -> Result<Action, TransientError> {
    let others = resource.finalizers().iter().map(String::as_str).filter(|name| *name != FINALIZER);
    let finalizers: Vec<_> = others.chain(finalizer).collect();
    // The patch replaces the whole list, so the resource version protects the other entries.
    let patch = Patch::Merge(json!({
        "metadata": { "resourceVersion": resource.resource_version(), "finalizers": finalizers },
    }));
    let params = PatchParams { field_manager: Some(OPERATOR_NAME.into()), ..Default::default() };
    context.api_beside::<K>(resource).patch(&resource.name_any(), &params, &patch).await?;
    Ok(Action::await_change())
}
