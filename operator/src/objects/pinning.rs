//! Keeps a cluster's pods as they are when the operator is upgraded, if the cluster names its image
//! or waits for its turn.
//!
//! A newer operator may build another template from the same spec, even one that the older image
//! cannot run. So a workload records its template, and keeps it until the spec calls for a new one.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::ValidatedSpec;

const ANNOTATION: &str = "millrace.dev/pinned-templates";
/// Several templates are kept, so that reverting a bad edit restores exactly the pods that worked.
const RECORDS: usize = 3;

#[derive(Serialize, Deserialize)]
struct PinnedTemplate {
    inputs: Value,
    template: PodTemplateSpec,
}

/// Release 0.1 kept records only for a cluster that named its image.
pub(crate) fn has_records(running: &ObjectMeta) -> bool {
    running.annotations.as_ref().is_some_and(|annotations| annotations.contains_key(ANNOTATION))
}

/// Carries over the records of a workload that keeps its template, whatever the spec calls for.
pub(super) fn keep(running: &ObjectMeta, metadata: &mut ObjectMeta) {
    let annotations = metadata.annotations.get_or_insert_default();
    match running.annotations.as_ref().and_then(|annotations| annotations.get(ANNOTATION)) {
        Some(records) => annotations.insert(ANNOTATION.to_owned(), records.clone()),
        None => annotations.remove(ANNOTATION),
    };
}

/// Returns the template to use, and records it in `metadata`. `own_inputs` are the inputs that
/// affect only this workload's pods. An input that a later release adds must be left out while it
/// has its default.
pub(super) fn choose_template(
    validated: &ValidatedSpec,
    own_inputs: Value,
    built: PodTemplateSpec,
    running: Option<&ObjectMeta>,
    metadata: &mut ObjectMeta,
) -> PodTemplateSpec {
    let spec = &validated.cluster.spec;
    let inputs = json!([
        spec.image,
        spec.node_selector,
        spec.tolerations,
        spec.rack.topology_key,
        spec.pod_template,
        own_inputs
    ]);
    let recorded = running.and_then(|metadata| {
        serde_json::from_str(metadata.annotations.as_ref()?.get(ANNOTATION)?).ok()
    });
    let mut records: Vec<PinnedTemplate> = recorded.unwrap_or_default();
    let known = records.extract_if(.., |record| record.inputs == inputs).next();
    let known = known.filter(|_| spec.image.is_some() || validated.is_held_back);
    let template = known.map_or(built, |record| record.template);
    records.insert(0, PinnedTemplate { inputs, template: template.clone() });
    records.truncate(RECORDS);
    let text = serde_json::to_string(&records).expect("Kubernetes' types are JSON");
    metadata.annotations.get_or_insert_default().insert(ANNOTATION.to_owned(), text);
    template
}
