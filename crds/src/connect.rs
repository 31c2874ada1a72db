//! StreamConnect: a group of Apache Kafka Connect workers.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Affinity, PodTemplateSpec, ResourceRequirements, Toleration};
use kube::{CustomResource, ResourceExt};
use millrace_metadata::Config;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::listener::OBJECT_NAME;
use crate::status::CommonStatus;
use crate::{ClusterRef, Embedded, RawConfig, SecretRef, StreamCluster};

/// The prefixes of the settings that the operator derives from `clusterRef` and `userRef`. They are
/// also reserved after each of [`StreamConnect::CLIENT_PREFIXES`].
const CONNECTION_SETTINGS: [&str; 6] = [
    "bootstrap.servers",
    "security.protocol",
    "sasl.mechanism",
    "sasl.jaas.config",
    "ssl.keystore.",
    "ssl.truststore.",
];
/// The prefixes of the settings that the operator needs in order to reach the workers and to pass
/// Secrets to them.
const OPERATOR_SETTINGS: [&str; 4] =
    ["listeners", "admin.listeners", "rest.advertised.", "config.providers.secret."];

/// The desired state of the workers.
#[derive(CustomResource, JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "millrace.dev",
    version = "v1",
    kind = "StreamConnect",
    namespaced,
    category = "millrace",
    status = "StreamConnectStatus",
    derive = "PartialEq",
    doc = "Apache Kafka Connect workers of a StreamCluster. They run its StreamConnectors.",
    scale(
        spec_replicas_path = ".spec.replicas",
        status_replicas_path = ".status.replicas",
        label_selector_path = ".status.selector"
    ),
    validation = Rule::new("self.metadata.name.matches('^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$')")
        .message(StreamCluster::NAME_RULE),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].status"
    ),
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterRef.name"),
    printcolumn(name = "Workers", type_ = "integer", json_path = ".spec.replicas"),
    printcolumn(name = "Available", type_ = "integer", json_path = ".status.readyReplicas"),
    printcolumn(
        name = "Reason",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].reason"
    ),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(
        name = "Message",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].message",
        priority = "1"
    )
)]
#[serde(rename_all = "camelCase")]
pub struct StreamConnectSpec {
    /// The StreamCluster that the workers use. It must be in this namespace. Immutable.
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "self == oldSelf", "message": "clusterRef is immutable"}
    ]))]
    pub cluster_ref: ClusterRef,
    /// An image with the layout of `apache/kafka` 4.0 or later: `java` is on the PATH, and Kafka's
    /// jars are in `/opt/kafka/libs`. Add connector plugins under `/opt/kafka/plugins`.
    #[serde(default = "default_image")]
    #[schemars(regex(pattern = "^[!-~]+$"))]
    pub image: String,
    /// The number of workers.
    #[serde(default = "default_replicas")]
    #[schemars(range(min = 0, max = 1000))]
    pub replicas: i32,
    /// Connect's worker settings, as strings, numbers or booleans. A change causes a rolling
    /// restart of the workers.
    #[serde(default, skip_serializing_if = "RawConfig::is_empty")]
    pub config: RawConfig,
    /// The StreamUser as which the workers and all their connectors authenticate. Without one, they
    /// use a listener that has no authentication.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_ref: Option<UserRef>,
    /// The Secrets that connectors may use. Every connector on these workers can read all of them.
    /// A change to one of the Secrets causes a rolling restart of the workers.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), extend(
        "x-kubernetes-list-type" = "map",
        "x-kubernetes-list-map-keys" = ["name"]
    ))]
    pub secrets: Vec<SecretRef>,
    /// Options for `java`, such as `-Xmx4g`. By default the heap may take 70% of the memory limit,
    /// or 1 GiB if there is none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), inner(regex(pattern = "^-")))]
    pub jvm_options: Vec<String>,
    /// The lowest level of the messages that the workers log.
    #[serde(default)]
    pub log_level: LogLevel,
    /// The compute resources of each worker. By default a worker requests 250m CPU and 1Gi of
    /// memory, and has no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
    /// The labels that a node must have to run a worker.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// The taints that workers tolerate.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// The workers' affinity, as in `kubectl explain pod.spec.affinity`. Without a
    /// `podAntiAffinity` here, workers prefer different nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Embedded<Affinity>>,
    /// Overrides that are merged last into the workers' pod template, as in `kubectl explain
    /// deployment.spec.template`. Containers and volumes merge by name, and the worker's container
    /// is `connect`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_template: Option<Embedded<PodTemplateSpec>>,
}

/// The API server stores the default in each object, so changing it here does not affect existing
/// workers.
fn default_image() -> String {
    "apache/kafka:4.1.1".to_owned()
}

fn default_replicas() -> i32 {
    2
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct UserRef {
    /// The name of a StreamUser of the same cluster, in this resource's namespace.
    #[schemars(regex(pattern = OBJECT_NAME))]
    pub name: String,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

/// The parsed form of the fields that a StreamConnect's schema does not validate.
#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredConnect {
    pub config: Config,
    pub affinity: Affinity,
    pub pod_template: PodTemplateSpec,
}

impl StreamConnect {
    /// The prefixes of the settings for a worker's own clients and for its connectors' clients.
    pub const CLIENT_PREFIXES: [&str; 4] = ["", "producer.", "consumer.", "admin."];

    /// The name of the Secret that holds all the files that the workers read.
    pub fn files_secret_name(&self) -> String {
        format!("{}-connect-files", self.name_any())
    }

    /// Checks and parses what the schema cannot check. An error starts with the path of the field.
    pub fn declared(&self) -> Result<DeclaredConnect, String> {
        let spec = &self.spec;
        if spec.cluster_ref.leaves_namespace_of(self) {
            let cause = "a StreamConnect must be in its cluster's namespace";
            return Err(format!("spec.clusterRef.namespace: {cause}"));
        }
        if spec.secrets.iter().any(|secret| secret.name == self.files_secret_name()) {
            return Err(
                "spec.secrets names the Secret that the operator creates for the workers".into()
            );
        }
        let config = spec.config.to_config().map_err(|cause| format!("spec.config: {cause}"))?;
        for key in config.keys() {
            check_setting(key).map_err(|cause| format!("spec.config: {key:?} {cause}"))?;
        }
        let affinity = match &spec.affinity {
            Some(raw) => raw.parse().map_err(|cause| format!("spec.affinity: {cause}"))?,
            None => Affinity::default(),
        };
        let pod_template = match &spec.pod_template {
            Some(raw) => raw.parse().map_err(|cause| format!("spec.podTemplate: {cause}"))?,
            None => PodTemplateSpec::default(),
        };
        Ok(DeclaredConnect { config, affinity, pod_template })
    }
}

fn check_setting(key: &str) -> Result<(), &'static str> {
    let has_prefix =
        |key: &str, prefixes: &[&str]| prefixes.iter().any(|prefix| key.starts_with(prefix));
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    let mut client_keys =
        StreamConnect::CLIENT_PREFIXES.iter().filter_map(|prefix| key.strip_prefix(prefix));
    if key.is_empty() || !key.bytes().all(is_allowed) {
        Err("is not a valid key: use only letters, digits, '.', '_' and '-'")
    } else if client_keys.any(|client_key| has_prefix(client_key, &CONNECTION_SETTINGS)) {
        Err("follows from clusterRef and userRef, and cannot be set")
    } else if has_prefix(key, &OPERATOR_SETTINGS) {
        Err("is managed by the operator, and cannot be set")
    } else {
        Ok(())
    }
}

/// The state of the workers, as the operator last observed it.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct StreamConnectStatus {
    #[serde(flatten)]
    pub progress: CommonStatus,
    /// The address of Connect's REST API. A NetworkPolicy admits only the workers and the operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<String>,
    /// The number of worker pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replicas: Option<i32>,
    /// The number of worker pods that are ready.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ready_replicas: Option<i32>,
    /// The label selector of the worker pods.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub selector: Option<String>,
}
