//! `spec.upgrade` and `status.versions`.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::duration::parse_duration;

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, PartialEq, Eq)]
#[serde(rename_all = "camelCase", default)]
pub struct Upgrade {
    /// How long every process must have run a new release before the upgrade is finalized, in `s`,
    /// `m`, `h` or `d`, or `Never`. Finalizing raises the format level, after which a rollback is
    /// impossible.
    #[schemars(regex(pattern = "^(Never|[0-9]{1,4}[smhd])$"))]
    pub finalize_after: String,
}

impl Default for Upgrade {
    fn default() -> Self {
        Self { finalize_after: "1h".to_owned() }
    }
}

impl Upgrade {
    /// Returns the delay, or `None` if an upgrade is never finalized automatically.
    pub fn finalize_after(&self) -> Option<Duration> {
        parse_duration(&self.finalize_after)
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase")]
pub struct VersionsStatus {
    /// The releases that the coordinators run.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub coordinators: Vec<String>,
    /// The releases that the brokers run. A coordinator of release 0.1 does not report them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub brokers: Vec<String>,
    /// The format level that the cluster writes, like Kafka's `metadata.version`. An image must
    /// support this level.
    pub format_level: i64,
    /// Whether an upgrade is not finalized yet, so that `image` can be rolled back to the previous
    /// release.
    pub rollback_possible: bool,
    /// What the finalization of an upgrade is waiting for. Absent if no upgrade is pending.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finalization: Option<String>,
    /// When the upgrade will be finalized. Absent unless the delay is running.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finalize_at: Option<String>,
    /// The keys of `spec.config` that take effect only at a higher format level.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub waiting_settings: Vec<String>,
}
