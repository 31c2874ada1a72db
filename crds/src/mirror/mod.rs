//! StreamMirror: topics copied from another cluster, at the same offsets.

mod credentials;

use kube::{CustomResource, ResourceExt};
use millrace_bootstrap_servers::parse_servers;
use millrace_metadata::mirror::{Mirror, NameFilter, Patterns, Phase};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::status::CommonStatus;
use crate::{ClusterRef, SecretRef, Size};
pub use credentials::source_properties;

/// The desired state of the mirror.
#[derive(CustomResource, JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[kube(
    group = "millrace.dev",
    version = "v1",
    kind = "StreamMirror",
    namespaced,
    category = "millrace",
    status = "StreamMirrorStatus",
    derive = "PartialEq",
    doc = "Copies topics and group offsets from another Kafka-compatible cluster, keeping every offset.",
    validation = Rule::new("size(self.metadata.name) <= 63")
        .message("metadata.name must have at most 63 characters"),
    printcolumn(
        name = "Ready",
        type_ = "string",
        json_path = ".status.conditions[?(@.type==\"Ready\")].status"
    ),
    printcolumn(name = "Cluster", type_ = "string", json_path = ".spec.clusterRef.name"),
    printcolumn(name = "State", type_ = "string", json_path = ".status.state"),
    printcolumn(name = "Topics", type_ = "integer", json_path = ".status.topics"),
    printcolumn(name = "Lag", type_ = "integer", json_path = ".status.lagRecords"),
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
pub struct StreamMirrorSpec {
    /// The target StreamCluster, which must be in this namespace. Immutable.
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "self == oldSelf", "message": "clusterRef is immutable"}
    ]))]
    pub cluster_ref: ClusterRef,
    /// The source cluster.
    pub source: MirrorSource,
    /// The topics to copy. Internal topics are never copied.
    #[serde(default)]
    pub topics: Selection,
    /// The consumer groups whose offsets to copy.
    #[serde(default)]
    pub groups: Selection,
    /// `Mirroring` copies records, and `Paused` does not. In both states, the mirrored topics
    /// reject producers. `Promoted` finishes copying and opens the topics to producers. A promotion
    /// cannot be undone.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "oldSelf != 'Promoted' || self == 'Promoted'",
        "message": "a promotion cannot be undone"
    }]))]
    pub state: MirrorState,
    /// The bytes per second that each broker may fetch from the source, such as `20Mi`. By default
    /// there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttle: Option<Size>,
    /// The replication factor of newly mirrored topics. Defaults to the cluster's
    /// `default.replication.factor`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 32767))]
    pub replication_factor: Option<i32>,
    /// How long a promotion may take before the mirror is `Stalled`. The promotion then keeps
    /// waiting, and gives up no records. With 0, a promotion takes effect at once: records that are
    /// not copied yet are never copied, and open transactions are aborted.
    #[serde(default = "default_promotion_timeout_seconds")]
    #[schemars(range(min = 0, max = 86400))]
    pub promotion_timeout_seconds: i32,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct MirrorSource {
    /// The source's bootstrap servers, as `host:port` separated by commas. Every broker of the
    /// target must be able to reach every broker of the source.
    #[schemars(length(min = 1, max = 4096))]
    pub bootstrap_servers: String,
    /// A Secret in this namespace with any of `username` and `password`, `ca.crt`, `tls.crt` and
    /// `tls.key`, `sasl.mechanism` and `security.protocol`. A StreamUser's Secret works unchanged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_ref: Option<SecretRef>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(default)]
pub struct Selection {
    /// Regular expressions, one of which must match the whole name. By default all names match.
    #[schemars(length(max = 100), inner(length(max = 1024)))]
    pub include: Vec<String>,
    /// Regular expressions, none of which may match the whole name.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 100), inner(length(max = 1024)))]
    pub exclude: Vec<String>,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MirrorState {
    #[default]
    Mirroring,
    Paused,
    Promoted,
}

/// The state of the mirror, as the operator last observed it.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct StreamMirrorStatus {
    #[serde(flatten)]
    pub progress: CommonStatus,
    /// The state that is in effect: `Mirroring`, `Paused`, `Promoting` or `Promoted`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// The number of mirrored topics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topics: Option<i64>,
    /// The number of partitions in the mirrored topics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partitions: Option<i64>,
    /// The number of the source's consumer groups that have offsets in the mirrored topics.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub groups: Option<i64>,
    /// The number of offsets by which the mirrored topics lag behind the source. Absent while the
    /// lag is unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lag_records: Option<i64>,
    /// The reasons why some topics or groups are not being copied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<String>,
}

impl Default for Selection {
    fn default() -> Self {
        Self { include: vec![".*".to_owned()], exclude: Vec::new() }
    }
}

fn default_promotion_timeout_seconds() -> i32 {
    60
}

impl StreamMirror {
    /// Converts the resource to the coordinator's type. An error starts with the path of the field.
    pub fn declared(&self) -> Result<Mirror, String> {
        let spec = &self.spec;
        if spec.cluster_ref.leaves_namespace_of(self) {
            return Err("spec.clusterRef.namespace must be the mirror's own namespace".to_owned());
        }
        let bootstrap_servers = parse_servers(&spec.source.bootstrap_servers)
            .map_err(|cause| format!("spec.source.bootstrapServers {cause}"))?;
        let throttle_bytes_per_second = match spec.throttle.as_ref().map(Size::bytes) {
            // To the coordinator, 0 means no limit.
            None => 0,
            Some(Some(bytes)) if (1..1 << 64).contains(&bytes) => bytes as u64,
            Some(_) => {
                return Err("spec.throttle must be at least 1 byte per second; to stop copying, \
                            set the state to Paused"
                    .to_owned());
            }
        };
        let phase = match spec.state {
            MirrorState::Mirroring => Phase::Mirroring,
            MirrorState::Paused => Phase::Paused,
            MirrorState::Promoted => Phase::Promoting,
        };
        Ok(Mirror {
            name: self.name_any(),
            bootstrap_servers,
            has_credentials: spec.source.secret_ref.is_some(),
            topics: Some(spec.topics.declared("spec.topics")?),
            groups: Some(spec.groups.declared("spec.groups")?),
            phase: phase.into(),
            throttle_bytes_per_second,
            replication_factor: spec.replication_factor,
            promotion_timeout_seconds: spec.promotion_timeout_seconds.unsigned_abs(),
            ..Mirror::default()
        })
    }
}

impl Selection {
    fn declared(&self, field: &str) -> Result<Patterns, String> {
        let patterns = Patterns { include: self.include.clone(), exclude: self.exclude.clone() };
        NameFilter::new(Some(&patterns))
            .map(|_| patterns)
            .map_err(|cause| format!("{field}.{cause}"))
    }
}
