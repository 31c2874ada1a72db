//! The Deployment of a StreamConnect's workers.

use k8s_openapi::DeepMerge;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{
    Container, ContainerPort, HTTPGetAction, PodSpec, PodTemplateSpec, Probe, Secret, Volume,
    VolumeMount,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use millrace_crds::{DeclaredConnect, RESTART_ANNOTATION, StreamConnect};

use super::files::{self, LOGGING, REVISION_ANNOTATION, SETTINGS};
use super::{COMPONENT, REST_PORT, labels, metadata, name, selector};
use crate::objects::{deployment, pod};

/// The id of `appuser`, which the `apache/kafka` image gives only by name. Some libraries look up
/// their user.
const USER_ID: i64 = 1000;
const FILES_VOLUME: &str = "files";
const TMP_VOLUME: &str = "tmp";

pub(crate) fn build(
    connect: &StreamConnect,
    declared: &DeclaredConnect,
    files: &Secret,
) -> Deployment {
    let mut affinity = declared.affinity.clone();
    affinity.pod_anti_affinity.get_or_insert_with(|| pod::anti_affinity(selector(connect)));
    let tmp = Volume {
        name: TMP_VOLUME.into(),
        empty_dir: Some(Default::default()),
        ..Default::default()
    };
    let spec = PodSpec {
        affinity: Some(affinity),
        automount_service_account_token: Some(false),
        containers: vec![container(connect, files)],
        enable_service_links: Some(false),
        node_selector: Some(connect.spec.node_selector.clone())
            .filter(|selector| !selector.is_empty()),
        tolerations: Some(connect.spec.tolerations.clone())
            .filter(|tolerations| !tolerations.is_empty()),
        security_context: Some(pod::security(USER_ID)),
        volumes: Some(vec![pod::secret_volume(FILES_VOLUME, files.name_any()), tmp]),
        ..Default::default()
    };
    let mut template = PodTemplateSpec { metadata: None, spec: Some(spec) };
    template.merge_from(declared.pod_template.clone());

    // Selectors, watches and rollouts depend on these labels and annotations.
    let ObjectMeta { labels: all_labels, annotations, .. } =
        template.metadata.get_or_insert_default();
    all_labels.get_or_insert_default().extend(labels(connect));
    for (key, source) in
        [(REVISION_ANNOTATION, files.annotations()), (RESTART_ANNOTATION, connect.annotations())]
    {
        let entry = source.get(key).map(|value| (key.to_owned(), value.clone()));
        annotations.get_or_insert_default().extend(entry);
    }
    let metadata = metadata(connect, name(connect));
    deployment::with_surge(metadata, connect.spec.replicas, selector(connect), template)
}

fn container(connect: &StreamConnect, files: &Secret) -> Container {
    // The kubelet never refreshes a file that is mounted by itself. So a worker holds only the
    // values that its log is configured to hide.
    let mounts = files::paths(files).map(|(key, path)| VolumeMount {
        name: FILES_VOLUME.into(),
        mount_path: path,
        sub_path: Some(key.to_owned()),
        read_only: Some(true),
        ..Default::default()
    });
    // The compression libraries unpack their native code in `/tmp`.
    let tmp =
        VolumeMount { name: TMP_VOLUME.into(), mount_path: "/tmp".into(), ..Default::default() };
    let port = ContainerPort {
        name: Some("http".into()),
        container_port: REST_PORT.into(),
        protocol: Some("TCP".into()),
        ..Default::default()
    };
    // This check fails while the brokers are unavailable, so it cannot be a liveness probe. Connect
    // gives up after 10 s.
    let health = Probe {
        http_get: Some(HTTPGetAction {
            path: Some("/health".into()),
            port: IntOrString::Int(REST_PORT.into()),
            ..Default::default()
        }),
        period_seconds: Some(2),
        timeout_seconds: Some(12),
        ..Default::default()
    };
    Container {
        name: COMPONENT.into(),
        image: Some(connect.spec.image.clone()),
        command: Some(vec!["java".into()]),
        args: Some(arguments(connect)),
        ports: Some(vec![port]),
        readiness_probe: Some(health),
        resources: connect.spec.resources.clone().or(Some(pod::requests("250m", "1Gi"))),
        security_context: Some(pod::container_security()),
        termination_message_policy: Some("FallbackToLogsOnError".into()),
        volume_mounts: Some(mounts.chain([tmp]).collect()),
        ..Default::default()
    }
}

/// Java is started directly, because Kafka's start script needs a shell and a log directory.
fn arguments(connect: &StreamConnect) -> Vec<String> {
    let limits = connect.spec.resources.as_ref().and_then(|resources| resources.limits.as_ref());
    let is_limited = limits.is_some_and(|limits| limits.contains_key("memory"));
    let heap = if is_limited { "-XX:MaxRAMPercentage=70" } else { "-Xmx1g" };
    let logging = format!("-Dlog4j2.configurationFile={}", files::own_path(LOGGING));
    let main = "org.apache.kafka.connect.cli.ConnectDistributed";
    let settings = files::own_path(SETTINGS);
    // If two options conflict, Java uses the later one.
    [heap, "-XX:+ExitOnOutOfMemoryError", &logging, "-cp", "/opt/kafka/libs/*"]
        .into_iter()
        .chain(connect.spec.jvm_options.iter().map(String::as_str))
        .chain([main, &settings])
        .map(str::to_owned)
        .collect()
}
