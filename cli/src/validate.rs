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
    /// How to print
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

pub(crate) fn run(Arguments { file, output }: Arguments) -> Result<(), Failure> {
    let (found, mut faults) = manifest::load_with_diagnostics(&file);
    faults.extend(found.oversized_topics());
    faults.extend(found.unlisted_secrets());
    faults
        .extend(found.mirrors.iter().filter_map(|it| found.source_properties(&it.resource)?.err()));
    let checked = found.clusters.len() + found.topics.len() + found.users.len();
    let checked = checked + found.mirrors.len() + found.connects.len() + found.connectors.len();
    let skipped = found.skipped.len();
    if output == Format::Text {
        found.warnings.iter().for_each(|it| terminal::tell(format_args!("warning: {it}")));
        faults.iter().for_each(|it| terminal::tell(format_args!("error: {it}")));
    }
    let document = json!({
        "valid": faults.is_empty(),
        "errors": described(&faults),
        "warnings": described(&found.warnings),
    });
    let summary = format!("valid: {checked} checked, {skipped} of other kinds skipped");
    let printed = output.print(&document, || Vec::from_iter(faults.is_empty().then_some(summary)));
    match faults.len() {
        0 => printed,
        count => Err(Failure::Unfinished(format!("the manifests are not valid: {count} to mend"))),
    }
}

fn described(findings: &[Diagnostic]) -> Value {
    let describe = |Diagnostic { file, line, resource, cause }: &Diagnostic| json!({ "file": file.to_string_lossy(), "line": line, "resource": resource, "cause": cause });
    findings.iter().map(describe).collect()
}
