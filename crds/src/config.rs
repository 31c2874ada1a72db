//! The `config` field, which holds settings whose values need no quotes.

use std::borrow::Cow;
use std::collections::BTreeMap;

use millrace_metadata::Config;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Number, Value};

/// Settings as the user wrote them. A structural schema cannot express "string, number or boolean",
/// so the schema admits any value, and [`RawConfig::to_config`] rejects lists and maps.
#[derive(Serialize, Deserialize, Clone, Debug, Default, PartialEq, Eq)]
#[serde(transparent)]
pub struct RawConfig(pub BTreeMap<String, Value>);

/// A setting whose value is a list or a map.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error(
    "the value of {key:?} must be a string, a number or a boolean; write a list as one string, \
     with commas"
)]
pub struct NotAScalar {
    pub key: String,
}

impl RawConfig {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Converts each value to a string. A null means that the setting is absent, as it does to the
    /// API server.
    pub fn to_config(&self) -> Result<Config, NotAScalar> {
        let mut config = Config::new();
        for (key, value) in &self.0 {
            let text = match value {
                Value::Null => continue,
                Value::String(text) => text.clone(),
                Value::Bool(flag) => flag.to_string(),
                Value::Number(number) => decimal(number),
                Value::Array(_) | Value::Object(_) => return Err(NotAScalar { key: key.clone() }),
            };
            config.insert(key.clone(), text);
        }
        Ok(config)
    }
}

/// Helm renders 604800000 as `6.048e+08`, which must still count as an integer.
fn decimal(number: &Number) -> String {
    match number.as_f64() {
        Some(float) if number.is_f64() => float.to_string(),
        _ => number.to_string(),
    }
}

impl JsonSchema for RawConfig {
    fn schema_name() -> Cow<'static, str> {
        "RawConfig".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({
            "type": "object",
            "additionalProperties": { "x-kubernetes-preserve-unknown-fields": true },
        })
    }
}
