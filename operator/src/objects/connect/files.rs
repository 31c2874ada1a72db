//! The Secret of all that workers read: their settings, and a copy of each Secret that they may use.
//!
//! With copies, the operator knows which values a worker holds, whatever becomes of the originals.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use millrace_crds::{DeclaredConnect, SecretKeyRef, StreamConnect};

use super::{metadata, settings};
use crate::connect::{Access, Hidden};

/// On the Secret and on the pods. It is random, since a digest would let a password be guessed.
pub(crate) const REVISION_ANNOTATION: &str = "millrace.dev/revision";
const COUNT_ANNOTATION: &str = "millrace.dev/files";
pub(super) const SETTINGS: &str = "worker.properties";
pub(super) const LOGGING: &str = "log4j2.xml";
/// The user's password or key as it is. It is here only to be hidden, and is not mounted.
const LOGIN: &str = "login";
pub(super) const SECRETS_DIR: &str = "/etc/millrace/secrets";
/// Between a Secret's name, which cannot have it, and a key.
const SEPARATOR: char = '_';

type Data = BTreeMap<String, ByteString>;

/// `listed` are the Secrets of `spec.secrets`. The revision is that of `live` if no file changes.
pub(crate) fn build(
    connect: &StreamConnect,
    declared: &DeclaredConnect,
    access: &Access,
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
    data.extend(access.login.clone().map(|it| (LOGIN.into(), ByteString(it.into_bytes()))));
    let logging = settings::logging(connect.spec.log_level, &hidden_in(&data));
    for (name, text) in [(SETTINGS, worker), (LOGGING, logging)] {
        data.insert(name.into(), ByteString(text.into_bytes()));
    }

    // `live` may also have keys that someone else owns, which no apply of ours removes.
    let count = data.len().to_string();
    let unchanged = live.filter(|live| {
        let has = |(key, value)| live.data.as_ref().and_then(|it| it.get(key)) == Some(value);
        live.annotations().get(COUNT_ANNOTATION) == Some(&count) && data.iter().all(has)
    });
    let revision = unchanged.and_then(|it| it.annotations().get(REVISION_ANNOTATION)).cloned();
    let revision = revision.unwrap_or_else(|| format!("{:016x}", millrace_runtime::random_u64()));
    let mut metadata = metadata(connect, connect.files_secret_name());
    metadata.annotations = Some(
        [(REVISION_ANNOTATION.to_owned(), revision), (COUNT_ANNOTATION.to_owned(), count)].into(),
    );
    Secret { metadata, data: Some(data), ..Default::default() }
}

pub(crate) fn hidden(files: &Secret) -> Hidden {
    files.data.as_ref().map(hidden_in).unwrap_or_default()
}

/// Certificates are public, and a bundle of them would slow each line of the log.
fn hidden_in(data: &Data) -> Hidden {
    let is_secret = |key: &str| key == LOGIN || (key.contains(SEPARATOR) && !key.ends_with(".crt"));
    let values = data.iter().filter(|(key, _)| is_secret(key));
    Hidden::new(values.filter_map(|(_, value)| str::from_utf8(&value.0).ok()))
}

/// The key of each file that is mounted, and its path.
pub(crate) fn paths(files: &Secret) -> impl Iterator<Item = (&str, String)> {
    let keys = files.data.iter().flat_map(Data::keys).filter(|key| *key != LOGIN);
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

/// What a worker replaces with the value, each time that it starts a connector or a task.
pub(crate) fn placeholder(SecretKeyRef { name, key }: &SecretKeyRef) -> String {
    format!("${{secret:{SECRETS_DIR}/{name}:{key}}}")
}
