//! The API server's rules for the metadata of every object.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use super::schema::{suggestion, wrong_type};
use super::yaml::path_segment;
use crate::syntax::{check_label_key, check_label_value, is_dns_label};

#[rustfmt::skip]
const FIELDS: [&str; 15] = [
    "name", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "generateName",
    "uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp",
    "deletionGracePeriodSeconds", "managedFields", "selfLink",
];

/// Validates `metadata`. An error starts with the path of the field.
pub(super) fn check(metadata: &Value) -> Result<(), String> {
    if metadata["name"].is_null() {
        return Err("metadata.name is missing".to_owned());
    }
    if let Some((name, _)) = entries(metadata).find(|(name, _)| !FIELDS.contains(&name.as_str())) {
        return Err(format!(
            "metadata{} is unknown{}",
            path_segment(name),
            suggestion(name, FIELDS)
        ));
    }
    string("metadata.name", &metadata["name"])?;
    let namespace = string("metadata.namespace", &metadata["namespace"])?;
    if !namespace.is_empty() && !is_dns_label(namespace) {
        return Err("metadata.namespace must be at most 63 lowercase letters, digits or '-'".into());
    }
    for (key, value) in entries(&metadata["labels"]) {
        let path = format!("metadata.labels{}", path_segment(key));
        let value = string(&path, value)?;
        check_label_key(key).map_err(|cause| format!("{path}: {cause}"))?;
        check_label_value(value).map_err(|cause| format!("{path}: {cause}"))?;
    }
    for (key, value) in entries(&metadata["annotations"]) {
        let path = format!("metadata.annotations{}", path_segment(key));
        string(&path, value)?;
        // Unlike a label's key, an annotation's key may have capitals in its prefix.
        check_label_key(&key.to_lowercase()).map_err(|cause| format!("{path}: {cause}"))?;
    }
    ObjectMeta::deserialize(metadata).map(drop).map_err(|error| format!("metadata: {error}"))
}

fn entries(map: &Value) -> impl Iterator<Item = (&String, &Value)> {
    map.as_object().into_iter().flatten()
}

/// Reads a string field. A null counts as the empty string.
fn string<'a>(path: &str, value: &'a Value) -> Result<&'a str, String> {
    match value {
        Value::String(text) => Ok(text),
        Value::Null => Ok(""),
        _ => Err(wrong_type(path, "a string", value)),
    }
}
