//! Records on the StatefulSet who may share a cluster. Otherwise an operator that starts while the
//! spec is paused or rejected could not tell what is in effect.

use k8s_openapi::api::apps::v1::StatefulSet;
use kube::ResourceExt;
use millrace_crds::StreamClusterSpec;
use serde_json::json;

const ANNOTATION: &str = "millrace.dev/sharing";

/// Returns a spec with the recorded fields. All other fields have their defaults.
pub(super) fn recorded(brokers: &StatefulSet) -> Option<StreamClusterSpec> {
    serde_json::from_str(brokers.annotations().get(ANNOTATION)?).ok()
}

pub(super) fn record(declared: Option<&StreamClusterSpec>, brokers: &mut StatefulSet) {
    if let Some(spec) = declared.filter(|spec| !spec.listeners.is_empty()) {
        let sharing = json!({
            "listeners": spec.listeners,
            "allowedNamespaces": spec.allowed_namespaces,
            "superUsers": spec.super_users,
        });
        brokers.annotations_mut().insert(ANNOTATION.to_owned(), sharing.to_string());
    }
}
