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

/// The starts of the settings that follow from `clusterRef` and `userRef`, under any client's prefix.
const CONNECTION_SETTINGS: [&str; 6] = [
    "bootstrap.servers",
    "security.protocol",
    "sasl.mechanism",
    "sasl.jaas.config",
    "ssl.keystore.",
    "ssl.truststore.",
];
/// The starts of the settings on which the operator's way to the workers and the Secrets rests.
const OPERATOR_SETTINGS: [&str; 4] =
    ["listeners", "admin.listeners", "rest.advertised.", "config.providers.secret."];

/// The workers that the owner wants.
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
    /// An image laid out as `apache/kafka` 4.0 or later is: `java` on the PATH, and Kafka's jars in
    /// `/opt/kafka/libs`. Add connectors under `/opt/kafka/plugins`.
    #[serde(default = "stock_image")]
    #[schemars(regex(pattern = "^[!-~]+$"))]
    pub image: String,
    /// The number of workers.
    #[serde(default = "two")]
    #[schemars(range(min = 0, max = 1000))]
    pub replicas: i32,
    /// Connect's worker settings, as strings, numbers or booleans. A change replaces the workers
    /// one at a time.
    #[serde(default, skip_serializing_if = "RawConfig::is_empty")]
    pub config: RawConfig,
    /// The StreamUser as whom the workers and all their connectors act. Without one they use a
    /// listener that has no authentication.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_ref: Option<UserRef>,
    /// The Secrets that its connectors may use, any connector any of them. A change in one replaces
    /// the workers one at a time.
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
    /// The least severe of the workers' messages that are logged.
    #[serde(default)]
    pub log_level: LogLevel,
    /// Compute resources of each worker. By default it requests 250m CPU and 1Gi of memory, and has
    /// no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
    /// Labels that a node must have to run a worker.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// Taints that workers tolerate.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// The workers' affinity, as in `kubectl explain pod.spec.affinity`. Without a
    /// `podAntiAffinity` here, workers prefer different nodes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub affinity: Option<Embedded<Affinity>>,
    /// Merged last into the workers' pod template, as in `kubectl explain
    /// deployment.spec.template`. Containers and volumes merge by name; the worker's container is
    /// `connect`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_template: Option<Embedded<PodTemplateSpec>>,
}

/// The API server stores a default, so a later one here moves no existing workers.
fn stock_image() -> String {
    "apache/kafka:4.1.1".to_owned()
}

fn two() -> i32 {
    2
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
pub struct UserRef {
    /// A StreamUser of the same cluster, in this resource's namespace.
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

/// What the schema leaves raw in a StreamConnect, once checked.
#[derive(Clone, Debug, PartialEq)]
pub struct DeclaredConnect {
    pub config: Config,
    pub affinity: Affinity,
    pub pod_template: PodTemplateSpec,
}

impl StreamConnect {
    /// The prefixes under which a worker configures itself, and the clients of its connectors.
    pub const CLIENT_PREFIXES: [&str; 4] = ["", "producer.", "consumer.", "admin."];

    /// Of the Secret that holds all that its workers read.
    pub fn files_secret_name(&self) -> String {
        format!("{}-connect-files", self.name_any())
    }

    /// Checks what the schema cannot. The error starts with the field.
    pub fn declared(&self) -> Result<DeclaredConnect, String> {
        let spec = &self.spec;
        if spec.cluster_ref.leaves_namespace_of(self) {
            let cause = "a StreamConnect must be in its cluster's namespace";
            return Err(format!("spec.clusterRef.namespace: {cause}"));
        }
        if spec.secrets.iter().any(|it| it.name == self.files_secret_name()) {
            return Err("spec.secrets names the Secret that the operator makes from them".into());
        }
        let config = spec.config.to_config().map_err(|cause| format!("spec.config: {cause}"))?;
        for key in config.keys() {
            check_setting(key).map_err(|cause| format!("spec.config: {key:?} {cause}"))?;
        }
        let affinity = spec.affinity.as_ref().map(Embedded::parse).transpose();
        let template = spec.pod_template.as_ref().map(Embedded::parse).transpose();
        Ok(DeclaredConnect {
            config,
            affinity: affinity.map_err(|it| format!("spec.affinity: {it}"))?.unwrap_or_default(),
            pod_template: (template.map_err(|it| format!("spec.podTemplate: {it}"))?)
                .unwrap_or_default(),
        })
    }
}

fn check_setting(key: &str) -> Result<(), &'static str> {
    let starts = |text: &str, starts: &[&str]| starts.iter().any(|it| text.starts_with(it));
    let mut bare = StreamConnect::CLIENT_PREFIXES.iter().filter_map(|it| key.strip_prefix(it));
    if key.is_empty() || !key.chars().all(|it| it.is_ascii_alphanumeric() || "._-".contains(it)) {
        Err("is no setting's name: those have only letters, digits, '.', '_' and '-'")
    } else if bare.any(|it| starts(it, &CONNECTION_SETTINGS)) {
        Err("follows from clusterRef and userRef, and cannot be set")
    } else if starts(key, &OPERATOR_SETTINGS) {
        Err("is the operator's to set")
    } else {
        Ok(())
    }
}

/// What the operator last saw.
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
