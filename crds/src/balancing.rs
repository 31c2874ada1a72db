//! `spec.balancing`, and `status.moves`.

use std::borrow::Cow;
use std::num::NonZeroU64;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::Size;

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq)]
#[serde(default)]
pub struct Balancing {
    /// With `Auto`, replicas and leaders move until the brokers are even. With `Off`, they move
    /// only to empty a broker that is scaled away, to change a replication factor, or on request.
    pub mode: BalancingMode,
    /// The bytes a second that each broker may send, and may receive, for replicas that move, such
    /// as `20Mi`. By default `100Mi`.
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
#[error("it must be from 1 byte a second to 8Ei; to stop balancing, set the mode to \"Off\"")]
pub struct BadThrottle;

impl Balancing {
    /// In the coordinator's terms.
    pub fn declared(&self) -> Result<millrace_metadata::Balancing, BadThrottle> {
        let bytes = |size: &Size| {
            let bytes = size.bytes().filter(|&it| it <= 1 << 63);
            bytes.and_then(|it| NonZeroU64::new(it as u64)).ok_or(BadThrottle)
        };
        let throttle_bytes = self.throttle.as_ref().map(bytes).transpose()?;
        Ok(millrace_metadata::Balancing {
            is_off: self.mode == BalancingMode::Off,
            throttle_bytes_per_second: throttle_bytes,
        })
    }
}

#[derive(JsonSchema, Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(rename_all = "camelCase", default)]
pub struct MovesStatus {
    /// The replicas whose move has begun.
    pub moving: i64,
    /// Those, and the ones that wait their turn.
    pub remaining: i64,
    /// What is left to copy.
    pub remaining_bytes: i64,
    /// Whether something holds a move up.
    pub waiting: bool,
    /// The same in words, with what is awaited.
    pub message: String,
}
