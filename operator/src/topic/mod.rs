//! The StreamTopic reconciler.

mod deletion;
mod plan;
pub(crate) mod successors;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::runtime::controller::Action;
use millrace_crds::{StreamTopic, StreamTopicStatus};

use crate::attachment::{self, keeps_previous_status};
use crate::condition::{TransientError, separate_transient};
use crate::context::Context;
use crate::deletion::grace_period_end;
use crate::finalizer::{self, Lifecycle};
use crate::report::{self, Report};
use plan::Plan;

/// A change in the cluster's status also triggers a pass, so this interval only catches the rest.
const RECHECK_AFTER: Duration = Duration::from_secs(60);

pub(crate) async fn reconcile(
    topic: Arc<StreamTopic>,
    context: Arc<Context>,
) -> Result<Action, TransientError> {
    let (topic, context) = (&*topic, &*context);
    let report = match Lifecycle::of(topic) {
        Lifecycle::New => return finalizer::add(topic, context).await,
        Lifecycle::Live => {
            let observed = attachment::observe(topic, context).await?;
            apply(topic, plan::plan(topic, observed)).await
        }
        Lifecycle::Deleting => match separate_transient(deletion::run(topic, context).await)? {
            Ok(()) => return finalizer::remove(topic, context).await,
            Err(condition) => Report::of_condition(topic, condition),
        },
        Lifecycle::Finalized => return Ok(Action::await_change()),
    };
    let condition = report.condition.clone();
    if !keeps_previous_status(topic, &condition) {
        report::write(context, topic, report).await?;
    }
    if condition.reason == "NameTaken" {
        let is_deleted = |other: &StreamTopic| other.metadata.deletion_timestamp.is_some();
        context.topics.wake(|other| is_deleted(other) && successors::share_name(other, topic));
    }
    // During the grace period, every change that could alter the outcome triggers a pass by itself.
    let now = Timestamp::now();
    Ok(match grace_period_end(topic, context, now) {
        Some(end) => Action::requeue(end.duration_since(now).unsigned_abs().min(RECHECK_AFTER)),
        None => condition.requeue(RECHECK_AFTER),
    })
}

async fn apply(topic: &StreamTopic, plan: Plan) -> Report<StreamTopicStatus> {
    match plan {
        Plan::Report(report) => report,
        Plan::Apply(attachment, request) => match attachment.coordinator.apply_topic(request).await
        {
            Ok(result) => plan::report(topic, result, attachment.expired_certificate.as_deref()),
            Err(condition) => Report::of_condition(topic, condition),
        },
    }
}
