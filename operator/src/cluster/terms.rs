//! Keeps who may share a cluster on its StatefulSet. An operator that starts while the spec is paused
//! or refused could not otherwise tell what is in effect.

use k8s_openapi::api::apps::v1::StatefulSet;
use kube::ResourceExt;
use millrace_crds::StreamClusterSpec;
use serde_json::json;

const ANNOTATION: &str = "millrace.dev/sharing";

/// Its other fields have their defaults.
pub(super) fn recorded(brokers: &StatefulSet) -> Option<StreamClusterSpec> {
    serde_json::from_str(brokers.annotations().get(ANNOTATION)?).ok()
}

pub(super) fn record(declared: Option<&StreamClusterSpec>, brokers: &mut StatefulSet) {
    if let Some(spec) = declared.filter(|it| !it.listeners.is_empty()) {
        let terms = json!({
            "listeners": spec.listeners,
            "allowedNamespaces": spec.allowed_namespaces,
            "superUsers": spec.super_users,
        });
        brokers.annotations_mut().insert(ANNOTATION.to_owned(), terms.to_string());
    }
}
