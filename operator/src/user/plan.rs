//! Decides a StreamUser's credentials, its Secret, its request to the coordinator and its status.

use std::collections::BTreeSet;
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use millrace_crds::{
    Authentication, DeclaredUser, ListenerStatus, PasswordRef, StreamCluster, StreamUser,
    StreamUserStatus, UserAuthenticationType,
};
use millrace_metadata::access::principal;
use millrace_metadata::proto;
use millrace_rpc::proto::ApplyUserRequest;

use super::credentials::{self, Credentials, RenewalParameters};
use super::settings::Destination;
use super::{RECHECK_AFTER, omissions, secret};
use crate::attachment::{self, Attached, Attachment, ObservedCluster, awaiting};
use crate::clock::Time;
use crate::condition::Condition;
use crate::pki::CertificateAuthority;
use crate::report::Report;
use crate::sharing::{self, Usage};

/// A user whose spec is valid, and whose cluster admits it.
pub(super) struct AdmittedUser {
    /// The resource, with the restrictions that its spec omits and that stay in effect.
    user: StreamUser,
    /// Asks for the removal of those restrictions to be confirmed, if there are any.
    stall: Option<Condition>,
    declared: DeclaredUser,
    listener: ListenerStatus,
    pub attachment: Attachment,
}

pub(super) struct Observed {
    /// The CA that signs users' certificates.
    pub authority: CertificateAuthority,
    /// The Secret that the operator writes for the user.
    pub secret: Option<Secret>,
    /// The Secret that `passwordSecretRef` names.
    pub password_secret: Option<Secret>,
    /// The listeners that every live broker serves.
    pub served_listeners: BTreeSet<String>,
    pub now: Time,
}

pub(super) struct Plan {
    /// The Secret to write. It is absent if the existing one is up to date.
    pub secret: Option<Secret>,
    pub request: ApplyUserRequest,
    /// Identifies the CA that the Secret is built from.
    pub trust_hash: u64,
    /// What is reported if every write succeeds.
    pub report: Report<StreamUserStatus>,
    pub recheck_after: Duration,
}

pub(super) fn admit(
    user: &StreamUser,
    observed: Result<ObservedCluster, Condition>,
) -> Result<AdmittedUser, Condition> {
    if let Some(paused) = Condition::paused(user) {
        return Err(paused);
    }
    let (user, stall) = omissions::review(user, &user.status.clone().unwrap_or_default());
    let declared = user.declared().map_err(|cause| Condition::stalled("InvalidSpec", cause))?;
    let attachment = attachment::attach(&user, observed?, Usage::User(&declared))?;
    let listener = listener(&user, &attachment.cluster)?.clone();
    Ok(AdmittedUser { user, stall, declared, listener, attachment })
}

pub(super) fn plan(admitted: &AdmittedUser, observed: &Observed) -> Result<Plan, Condition> {
    let AdmittedUser { user, listener, attachment: Attachment { cluster, .. }, .. } = admitted;
    let credentials = plan_credentials(user, cluster, observed)?;
    let destination = Destination::new(cluster, listener, observed.authority.bundle());
    let secret = secret::build(user, observed.secret.as_ref(), &credentials, &destination);

    let mut status = user.status.clone().unwrap_or_default();
    omissions::record(user, &mut status);
    status.principal = Some(principal(&user.user_name()));
    status.listener = Some(listener.name.clone());
    let condition = match &admitted.stall {
        Some(stall) => stall.clone(),
        None if !observed.served_listeners.contains(&listener.name) => awaiting(cluster),
        None => {
            Condition::ready(format!("The Secret {:?} holds what a client needs.", user.name_any()))
        }
    };
    let next_revocation = credentials.changes_in(observed.now.earliest).unwrap_or(Duration::MAX);
    Ok(Plan {
        secret: (observed.secret.as_ref() != Some(&secret)).then_some(secret),
        request: request(user, admitted.declared.clone(), &credentials),
        trust_hash: observed.authority.trust_hash(),
        report: Report { status, condition },
        recheck_after: RECHECK_AFTER.min(next_revocation),
    })
}

fn plan_credentials(
    user: &StreamUser,
    cluster: &StreamCluster,
    observed: &Observed,
) -> Result<Credentials, Condition> {
    let given = match &user.spec.authentication.password_secret_ref {
        Some(reference) => Some(given_password(reference, observed.password_secret.as_ref())?),
        None => None,
    };
    let (live, now, overlap) =
        (observed.secret.as_ref(), observed.now, cluster.spec.certificates.overlap());
    let is_requested = secret::is_rotation_requested(user, live);
    // The end of the overlap is stored. By a wrong clock, the old certificate would be revoked too
    // early or far too late.
    if is_requested
        && live.is_some()
        && !overlap.is_zero()
        && now.earliest < now.latest
        && user.spec.authentication.type_ != UserAuthenticationType::Scram
    {
        let message = "The certificate is replaced once the clocks agree; see the StreamCluster's \
                       status.warnings. With spec.certificates.overlap at 0s it is replaced at once.";
        return Err(Condition::waiting("ClockSkew", message));
    }
    let parameters =
        RenewalParameters { signer: &observed.authority.signer, is_requested, overlap, now };
    credentials::renew(user, live.and_then(secret::credentials), given, &parameters)
        .map_err(|_| awaiting(cluster))
}

fn given_password(
    PasswordRef { name, key }: &PasswordRef,
    secret: Option<&Secret>,
) -> Result<String, Condition> {
    let unusable = |cause: &str| {
        let message =
            format!("The key {key:?} of the Secret {name:?} is not a valid password: {cause}.");
        Condition::stalled("InvalidPassword", message)
    };
    let secret = secret.ok_or_else(|| unusable("the Secret does not exist"))?;
    let bytes = secret.data.as_ref().and_then(|data| data.get(key));
    let bytes = bytes.ok_or_else(|| unusable("the Secret has no such key"))?;
    Ok(credentials::check_password(&bytes.0).map_err(unusable)?.to_owned())
}

/// Chooses the listener that the settings in the user's Secret point to.
pub(super) fn listener<'a>(
    user: &StreamUser,
    cluster: &'a StreamCluster,
) -> Result<&'a ListenerStatus, Condition> {
    let kind = Authentication::from(user.spec.authentication.type_);
    let fits = |name: &String, authentication| {
        authentication == kind && user.spec.listener.as_ref().is_none_or(|wanted| wanted == name)
    };
    let mut published = cluster.status.iter().flat_map(|status| &status.listeners);
    match cluster
        .spec
        .listeners
        .iter()
        .find(|listener| fits(&listener.name, listener.authentication()))
    {
        Some(chosen) => published
            .find(|listener| listener.name == chosen.name && listener.authentication == kind)
            .ok_or_else(|| awaiting(cluster)),
        None => {
            let named =
                user.spec.listener.as_ref().map(|name| format!(" {name:?}")).unwrap_or_default();
            let cluster = cluster.name_any();
            let message = format!(
                "The StreamCluster {cluster:?} has no listener{named} whose authentication.type is \
                 {kind:?}."
            );
            Err(Condition::stalled("ListenerNotFound", message))
        }
    }
}

fn request(
    user: &StreamUser,
    declared: DeclaredUser,
    credentials: &Credentials,
) -> ApplyUserRequest {
    let mut owner = user.as_owner();
    if user.cluster_namespace() != owner.namespace {
        owner.config_keys = sharing::acl_prefixes(&declared);
    }
    let mut stated = proto::User { name: declared.name, ..Default::default() };
    match credentials {
        Credentials::Password(password) => {
            let credentials =
                millrace_sasl::derive_credentials(password.as_bytes(), owner.uid.as_bytes());
            stated.credentials = credentials.into_iter().map(Into::into).collect();
        }
        Credentials::Certificate { .. } => {
            stated.certificates = credentials.fingerprints().into_iter().map(Vec::from).collect();
        }
    }
    ApplyUserRequest {
        user: Some(proto::User { owner: Some(owner), ..stated }),
        rules: declared.rules.into_iter().map(Into::into).collect(),
        quota: Some(declared.quota.into()),
    }
}
