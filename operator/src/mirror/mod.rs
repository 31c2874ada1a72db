//! The StreamMirror reconciler. It needs no finalizer: the cluster's reconciler removes a mirror
//! whose resource is gone, and that deletes no data.

pub(crate) mod credentials;
mod plan;

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;
use kube::runtime::controller::Action;
use millrace_crds::{StreamMirror, StreamMirrorStatus};
use millrace_metadata::mirror::Phase;

use crate::attachment::{self, Attachment, keeps_previous_status};
use crate::condition::{ReconcileError, TransientError, separate_transient};
use crate::context::Context;
use crate::coordinator_client::{coordinator_unavailable, rejection_condition};
use crate::report;
use plan::{ObservedMirror, Plan};

/// The lag in a mirror's status is at most this old.
const RECHECK_AFTER: Duration = Duration::from_secs(5);
const RECHECK_PROMOTED_AFTER: Duration = Duration::from_secs(60);

pub(crate) async fn reconcile(
    mirror: Arc<StreamMirror>,
    context: Arc<Context>,
) -> Result<Action, TransientError> {
    let (mirror, context) = (&*mirror, &*context);
    if mirror.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let report = plan::report(mirror, separate_transient(run(mirror, context).await)?);
    let is_promoted = is_promoted(&report.status);
    let action =
        report.condition.requeue(if is_promoted { RECHECK_PROMOTED_AFTER } else { RECHECK_AFTER });
    if !(is_promoted && keeps_previous_status(mirror, &report.condition)) {
        report::write(context, mirror, report).await?;
    }
    Ok(action)
}

fn is_promoted(status: &StreamMirrorStatus) -> bool {
    status.state.as_deref() == Some(Phase::Promoted.name())
}

/// Applies the spec, and returns what the mirror does afterwards.
async fn run(mirror: &StreamMirror, context: &Context) -> Result<ObservedMirror, ReconcileError> {
    let plan = plan::plan(mirror, attachment::observe(mirror, context).await?)?;
    apply(&plan, context).await?;
    observe_progress(mirror, &plan.attachment, context).await
}

async fn apply(plan: &Plan, context: &Context) -> Result<(), ReconcileError> {
    let Attachment { cluster, coordinator, .. } = &plan.attachment;
    if plan.wakes_cluster {
        context.clusters.wake(|other| other.metadata.uid == cluster.metadata.uid);
    }
    match coordinator.apply_mirror(plan.request.clone()).await?.rejection {
        Some(rejection) => Err(rejection_condition(rejection).into()),
        None => Ok(()),
    }
}

async fn observe_progress(
    mirror: &StreamMirror,
    attachment: &Attachment,
    context: &Context,
) -> Result<ObservedMirror, ReconcileError> {
    let described = attachment.coordinator.describe().await?;
    let (stored, progress) = (described.mirrors.into_iter())
        .filter_map(|described| Some((described.mirror?, described.progress)))
        .find(|(stored, _)| stored.name == mirror.name_any())
        .ok_or_else(|| coordinator_unavailable("it does not know the mirror yet"))?;
    let credentials_fault = match stored.phase() {
        Phase::Promoted => None,
        _ => separate_transient(credentials::check(mirror, &attachment.cluster, context).await)?
            .err(),
    };
    Ok(ObservedMirror { stored, progress, credentials_fault })
}
