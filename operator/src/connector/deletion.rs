//! Deletes a connector from Connect, unless it may be in the middle of a rename.

use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use millrace_crds::{ConnectorState, StreamConnect, StreamConnector};

use super::{handover, is_marked};
use crate::condition::{Condition, ReconcileError};
use crate::connect::Workers;
use crate::connect::rest::RestClient;
use crate::context::Context;
use crate::deletion::grace_period_end;

/// A connector that a StreamConnector created or adopted.
pub(super) struct Observed {
    pub has_tasks: bool,
    pub grace_period_end: Option<Timestamp>,
    /// The StreamConnector that has yet to take over this connector's offsets.
    pub successor: Option<String>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Plan {
    Delete,
    /// The connector must stay for now. `stop` is set while it still has tasks.
    Keep {
        stop: bool,
        condition: Condition,
    },
}

/// Succeeds once the finalizer may be removed. If no worker is ready, that is at once, and the
/// StreamConnect's reconciler deletes the connector later.
pub(super) async fn run(
    connector: &StreamConnector,
    connect: &StreamConnect,
    workers: &Workers,
    context: &Context,
) -> Result<(), ReconcileError> {
    if workers.is_any_ready() {
        let grace_period_end = grace_period_end(connector, context, Timestamp::now());
        remove(&RestClient(workers), context, connect, &connector.name_any(), grace_period_end)
            .await?;
    }
    Ok(())
}

/// Deletes the connector if a StreamConnector created or adopted it, and returns whether it did.
pub(crate) async fn remove(
    rest: &RestClient<'_>,
    context: &Context,
    connect: &StreamConnect,
    name: &str,
    grace_period_end: Option<Timestamp>,
) -> Result<bool, ReconcileError> {
    let Some(observed) = observe(rest, context, connect, name, grace_period_end).await? else {
        return Ok(false);
    };
    apply(rest, name, plan(observed)).await?;
    Ok(true)
}

async fn observe(
    rest: &RestClient<'_>,
    context: &Context,
    connect: &StreamConnect,
    name: &str,
    grace_period_end: Option<Timestamp>,
) -> Result<Option<Observed>, ReconcileError> {
    let stored = rest.stored(name).await?;
    let Some(stored) = stored.filter(|stored| is_marked(stored, &connect.name_any(), name)) else {
        return Ok(None);
    };
    let mut successor = None;
    if grace_period_end.is_none() {
        let resources =
            context.api_beside::<StreamConnector>(connect).list(&Default::default()).await?;
        successor =
            handover::find_successor(name, &rest.all_stored().await?, &resources.items, connect);
    }
    Ok(Some(Observed { has_tasks: !stored.tasks.is_empty(), grace_period_end, successor }))
}

pub(super) fn plan(observed: Observed) -> Plan {
    let cause = match (observed.grace_period_end, observed.successor) {
        (Some(end), _) => format!("It is stopped until {end}, in case it is being renamed."),
        (None, Some(successor)) => format!(
            "It is stopped until the StreamConnector {successor:?} has taken over its offsets."
        ),
        (None, None) => return Plan::Delete,
    };
    Plan::Keep { stop: observed.has_tasks, condition: Condition::waiting("Deleting", cause) }
}

/// Succeeds once the connector is deleted.
async fn apply(rest: &RestClient<'_>, name: &str, plan: Plan) -> Result<(), Condition> {
    let Plan::Keep { stop, condition } = plan else { return rest.delete(name).await };
    if stop {
        rest.set_state(name, ConnectorState::Stopped).await?;
    }
    Err(condition)
}
