//! The StreamUser reconciler.

pub(crate) mod ca_delivery;
mod credentials;
mod deletion;
mod omissions;
mod plan;
mod secret;
mod settings;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use kube::runtime::controller::Action;
use millrace_crds::status::READY;
use millrace_crds::{StreamCluster, StreamUser};
use millrace_rpc::proto::AdminResult;
use millrace_rpc::proto::admin_rejection::Reason;

use crate::attachment::{self, Attachment, awaiting};
use crate::condition::{Condition, ReconcileError, TransientError, separate_transient};
use crate::confirmation::NOT_CONFIRMED;
use crate::context::Context;
use crate::finalizer::{self, Lifecycle};
use crate::report::{self, HasProgress, Report};
use crate::{connect, named_secrets};
use plan::{Observed, Plan};

/// No watch reports a change in the user's Secrets, or that a certificate is due for renewal.
const RECHECK_AFTER: Duration = Duration::from_secs(30);

pub(crate) async fn reconcile(
    user: Arc<StreamUser>,
    context: Arc<Context>,
) -> Result<Action, TransientError> {
    let (user, context) = (&*user, &*context);
    let outcome = match Lifecycle::of(user) {
        Lifecycle::New => return finalizer::add(user, context).await,
        Lifecycle::Live => run(user, context).await,
        Lifecycle::Deleting => match deletion::run(user, context).await {
            Ok(()) => return finalizer::remove(user, context).await,
            Err(error) => Err(error),
        },
        Lifecycle::Finalized => return Ok(Action::await_change()),
    };
    let (report, recheck_after) = match separate_transient(outcome)? {
        Ok(applied) => (applied.report, applied.recheck_after),
        Err(condition) => (Report::of_condition(user, condition), RECHECK_AFTER),
    };
    let action = report.condition.requeue(recheck_after);
    if !attachment::keeps_previous_status(user, &report.condition) {
        report::write(context, user, report).await?;
    }
    Ok(action)
}

/// Whether the user's own state, and not its cluster's, keeps its spec from being applied.
pub(crate) fn is_blocked(user: &StreamUser) -> bool {
    let reason = user
        .progress()
        .and_then(|progress| progress.condition(READY))
        .map(|ready| ready.reason.as_str());
    reason.is_some_and(|reason| {
        !matches!(reason, "Ready" | "AwaitingCluster" | "AwaitingCoordinator" | NOT_CONFIRMED)
    })
}

/// Returns the plan once it has been applied. No Secret is read until the cluster admits the user.
async fn run(user: &StreamUser, context: &Context) -> Result<Plan, ReconcileError> {
    let admitted = plan::admit(user, attachment::observe(user, context).await?)?;
    let observed = observe(user, &admitted.attachment.cluster, context).await?;
    let plan = plan::plan(&admitted, &observed)?;
    apply(user, &admitted.attachment, context, &plan).await?;
    Ok(plan)
}

async fn observe(
    user: &StreamUser,
    cluster: &StreamCluster,
    context: &Context,
) -> Result<Observed, ReconcileError> {
    let memory = context.memory(cluster);
    let authority = memory.lock().clients_ca.clone().ok_or_else(|| awaiting(cluster))?;
    let secret = secret::read(&context.api_beside::<Secret>(user), user).await?;
    let field = "spec.authentication.passwordSecretRef";
    let password_secret = match &user.spec.authentication.password_secret_ref {
        Some(reference) => named_secrets::read(user, context, field, &reference.name).await?,
        None => None,
    };
    let served_listeners = memory.lock().served_listeners.clone();
    let now = context.compare_clocks(cluster).time;
    Ok(Observed { authority, secret, password_secret, served_listeners, now })
}

/// A Secret must hold no credentials that the cluster does not know, so the coordinator comes first.
/// A dry run comes before that, so that the cluster does not replace a password with one that
/// Kubernetes then refuses to store.
async fn apply(
    user: &StreamUser,
    attachment: &Attachment,
    context: &Context,
    plan: &Plan,
) -> Result<(), ReconcileError> {
    let secrets = context.api_beside::<Secret>(user);
    if let Some(secret) = &plan.secret {
        secret::write(&secrets, secret, true).await?;
    }
    check_result(attachment.coordinator.apply_user(plan.request.clone()).await?)?;
    if let Some(secret) = &plan.secret {
        secret::write(&secrets, secret, false).await?;
        context.connect.connects.wake(|connect| connect::acts_as(connect, user));
    }
    context
        .memory(&attachment.cluster)
        .lock()
        .user_trust_hashes
        .insert(user.uid(), plan.trust_hash);
    Ok(())
}

fn check_result(result: AdminResult) -> Result<(), Condition> {
    let Some(rejection) = result.rejection else { return Ok(()) };
    let reason =
        if rejection.reason() == Reason::Owned { "NameTaken" } else { "RefusedByCoordinator" };
    Err(Condition::stalled(reason, rejection.message))
}
