//! StreamTopic: one topic of a cluster.

use kube::{CustomResource, ResourceExt};
use millrace_metadata::Config;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::status::CommonStatus;
use crate::{NotAScalar, RawConfig};

/// The desired state of the topic.
#[derive(CustomResource, JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[kube(
    group = "millrace.dev",
    version = "v1",
    kind = "StreamTopic",
    namespaced,
    category = "millrace",
    status = "StreamTopicStatus",
    derive = "PartialEq",
    doc = "A topic of a StreamCluster. The operator creates the topic, or adopts an existing one.",
    validation = Rule::new("has(self.spec.topicName) || size(self.metadata.name) <= 249")
        .message("metadata.name must have at most 249 characters, unless spec.topicName is set"),
    validation = Rule::new(
        "(has(self.spec.topicName) ? self.spec.topicName : self.metadata.name) == \
         (has(oldSelf.spec.topicName) ? oldSelf.spec.topicName : oldSelf.metadata.name)"
    )
    .message("topicName is immutable")
    .field_path(".spec.topicName"),
    // The minimum is the topic's actual partition count, so that an increase which the cluster
    // rejected can be reverted.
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
    /// The topic's name in Kafka. Defaults to the resource's name. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 249), regex(pattern = "^[A-Za-z0-9._-]+$"))]
    pub topic_name: Option<String>,
    /// The number of partitions, which can only increase. Defaults to the cluster's
    /// `num.partitions`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 2147483647))]
    pub partitions: Option<i32>,
    /// The number of replicas of each partition, which cannot exceed the number of brokers.
    /// Defaults to the cluster's `default.replication.factor` at the time when the topic is
    /// created. A change adds or removes replicas.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 32767))]
    pub replication_factor: Option<i32>,
    /// Topic settings under Kafka's names, as strings, numbers or booleans.
    #[serde(default, skip_serializing_if = "RawConfig::is_empty")]
    pub config: RawConfig,
    /// Whether deleting this resource keeps the topic (`Retain`), or deletes the topic and all its
    /// records after a grace period (`Delete`). A topic that another StreamTopic names is kept.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
}

/// What a StreamTopic requests from the coordinator. An absent count means the cluster's default.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeclaredTopic {
    pub name: String,
    pub partitions: Option<i32>,
    pub replication_factor: Option<i32>,
    pub config: Config,
}

impl StreamTopic {
    /// The topic's name in Kafka.
    pub fn topic_name(&self) -> String {
        self.spec.topic_name.clone().unwrap_or_else(|| self.name_any())
    }

    /// Converts the resource to a request for the coordinator. The keys and values of the settings
    /// are not validated here.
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
    /// The StreamCluster's namespace. Defaults to this resource's namespace. A cluster in another
    /// namespace must list this resource's namespace in `allowedNamespaces`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 63), regex(pattern = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub namespace: Option<String>,
}

impl ClusterRef {
    /// Whether the reference points outside the resource's namespace. The result is false if a
    /// manifest omits its own namespace.
    pub(crate) fn leaves_namespace_of(&self, resource: &impl ResourceExt) -> bool {
        match (&self.namespace, resource.namespace()) {
            (Some(referenced), Some(own)) => *referenced != own,
            _ => false,
        }
    }
}

/// What happens to the data when its resource is deleted.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeletionPolicy {
    #[default]
    Retain,
    Delete,
}

/// The state of the topic, as the operator last observed it.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct StreamTopicStatus {
    #[serde(flatten)]
    pub progress: CommonStatus,
    /// The topic's id, as Kafka's tools print it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic_id: Option<String>,
    /// The topic's previous id. Present while the cluster is gone, and after the topic has been
    /// recreated without its records, until that loss is confirmed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub previous_topic_id: Option<String>,
    /// The number of partitions that the topic has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partitions: Option<i32>,
    /// The number of replicas that every partition has.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replication_factor: Option<i32>,
}
