//! Reads resources from the files that `kubectl apply -f` would take, and refuses what the API
//! server would refuse. This is the only module that knows YAML.

mod schema;
mod text;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use kube::{CustomResourceExt, Resource, ResourceExt};
use regex::Regex;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{StreamCluster, StreamTopic, StreamUser};
pub use text::to_yaml;

/// The resources of some files, in the order they were found.
#[derive(Debug, Default)]
pub struct Manifests {
    pub clusters: Vec<Loaded<StreamCluster>>,
    pub topics: Vec<Loaded<StreamTopic>>,
    pub users: Vec<Loaded<StreamUser>>,
    /// The kind of each document that is none of those.
    pub skipped: Vec<Loaded<String>>,
}

/// A resource and where it came from.
#[derive(Debug)]
pub struct Loaded<T> {
    pub file: PathBuf,
    pub resource: T,
}

/// Each message is whole: it names the file and the cause.
#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    #[error("cannot read {path:?}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{path:?} holds no .yaml, .yml or .json file")]
    EmptyFolder { path: PathBuf },
    #[error("{path:?} declares no resource")]
    NoResource { path: PathBuf },
    #[error("{file:?} is not YAML or JSON: {cause}")]
    Malformed { file: PathBuf, cause: String },
    #[error("{file:?}: {resource}: {cause}")]
    Invalid { file: PathBuf, resource: String, cause: String },
    #[error("{file:?}: {resource} is declared twice, first in {first:?}")]
    Duplicate { file: PathBuf, resource: String, first: PathBuf },
}

/// Loads the files, and the `.yaml`, `.yml` and `.json` files directly inside the folders.
///
/// Settings' keys and values are left for the caller to check.
pub fn load(paths: &[impl AsRef<Path>]) -> Result<Manifests, ManifestError> {
    let mut manifests = Manifests::default();
    let mut seen = Vec::new();
    for path in paths {
        for file in files(path.as_ref())? {
            // A file named both by itself and by its folder declares nothing twice.
            let identity = fs::canonicalize(&file).unwrap_or_else(|_| file.clone());
            if seen.contains(&identity) {
                continue;
            }
            seen.push(identity);
            for (index, document) in text::documents(&file)?.into_iter().enumerate() {
                manifests.add(&file, index + 1, document)?;
            }
        }
    }
    let Manifests { clusters, topics, users, skipped } = &manifests;
    let is_empty = clusters.len() + topics.len() + users.len() + skipped.len() == 0;
    if let Some(path) = paths.first().filter(|_| is_empty) {
        return Err(ManifestError::NoResource { path: path.as_ref().to_owned() });
    }
    refuse_duplicates(clusters)?;
    refuse_duplicates(topics)?;
    refuse_duplicates(users)?;
    Ok(manifests)
}

fn files(path: &Path) -> Result<Vec<PathBuf>, ManifestError> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let unreadable = |cause| ManifestError::Unreadable { path: path.to_owned(), cause };
    let mut files = Vec::new();
    for entry in fs::read_dir(path).map_err(unreadable)? {
        let file = entry.map_err(unreadable)?.path();
        let extension = file.extension().unwrap_or_default().to_ascii_lowercase();
        if matches!(extension.to_str(), Some("yaml" | "yml" | "json")) && !file.is_dir() {
            files.push(file);
        }
    }
    if files.is_empty() {
        return Err(ManifestError::EmptyFolder { path: path.to_owned() });
    }
    files.sort();
    Ok(files)
}

impl Manifests {
    fn add(
        &mut self,
        file: &Path,
        number: usize,
        mut document: Value,
    ) -> Result<(), ManifestError> {
        let kind = document["kind"].as_str().unwrap_or_default().to_owned();
        let api_version = document["apiVersion"].as_str().unwrap_or_default();
        // Another project may use the same kind in its own group.
        let ours = api_version.split_once('/').is_none_or(|(group, _)| group.contains("millrace"));
        let is_our_group = api_version.starts_with("millrace.dev/");
        let resource = match document["metadata"]["name"].as_str() {
            Some(name) if !kind.is_empty() => format!("{} {name:?}", kind.escape_debug()),
            _ => format!("document {number}"),
        };
        let file = file.to_owned();
        let invalid = |cause| ManifestError::Invalid { file: file.clone(), resource, cause };
        match kind.as_str() {
            _ if document.is_null() => {}
            "StreamCluster" if ours => {
                let resource = admit(document).and_then(check_cluster).map_err(invalid)?;
                self.clusters.push(Loaded { file, resource });
            }
            "StreamTopic" if ours => {
                let resource = admit(document).and_then(check_topic).map_err(invalid)?;
                self.topics.push(Loaded { file, resource });
            }
            "StreamUser" if ours => {
                let resource = admit(document).and_then(check_user).map_err(invalid)?;
                self.users.push(Loaded { file, resource });
            }
            "List" | "StreamClusterList" | "StreamTopicList" | "StreamUserList" => {
                let Value::Array(items) = document["items"].take() else {
                    return Err(invalid("items must be a list".to_owned()));
                };
                items.into_iter().try_for_each(|item| self.add(&file, number, item))?;
            }
            // A kustomization may leave its kind out, and sits beside the resources.
            "" if file.file_stem().is_some_and(|stem| stem == "kustomization") => {}
            "" => return Err(invalid("kind is missing".to_owned())),
            _ if is_our_group => {
                return Err(invalid(
                    "kind must be StreamCluster, StreamTopic or StreamUser".to_owned(),
                ));
            }
            _ => self.skipped.push(Loaded { file, resource: kind }),
        }
        Ok(())
    }
}

/// Does what the API server does with a definition's schema.
fn admit<K>(mut document: Value) -> Result<K, String>
where
    K: CustomResourceExt + Resource<DynamicType = ()> + DeserializeOwned,
{
    if document["apiVersion"] != *K::api_version(&()) {
        let found = &document["apiVersion"];
        return Err(format!("apiVersion must be {:?}, not {found}", K::api_version(&())));
    }
    if let Some(fields) = document.as_object_mut() {
        fields.remove("status");
    }
    schema::check::<K>(&mut document)?;
    K::deserialize(document).map_err(|error| error.to_string())
}

// These repeat the CEL rules that apply on creation, which needs no CEL interpreter.

fn check_cluster(cluster: StreamCluster) -> Result<StreamCluster, String> {
    if !matches("^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$", &cluster.name_any()) {
        return Err(StreamCluster::NAME_RULE.to_owned());
    }
    let spec = &cluster.spec;
    spec.config.to_config().map_err(|error| format!("spec.config: {error}"))?;
    spec.check_access()?;
    if let Some(affinity) = &spec.affinity {
        affinity.parse().map_err(|error| format!("spec.affinity: {error}"))?;
    }
    if let Some(template) = &spec.pod_template {
        template.parse().map_err(|error| format!("spec.podTemplate: {error}"))?;
    }
    Ok(cluster)
}

fn check_topic(topic: StreamTopic) -> Result<StreamTopic, String> {
    if !is_subdomain(&topic.name_any()) {
        return Err("metadata.name must be a lowercase DNS name; spec.topicName can give the \
                    topic another"
            .to_owned());
    }
    if topic.topic_name().len() > 249 {
        return Err(StreamTopic::NAME_RULE.to_owned());
    }
    topic.declared().map_err(|error| format!("spec.config: {error}"))?;
    Ok(topic)
}

fn check_user(user: StreamUser) -> Result<StreamUser, String> {
    if !is_subdomain(&user.name_any()) {
        return Err("metadata.name must be a lowercase DNS name; spec.userName can give the user \
                    another"
            .to_owned());
    }
    user.declared()?;
    Ok(user)
}

fn is_subdomain(name: &str) -> bool {
    let subdomain = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";
    name.len() <= 253 && matches(subdomain, name)
}

fn matches(pattern: &str, text: &str) -> bool {
    Regex::new(pattern).expect("our own patterns are valid").is_match(text)
}

fn refuse_duplicates<K: Resource<DynamicType = ()>>(
    all: &[Loaded<K>],
) -> Result<(), ManifestError> {
    let mut files = BTreeMap::new();
    for Loaded { file, resource } in all {
        if let Some(first) = files.insert((resource.namespace(), resource.name_any()), file) {
            return Err(ManifestError::Duplicate {
                file: file.clone(),
                resource: format!("{} {:?}", K::kind(&()), resource.name_any()),
                first: first.clone(),
            });
        }
    }
    Ok(())
}
