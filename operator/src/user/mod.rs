//! The StreamUser reconciler.

mod login;
mod omissions;
mod secret;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::runtime::controller::Action;
use login::{Login, Occasion};
use millrace_crds::status::READY;
use millrace_crds::{
    Authentication, DeclaredUser, ListenerStatus, PasswordRef, StreamCluster, StreamUser,
    StreamUserStatus, UserAuthenticationType,
};
use millrace_metadata::access::principal;
use millrace_metadata::proto;
use millrace_rpc::proto::admin_rejection::Reason;
use millrace_rpc::proto::{AdminResult, ApplyUserRequest, ReleaseUserRequest};
use settings::Destination;

use crate::attachment::{self, Attached, awaiting, is_attached};
use crate::confirmation::NOT_CONFIRMED;
use crate::context::{Context, Memory};
use crate::report::HasProgress;
use crate::sharing::{self, Claim};
use crate::verdict::{Interruption, Verdict};
use crate::{connect, finalizer, named_secrets, report};

/// For what no watch reports: its Secrets, and the calendar.
const RECHECK_AFTER: Duration = Duration::from_secs(30);
/// A user that is later than this still has the overlap in which to get a new authority.
const MAX_BRIEFING: Duration = Duration::from_secs(10 * 60);

pub(crate) async fn reconcile(
    user: Arc<StreamUser>,
    context: Arc<Context>,
) -> kube::Result<Action> {
    let (user, context) = (&*user, &*context);
    let (mut status, mut pause) = (user.status.clone().unwrap_or_default(), RECHECK_AFTER);
    let converging = converge(user, context, &mut status, &mut pause);
    let releasing = revoke(user, context);
    let Some(verdict) = finalizer::around(user, context, converging, releasing).await? else {
        return Ok(Action::await_change());
    };
    if !attachment::still_stands(user, &verdict) {
        report::conclude(context, user, status, &verdict).await?;
    }
    Ok(verdict.next_pass(pause))
}

/// Whether its own state, and not its cluster's, keeps its spec from being applied.
pub(crate) fn is_held_up(user: &StreamUser) -> bool {
    let reason = user.progress().and_then(|it| it.condition(READY)).map(|it| it.reason.as_str());
    reason.is_some_and(|it| {
        !matches!(it, "Ready" | "AwaitingCluster" | "AwaitingCoordinator" | NOT_CONFIRMED)
    })
}

/// Whether each user's Secret follows the authority with that stamp, or has had its time. No
/// namespace may be able to stop a rotation.
pub(crate) fn are_all_briefed(
    context: &Context,
    cluster: &StreamCluster,
    memory: &mut Memory,
    stamp: u64,
) -> bool {
    let users = context.users.filter(|it| is_awaited(it, cluster));
    let uids: BTreeSet<_> = users.iter().map(|it| &it.metadata.uid).collect();
    memory.briefed_users.retain(|uid, _| uids.contains(uid));
    memory.briefing.take_if(|(earlier, _)| *earlier != stamp);
    let (_, began) = *memory.briefing.get_or_insert_with(|| (stamp, Instant::now()));
    let is_briefed = |it: &StreamUser| memory.briefed_users.get(&it.metadata.uid) == Some(&stamp);
    context.users.has_listed(&cluster.namespace().unwrap_or_default())
        && (began.elapsed() > MAX_BRIEFING || users.iter().all(|it| is_briefed(it)))
}

fn is_awaited(user: &StreamUser, cluster: &StreamCluster) -> bool {
    is_attached(user, cluster)
        && user.metadata.deletion_timestamp.is_none()
        && !is_held_up(user)
        && sharing::may_keep_user(cluster, &user.as_owner(), &user.user_name())
}

async fn converge(
    user: &StreamUser,
    context: &Context,
    status: &mut StreamUserStatus,
    pause: &mut Duration,
) -> Result<Verdict, Interruption> {
    if let Some(paused) = Verdict::paused(user) {
        return Ok(paused);
    }
    let (user, stall) = &omissions::review(user, status);
    let declared = user.declared().map_err(|cause| Verdict::stalled("InvalidSpec", cause))?;
    let (cluster, link) = attachment::attach(user, context, Claim::User(&declared)).await?;
    let memory = context.memory(&cluster);
    let listener = listener(user, &cluster)?;
    let authority = memory.lock().clients.clone().ok_or_else(|| awaiting(&cluster))?;

    let secrets = context.api_beside::<Secret>(user);
    let live = secret::read(&secrets, user).await?;
    let given = match &user.spec.authentication.password_secret_ref {
        Some(reference) => Some(given_password(user, context, reference).await?),
        None => None,
    };
    let (overlap, now) =
        (cluster.spec.certificates.overlap(), context.compare_clocks(&cluster).time);
    let is_requested = secret::is_rotation_requested(user, live.as_ref());
    // The end of the overlap is stored, and a wrong one would revoke too early or far too late.
    if is_requested
        && live.is_some()
        && !overlap.is_zero()
        && now.earliest < now.latest
        && user.spec.authentication.type_ != UserAuthenticationType::Scram
    {
        let message = "The certificate is replaced once the clocks agree; see the StreamCluster's \
                       status.warnings. With spec.certificates.overlap at 0s it is replaced at once.";
        return Ok(Verdict::waiting("ClockSkew", message));
    }
    let occasion = Occasion { signer: &authority.signer, is_requested, overlap, now };
    let login = login::settle(user, live.as_ref().and_then(secret::login), given, &occasion)
        .map_err(|_| awaiting(&cluster))?;
    let destination = Destination::new(&cluster, listener, authority.bundle());
    let wanted = secret::build(user, live.as_ref(), &login, &destination);

    // A Secret must hold nothing that the cluster does not know, and the cluster must not forget a
    // password for one that Kubernetes then refuses to store.
    let is_changed = live.as_ref() != Some(&wanted);
    if is_changed {
        secret::write(&secrets, &wanted, true).await?;
    }
    judge(link.apply_user(request(user, declared, &login)).await?)?;
    if is_changed {
        secret::write(&secrets, &wanted, false).await?;
        context.connect.connects.wake(|it| connect::acts_as(it, user));
    }

    omissions::record(user, status);
    status.principal = Some(principal(&user.user_name()));
    status.listener = Some(listener.name.clone());
    *pause = login.changes_in(now.earliest).map_or(*pause, |it| it.min(*pause));
    let mut memory = memory.lock();
    memory.briefed_users.insert(user.uid(), authority.stamp());
    if let Some(stall) = stall {
        return Ok(stall.clone());
    }
    if !memory.served_listeners.contains(&listener.name) {
        return Ok(awaiting(&cluster));
    }
    Ok(Verdict::ready(format!("The Secret {:?} holds what a client needs.", user.name_any())))
}

/// The one that its Secret's settings are for.
fn listener<'a>(
    user: &StreamUser,
    cluster: &'a StreamCluster,
) -> Result<&'a ListenerStatus, Verdict> {
    let kind = Authentication::from(user.spec.authentication.type_);
    let fits = |name: &String, authentication| {
        authentication == kind && user.spec.listener.as_ref().is_none_or(|it| it == name)
    };
    let mut published = cluster.status.iter().flat_map(|it| &it.listeners);
    match cluster.spec.listeners.iter().find(|it| fits(&it.name, it.authentication())) {
        Some(chosen) => published
            .find(|it| it.name == chosen.name && it.authentication == kind)
            .ok_or_else(|| awaiting(cluster)),
        None => {
            let named =
                user.spec.listener.as_ref().map(|it| format!(" {it:?}")).unwrap_or_default();
            let cluster = cluster.name_any();
            let message = format!(
                "The StreamCluster {cluster:?} has no listener{named} whose authentication.type is \
                 {kind:?}."
            );
            Err(Verdict::stalled("ListenerNotFound", message))
        }
    }
}

async fn given_password(
    user: &StreamUser,
    context: &Context,
    PasswordRef { name, key }: &PasswordRef,
) -> Result<String, Interruption> {
    let unusable = |cause: &str| {
        let message = format!("The key {key:?} of the Secret {name:?} is no password: {cause}.");
        Verdict::stalled("InvalidPassword", message)
    };
    let field = "spec.authentication.passwordSecretRef";
    let secret = named_secrets::read(user, context, field, name).await?;
    let secret = secret.ok_or_else(|| unusable("the Secret does not exist"))?;
    let bytes = secret.data.and_then(|mut it| it.remove(key));
    let bytes = bytes.ok_or_else(|| unusable("the Secret has no such key"))?;
    Ok(login::check_password(&bytes.0).map_err(unusable)?.to_owned())
}

fn request(user: &StreamUser, declared: DeclaredUser, login: &Login) -> ApplyUserRequest {
    let mut owner = user.as_owner();
    if user.cluster_namespace() != owner.namespace {
        owner.config_keys = sharing::reach(&declared);
    }
    let mut stated = proto::User { name: declared.name, ..Default::default() };
    match login {
        Login::Password(password) => {
            let credentials =
                millrace_sasl::derive_credentials(password.as_bytes(), owner.uid.as_bytes());
            stated.credentials = credentials.into_iter().map(Into::into).collect();
        }
        Login::Certificate { .. } => {
            stated.certificates = login.fingerprints().into_iter().map(Vec::from).collect();
        }
    }
    ApplyUserRequest {
        user: Some(proto::User { owner: Some(owner), ..stated }),
        rules: declared.rules.into_iter().map(Into::into).collect(),
        quota: Some(declared.quota.into()),
    }
}

fn judge(result: AdminResult) -> Result<(), Verdict> {
    let Some(refusal) = result.rejection else { return Ok(()) };
    let reason =
        if refusal.reason() == Reason::Owned { "NameTaken" } else { "RefusedByCoordinator" };
    Err(Verdict::stalled(reason, refusal.message))
}

/// The resource stays until its credentials are useless. The garbage collector takes the Secret.
async fn revoke(user: &StreamUser, context: &Context) -> Result<(), Interruption> {
    let Some(cluster) = attachment::fetch(user, context).await? else { return Ok(()) };
    let revoked = async {
        let (link, described) = attachment::describe(&cluster, context).await?;
        for owned in described.owned_users {
            // Whatever its uid: it may not have come to succeed an earlier resource of its name.
            let is_ours = owned.owner.as_ref().is_some_and(|it| {
                Some(&it.namespace) == user.metadata.namespace.as_ref()
                    && it.name == user.name_any()
            });
            if is_ours {
                let request = ReleaseUserRequest { name: owned.name, owner: owned.owner };
                judge(link.release_user(request).await?)?;
            }
        }
        Ok(())
    };
    let was_known = user.status.as_ref().is_some_and(|it| it.principal.is_some());
    match revoked.await {
        Err(Verdict { message, .. }) if was_known => {
            let message = format!("The user is not revoked yet. {message}");
            Err(Verdict::waiting("Deleting", message).into())
        }
        // The cluster's reconciler revokes a user whose resource has gone.
        Ok(()) | Err(_) => Ok(()),
    }
}
