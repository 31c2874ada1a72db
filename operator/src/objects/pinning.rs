//! Keeps a cluster's pods as they are when the operator is upgraded, if the cluster names its image
//! or waits for its turn.
//!
//! A newer operator may build another template from the same spec, even one that the older image
//! cannot run. So a workload records its template, which stands until the spec calls for a new one.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Plan;

const ANNOTATION: &str = "millrace.dev/pinned-templates";
/// Taking back a bad edit must bring back the very pods that worked.
const RECORDS: usize = 3;

#[derive(Serialize, Deserialize)]
struct Record {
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
    match running.annotations.as_ref().and_then(|it| it.get(ANNOTATION)) {
        Some(records) => annotations.insert(ANNOTATION.to_owned(), records.clone()),
        None => annotations.remove(ANNOTATION),
    };
}

/// The template to use, which it also notes in `metadata`. `own_inputs` is what shapes only this
/// workload's pods. An input that is added later must be left out while it has its default.
pub(super) fn settle(
    plan: &Plan,
    own_inputs: Value,
    built: PodTemplateSpec,
    running: Option<&ObjectMeta>,
    metadata: &mut ObjectMeta,
) -> PodTemplateSpec {
    let spec = &plan.cluster.spec;
    let inputs = json!([
        spec.image,
        spec.node_selector,
        spec.tolerations,
        spec.rack.topology_key,
        spec.pod_template,
        own_inputs
    ]);
    let recorded =
        running.and_then(|it| serde_json::from_str(it.annotations.as_ref()?.get(ANNOTATION)?).ok());
    let mut records: Vec<Record> = recorded.unwrap_or_default();
    let known = records.extract_if(.., |it| it.inputs == inputs).next();
    let known = known.filter(|_| spec.image.is_some() || plan.is_held_back);
    let template = known.map_or(built, |it| it.template);
    records.insert(0, Record { inputs, template: template.clone() });
    records.truncate(RECORDS);
    let text = serde_json::to_string(&records).expect("Kubernetes' types are JSON");
    metadata.annotations.get_or_insert_default().insert(ANNOTATION.to_owned(), text);
    template
}
