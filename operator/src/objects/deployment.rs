//! The coordinators' Deployment.

use k8s_openapi::DeepMerge;
use k8s_openapi::api::apps::v1::{
    Deployment, DeploymentSpec, DeploymentStrategy, RollingUpdateDeployment,
};
use k8s_openapi::api::core::v1::{Affinity, PodSpec, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use serde_json::json;

use super::Component::Coordinator;
use super::{COORDINATOR_PORT, ValidatedSpec, host, pinning, pod};

pub(crate) fn build(validated: &ValidatedSpec, running: Option<&Deployment>) -> Deployment {
    let cluster = validated.cluster;
    let mut metadata = Coordinator.metadata(cluster, Coordinator.name(cluster));
    let coordinator = &cluster.spec.coordinator;
    let mut inputs = vec![json!(coordinator.health_check_interval), json!(coordinator.resources)];
    inputs.extend(coordinator.pod_template.as_ref().map(|template| json!(template)));
    let template = pinning::choose_template(
        validated,
        inputs.into(),
        template(validated),
        running.map(|running| &running.metadata),
        &mut metadata,
    );
    with_surge(metadata, cluster.spec.coordinator.replicas, Coordinator.selector(cluster), template)
}

/// Gives `wanted` the pod template of `running`, so that applying it replaces no pod.
pub(crate) fn keep_template(wanted: &mut Deployment, running: &Deployment) {
    pinning::keep(&running.metadata, &mut wanted.metadata);
    if let (Some(wanted), Some(running)) = (&mut wanted.spec, &running.spec) {
        wanted.template = running.template.clone();
    }
}

/// A new pod must prove that it starts before an old pod is stopped.
pub(super) fn with_surge(
    metadata: ObjectMeta,
    replicas: i32,
    selector: LabelSelector,
    template: PodTemplateSpec,
) -> Deployment {
    let rolling = RollingUpdateDeployment {
        max_surge: Some(IntOrString::Int(1)),
        max_unavailable: Some(IntOrString::Int(0)),
    };
    let spec = DeploymentSpec {
        replicas: Some(replicas),
        selector,
        strategy: Some(DeploymentStrategy {
            type_: Some("RollingUpdate".into()),
            rolling_update: Some(rolling),
        }),
        revision_history_limit: Some(2),
        template,
        ..Default::default()
    };
    Deployment { metadata, spec: Some(spec), status: None }
}

pub(super) fn template(validated: &ValidatedSpec) -> PodTemplateSpec {
    let (cluster, coordinator) = (validated.cluster, &validated.cluster.spec.coordinator);
    let peers = host(cluster, &Coordinator.headless_name(cluster));
    let flags = [
        ("--listen", pod::own_address(COORDINATOR_PORT)),
        ("--kubernetes-cluster", cluster.name_any()),
        ("--namespace", cluster.namespace().unwrap_or_default()),
        ("--peer", format!("{peers}:{COORDINATOR_PORT}")),
        ("--health-check-interval", coordinator.health_check_interval.clone()),
    ];
    let mut container =
        pod::container(validated, Coordinator, &flags, &[("grpc", COORDINATOR_PORT)]);
    container.resources = coordinator.resources.clone().or(Some(pod::requests("100m", "128Mi")));

    let brokers = validated.pod_template.spec.as_ref();
    let anti_affinity = Some(pod::anti_affinity(Coordinator.selector(cluster)));
    let mut spec = PodSpec {
        affinity: Some(Affinity { pod_anti_affinity: anti_affinity, ..Default::default() }),
        service_account_name: Some(Coordinator.name(cluster)),
        image_pull_secrets: brokers.and_then(|pod| pod.image_pull_secrets.clone()),
        priority_class_name: brokers.and_then(|pod| pod.priority_class_name.clone()),
        ..pod::spec(validated, Coordinator, container)
    };
    // Pods that are about to be replaced must not count, or they would push the new pods together.
    for constraint in spec.topology_spread_constraints.iter_mut().flatten() {
        constraint.match_label_keys = Some(vec!["pod-template-hash".into()]);
    }
    let mut template = pod::template(validated, Coordinator, spec);
    template.merge_from(validated.coordinator_template.clone());
    // Selectors and watches depend on these labels.
    let labels = template.metadata.get_or_insert_default().labels.get_or_insert_default();
    labels.extend(Coordinator.labels(cluster));
    template
}
