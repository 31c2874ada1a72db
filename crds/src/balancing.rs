//! `spec.balancing` and `status.moves`.

use std::borrow::Cow;
use std::num::NonZeroU64;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Size;

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(default)]
pub struct Balancing {
    /// With `Auto`, replicas and leaders are reassigned until the brokers are balanced. With `Off`,
    /// they are reassigned only to drain a broker that is being removed, to change a replication
    /// factor, or on request.
    pub mode: BalancingMode,
    /// The replication throttle for reassignments: the bytes per second that each broker may send,
    /// and may receive, such as `20Mi`. Defaults to `100Mi`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub throttle: Option<Size>,
}

#[derive(Serialize, Deserialize, Clone, Copy, Debug, Default, PartialEq, Eq)]
#[serde(try_from = "Value")]
pub enum BalancingMode {
    #[default]
    Auto,
    Off,
}

/// `kubectl` reads YAML 1.1, in which `Off` without quotes is `false`.
impl TryFrom<Value> for BalancingMode {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        match value.as_str() {
            Some("Auto") => Ok(Self::Auto),
            Some("Off") => Ok(Self::Off),
            _ if value == false => Ok(Self::Off),
            _ => Err(format!("balancing.mode must be \"Auto\" or \"Off\", not {value}")),
        }
    }
}

impl JsonSchema for BalancingMode {
    fn schema_name() -> Cow<'static, str> {
        "BalancingMode".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "x-kubernetes-preserve-unknown-fields": true, "enum": ["Auto", "Off", false] })
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the throttle must be from 1 byte per second to 8Ei; to stop balancing, set the mode to \"Off\""
)]
pub struct BadThrottle;

impl Balancing {
    /// Converts the field to the coordinator's type.
    pub fn declared(&self) -> Result<millrace_metadata::Balancing, BadThrottle> {
        let throttle_bytes_per_second = match self.throttle.as_ref().map(Size::bytes) {
            None => None,
            Some(Some(bytes)) if (1..=1 << 63).contains(&bytes) => NonZeroU64::new(bytes as u64),
            Some(_) => return Err(BadThrottle),
        };
        Ok(millrace_metadata::Balancing {
            is_off: self.mode == BalancingMode::Off,
            throttle_bytes_per_second,
        })
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase", default)]
pub struct MovesStatus {
    /// The number of replicas whose reassignment has begun.
    pub moving: i64,
    /// The number of replicas whose reassignment has begun or is queued.
    pub remaining: i64,
    /// The number of bytes that are left to copy.
    pub remaining_bytes: i64,
    /// Whether a reassignment is blocked.
    pub waiting: bool,
    /// A summary of the progress, including what a blocked reassignment is waiting for.
    pub message: String,
}
