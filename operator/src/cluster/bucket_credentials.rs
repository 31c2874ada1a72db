//! The bucket's credentials, which reach brokers and coordinators in the Secrets of their
//! certificates. Setting or rotating them therefore restarts no pod.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::Secret;
use millrace_crds::{ObjectStorage, SecretRef, StreamCluster};
use millrace_metadata::object_storage::{credentials_file, parse_bucket_url};
use millrace_rpc::proto::DescribeResponse;

use crate::condition::{Condition, ReconcileError, TransientError, separate_transient};
use crate::context::Context;
use crate::named_secrets;
use crate::objects::secret::{CA, Files};

/// A Secret holds 1 MiB, which these files share with the certificates and the mirrors' credentials.
const MAX_FILE_BYTES: usize = 64 << 10;
const MAX_TOTAL_BYTES: usize = 3 * MAX_FILE_BYTES;
const CREDENTIALS_FIELD: &str = "spec.objectStorage.credentialsSecretRef";
const CA_FIELD: &str = "spec.objectStorage.caSecretRef";

/// This type has no `Debug`, so that its secrets cannot reach a log.
#[derive(Default)]
pub(super) struct Observed {
    /// The name of the declared bucket's file, and its contents or why it has none. It is absent if
    /// the spec is paused or names no valid bucket.
    pub declared: Option<(String, Result<String, Condition>)>,
    /// The names of the files that the cluster may still need, if they are known.
    pub in_use: Option<BTreeSet<String>>,
}

pub(super) struct Plan {
    pub files: BTreeMap<String, String>,
    /// Why the declared bucket's file is missing or outdated.
    pub fault: Option<Condition>,
}

pub(super) async fn observe(
    cluster: &StreamCluster,
    context: &Context,
) -> Result<Observed, TransientError> {
    // This pass may send another spec, so what the last pass found is valid only once.
    let in_use = context.memory(cluster).lock().bucket_files_in_use.take();
    let mut declared = None;
    if let (Some(storage), Some(name)) = (&cluster.spec.object_storage, declared_file(cluster))
        && Condition::paused(cluster).is_none()
    {
        declared = Some((name, separate_transient(read(cluster, context, storage).await)?));
    }
    Ok(Observed { declared, in_use })
}

fn declared_file(cluster: &StreamCluster) -> Option<String> {
    let url = parse_bucket_url(&cluster.spec.object_storage.as_ref()?.url).ok()?;
    Some(credentials_file(&url))
}

async fn read(
    cluster: &StreamCluster,
    context: &Context,
    storage: &ObjectStorage,
) -> Result<String, ReconcileError> {
    let credentials =
        read_secret(cluster, context, CREDENTIALS_FIELD, &storage.credentials_secret_ref).await?;
    let authority = read_secret(cluster, context, CA_FIELD, &storage.ca_secret_ref).await?;
    Ok(contents(credentials.as_ref(), authority.as_ref())?)
}

async fn read_secret(
    cluster: &StreamCluster,
    context: &Context,
    field: &str,
    reference: &Option<SecretRef>,
) -> Result<Option<Secret>, ReconcileError> {
    let Some(SecretRef { name }) = reference else { return Ok(None) };
    match named_secrets::read(cluster, context, field, name).await? {
        Some(secret) => Ok(Some(secret)),
        None => Err(unusable(field, &format!("there is no Secret {name:?}")).into()),
    }
}

/// Builds the file, which is a JSON object of strings. An error never quotes a value.
pub(super) fn contents(
    credentials: Option<&Secret>,
    authority: Option<&Secret>,
) -> Result<String, Condition> {
    let mut values = BTreeMap::new();
    if let Some(secret) = credentials {
        for (key, bytes) in secret.data.iter().flatten() {
            let Ok(text) = str::from_utf8(&bytes.0) else {
                return Err(unusable(CREDENTIALS_FIELD, &format!("its key {key:?} is not UTF-8")));
            };
            // A value that was read from a file often ends in a line break.
            values.insert(key.as_str(), text.trim());
        }
        if values.values().all(|value| value.is_empty()) {
            return Err(unusable(CREDENTIALS_FIELD, "the Secret is empty"));
        }
    }
    if let Some(secret) = authority {
        let bytes = secret.data.as_ref().and_then(|data| data.get(CA));
        match bytes.map(|bytes| str::from_utf8(&bytes.0)) {
            Some(Ok(pem)) if pem.contains("-----BEGIN CERTIFICATE-----") => values.insert(CA, pem),
            _ => return Err(unusable(CA_FIELD, "the Secret has no ca.crt with a PEM certificate")),
        };
    }
    let text = serde_json::to_string(&values).expect("strings are JSON");
    if text.len() > MAX_FILE_BYTES {
        let cause = format!("its credentials and its CA exceed {} KiB", MAX_FILE_BYTES >> 10);
        return Err(unusable("spec.objectStorage", &cause));
    }
    Ok(text)
}

fn unusable(field: &str, cause: &str) -> Condition {
    let message = format!(
        "{field} cannot be used: {cause}. The pods keep any credentials that they already have."
    );
    Condition::stalled("InvalidSecret", message)
}

/// A `stored` file is removed only once the coordinator has shown that the cluster does not need it.
pub(super) fn plan(observed: &Observed, stored: &Files) -> Plan {
    let is_needed = |name: &str| {
        observed.in_use.as_ref().is_none_or(|in_use| in_use.contains(name))
            || observed.declared.as_ref().is_some_and(|(declared, _)| declared == name)
    };
    let kept = stored.iter().filter(|(name, _)| is_credentials_file(name) && is_needed(name));
    let mut files = BTreeMap::from_iter(kept.map(|(name, text)| (name.into(), text.to_owned())));
    let fault = match &observed.declared {
        None => None,
        Some((_, Err(fault))) => Some(fault.clone()),
        Some((name, Ok(text))) => {
            let others = files.iter().filter(|(other, _)| *other != name);
            let other_bytes: usize = others.map(|(_, text)| text.len()).sum();
            if other_bytes + text.len() <= MAX_TOTAL_BYTES {
                files.insert(name.clone(), text.clone());
                None
            } else {
                let message = "The pods' Secrets have no room for this bucket's credentials until \
                               a coordinator says which earlier buckets it no longer needs.";
                Some(Condition::stalled("NoRoomForCredentials", message))
            }
        }
    };
    Plan { files, fault }
}

fn is_credentials_file(name: &str) -> bool {
    name.starts_with("object-storage-") && name.ends_with(".json")
}

/// Returns the files that a coordinator needs after it has accepted the cluster's spec: that of the
/// attached bucket, and that of the declared one, which it may attach at any moment. A coordinator
/// that is still recovering does not know yet which bucket is attached.
pub(super) fn in_use(
    cluster: &StreamCluster,
    described: &DescribeResponse,
) -> Option<BTreeSet<String>> {
    if described.cluster_id.is_none() || !described.waiting_for.is_empty() {
        return None;
    }
    let attached = described.object_storage.iter().map(|status| credentials_file(&status.url));
    Some(attached.chain(declared_file(cluster)).collect())
}
