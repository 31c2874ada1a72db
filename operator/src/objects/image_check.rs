//! A pod that asks images whether they support a format level, and exits.

use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::api::core::v1::{Container, Pod, PodSpec};
use kube::ResourceExt;
use millrace_crds::{CLUSTER_LABEL, StreamCluster};
use millrace_metadata::FormatLevel;

use super::{COMPONENT_LABEL, Component, ValidatedSpec, deployment};

const COMPONENT: &str = "image-check";
/// Records what the pod checks. The pod's spec cannot, since admission webhooks may rewrite it.
const ANNOTATION: &str = "millrace.dev/checks";

pub(crate) fn selector_text(cluster: &StreamCluster) -> String {
    format!("{CLUSTER_LABEL}={},{COMPONENT_LABEL}={COMPONENT}", cluster.name_any())
}

/// The pod runs where a coordinator would, with its resources and pull secrets, but with no access
/// to the cluster or to Kubernetes. Each image gets a container that is named after its component.
pub(crate) fn build(
    validated: &ValidatedSpec,
    images: &[(Component, String)],
    level: FormatLevel,
) -> Pod {
    let coordinator = deployment::template(validated).spec.expect("a template has a spec");
    let model = &coordinator.containers[0];
    let containers = images.iter().map(|(component, image)| Container {
        name: component.as_str().to_owned(),
        image: Some(image.clone()),
        image_pull_policy: model.image_pull_policy.clone(),
        args: Some(vec!["format-level".to_owned(), format!("--require={level}")]),
        resources: model.resources.clone(),
        security_context: model.security_context.clone(),
        termination_message_policy: model.termination_message_policy.clone(),
        ..Default::default()
    });
    let spec = PodSpec {
        containers: containers.collect(),
        restart_policy: Some("Never".into()),
        automount_service_account_token: Some(false),
        termination_grace_period_seconds: Some(1),
        service_account_name: Some(Component::Coordinator.name(validated.cluster)),
        init_containers: None,
        affinity: None,
        topology_spread_constraints: None,
        volumes: None,
        ..coordinator
    };
    let mut hasher = DefaultHasher::new();
    serde_json::to_string(&spec).expect("Kubernetes' types are JSON").hash(&mut hasher);

    let prefix = format!("{}-{COMPONENT}-", validated.cluster.name_any());
    let mut metadata = Component::Coordinator.metadata(validated.cluster, prefix);
    metadata.generate_name = metadata.name.take();
    metadata.labels.get_or_insert_default().insert(COMPONENT_LABEL.into(), COMPONENT.into());
    metadata.annotations = Some([(ANNOTATION.into(), format!("{:016x}", hasher.finish()))].into());
    Pod { metadata, spec: Some(spec), status: None }
}

pub(crate) fn is_same_check(one: &Pod, other: &Pod) -> bool {
    one.annotations().get(ANNOTATION) == other.annotations().get(ANNOTATION)
}
