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

/// What to copy, and from where.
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
    validation = Rule::new("size(self.metadata.name) <= 63").message(StreamMirror::NAME_RULE),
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
    /// The StreamCluster that gets the copies, which must be in this namespace. Immutable.
    #[schemars(extend("x-kubernetes-validations" = [
        {"rule": "self == oldSelf", "message": "clusterRef is immutable"}
    ]))]
    pub cluster_ref: ClusterRef,
    /// The cluster to copy from.
    pub source: MirrorSource,
    /// Which topics to copy. Internal ones never are.
    #[serde(default)]
    pub topics: Selection,
    /// Which groups' offsets to copy.
    #[serde(default)]
    pub groups: Selection,
    /// `Mirroring` copies, and `Paused` does not; under both, the copies refuse producers.
    /// `Promoted` finishes copying and opens them to producers. It cannot be undone.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-validations" = [{
        "rule": "oldSelf != 'Promoted' || self == 'Promoted'",
        "message": "a promotion cannot be undone"
    }]))]
    pub state: MirrorState,
    /// The bytes a second that each broker may fetch from the source, such as `20Mi`. By default
    /// there is no limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttle: Option<Size>,
    /// The number of replicas that new copies get; by default, the cluster's
    /// `default.replication.factor`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 32767))]
    pub replication_factor: Option<i32>,
    /// How long a promotion may take before the mirror is `Stalled`. The promotion goes on waiting,
    /// and gives nothing up. With 0 it takes effect at once: what is not copied yet is left behind
    /// for good, and open transactions are aborted.
    #[serde(default = "default_timeout")]
    #[schemars(range(min = 0, max = 86400))]
    pub promotion_timeout_seconds: i32,
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase")]
pub struct MirrorSource {
    /// Some of its brokers, as `host:port` with commas between them. Every broker here must reach
    /// every broker there.
    #[schemars(length(min = 1, max = 4096))]
    pub bootstrap_servers: String,
    /// A Secret in this namespace with any of `username` and `password`, `ca.crt`, `tls.crt` and
    /// `tls.key`, `sasl.mechanism` and `security.protocol`. A StreamUser's Secret serves as it is.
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

/// What the operator last saw.
#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("default" = {"observedGeneration": -1}))]
pub struct StreamMirrorStatus {
    #[serde(flatten)]
    pub progress: CommonStatus,
    /// `Mirroring`, `Paused`, `Promoting` or `Promoted`, as it is in effect.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<String>,
    /// How many topics are copies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topics: Option<i64>,
    /// How many partitions they have.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partitions: Option<i64>,
    /// How many of the source's groups have offsets in them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub groups: Option<i64>,
    /// How many offsets the source has that the copies lack. Absent while that is not known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lag_records: Option<i64>,
    /// Why some topics or groups are not being copied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<String>,
}

impl Default for Selection {
    fn default() -> Self {
        Self { include: vec![".*".to_owned()], exclude: Vec::new() }
    }
}

fn default_timeout() -> i32 {
    60
}

impl StreamMirror {
    pub(crate) const NAME_RULE: &str = "a mirror's name has at most 63 characters";

    /// In the coordinator's terms. The error starts with the field.
    pub fn declared(&self) -> Result<Mirror, String> {
        let spec = &self.spec;
        if spec.cluster_ref.leaves_namespace_of(self) {
            return Err("spec.clusterRef.namespace must be the mirror's own".to_owned());
        }
        let bootstrap = parse_servers(&spec.source.bootstrap_servers)
            .map_err(|cause| format!("spec.source.bootstrapServers {cause}"))?;
        let rate =
            |size: &Size| size.bytes().and_then(|it| u64::try_from(it).ok()).filter(|&it| it > 0);
        let throttle_bytes = spec.throttle.as_ref().map_or(Some(0), rate).ok_or(
            "spec.throttle must be at least 1 byte a second; to stop, set the state to Paused",
        )?;
        let phase = match spec.state {
            MirrorState::Mirroring => Phase::Mirroring,
            MirrorState::Paused => Phase::Paused,
            MirrorState::Promoted => Phase::Promoting,
        };
        Ok(Mirror {
            name: self.name_any(),
            bootstrap_servers: bootstrap,
            has_credentials: spec.source.secret_ref.is_some(),
            topics: Some(spec.topics.declared("spec.topics")?),
            groups: Some(spec.groups.declared("spec.groups")?),
            phase: phase.into(),
            throttle_bytes_per_second: throttle_bytes,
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
