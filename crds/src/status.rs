//! The status fields that all kinds share, which follow the kstatus convention.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The spec is in effect and the resource is serving.
pub const READY: &str = "Ready";
/// The operator is working towards the spec, or is waiting for something that needs no
/// intervention.
pub const RECONCILING: &str = "Reconciling";
/// The operator cannot make progress until an administrator acts.
pub const STALLED: &str = "Stalled";
/// The bucket has a recent backup. Only a StreamCluster with object storage has this condition.
pub const BACKED_UP: &str = "BackedUp";

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase", default)]
pub struct CommonStatus {
    /// The `metadata.generation` that this status describes, or -1 until the operator has observed
    /// the resource.
    pub observed_generation: i64,
    /// The conditions `Ready`, `Reconciling` and `Stalled`. Their messages say what the operator is
    /// waiting for and what to do. A StreamCluster with object storage also has `BackedUp`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// Problems that block nothing but deserve attention, such as a setting that has no effect.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

impl Default for CommonStatus {
    fn default() -> Self {
        Self { observed_generation: -1, conditions: Vec::new(), warnings: Vec::new() }
    }
}

impl CommonStatus {
    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.type_ == kind)
    }
}
