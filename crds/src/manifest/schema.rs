//! Checks a document against the schema of its kind, so that each rule is declared once.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::CustomResourceExt;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::Embedded;

/// Also drops the nulls, which stand for absent fields.
pub(super) fn check<K: CustomResourceExt>(document: &mut Value) -> Result<(), String> {
    let metadata = &document["metadata"];
    if metadata["name"].is_null() {
        return Err("metadata.name is missing".to_owned());
    }
    Embedded::<ObjectMeta>::deserialize(metadata)
        .map_err(Into::into)
        .and_then(|metadata| metadata.parse())
        .map_err(|error| format!("metadata: {error}"))?;

    let version = K::crd().spec.versions.into_iter().next();
    let schema = version.and_then(|version| version.schema?.open_api_v3_schema);
    let mut schema = schema.expect("every kind has a schema");
    for checked in ["apiVersion", "kind", "metadata"] {
        let properties = schema.properties.get_or_insert_default();
        properties.insert(checked.to_owned(), JSONSchemaProps::default());
    }
    check_value(document, &schema, "")
}

fn check_value(value: &mut Value, schema: &JSONSchemaProps, path: &str) -> Result<(), String> {
    let (fits, expected) = match schema.type_.as_deref() {
        Some("object") => (value.is_object(), "a map"),
        Some("array") => (value.is_array(), "a list"),
        Some("string") => (value.is_string(), "a string"),
        Some("integer") => (value.is_i64(), "an integer"),
        Some("boolean") => (value.is_boolean(), "true or false"),
        _ if schema.x_kubernetes_int_or_string == Some(true) => {
            (value.is_i64() || value.is_string(), "an integer or a string")
        }
        _ => return Ok(()),
    };
    if !fits {
        return Err(format!("{path} must be {expected}, not {value}"));
    }
    if let Some(count) = value.as_array().map(|items| items.len() as i64) {
        let (least, most) = (schema.min_items.unwrap_or(0), schema.max_items.unwrap_or(count));
        if !(least..=most).contains(&count) {
            return Err(format!("{path} must have {least} to {most} items, not {count}"));
        }
    }
    match (value, &schema.items) {
        (Value::Object(fields), _) => check_fields(fields, schema, path),
        (Value::Array(items), Some(JSONSchemaPropsOrArray::Schema(schema))) => items
            .iter_mut()
            .enumerate()
            .try_for_each(|(index, item)| check_value(item, schema, &format!("{path}[{index}]"))),
        (value, _) => match broken_limit(value, schema) {
            Some(limit) => Err(format!("{path} must {limit}, not {value}")),
            None => Ok(()),
        },
    }
}

fn check_fields(
    fields: &mut Map<String, Value>,
    schema: &JSONSchemaProps,
    path: &str,
) -> Result<(), String> {
    let path_of = |name: &str| format!("{path}.{name}").trim_start_matches('.').to_owned();
    fields.retain(|_, value| !value.is_null());
    for (name, value) in fields.iter_mut() {
        let declared = schema.properties.as_ref().and_then(|properties| properties.get(name));
        match (declared, &schema.additional_properties) {
            (Some(schema), _) => check_value(value, schema, &path_of(name))?,
            (None, Some(JSONSchemaPropsOrBool::Schema(schema))) => {
                check_value(value, schema, &format!("{path}[{name:?}]"))?;
            }
            _ if schema.x_kubernetes_preserve_unknown_fields == Some(true) => {}
            _ => {
                let known = schema.properties.iter().flat_map(|properties| properties.keys());
                let known = known.map(String::as_str).collect::<Vec<_>>().join(", ");
                return Err(format!("unknown field {:?}; the fields are {known}", path_of(name)));
            }
        }
    }
    match schema.required.iter().flatten().find(|name| !fields.contains_key(*name)) {
        Some(name) => Err(format!("{} is missing", path_of(name))),
        None => Ok(()),
    }
}

fn broken_limit(value: &Value, schema: &JSONSchemaProps) -> Option<String> {
    if let Some(allowed) = &schema.enum_
        && !allowed.iter().any(|one| one.0 == *value)
    {
        let allowed: Vec<_> = allowed.iter().map(|one| one.0.to_string()).collect();
        return Some(format!("be {}", allowed.join(" or ")));
    }
    if let Some(number) = value.as_f64() {
        let low = schema.minimum.filter(|minimum| number < *minimum);
        let high = schema.maximum.filter(|maximum| number > *maximum);
        return (low.map(|minimum| format!("be at least {minimum}")))
            .or(high.map(|maximum| format!("be at most {maximum}")));
    }
    let text = value.as_str()?;
    if let Some(length) = schema.max_length.filter(|most| text.chars().count() as i64 > *most) {
        return Some(format!("have at most {length} characters"));
    }
    let pattern = schema.pattern.as_ref().filter(|pattern| !super::matches(pattern, text))?;
    Some(format!("match {pattern}"))
}
