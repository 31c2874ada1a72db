//! Holds a deleted resource until its deletion policy has been carried out.
//!
//! Every resource gets the finalizer, whatever its policy. Otherwise a deletion that closely
//! followed a change of policy would obey the old one.

use std::fmt::Debug;

use k8s_openapi::NamespaceResourceScope;
use kube::api::{Patch, PatchParams};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::context::Context;
use crate::objects::OPERATOR_NAME;
use crate::verdict::{Interruption, Verdict};

const FINALIZER: &str = "millrace.dev/deletion-policy";

/// One pass: `converge` once the resource is held, or `release` once it is deleted. Without a verdict,
/// there is nothing to do until the resource changes.
pub(crate) async fn around<K>(
    resource: &K,
    context: &Context,
    converge: impl Future<Output = Result<Verdict, Interruption>>,
    release: impl Future<Output = Result<(), Interruption>>,
) -> kube::Result<Option<Verdict>>
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    K: Clone + Debug + DeserializeOwned,
{
    let api = context.api_beside(resource);
    let pass = match (resource.meta().deletion_timestamp.is_some(), is_held(resource)) {
        (false, false) => return set(&api, resource, true).await.map(|()| None),
        (false, true) => converge.await,
        (true, true) => match release.await {
            Ok(()) => return set(&api, resource, false).await.map(|()| None),
            Err(interruption) => Err(interruption),
        },
        (true, false) => return Ok(None),
    };
    Interruption::settle(pass).map(Some).map_err(|error| *error)
}

pub(crate) fn is_held(resource: &impl Resource) -> bool {
    resource.finalizers().iter().any(|name| name == FINALIZER)
}

/// Adds or removes the finalizer. Either change brings another pass.
pub(crate) async fn set<K>(api: &Api<K>, resource: &K, held: bool) -> kube::Result<()>
where
    K: Resource + Clone + Debug + DeserializeOwned,
{
    let others = resource.finalizers().iter().map(String::as_str).filter(|name| *name != FINALIZER);
    let finalizers: Vec<_> = others.chain(held.then_some(FINALIZER)).collect();
    // The list is replaced whole, so the version guards the other entries.
    let patch = Patch::Merge(json!({
        "metadata": { "resourceVersion": resource.resource_version(), "finalizers": finalizers },
    }));
    let params = PatchParams { field_manager: Some(OPERATOR_NAME.into()), ..Default::default() };
    api.patch(&resource.name_any(), &params, &patch).await.map(drop)
}
