//! Restarts the brokers whose pods are outdated, without costing availability.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{DeleteParams, Preconditions};

use super::workloads::ObservedWorkloads;
use super::{health, pods};
use crate::children::Children;
use crate::condition::{Condition, ReconcileError};
use crate::context::Context;
use crate::objects::stateful_set;

const REASON: &str = "RollingRestart";

#[derive(Debug)]
pub(super) enum Step<'a> {
    Done,
    Wait(Condition),
    Restart(Vec<&'a Pod>),
}

pub(super) fn plan(workloads: &ObservedWorkloads) -> Step<'_> {
    let status = workloads.brokers.status.as_ref();
    let status =
        status.filter(|status| status.observed_generation == workloads.brokers.metadata.generation);
    if status.is_none_or(|status| status.update_revision.is_none()) {
        let message =
            format!("Waiting for Kubernetes to act on the StatefulSet {}.", workloads.name);
        return Step::Wait(Condition::waiting("AwaitingBrokers", message));
    }
    let outdated: Vec<_> = (workloads.pods.brokers.iter().rev())
        .filter(|(_, pod)| workloads.is_outdated(pod))
        .collect();
    let Some(&(next_id, next)) = outdated.first() else { return Step::Done };

    let (left, all) = (outdated.len(), workloads.pods.brokers.len());
    let wait = |blocker: &str| {
        let message = format!("Still to restart: {left} of {all} brokers. {blocker}");
        Step::Wait(Condition::waiting(REASON, message.trim_end()))
    };
    let (coordinators, their_pods) = (&workloads.coordinators, &workloads.pods.coordinators);
    let coordinators_roll = pods::unfinished_replacement(coordinators, their_pods, workloads.now);

    // The change may be what fixes these pods, so waiting for them to be ready could take forever.
    let unready = outdated.iter().map(|(_, pod)| *pod);
    let unready: Vec<_> = unready
        .filter(|pod| {
            !pods::is_serving(pod) && !pods::is_stopping(pod) && !pods::is_node_unreachable(pod)
        })
        .collect();
    // A coordinator needs no broker to become ready, but it may need the resources that a broker
    // holds.
    let may_go_first = coordinators_roll.is_none() || pods::lacks_room(coordinators, their_pods);
    if !unready.is_empty() && may_go_first {
        return Step::Restart(unready);
    }
    if let Some(cause) = coordinators_roll {
        return wait(&format!("Waiting for the coordinators to be up to date and ready. {cause}"));
    }

    let blocker =
        health::check_steady(workloads).map(|condition| condition.message).or_else(|| {
            let mut brokers = workloads.described.iter().flat_map(|described| &described.brokers);
            let next = brokers
                .find(|entry| entry.broker.as_ref().is_some_and(|broker| broker.id == *next_id))?;
            let blocker = &next.restart_blocker;
            (!blocker.is_empty()).then(|| format!("Broker {next_id} cannot stop yet: {blocker}"))
        });
    match blocker {
        None => Step::Restart(vec![next]),
        Some(blocker) => wait(&blocker),
    }
}

/// Returns where the rolling restart stands, or `None` if every broker is up to date.
pub(super) async fn apply(
    children: &Children<'_>,
    context: &Context,
    workloads: &ObservedWorkloads,
    step: Step<'_>,
) -> Result<Option<Condition>, ReconcileError> {
    match step {
        Step::Done => Ok(None),
        Step::Wait(condition) => Ok(Some(condition)),
        Step::Restart(pods) => restart(children, context, workloads, &pods).await.map(Some),
    }
}

async fn restart(
    children: &Children<'_>,
    context: &Context,
    workloads: &ObservedWorkloads,
    pods: &[&Pod],
) -> Result<Condition, ReconcileError> {
    let cluster = children.parent;
    for (&id, pod) in workloads.pods.brokers.iter().filter(|(_, pod)| pods.contains(pod)) {
        // A policy may have changed since the spec was checked.
        match children
            .check_admission(&stateful_set::pod_for(&workloads.brokers, id), Some(pod))
            .await
        {
            Err(ReconcileError::Condition(Condition { reason, message, .. })) => {
                let name = pod.name_any();
                let message =
                    format!("Pod {name} is not restarted, since it could not come back. {message}");
                return Ok(Condition::stalled(reason, message));
            }
            outcome => outcome?,
        }
        // The decision holds only for this pod in the state that was observed.
        let unchanged = Preconditions { uid: pod.uid(), resource_version: pod.resource_version() };
        let params = DeleteParams::default().preconditions(unchanged);
        context.api_beside::<Pod>(cluster).delete(&pod.name_any(), &params).await?;
        tracing::info!(
            namespace = pod.namespace(),
            pod = pod.name_any(),
            "restarting an outdated broker"
        );
    }
    let names: Vec<_> = pods.iter().map(|pod| pod.name_any()).collect();
    Ok(Condition::waiting(
        REASON,
        format!("Restarting {} to bring it up to date.", names.join(", ")),
    ))
}
