//! Large Kubernetes types that are embedded in a spec.

use std::borrow::Cow;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A `T` as the user wrote it. The schemas of a pod template and an affinity would make the
/// CustomResourceDefinition too large for `kubectl apply`, so [`Embedded::parse`] validates these
/// fields instead.
#[derive(Serialize, Deserialize, Clone, Debug, PartialEq)]
#[serde(transparent, bound = "")]
pub struct Embedded<T> {
    fields: Map<String, Value>,
    #[serde(skip)]
    kind: PhantomData<T>,
}

#[derive(Debug, thiserror::Error)]
pub enum EmbeddedError {
    #[error("{0}")]
    Malformed(#[from] serde_json::Error),
    #[error("unknown field {0:?}")]
    UnknownField(String),
}

impl<T: Serialize + DeserializeOwned> Embedded<T> {
    pub fn parse(&self) -> Result<T, EmbeddedError> {
        let written = Value::Object(self.fields.clone());
        let parsed = T::deserialize(&written)?;
        // Kubernetes' types ignore unknown fields, so a typo shows as a field that a round trip
        // drops.
        match first_dropped_field(&written, &serde_json::to_value(&parsed)?) {
            Some(path) => Err(EmbeddedError::UnknownField(path.trim_start_matches('.').to_owned())),
            None => Ok(parsed),
        }
    }
}

fn first_dropped_field(written: &Value, kept: &Value) -> Option<String> {
    match written {
        Value::Object(fields) => fields.iter().find_map(|(name, value)| match kept.get(name) {
            Some(kept) => first_dropped_field(value, kept).map(|rest| format!(".{name}{rest}")),
            None => (!value.is_null()).then(|| format!(".{name}")),
        }),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            first_dropped_field(item, &kept[index]).map(|rest| format!("[{index}]{rest}"))
        }),
        _ => None,
    }
}

impl<T> JsonSchema for Embedded<T> {
    fn schema_name() -> Cow<'static, str> {
        "Embedded".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "object", "x-kubernetes-preserve-unknown-fields": true })
    }
}
