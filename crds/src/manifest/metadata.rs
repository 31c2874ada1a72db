//! The API server's rules for every object's metadata.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;

use super::locate::step;
use super::schema::{advice, matches, wrong_type};

#[rustfmt::skip]
const FIELDS: [&str; 15] = [
    "name", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "generateName",
    "uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp",
    "deletionGracePeriodSeconds", "managedFields", "selfLink",
];
const DNS_LABEL: &str = "[a-z0-9]([-a-z0-9]*[a-z0-9])?";
const WORD: &str = "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?";
const WORD_RULE: &str =
    "at most 63 letters, digits, '-', '_' or '.', with a letter or a digit at each end";

/// The error starts with the field.
pub(super) fn check(metadata: &Value) -> Result<(), String> {
    if metadata["name"].is_null() {
        return Err("metadata.name is missing".to_owned());
    }
    let fields = |of: &Value| of.as_object().cloned().unwrap_or_default();
    if let Some(name) = fields(metadata).keys().find(|it| !FIELDS.contains(&it.as_str())) {
        return Err(format!("metadata{} is unknown{}", step(name), advice(name, FIELDS)));
    }
    text("metadata.name", &metadata["name"])?;
    let namespace = text("metadata.namespace", &metadata["namespace"])?;
    if namespace.len() > 63 || !matches(&format!("^({DNS_LABEL})?$"), namespace) {
        return Err("metadata.namespace must be at most 63 lowercase letters, digits or '-'".into());
    }
    for map in ["labels", "annotations"] {
        for (key, value) in &fields(&metadata[map]) {
            let path = format!("metadata.{map}{}", step(key));
            let value = text(&path, value)?;
            let key = if map == "labels" { key.clone() } else { key.to_lowercase() };
            let (domain, name) = key.split_once('/').unwrap_or(("a", &key));
            if !is_subdomain(domain) || !matches(&format!("^{WORD}$"), name) {
                return Err(format!("{path}: after any DNS name and '/', a key is {WORD_RULE}"));
            } else if map == "labels" && !matches(&format!("^({WORD})?$"), value) {
                return Err(format!("{path} must be {WORD_RULE}"));
            }
        }
    }
    ObjectMeta::deserialize(metadata).map(drop).map_err(|error| format!("metadata: {error}"))
}

fn text<'a>(path: &str, value: &'a Value) -> Result<&'a str, String> {
    let text = value.as_str().or(value.is_null().then_some(""));
    text.ok_or_else(|| wrong_type(path, "a string", value))
}

pub(super) fn is_subdomain(name: &str) -> bool {
    name.len() <= 253 && matches(&format!(r"^{DNS_LABEL}(\.{DNS_LABEL})*$"), name)
}
