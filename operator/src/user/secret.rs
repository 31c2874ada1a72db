//! The Secret that the operator writes for a StreamUser.

use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::PostParams;
use kube::{Api, Resource, ResourceExt};
use millrace_crds::{ROTATE_ANNOTATION, StreamUser};

use super::credentials::{Credentials, check_password};
use super::settings::{self, Destination};
use crate::condition::{Condition, ReconcileError};
use crate::objects::secret::{CA, Files, REQUEST_ANNOTATION, TLS};
use crate::objects::{MANAGED_BY_LABEL, OPERATOR_NAME};

const PASSWORD: &str = "password";
/// Names the StreamUser. The cluster's label is not used, since the cluster would treat the Secret
/// as its own.
const USER_ANNOTATION: &str = "millrace.dev/user";
const PREVIOUS_CERTIFICATES_ANNOTATION: &str = "millrace.dev/earlier-certificates";

/// Fails if a Secret of that name exists and does not belong to this user.
pub(super) async fn read(
    api: &Api<Secret>,
    user: &StreamUser,
) -> Result<Option<Secret>, ReconcileError> {
    let live = api.get_opt(&user.name_any()).await?;
    if let Some(live) = &live {
        check_ownership(user, &live.metadata)?;
    }
    Ok(live)
}

/// Fails if the Secret has been created or changed since it was read.
pub(super) async fn write(api: &Api<Secret>, wanted: &Secret, dry_run: bool) -> kube::Result<()> {
    let params = PostParams { dry_run, field_manager: Some(OPERATOR_NAME.into()) };
    match wanted.resource_version() {
        Some(_) => api.replace(&wanted.name_any(), &params, wanted).await.map(drop),
        None => api.create(&params, wanted).await.map(drop),
    }
}

/// The Secret is the user's if the user controls it, or if the operator created it and it has lost
/// its owner, as in a restore.
pub(super) fn check_ownership(user: &StreamUser, live: &ObjectMeta) -> Result<(), Condition> {
    let name = user.name_any();
    let owners = live.owner_references.as_deref().unwrap_or_default();
    let is_marked =
        live.annotations.as_ref().and_then(|annotations| annotations.get(USER_ANNOTATION))
            == Some(&name);
    let is_leaving = match owners.iter().find(|owner| owner.controller == Some(true)) {
        Some(owner) if Some(&owner.uid) == user.metadata.uid.as_ref() => false,
        // An earlier resource of this name left it to the garbage collector.
        Some(owner) if owner.kind == "StreamUser" && owner.name == name => true,
        None if is_marked && owners.is_empty() => false,
        _ => {
            let message = format!(
                "The Secret {name:?} exists and does not belong to this user. Delete it, or give \
                 this resource another name and set spec.userName."
            );
            return Err(Condition::stalled("NameTaken", message));
        }
    };
    if is_leaving || live.deletion_timestamp.is_some() {
        let message = format!("Waiting for the old Secret {name:?} to be deleted.");
        return Err(Condition::waiting("AwaitingDeletion", message));
    }
    Ok(())
}

pub(super) fn is_rotation_requested(user: &StreamUser, live: Option<&Secret>) -> bool {
    let served = live.and_then(|secret| secret.annotations().get(REQUEST_ANNOTATION));
    user.annotations().get(ROTATE_ANNOTATION).is_some_and(|request| Some(request) != served)
}

pub(super) fn credentials(live: &Secret) -> Option<Credentials> {
    if let Some(password) = live.data.as_ref()?.get(PASSWORD) {
        return Some(Credentials::Password(check_password(&password.0).ok()?.to_owned()));
    }
    let previous = live.annotations().get(PREVIOUS_CERTIFICATES_ANNOTATION);
    let previous = previous.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
    Some(Credentials::Certificate { leaf: Files::of(live).credential(TLS), previous })
}

/// Keeps the labels and annotations that others have put on `live`.
pub(super) fn build(
    user: &StreamUser,
    live: Option<&Secret>,
    credentials: &Credentials,
    destination: &Destination,
) -> Secret {
    let mut secret = live.cloned().unwrap_or_default();
    (secret.metadata.name, secret.metadata.namespace) = (Some(user.name_any()), user.namespace());
    if secret.owner_references().is_empty() {
        secret.owner_references_mut().extend(user.controller_owner_ref(&()));
    }
    secret.labels_mut().insert(MANAGED_BY_LABEL.into(), OPERATOR_NAME.into());
    let annotations = secret.annotations_mut();
    annotations.insert(USER_ANNOTATION.into(), user.name_any());
    if let Some(request) = user.annotations().get(ROTATE_ANNOTATION) {
        annotations.insert(REQUEST_ANNOTATION.into(), request.clone());
    }
    annotations.remove(PREVIOUS_CERTIFICATES_ANNOTATION);

    let (mut files, name) = (Files::default(), user.user_name());
    match credentials {
        Credentials::Password(password) => files.set(PASSWORD, password),
        Credentials::Certificate { leaf, previous } => {
            files.set_credential(TLS, leaf);
            if !previous.is_empty() {
                let text = serde_json::to_string(previous).expect("bytes and times are JSON");
                annotations.insert(PREVIOUS_CERTIFICATES_ANNOTATION.into(), text);
            }
        }
    }
    let directory = user.spec.mount_path.as_deref();
    files.set("bootstrap.servers", &destination.listener.bootstrap_servers);
    files.set(CA, &destination.authorities);
    files.set("client.properties", settings::java(&name, credentials, destination));
    files.set("librdkafka.conf", settings::librdkafka(&name, credentials, destination, directory));
    files.set("username", name);
    Secret { data: Some(files.into_data()), ..secret }
}
