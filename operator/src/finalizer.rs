//! Holds a deleted resource until its deletion policy has been carried out.
//!
//! Every resource gets the finalizer, whatever its policy. Otherwise a deletion that closely
//! followed a change of policy would obey the old one.

use std::fmt::Debug;

use kube::api::{Patch, PatchParams};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;

use crate::objects::OPERATOR_NAME;

const FINALIZER: &str = "millrace.dev/deletion-policy";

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
