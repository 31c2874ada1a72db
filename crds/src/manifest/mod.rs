//! Reads resources from the files that `kubectl apply -f` would take, and refuses what the API
//! server or the operator would refuse. This is the only module that knows YAML.

mod dialect;
mod finding;
mod locate;
mod metadata;
mod rules;
mod schema;
mod secrets;
mod text;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kube::ResourceExt;
use serde_json::Value;

use crate::{StreamCluster, StreamConnect, StreamConnector, StreamMirror, StreamTopic, StreamUser};
pub use finding::{Diagnostic, Origin};
use rules::Kind;
pub use text::to_yaml;

const KINDS: [&str; 6] = [
    "StreamCluster",
    "StreamTopic",
    "StreamUser",
    "StreamMirror",
    "StreamConnect",
    "StreamConnector",
];

/// The valid resources of some files, in the order they were found.
#[derive(Debug, Default)]
pub struct Manifests {
    pub clusters: Vec<Loaded<StreamCluster>>,
    pub topics: Vec<Loaded<StreamTopic>>,
    pub users: Vec<Loaded<StreamUser>>,
    pub connects: Vec<Loaded<StreamConnect>>,
    pub connectors: Vec<Loaded<StreamConnector>>,
    pub mirrors: Vec<Loaded<StreamMirror>>,
    /// They count among the skipped too.
    secrets: Vec<Loaded<secrets::Unread>>,
    /// The kind of each document that is another project's.
    pub skipped: Vec<Loaded<String>>,
    pub warnings: Vec<Diagnostic>,
}

/// A resource and where it came from.
#[derive(Debug)]
pub struct Loaded<T> {
    pub origin: Origin,
    pub resource: T,
}

/// Like [`load_with_diagnostics`], and fails with the first fault.
pub fn load(paths: &[impl AsRef<Path>]) -> Result<Manifests, Diagnostic> {
    let (manifests, faults) = load_with_diagnostics(paths);
    faults.into_iter().next().map_or(Ok(manifests), Err)
}

/// Reads the files, and the `.yaml`, `.yml` and `.json` files directly inside the folders. `-` is
/// standard input. Also returns the first fault of each file or resource that it had to leave out.
pub fn load_with_diagnostics(paths: &[impl AsRef<Path>]) -> (Manifests, Vec<Diagnostic>) {
    let mut survey = Survey::default();
    for path in paths {
        match files(path.as_ref()) {
            Ok(files) => files.into_iter().for_each(|file| survey.add_file(&file)),
            Err(cause) => survey.faults.push(Diagnostic::of_file(path.as_ref(), cause)),
        }
    }
    let is_empty = survey.names.len() + survey.found.skipped.len() + survey.faults.len() == 0;
    if let Some(path) = paths.first().filter(|_| is_empty) {
        survey.faults.push(Diagnostic::of_file(path.as_ref(), "it declares no resource"));
    }
    (survey.found, survey.faults)
}

fn files(path: &Path) -> Result<Vec<PathBuf>, String> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path).map_err(text::unreadable)? {
        let file = entry.map_err(text::unreadable)?.path();
        let extension = file.extension().unwrap_or_default().to_ascii_lowercase();
        if matches!(extension.to_str(), Some("yaml" | "yml" | "json")) && !file.is_dir() {
            files.push(file);
        }
    }
    if files.is_empty() {
        return Err("it holds no .yaml, .yml or .json file".to_owned());
    }
    files.sort();
    Ok(files)
}

#[derive(Default)]
struct Survey {
    found: Manifests,
    faults: Vec<Diagnostic>,
    files: Vec<PathBuf>,
    /// The first file of each kind, namespace and name.
    names: BTreeMap<(String, Option<String>, String), PathBuf>,
}

impl Survey {
    fn add_file(&mut self, file: &Path) {
        // A file named both by itself and by its folder declares nothing twice.
        let identity = fs::canonicalize(file).unwrap_or_else(|_| file.to_owned());
        if self.files.contains(&identity) {
            return;
        }
        self.files.push(identity);
        let (source, documents) = match text::Source::read(file) {
            Ok((source, documents)) => (Arc::new(source), documents),
            Err(fault) => return self.faults.push(fault),
        };
        for (index, document) in documents.into_iter().enumerate() {
            self.add(Origin::new(source.clone(), index), document);
        }
    }

    fn add(&mut self, origin: Origin, document: Value) {
        let origin = origin.named_after(&document);
        if let Err(fault) = self.try_add(origin, document) {
            self.faults.push(fault);
        }
    }

    fn try_add(&mut self, origin: Origin, mut document: Value) -> Result<(), Diagnostic> {
        let kind = document["kind"].as_str().unwrap_or_default().to_owned();
        let api_version = document["apiVersion"].as_str().unwrap_or_default();
        // Another project may use the same kind in its own group.
        let group = api_version.split_once('/').map(|(group, _)| group);
        let is_our_group = group.is_some_and(|it| strsim::osa_distance(it, "millrace.dev") <= 3);
        let may_be_ours = is_our_group || group.is_none_or(|it| it.contains("millrace"));
        match kind.as_str() {
            _ if document.is_null() => Ok(()),
            "StreamCluster" if may_be_ours => self.admit(origin, document, |it| &mut it.clusters),
            "StreamMirror" if may_be_ours => self.admit(origin, document, |it| &mut it.mirrors),
            "StreamTopic" if may_be_ours => self.admit(origin, document, |it| &mut it.topics),
            "StreamUser" if may_be_ours => self.admit(origin, document, |it| &mut it.users),
            "StreamConnect" if may_be_ours => self.admit(origin, document, |it| &mut it.connects),
            "StreamConnector" if may_be_ours => {
                self.admit(origin, document, |it| &mut it.connectors)
            }
            _ if kind
                .strip_suffix("List")
                .is_some_and(|it| it.is_empty() || KINDS.contains(&it)) =>
            {
                let Value::Array(items) = document["items"].take() else {
                    return Err(origin.diagnostic("items must be a list"));
                };
                for (index, item) in items.into_iter().enumerate() {
                    self.add(origin.item(index), item);
                }
                Ok(())
            }
            // A kustomization may leave its kind out, and sits beside the resources.
            "" if origin.file().file_stem().is_some_and(|stem| stem == "kustomization") => Ok(()),
            "" => Err(origin.diagnostic("kind is missing")),
            _ if is_our_group => {
                Err(origin.diagnostic(format!("kind is unknown{}", schema::advice(&kind, KINDS))))
            }
            _ => {
                if kind == "Secret" && group.is_none() {
                    let (origin, resource) = (origin.clone(), secrets::Unread(document));
                    self.found.secrets.push(Loaded { origin, resource });
                }
                self.found.skipped.push(Loaded { origin, resource: kind });
                Ok(())
            }
        }
    }

    fn admit<K: Kind>(
        &mut self,
        origin: Origin,
        document: Value,
        list: fn(&mut Manifests) -> &mut Vec<Loaded<K>>,
    ) -> Result<(), Diagnostic> {
        let resource = schema::admit::<K>(document).map_err(|cause| origin.diagnostic(cause))?;
        let name = (K::kind(&()).into_owned(), resource.namespace(), resource.name_any());
        if let Some(first) = self.names.get(&name) {
            return Err(origin.diagnostic(format!("it is declared twice, first in {first:?}")));
        }
        self.names.insert(name, origin.file().to_owned());
        let warnings = resource.check(&origin, &self.found)?;
        self.found.warnings.extend(warnings);
        list(&mut self.found).push(Loaded { origin, resource });
        Ok(())
    }
}
