//! `millrace validate`

use std::path::PathBuf;

use millrace_crds::manifest::{self, Diagnostic};
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::terminal::{self, Format};

#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  millrace validate -f deploy/examples
  kubectl kustomize overlays/production | millrace validate -f -")]
pub(crate) struct Arguments {
    /// Manifests, as for `kubectl apply -f`. May be repeated
    #[arg(short, long, value_name = "FILE|DIR", required = true)]
    file: Vec<PathBuf>,
    /// The output format
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

pub(crate) fn run(Arguments { file, output }: Arguments) -> Result<(), Failure> {
    let (manifests, mut errors) = manifest::load_with_diagnostics(&file);
    errors.extend(manifests.oversized_topics());
    errors.extend(manifests.unlisted_secrets());
    for mirror in &manifests.mirrors {
        if let Some(Err(error)) = manifests.source_properties(&mirror.resource) {
            errors.push(error);
        }
    }
    if output == Format::Text {
        for warning in &manifests.warnings {
            terminal::notify(format_args!("warning: {warning}"));
        }
        for error in &errors {
            terminal::notify(format_args!("error: {error}"));
        }
    }
    let document = json!({
        "valid": errors.is_empty(),
        "errors": Value::from_iter(errors.iter().map(to_json)),
        "warnings": Value::from_iter(manifests.warnings.iter().map(to_json)),
    });
    if !errors.is_empty() {
        // The exit status must report the invalid manifests, even if standard output is closed.
        _ = output.print(&document, Vec::new);
        return Err(Failure::Other(format!(
            "the manifests are not valid: {} to fix",
            errors.len()
        )));
    }
    let checked = manifests.clusters.len()
        + manifests.topics.len()
        + manifests.users.len()
        + manifests.mirrors.len()
        + manifests.connects.len()
        + manifests.connectors.len();
    let skipped = manifests.skipped.len();
    output.print(&document, || {
        vec![format!("valid: {checked} checked, {skipped} of other kinds skipped")]
    })
}

fn to_json(Diagnostic { file, line, resource, cause }: &Diagnostic) -> Value {
    json!({ "file": file.to_string_lossy(), "line": line, "resource": resource, "cause": cause })
}
