//! Validates a document against the OpenAPI schema and the CEL rules in its kind's
//! CustomResourceDefinition, so that each rule is declared only there.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    JSONSchemaProps, JSONSchemaPropsOrArray, JSONSchemaPropsOrBool,
};
use kube_cel::{CompiledSchema, Validator};
use serde_json::{Map, Value};

use super::metadata;
use super::rules::Kind;
use super::yaml::path_segment;
use crate::syntax::matches;

/// The schema of one kind, with its CEL rules compiled.
pub(super) struct Schema {
    api_version: String,
    open_api: JSONSchemaProps,
    cel_rules: CompiledSchema,
    cel_validator: Validator,
}

impl Schema {
    pub(super) fn of<K: Kind>() -> Schema {
        let version = K::crd().spec.versions.into_iter().next();
        let open_api = version.and_then(|version| version.schema?.open_api_v3_schema);
        let mut open_api = open_api.expect("every kind has a schema");
        // A CustomResourceDefinition leaves out the fields that all objects have.
        for common_field in ["apiVersion", "kind", "metadata"] {
            let properties = open_api.properties.get_or_insert_default();
            properties.insert(common_field.to_owned(), JSONSchemaProps::default());
        }
        let json = serde_json::to_value(&open_api).expect("a schema serializes to JSON");
        Schema {
            api_version: K::api_version(&()).into_owned(),
            open_api,
            cel_rules: kube_cel::compile_schema(&json),
            cel_validator: Validator::new(),
        }
    }

    /// Validates a document as the API server does on creation, and returns it without its status
    /// and its null fields. An error starts with the path of the field.
    pub(super) fn admit(&self, mut document: Value) -> Result<Value, String> {
        let api_version = &document["apiVersion"];
        if *api_version != self.api_version {
            return Err(format!("apiVersion must be {:?}, not {api_version}", self.api_version));
        }
        if let Some(fields) = document.as_object_mut() {
            fields.remove("status");
        }
        metadata::check(&document["metadata"])?;
        check_value(&mut document, &self.open_api, "")?;
        self.check_cel_rules(&document)?;
        Ok(document)
    }

    /// There is no old object, so the rules that use `oldSelf` are skipped, as they are on creation.
    fn check_cel_rules(&self, document: &Value) -> Result<(), String> {
        let Err(errors) = self.cel_validator.validate_compiled(&self.cel_rules, document, None)
        else {
            return Ok(());
        };
        // The validator visits fields in random order, and every run must report the same error.
        let first = errors.iter().min_by_key(|error| &error.field_path);
        let first = first.expect("a failed validation has an error");
        match first.field_path.trim_start_matches('.') {
            "" => Err(first.message.clone()),
            path => Err(format!("{path}: {}", first.message)),
        }
    }
}

fn check_value(value: &mut Value, schema: &JSONSchemaProps, path: &str) -> Result<(), String> {
    // Helm renders 1000000 as `1e+06`, and kubectl sends that as an integer.
    if let Some(float) = value.as_f64().filter(|float| float.fract() == 0.0 && float.abs() < 9e15) {
        *value = (float as i64).into();
    }
    let (has_expected_type, expected) = match schema.type_.as_deref() {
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
    if !has_expected_type {
        return Err(wrong_type(path, expected, value));
    }
    match value {
        Value::Object(fields) => check_fields(fields, schema, path),
        Value::Array(items) => check_items(items, schema, path),
        scalar => match violated_constraint(scalar, schema) {
            Some(constraint) => Err(format!("{path} must {constraint}, not {scalar}")),
            None => Ok(()),
        },
    }
}

fn check_items(items: &mut [Value], schema: &JSONSchemaProps, path: &str) -> Result<(), String> {
    let count = items.len() as i64;
    let min = schema.min_items.unwrap_or(0);
    let max = schema.max_items.unwrap_or(count);
    if !(min..=max).contains(&count) {
        return Err(format!("{path} must have {min} to {max} items, not {count}"));
    }
    if let Some([key]) = schema.x_kubernetes_list_map_keys.as_deref() {
        for (index, item) in items.iter().enumerate() {
            let name = &item[key];
            if !name.is_null() && items[..index].iter().any(|earlier| earlier[key] == *name) {
                return Err(format!("{path}[{index}].{key} is the same as an earlier item's"));
            }
        }
    }
    if let Some(JSONSchemaPropsOrArray::Schema(item_schema)) = &schema.items {
        for (index, item) in items.iter_mut().enumerate() {
            check_value(item, item_schema, &format!("{path}[{index}]"))?;
        }
    }
    Ok(())
}

fn check_fields(
    fields: &mut Map<String, Value>,
    schema: &JSONSchemaProps,
    path: &str,
) -> Result<(), String> {
    let path_of =
        |name: &str| format!("{path}{}", path_segment(name)).trim_start_matches('.').to_owned();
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
                let suggestion = suggestion(name, known.map(String::as_str));
                return Err(format!("{} is unknown{suggestion}", path_of(name)));
            }
        }
    }
    match schema.required.iter().flatten().find(|name| !fields.contains_key(*name)) {
        Some(name) => Err(format!("{} is missing", path_of(name))),
        None => Ok(()),
    }
}

/// Returns the first constraint that a scalar violates, worded to follow "must".
fn violated_constraint(value: &Value, schema: &JSONSchemaProps) -> Option<String> {
    if let Some(choices) = &schema.enum_
        && !choices.iter().any(|choice| choice.0 == *value)
    {
        let choices: Vec<_> = choices.iter().map(|choice| choice.0.to_string()).collect();
        return Some(format!("be {}", choices.join(" or ")));
    }
    if let Some(number) = value.as_f64() {
        return match (schema.minimum, schema.maximum) {
            (Some(min), _) if number < min => Some(format!("be at least {min}")),
            (_, Some(max)) if number > max => Some(format!("be at most {max}")),
            _ => None,
        };
    }
    let text = value.as_str()?;
    let length = text.chars().count() as i64;
    if let Some(max) = schema.max_length.filter(|&max| length > max) {
        return Some(format!("have at most {max} characters"));
    }
    if let Some(min) = schema.min_length.filter(|&min| length < min) {
        return Some(format!("have at least {min} characters"));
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
    // A map or a list may be long, so the error does not print it.
    match value {
        Value::Object(_) => format!("{path} must be {expected}, not a map"),
        Value::Array(_) => format!("{path} must be {expected}, not a list"),
        _ => format!("{path} must be {expected}, not {value}{hint}"),
    }
}

/// Suggests the nearest of `names` if `unknown` looks like a typo of it, and otherwise lists them all.
pub(super) fn suggestion<'a>(unknown: &str, names: impl IntoIterator<Item = &'a str>) -> String {
    let unknown = unknown.to_lowercase();
    let names = Vec::from_iter(names);
    let distance_to = |name: &str| strsim::osa_distance(&unknown, &name.to_lowercase());
    match names.iter().map(|name| (distance_to(name), name)).min() {
        Some((distance, nearest)) if distance * 3 <= nearest.len().max(3) => {
            format!(": did you mean {nearest}?")
        }
        _ => format!(": the choices are {}", names.join(", ")),
    }
}
