//! Checks a document against the schema of its kind, so that each rule is declared once.

use std::cell::RefCell;
use std::collections::BTreeMap;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use regex::Regex;
use serde_json::{Map, Value};

use super::locate::step;
use super::metadata;
use super::rules::Kind;

/// Does what the API server does with a definition's schema. The error starts with the field.
pub(super) fn admit<K: Kind>(mut document: Value) -> Result<K, String> {
    if document["apiVersion"] != *K::api_version(&()) {
        let found = &document["apiVersion"];
        return Err(format!("apiVersion must be {:?}, not {found}", K::api_version(&())));
    }
    if let Some(fields) = document.as_object_mut() {
        fields.remove("status");
    }
    metadata::check(&document["metadata"])?;

    let version = K::crd().spec.versions.into_iter().next();
    let schema = version.and_then(|version| version.schema?.open_api_v3_schema);
    let mut schema = schema.expect("every kind has a schema");
    for checked in ["apiVersion", "kind", "metadata"] {
        let properties = schema.properties.get_or_insert_default();
        properties.insert(checked.to_owned(), JSONSchemaProps::default());
    }
    check_value(&mut document, &schema, "")?;
    K::deserialize(document).map_err(|error| error.to_string())
}

fn check_value(value: &mut Value, schema: &JSONSchemaProps, path: &str) -> Result<(), String> {
    // Helm renders 1000000 as `1e+06`, and kubectl sends that on as an integer.
    if let Some(float) = value.as_f64().filter(|it| it.fract() == 0.0 && it.abs() < 9e15) {
        *value = (float as i64).into();
    }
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
        return Err(wrong_type(path, expected, value));
    }
    if let Some(count) = value.as_array().map(|items| items.len() as i64) {
        let (least, most) = (schema.min_items.unwrap_or(0), schema.max_items.unwrap_or(count));
        if !(least..=most).contains(&count) {
            return Err(format!("{path} must have {least} to {most} items, not {count}"));
        }
    }
    if let (Some(items), Some([key])) =
        (value.as_array(), schema.x_kubernetes_list_map_keys.as_deref())
    {
        let is_repeat = |&index: &usize| {
            let name = &items[index][key];
            !name.is_null() && items[..index].iter().any(|earlier| earlier[key] == *name)
        };
        if let Some(index) = (0..items.len()).find(is_repeat) {
            return Err(format!("{path}[{index}].{key} is the same as an earlier item's"));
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
    let path_of = |name: &str| format!("{path}{}", step(name)).trim_start_matches('.').to_owned();
    fields.retain(|_, value| !value.is_null());
    for (name, value) in fields.iter_mut() {
        let declared = schema.properties.as_ref().and_then(|properties| properties.get(name));
        match (declared, &schema.additional_properties) {
            (Some(schema), _) => check_value(value, schema, &path_of(name))?,
            (None, Some(JSONSchemaPropsOrBool::Schema(schema))) => {
                check_value(value, schema, &path_of(name))?;
            }
            _ if schema.x_kubernetes_preserve_unknown_fields == Some(true) => {}
            _ => {
                let known = schema.properties.iter().flat_map(|properties| properties.keys());
                let advice = advice(name, known.map(String::as_str));
                return Err(format!("{} is unknown{advice}", path_of(name)));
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
    if let Some(length) = schema.min_length.filter(|least| (text.chars().count() as i64) < *least) {
        return Some(format!("have at least {length} characters"));
    }
    let pattern = schema.pattern.as_ref().filter(|pattern| !matches(pattern, text))?;
    Some(format!("match {pattern}"))
}

pub(super) fn wrong_type(path: &str, expected: &str, value: &Value) -> String {
    let is_quoted_scalar = |text: &str| text.parse::<i64>().is_ok() || text.parse::<bool>().is_ok();
    let hint = match value {
        Value::Number(_) | Value::Bool(_) if expected == "a string" => ": put it in quotes",
        Value::String(text) if is_quoted_scalar(text) => {
            ": Kubernetes takes it only without quotes"
        }
        _ => "",
    };
    // A map or a list in the wrong place may be long.
    match value {
        Value::Object(_) => format!("{path} must be {expected}, not a map"),
        Value::Array(_) => format!("{path} must be {expected}, not a list"),
        _ => format!("{path} must be {expected}, not {value}{hint}"),
    }
}

/// The nearest name if the typed one is close to it, or else all of them.
pub(super) fn advice<'a>(typed: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    let (typed, names) = (typed.to_lowercase(), Vec::from_iter(names));
    let distances = names.iter().map(|it| (strsim::osa_distance(&typed, &it.to_lowercase()), it));
    match distances.min() {
        Some((distance, nearest)) if distance * 3 <= nearest.len().max(3) => {
            format!(": did you mean {nearest}?")
        }
        _ => format!(": the choices are {}", names.join(", ")),
    }
}

/// Each pattern is compiled once, since a folder may hold thousands of resources.
pub(super) fn matches(pattern: &str, text: &str) -> bool {
    thread_local!(static COMPILED: RefCell<BTreeMap<String, Regex>> = RefCell::default());
    COMPILED.with_borrow_mut(|compiled| {
        let compile = || Regex::new(pattern).expect("our own patterns are valid");
        compiled.entry(pattern.to_owned()).or_insert_with(compile).is_match(text)
    })
}
