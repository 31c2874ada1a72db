//! The Secret with all files that workers read: their settings, and a copy of each Secret that they
//! may use.
//!
//! Because these are copies, the operator knows which values a worker holds, even if the originals
//! change.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use millrace_crds::{DeclaredConnect, SecretKeyRef, StreamConnect};

use super::{metadata, settings};
use crate::connect::{ClientSettings, Redactor};

/// On the Secret and on the pods. The revision is random, since a hash would help to guess a
/// password.
pub(crate) const REVISION_ANNOTATION: &str = "millrace.dev/revision";
const COUNT_ANNOTATION: &str = "millrace.dev/files";
pub(super) const SETTINGS: &str = "worker.properties";
pub(super) const LOGGING: &str = "log4j2.xml";
/// The StreamUser's raw password or key. It is stored only so that it can be redacted, and is not
/// mounted.
const CREDENTIALS: &str = "login";
pub(super) const SECRETS_DIR: &str = "/etc/millrace/secrets";
/// Separates a Secret's name, which cannot contain this character, from a key.
const SEPARATOR: char = '_';

type Data = BTreeMap<String, ByteString>;

/// `listed` are the Secrets of `spec.secrets`. The revision is that of `live` if no file changes.
pub(crate) fn build(
    connect: &StreamConnect,
    declared: &DeclaredConnect,
    access: &ClientSettings,
    listed: &[Secret],
    live: Option<&Secret>,
) -> Secret {
    let mut data = Data::new();
    for secret in listed {
        for (key, value) in secret.data.iter().flatten() {
            data.insert(format!("{}{SEPARATOR}{key}", secret.name_any()), value.clone());
        }
    }
    let worker = settings::worker(connect, &declared.config, access, !data.is_empty());
    data.extend(
        access.credentials.clone().map(|text| (CREDENTIALS.into(), ByteString(text.into_bytes()))),
    );
    let logging = settings::logging(connect.spec.log_level, &redactor_for(&data));
    for (name, text) in [(SETTINGS, worker), (LOGGING, logging)] {
        data.insert(name.into(), ByteString(text.into_bytes()));
    }

    // `live` may also have keys that another field manager owns, which our apply never removes.
    let count = data.len().to_string();
    let unchanged = live.filter(|live| {
        let has = |(key, value)| live.data.as_ref().and_then(|data| data.get(key)) == Some(value);
        live.annotations().get(COUNT_ANNOTATION) == Some(&count) && data.iter().all(has)
    });
    let revision = unchanged.and_then(|live| live.annotations().get(REVISION_ANNOTATION)).cloned();
    let revision = revision.unwrap_or_else(|| format!("{:016x}", millrace_runtime::random_u64()));
    let mut metadata = metadata(connect, connect.files_secret_name());
    metadata.annotations = Some(
        [(REVISION_ANNOTATION.to_owned(), revision), (COUNT_ANNOTATION.to_owned(), count)].into(),
    );
    Secret { metadata, data: Some(data), ..Default::default() }
}

pub(crate) fn redactor(files: &Secret) -> Redactor {
    files.data.as_ref().map(redactor_for).unwrap_or_default()
}

/// Certificates are public, and a bundle of them would slow each line of the log.
fn redactor_for(data: &Data) -> Redactor {
    let is_secret =
        |key: &str| key == CREDENTIALS || (key.contains(SEPARATOR) && !key.ends_with(".crt"));
    let values = data.iter().filter(|(key, _)| is_secret(key));
    Redactor::new(values.filter_map(|(_, value)| str::from_utf8(&value.0).ok()))
}

/// The key of each file that is mounted, and its path.
pub(crate) fn paths(files: &Secret) -> impl Iterator<Item = (&str, String)> {
    let keys = files.data.iter().flat_map(Data::keys).filter(|key| *key != CREDENTIALS);
    keys.map(|key| match key.split_once(SEPARATOR) {
        Some((secret, own)) => (key.as_str(), copy_path(secret, own)),
        None => (key.as_str(), own_path(key)),
    })
}

pub(crate) fn copy_path(secret: &str, key: &str) -> String {
    format!("{SECRETS_DIR}/{secret}/{key}")
}

pub(super) fn own_path(key: &str) -> String {
    format!("/etc/millrace/connect/{key}")
}

/// The text that a worker replaces with the Secret's value whenever it starts a connector or a
/// task.
pub(crate) fn placeholder(SecretKeyRef { name, key }: &SecretKeyRef) -> String {
    format!("${{secret:{SECRETS_DIR}/{name}:{key}}}")
}
