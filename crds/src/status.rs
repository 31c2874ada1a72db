//! The part of status that every kind shares, after the kstatus convention.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The spec is in effect and the resource is serving.
pub const READY: &str = "Ready";
/// The operator is working towards the spec, or waiting for something that comes by itself.
pub const RECONCILING: &str = "Reconciling";
/// Nothing will improve until the owner acts.
pub const STALLED: &str = "Stalled";

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(rename_all = "camelCase", default)]
pub struct CommonStatus {
    /// The `metadata.generation` that this status describes; -1 until the operator has seen any.
    pub observed_generation: i64,
    /// `Ready`, `Reconciling` and `Stalled`. Their messages say what is awaited and what to do.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// What deserves attention although it stops nothing, such as a setting that has no effect.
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
