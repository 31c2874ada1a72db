//! Generates `docs/reference/resources.md` from the schemas of the CustomResourceDefinitions.

use serde_json::Value;

const INTRODUCTION: &str = "\
# Resources

All kinds are in `millrace.dev/v1`, namespaced, and in the category `millrace`. `kubectl explain` gives the same text.
[Operating](../tasks/operating.md#status) explains the conditions, and [Settings](settings.md) the keys of a cluster's or a topic's `config`.
";

/// The fields that have Kubernetes' own types, which the Kubernetes manual documents.
const KUBERNETES_FIELDS: [&str; 3] = ["conditions", "resources", "tolerations"];

pub(crate) fn page(schemas: impl Iterator<Item = (String, Value)>) -> String {
    let mut page = INTRODUCTION.to_owned();
    for (kind, schema) in schemas {
        page += &format!("\n## {kind}\n\n{}\n", cell(&schema["description"]));
        page += "\n| Field of `spec` | Type | Default | Meaning |\n|---|---|---|---|\n";
        for field in fields(&schema["properties"]["spec"], "") {
            let Field { path, kind, default, meaning } = field;
            page += &format!("| `{path}` | {kind} | {default} | {meaning} |\n");
        }
        page += "\n| Field of `status` | Type | Meaning |\n|---|---|---|\n";
        for Field { path, kind, meaning, .. } in fields(&schema["properties"]["status"], "") {
            page += &format!("| `{path}` | {kind} | {meaning} |\n");
        }
    }
    page
}

struct Field {
    path: String,
    kind: String,
    default: String,
    meaning: String,
}

fn fields(schema: &Value, prefix: &str) -> Vec<Field> {
    let required = schema["required"].as_array().map(Vec::as_slice).unwrap_or_default();
    let mut properties: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
    let is_required = |name: &str| required.iter().any(|field| field == name);
    properties.sort_by_key(|(name, _)| (!is_required(name), *name));

    let mut rows = Vec::new();
    for (name, field) in properties {
        let path = format!("{prefix}{name}");
        let default = match &field["default"] {
            _ if is_required(name) => "required".to_owned(),
            // The defaults of an object are shown on its fields.
            Value::Null | Value::Object(_) => String::new(),
            value => format!("`{}`", cell(value)),
        };
        let meaning = cell(&field["description"]);
        rows.push(Field { path: path.clone(), kind: kind(field), default, meaning });
        if !KUBERNETES_FIELDS.contains(&name.as_str()) {
            rows.extend(fields(field, &format!("{path}.")));
            rows.extend(fields(&field["items"], &format!("{path}[].")));
        }
    }
    rows
}

fn kind(field: &Value) -> String {
    if let Some(values) = field["enum"].as_array() {
        let names = values.iter().filter_map(Value::as_str).map(|name| format!("`{name}`"));
        return names.collect::<Vec<_>>().join(", ");
    }
    match field["type"].as_str() {
        Some("array") if field["items"]["type"] == "object" => "list".to_owned(),
        Some("array") => format!("list of {}", kind(&field["items"])),
        Some("object") if field["additionalProperties"].is_object() => "map".to_owned(),
        Some(name) => name.to_owned(),
        None => "number or string".to_owned(),
    }
}

fn cell(value: &Value) -> String {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    text.replace("\n\n", " ").replace('|', "\\|")
}
