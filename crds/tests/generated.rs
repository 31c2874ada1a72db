//! The committed YAML is what the types generate.

use std::path::Path;
use std::{env, fs};

use kube::ResourceExt;
use millrace_crds::definitions;
use millrace_crds::manifest::to_yaml;
use serde_json::Value;

const HOW: &str = "MILLRACE_WRITE_CRDS=1 cargo test -p millrace-crds";

fn generated_files() -> Vec<(String, String)> {
    let header = format!("# Generated from the types in crds/src by `{HOW}`.\n");
    let mut files = Vec::new();
    let mut all = header.clone();
    for mut definition in definitions() {
        let plural = definition.spec.names.plural.clone();
        // Deleting a definition deletes every cluster.
        let options = ("argocd.argoproj.io/sync-options".into(), "Prune=false,Delete=false".into());
        definition.annotations_mut().extend([options]);
        let yaml = to_yaml(&definition);
        assert!(!yaml.contains("{{"), "Helm would take part of {plural} for a template");
        all += &format!("---\n{yaml}");
        files.push((format!("crds/{plural}.yaml"), format!("{header}{yaml}")));

        definition.annotations_mut().insert("helm.sh/resource-policy".into(), "keep".into());
        let kept = format!(
            "{{{{- if .Values.crds.install }}}}\n{header}{}{{{{- end }}}}\n",
            to_yaml(&definition)
        );
        files.push((format!("charts/millrace/templates/crds/{plural}.yaml"), kept));
    }
    files.push(("deploy/crds.yaml".to_owned(), all));
    files
}

#[test]
fn committed_definitions_are_fresh() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    for (name, generated) in generated_files() {
        let file = root.join(&name);
        if env::var_os("MILLRACE_WRITE_CRDS").is_some() {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(&file, &generated).unwrap();
        }
        let committed = fs::read_to_string(&file).unwrap_or_default().replace("\r\n", "\n");
        assert!(committed == generated, "{name} is stale: run `{HOW}`");
    }
}

fn schemas() -> impl Iterator<Item = (String, Value)> {
    definitions().into_iter().map(|definition| {
        let version = serde_json::to_value(&definition.spec.versions[0]).unwrap();
        (definition.spec.names.kind, version["schema"]["openAPIV3Schema"].clone())
    })
}

#[test]
fn every_field_is_documented() {
    fn walk(schema: &Value, path: &str) {
        for (name, field) in schema["properties"].as_object().into_iter().flatten() {
            let path = format!("{path}.{name}");
            assert!(field["description"].is_string(), "{path} has no description");
            walk(field, &path);
            walk(&field["items"], &path);
        }
    }
    schemas().for_each(|(kind, schema)| walk(&schema, &kind));
}

#[test]
fn a_new_resource_is_not_taken_for_healthy() {
    for (kind, schema) in schemas().filter(|(kind, _)| kind != "StreamState") {
        assert_eq!(schema["properties"]["status"]["default"]["observedGeneration"], -1, "{kind}");
    }
}
