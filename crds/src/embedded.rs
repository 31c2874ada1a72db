//! Kubernetes' own large types inside a spec.

use std::borrow::Cow;
use std::marker::PhantomData;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A `T` as it was typed. The schemas of a pod template and an affinity would take the definition
/// past what `kubectl apply` can store, so they are checked by [`Embedded::parse`].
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
        let typed = Value::Object(self.fields.clone());
        let parsed = T::deserialize(&typed)?;
        // Kubernetes' types skip what they do not know, so a typo shows as a field that got lost.
        match first_lost_field(&typed, &serde_json::to_value(&parsed)?) {
            Some(path) => Err(EmbeddedError::UnknownField(path.trim_start_matches('.').to_owned())),
            None => Ok(parsed),
        }
    }
}

fn first_lost_field(typed: &Value, kept: &Value) -> Option<String> {
    match typed {
        Value::Object(fields) => fields.iter().find_map(|(name, value)| match kept.get(name) {
            Some(kept) => first_lost_field(value, kept).map(|rest| format!(".{name}{rest}")),
            None => (!value.is_null()).then(|| format!(".{name}")),
        }),
        Value::Array(items) => items.iter().enumerate().find_map(|(index, item)| {
            first_lost_field(item, &kept[index]).map(|rest| format!("[{index}]{rest}"))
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
