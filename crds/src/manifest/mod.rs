//! Loads resources from the files that `kubectl apply -f` accepts, and rejects what the API server
//! or the operator would reject.

mod diagnostic;
mod metadata;
mod rules;
mod schema;
mod secrets;
mod source;
mod yaml;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kube::ResourceExt;
use serde_json::Value;

use crate::{StreamCluster, StreamConnect, StreamConnector, StreamMirror, StreamTopic, StreamUser};
pub use diagnostic::{Diagnostic, Origin};
use rules::Kind;
use schema::Schema;
use secrets::RawSecret;
use source::Source;
pub use yaml::to_yaml;

const KINDS: [&str; 6] = [
    "StreamCluster",
    "StreamTopic",
    "StreamUser",
    "StreamMirror",
    "StreamConnect",
    "StreamConnector",
];

/// The valid resources in a set of files, in the order in which they were read.
#[derive(Debug, Default)]
pub struct Manifests {
    pub clusters: Vec<Loaded<StreamCluster>>,
    pub topics: Vec<Loaded<StreamTopic>>,
    pub users: Vec<Loaded<StreamUser>>,
    pub connects: Vec<Loaded<StreamConnect>>,
    pub connectors: Vec<Loaded<StreamConnector>>,
    pub mirrors: Vec<Loaded<StreamMirror>>,
    /// Each Secret is also listed in `skipped`.
    secrets: Vec<Loaded<RawSecret>>,
    /// The kind of each document that is not a Millrace resource.
    pub skipped: Vec<Loaded<String>>,
    pub warnings: Vec<Diagnostic>,
}

/// A resource and its position in a file.
#[derive(Debug)]
pub struct Loaded<T> {
    pub origin: Origin,
    pub resource: T,
}

/// Loads as [`load_with_diagnostics`] does, but fails with the first error.
pub fn load(paths: &[impl AsRef<Path>]) -> Result<Manifests, Diagnostic> {
    let (manifests, errors) = load_with_diagnostics(paths);
    match errors.into_iter().next() {
        Some(error) => Err(error),
        None => Ok(manifests),
    }
}

/// Reads the given files, and the `.yaml`, `.yml` and `.json` files directly inside the given
/// directories. The path `-` is standard input. Returns the valid resources, and the first error in
/// each file or resource that was left out.
pub fn load_with_diagnostics(paths: &[impl AsRef<Path>]) -> (Manifests, Vec<Diagnostic>) {
    let mut loader = Loader::default();
    for path in paths {
        match list_files(path.as_ref()) {
            Ok(files) => files.into_iter().for_each(|file| loader.add_file(&file)),
            Err(cause) => loader.errors.push(Diagnostic::for_file(path.as_ref(), cause)),
        }
    }
    let Loader { manifests, mut errors, declared_in, .. } = loader;
    let is_empty = declared_in.is_empty() && manifests.skipped.is_empty() && errors.is_empty();
    if is_empty && let Some(path) = paths.first() {
        errors.push(Diagnostic::for_file(path.as_ref(), "the input declares no resource"));
    }
    (manifests, errors)
}

fn list_files(path: &Path) -> Result<Vec<PathBuf>, String> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(path).map_err(source::unreadable)? {
        let file = entry.map_err(source::unreadable)?.path();
        let extension = file.extension().unwrap_or_default().to_ascii_lowercase();
        if matches!(extension.to_str(), Some("yaml" | "yml" | "json")) && !file.is_dir() {
            files.push(file);
        }
    }
    if files.is_empty() {
        return Err("the directory holds no .yaml, .yml or .json file".to_owned());
    }
    files.sort();
    Ok(files)
}

#[derive(Default)]
struct Loader {
    manifests: Manifests,
    errors: Vec<Diagnostic>,
    /// The canonical paths of the files that have been read.
    files: Vec<PathBuf>,
    /// The file that first declared each kind, namespace and name.
    declared_in: BTreeMap<(String, Option<String>, String), PathBuf>,
    /// The schemas by kind, each compiled when it is first needed.
    schemas: BTreeMap<String, Schema>,
}

impl Loader {
    fn add_file(&mut self, file: &Path) {
        // A file is read only once, even if both the file and its directory are given.
        let canonical = fs::canonicalize(file).unwrap_or_else(|_| file.to_owned());
        if self.files.contains(&canonical) {
            return;
        }
        self.files.push(canonical);
        let (source, documents) = match Source::read(file) {
            Ok((source, documents)) => (Arc::new(source), documents),
            Err(error) => return self.errors.push(error),
        };
        for (index, document) in documents.into_iter().enumerate() {
            self.add(Origin::new(source.clone(), index), document);
        }
    }

    fn add(&mut self, origin: Origin, document: Value) {
        let origin = origin.named_after(&document);
        if let Err(error) = self.try_add(origin, document) {
            self.errors.push(error);
        }
    }

    fn try_add(&mut self, origin: Origin, mut document: Value) -> Result<(), Diagnostic> {
        let kind = document["kind"].as_str().unwrap_or_default().to_owned();
        let api_version = document["apiVersion"].as_str().unwrap_or_default();
        // Another project may use the same kind in its own API group. A group that is close to ours
        // counts as a typo, so that it is reported and not skipped.
        let group = api_version.split_once('/').map(|(group, _)| group);
        let is_our_group =
            group.is_some_and(|name| strsim::osa_distance(name, "millrace.dev") <= 3);
        let may_be_ours = is_our_group || group.is_none_or(|name| name.contains("millrace"));
        let item_kind = kind.strip_suffix("List");
        let is_list = item_kind.is_some_and(|name| name.is_empty() || KINDS.contains(&name));
        match kind.as_str() {
            _ if document.is_null() => Ok(()),
            "StreamCluster" if may_be_ours => self.admit::<StreamCluster>(origin, document),
            "StreamMirror" if may_be_ours => self.admit::<StreamMirror>(origin, document),
            "StreamTopic" if may_be_ours => self.admit::<StreamTopic>(origin, document),
            "StreamUser" if may_be_ours => self.admit::<StreamUser>(origin, document),
            "StreamConnect" if may_be_ours => self.admit::<StreamConnect>(origin, document),
            "StreamConnector" if may_be_ours => self.admit::<StreamConnector>(origin, document),
            _ if is_list => {
                let Value::Array(items) = document["items"].take() else {
                    return Err(origin.diagnostic("items must be a list"));
                };
                for (index, item) in items.into_iter().enumerate() {
                    self.add(origin.list_item(index), item);
                }
                Ok(())
            }
            // A kustomization may omit its kind, and is kept in the same directory as the resources.
            "" if origin.file().file_stem().is_some_and(|stem| stem == "kustomization") => Ok(()),
            "" => Err(origin.diagnostic("kind is missing")),
            _ if is_our_group => {
                let suggestion = schema::suggestion(&kind, KINDS);
                Err(origin.diagnostic(format!("kind is unknown{suggestion}")))
            }
            _ => {
                if kind == "Secret" && group.is_none() {
                    let secret = Loaded { origin: origin.clone(), resource: RawSecret(document) };
                    self.manifests.secrets.push(secret);
                }
                self.manifests.skipped.push(Loaded { origin, resource: kind });
                Ok(())
            }
        }
    }

    fn admit<K: Kind>(&mut self, origin: Origin, document: Value) -> Result<(), Diagnostic> {
        let kind = K::kind(&()).into_owned();
        let schema = self.schemas.entry(kind.clone()).or_insert_with(Schema::of::<K>);
        let document = schema.admit(document).map_err(|cause| origin.diagnostic(cause))?;
        let resource = K::deserialize(document).map_err(|error| origin.diagnostic(error))?;
        rules::check_name(&resource).map_err(|cause| origin.diagnostic(cause))?;

        let key = (kind, resource.namespace(), resource.name_any());
        if let Some(first) = self.declared_in.get(&key) {
            let cause = format!("the resource is declared twice, first in {first:?}");
            return Err(origin.diagnostic(cause));
        }
        self.declared_in.insert(key, origin.file().to_owned());
        let warnings = resource.check(&origin, &self.manifests)?;
        self.manifests.warnings.extend(warnings);
        K::list(&mut self.manifests).push(Loaded { origin, resource });
        Ok(())
    }
}
