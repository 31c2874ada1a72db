//! What the pods of brokers, coordinators and Connect's workers have in common.

use k8s_openapi::api::core::v1::{
    Capabilities, Container, ContainerPort, EnvVar, EnvVarSource, HTTPGetAction,
    ObjectFieldSelector, PodAffinityTerm, PodAntiAffinity, PodSecurityContext, PodSpec,
    PodTemplateSpec, Probe, ResourceRequirements, SeccompProfile, SecretVolumeSource,
    SecurityContext, TopologySpreadConstraint, Volume, VolumeMount, WeightedPodAffinityTerm,
};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use millrace_crds::METRICS_PORT;

use super::{Component, ValidatedSpec};

/// The image's user and group.
const NON_ROOT: i64 = 65532;
pub(super) const TLS_DIR: &str = "/etc/millrace/tls";
pub(super) const LOG_FORMAT_VARIABLE: &str = "MILLRACE_LOG_FORMAT";
const TLS_VOLUME: &str = "internal-tls";

/// Runs the component's subcommand with `flags`, in which `$(POD_NAME)` and `$(POD_IP)` expand.
pub(super) fn container(
    validated: &ValidatedSpec,
    component: Component,
    flags: &[(&str, String)],
    ports: &[(&str, i32)],
) -> Container {
    let shared = [("--tls-dir", TLS_DIR.into()), ("--metrics-listen", own_address(METRICS_PORT))];
    let flags = flags.iter().chain(&shared).map(|(flag, value)| format!("{flag}={value}"));
    let ports =
        ports.iter().chain(&[("metrics", METRICS_PORT)]).map(|(name, port)| ContainerPort {
            name: Some((*name).to_owned()),
            container_port: *port,
            protocol: Some("TCP".into()),
            ..Default::default()
        });
    let mut env = vec![own_field("POD_NAME", "metadata.name"), own_field("POD_IP", "status.podIP")];
    if validated.json_logs {
        // This is not a flag, because an older image would reject a flag and `podTemplate` could
        // not override it.
        let (name, value) = (LOG_FORMAT_VARIABLE.into(), Some("json".into()));
        env.push(EnvVar { name, value, value_from: None });
    }
    Container {
        name: component.as_str().into(),
        image: Some(validated.image.clone()),
        image_pull_policy: validated.image_pull_policy.clone(),
        args: Some([component.as_str().to_owned()].into_iter().chain(flags).collect()),
        env: Some(env),
        ports: Some(ports.collect()),
        readiness_probe: Some(probe("/readyz", 2, 3)),
        liveness_probe: Some(probe("/livez", 10, 6)),
        security_context: Some(container_security()),
        // This lets the status quote why a process exited.
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        volume_mounts: Some(vec![VolumeMount {
            name: TLS_VOLUME.into(),
            mount_path: TLS_DIR.into(),
            read_only: Some(true),
            ..Default::default()
        }]),
        ..Default::default()
    }
}

/// Meets the restricted Pod Security Standard.
pub(super) fn spec(
    validated: &ValidatedSpec,
    component: Component,
    container: Container,
) -> PodSpec {
    let (cluster, spec) = (validated.cluster, &validated.cluster.spec);
    PodSpec {
        containers: vec![container],
        enable_service_links: Some(false),
        node_selector: Some(spec.node_selector.clone()).filter(|selector| !selector.is_empty()),
        tolerations: Some(spec.tolerations.clone()).filter(|tolerations| !tolerations.is_empty()),
        security_context: Some(security(NON_ROOT)),
        // This is only a preference, since a requirement would keep pods off nodes that lack the
        // label.
        topology_spread_constraints: Some(vec![TopologySpreadConstraint {
            topology_key: spec.rack.topology_key.clone(),
            max_skew: 1,
            when_unsatisfiable: "ScheduleAnyway".into(),
            label_selector: Some(component.selector(cluster)),
            ..Default::default()
        }]),
        volumes: Some(vec![secret_volume(TLS_VOLUME, component.secret_name(cluster))]),
        ..Default::default()
    }
}

/// `id` is both the user id and the group id.
pub(super) fn security(id: i64) -> PodSecurityContext {
    PodSecurityContext {
        run_as_non_root: Some(true),
        run_as_user: Some(id),
        run_as_group: Some(id),
        fs_group: Some(id),
        // Otherwise the kubelet would walk every segment file at each start.
        fs_group_change_policy: Some("OnRootMismatch".into()),
        seccomp_profile: Some(SeccompProfile {
            type_: "RuntimeDefault".into(),
            localhost_profile: None,
        }),
        ..Default::default()
    }
}

pub(super) fn container_security() -> SecurityContext {
    SecurityContext {
        allow_privilege_escalation: Some(false),
        read_only_root_filesystem: Some(true),
        capabilities: Some(Capabilities { drop: Some(vec!["ALL".into()]), add: None }),
        ..Default::default()
    }
}

pub(super) fn secret_volume(name: &str, secret: String) -> Volume {
    let source = SecretVolumeSource {
        secret_name: Some(secret),
        default_mode: Some(0o440),
        ..Default::default()
    };
    Volume { name: name.into(), secret: Some(source), ..Default::default() }
}

pub(super) fn template(
    validated: &ValidatedSpec,
    component: Component,
    spec: PodSpec,
) -> PodTemplateSpec {
    let labels = Some(component.labels(validated.cluster));
    PodTemplateSpec {
        metadata: Some(ObjectMeta { labels, ..Default::default() }),
        spec: Some(spec),
    }
}

/// This is only a preference, so that a cluster also fits on a single node, such as a laptop.
pub(super) fn anti_affinity(pods: LabelSelector) -> PodAntiAffinity {
    let term = WeightedPodAffinityTerm {
        weight: 100,
        pod_affinity_term: PodAffinityTerm {
            topology_key: "kubernetes.io/hostname".into(),
            label_selector: Some(pods),
            ..Default::default()
        },
    };
    PodAntiAffinity {
        preferred_during_scheduling_ignored_during_execution: Some(vec![term]),
        ..Default::default()
    }
}

/// No limits are set: a CPU limit stalls health checks, and a memory limit also caps the page
/// cache.
pub(super) fn requests(cpu: &str, memory: &str) -> ResourceRequirements {
    let requests = [("cpu", cpu), ("memory", memory)];
    let requests = requests.map(|(name, amount)| (name.to_owned(), Quantity(amount.to_owned())));
    ResourceRequirements { requests: Some(requests.into()), ..Default::default() }
}

pub(super) fn probe(path: &str, period_seconds: i32, failures: i32) -> Probe {
    Probe {
        http_get: Some(HTTPGetAction {
            path: Some(path.into()),
            port: IntOrString::String("metrics".into()),
            ..Default::default()
        }),
        period_seconds: Some(period_seconds),
        timeout_seconds: Some(5),
        failure_threshold: Some(failures),
        ..Default::default()
    }
}

pub(super) fn own_address(port: i32) -> String {
    format!("$(POD_IP):{port}")
}

fn own_field(name: &str, path: &str) -> EnvVar {
    let field = ObjectFieldSelector { api_version: Some("v1".into()), field_path: path.into() };
    let source = EnvVarSource { field_ref: Some(field), ..Default::default() };
    EnvVar { name: name.into(), value: None, value_from: Some(source) }
}
