//! StreamTopic: one topic of a cluster.

use kube::{CustomResource, ResourceExt};
use millrace_metadata::Config;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::status::CommonStatus;
use crate::{NotAScalar, RawConfig};

/// The topic that the owner wants.
#[derive(CustomResource, JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[kube(
    group = "millrace.dev",
    version = "v1",
    kind = "StreamTopic",
    namespaced,
    category = "millrace",
    status = "StreamTopicStatus",
    derive = "PartialEq",
    doc = "A topic of a StreamCluster. It creates the topic, or adopts one that exists.",
    validation = Rule::new("has(self.spec.topicName) || size(self.metadata.name) <= 249")
        .message(StreamTopic::NAME_RULE),
    validation = Rule::new(
        "(has(self.spec.topicName) ? self.spec.topicName : self.metadata.name) == \
         (has(oldSelf.spec.topicName) ? oldSelf.spec.topicName : oldSelf.metadata.name)"
    )
    .message("topicName is immutable")
    .field_path(".spec.topicName"),
    // The topic's own count is the floor, so that a count which was refused can be taken back.
    validation = Rule::new(
        "!has(self.spec.partitions) || !has(oldSelf.status) || !has(oldSelf.status.partitions) || \
         self.spec.partitions >= oldSelf.status.partitions || \
         (has(oldSelf.spec.partitions) && self.spec.partitions >= oldSelf.spec.partitions)"
    )
    .message("partitions cannot be fewer than the topic already has")
    .field_path(".spec.partitions"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].status"
    ),
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterRef.name"),
    printcolumn(name = "Partitions", type_ = "integer", json_path = ".status.partitions"),
    printcolumn(name = "Replicas", type_ = "integer", json_path = ".status.replicationFactor"),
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
pub struct StreamTopicSpec {
    /// The StreamCluster that holds the topic. Immutable.
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "self == oldSelf", "message": "clusterRef is immutable"}
    ]))]
    pub cluster_ref: ClusterRef,
    /// The name that clients use; by default, the resource's name. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 249), regex(pattern = "^[A-Za-z0-9._-]+$"))]
    pub topic_name: Option<String>,
    /// The number of partitions; by default, the cluster's `num.partitions`. It can only rise.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub partitions: Option<i32>,
    /// The number of copies of each partition, at most the number of brokers; by default, the
    /// cluster's `default.replication.factor` when the topic is made. A change copies or drops replicas.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 32767))]
    pub replication_factor: Option<i32>,
    /// Topic settings under Kafka's names, as strings, numbers or booleans.
    #[serde(default, skip_serializing_if = "RawConfig::is_empty")]
    pub config: RawConfig,
    /// Whether deleting this resource keeps the topic (`Retain`) or deletes it with all its
    /// records after a grace period (`Delete`). A topic that another StreamTopic names is kept.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

/// A StreamTopic in the coordinator's terms. An absent count means the cluster's default.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredTopic {
    pub name: String,
    pub partitions: Option<i32>,
    pub replication_factor: Option<i32>,
    pub config: Config,
}

impl StreamTopic {
    pub(crate) const NAME_RULE: &str =
        "a topic's name has at most 249 characters: shorten metadata.name, or set spec.topicName";

    /// The name that clients use.
    pub fn topic_name(&self) -> String {
        self.spec.topic_name.clone().unwrap_or_else(|| self.name_any())
    }

    /// What this resource asks of its cluster. The settings' keys and values are not checked yet.
    pub fn declared(&self) -> Result<DeclaredTopic, NotAScalar> {
        Ok(DeclaredTopic {
            name: self.topic_name(),
            partitions: self.spec.partitions,
            replication_factor: self.spec.replication_factor,
            config: self.spec.config.to_config()?,
        })
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
pub struct ClusterRef {
    /// The StreamCluster's name.
    #[schemars(length(max = 40), regex(pattern = "^[a-z]([-a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
    /// The StreamCluster's namespace. By default, this resource's own; another cluster must list
    /// this one in `allowedNamespaces`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), regex(pattern = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub namespace: Option<String>,
}

impl ClusterRef {
    /// Whether it names another namespace than the resource's. A manifest may leave its own unsaid.
    pub(crate) fn leaves_namespace_of(&self, resource: &impl ResourceExt) -> bool {
        self.namespace.as_ref().zip(resource.namespace()).is_some_and(|(named, own)| *named != own)
    }
}

/// What becomes of the data when its resource is deleted.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeletionPolicy {
    #[default]
    Retain,
    Delete,
}

/// What the operator last saw.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct StreamTopicStatus {
    #[serde(flatten)]
    pub progress: CommonStatus,
    /// The topic's id, as Kafka's tools print it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic_id: Option<String>,
    /// The id that the topic had before. It stays while the cluster is gone, and after the topic has
    /// come back without its records, until that loss is confirmed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous_topic_id: Option<String>,
    /// The number of partitions that the topic has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partitions: Option<i32>,
    /// The number of copies that every partition has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replication_factor: Option<i32>,
}
