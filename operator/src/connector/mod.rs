//! The StreamConnector reconciler.

mod attempts;
pub(crate) mod deletion;
mod handover;
mod plan;
mod runtime_state;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::runtime::controller::Action;
use millrace_crds::{StreamConnect, StreamConnector, StreamConnectorStatus};
use millrace_metadata::Config;
use serde_json::json;

use crate::condition::{Condition, TransientError, separate_transient};
use crate::connect::Workers;
use crate::connect::rest::{RestClient, StoredConnector};
use crate::context::Context;
use crate::finalizer::{self, Lifecycle};
use crate::objects::connect::files;
use crate::report::{self, Report};
pub(crate) use attempts::Attempts;
use plan::{Changes, Observed, Outcome, Plan};
use runtime_state::Step;

/// Connect cannot be watched, so it is polled at this interval.
const RECHECK_AFTER: Duration = Duration::from_secs(10);
const POSTPONE_BY: Duration = Duration::from_secs(1);

pub(crate) async fn reconcile(
    connector: Arc<StreamConnector>,
    context: Arc<Context>,
) -> Result<Action, TransientError> {
    let (connector, context) = (&*connector, &*context);
    let is_deleted = match Lifecycle::of(connector) {
        Lifecycle::New => return finalizer::add(connector, context).await,
        Lifecycle::Live => false,
        Lifecycle::Deleting => true,
        Lifecycle::Finalized => return Ok(Action::await_change()),
    };
    let host = match find_connect(connector, context).await? {
        Some(connect) => {
            // The workers are unknown just after the operator has started, and then the status is
            // probably still right.
            let Some(workers) = context.connect.workers(&connect) else {
                return Ok(Action::requeue(POSTPONE_BY));
            };
            let Some(permit) = context.connect.try_acquire_permit(&connect) else {
                return Ok(Action::requeue(POSTPONE_BY));
            };
            Some((connect, workers, permit))
        }
        None => None,
    };
    let report = match (&host, is_deleted) {
        (Some((connect, workers, _)), false) => run(connector, connect, workers, context).await,
        (None, false) => plan::connect_not_found(connector),
        (Some((connect, workers, _)), true) => {
            match separate_transient(deletion::run(connector, connect, workers, context).await)? {
                Ok(()) => return finalizer::remove(connector, context).await,
                Err(Condition { message, .. }) => {
                    let message = format!("The connector is not deleted yet. {message}");
                    Report::of_condition(connector, Condition::waiting("Deleting", message))
                }
            }
        }
        (None, true) => return finalizer::remove(connector, context).await,
    };
    let action = report.condition.requeue(RECHECK_AFTER);
    report::write(context, connector, report).await?;
    Ok(action)
}

async fn run(
    connector: &StreamConnector,
    connect: &StreamConnect,
    workers: &Workers,
    context: &Context,
) -> Report<StreamConnectorStatus> {
    let (rest, attempts) = (RestClient(workers), &context.connect.attempts);
    let observed = observe(connector, &rest, attempts).await;
    let Plan { status, changes } = plan::plan(connector, connect, workers, &observed);
    let outcome = async {
        let changes = changes?;
        if let Some(config) = &changes.handover_config {
            let stored = observed.stored.as_ref().ok().and_then(Option::as_ref);
            handover::run(connector, context, &rest, config, stored).await?;
        }
        apply(connector, &rest, attempts, changes).await
    };
    plan::report(status, outcome.await)
}

async fn observe(
    connector: &StreamConnector,
    rest: &RestClient<'_>,
    attempts: &Attempts,
) -> Observed {
    let stored = rest.stored(&connector.name_any()).await;
    let reported = match &stored {
        Ok(_) => rest.reported(&connector.name_any()).await,
        Err(unavailable) => Err(unavailable.clone()),
    };
    Observed {
        stored,
        reported,
        since_change: attempts.since_change(connector),
        rejection: attempts.rejection(connector),
        now: Timestamp::now(),
    }
}

async fn apply(
    connector: &StreamConnector,
    rest: &RestClient<'_>,
    attempts: &Attempts,
    changes: Changes,
) -> Result<Outcome, Condition> {
    let (name, wanted) = (connector.name_any(), connector.spec.state);
    let mut rejection = None;
    if let Some(config) = &changes.config {
        let sent = match changes.exists {
            true => rest.configure(&name, config).await,
            false => rest.create(&name, config, wanted).await,
        };
        let Err(failure) = sent else {
            attempts.record_change(connector);
            return Ok(Outcome::Configured);
        };
        attempts.record_rejection(connector, failure.clone());
        if !changes.is_managed {
            return Err(failure);
        }
        rejection = Some(failure);
    }
    if matches!(changes.step, Some(Step::SetState | Step::SetStateAndRestart)) {
        rest.set_state(&name, wanted).await?;
    }
    if matches!(changes.step, Some(Step::RestartFailed | Step::SetStateAndRestart)) {
        rest.restart_failed(&name).await?;
    }
    if changes.step.is_some() {
        attempts.record_change(connector);
    }
    Ok(Outcome::StepTaken {
        backoff: changes.backoff,
        condition: rejection.unwrap_or(changes.condition),
    })
}

pub(crate) fn belongs_to(connector: &StreamConnector, connect: &StreamConnect) -> bool {
    connector.metadata.namespace == connect.metadata.namespace
        && Some(&connector.spec.connect_ref.name) == connect.metadata.name.as_ref()
}

/// Returns `None` if the StreamConnect is gone or being deleted.
async fn find_connect(
    connector: &StreamConnector,
    context: &Context,
) -> kube::Result<Option<Arc<StreamConnect>>> {
    let (namespace, name) =
        (connector.namespace().unwrap_or_default(), &connector.spec.connect_ref.name);
    let connect = match context.connect.connects.get(&namespace, name) {
        Some(connect) => Some(connect),
        None => context.api_in(&namespace).get_opt(name).await?.map(Arc::new),
    };
    Ok(connect.filter(|connect| connect.metadata.deletion_timestamp.is_none()))
}

/// Whether the stored connector has the setting which says that a StreamConnector manages it.
fn is_marked(stored: &StoredConnector, connect: &str, name: &str) -> bool {
    stored.config.get(StreamConnector::OWNER_SETTING)
        == Some(&json!(StreamConnector::owner_value(connect, name)))
}

/// Adds a placeholder for each setting that comes from a Secret.
fn with_placeholders(connector: &StreamConnector, mut config: Config) -> Config {
    let sources = &connector.spec.secret_config;
    config.extend(sources.iter().map(|(key, source)| (key.clone(), files::placeholder(source))));
    config
}
