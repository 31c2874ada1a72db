//! Restarts the brokers whose pods are outdated, without costing availability.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::{DeleteParams, Preconditions};

use super::{Survey, health, pods};
use crate::children::Children;
use crate::context::Context;
use crate::objects::stateful_set;
use crate::verdict::{Interruption, Verdict};

const REASON: &str = "RollingRestart";

#[derive(Debug)]
pub(super) enum Step<'a> {
    Done,
    Wait(Verdict),
    Restart(Vec<&'a Pod>),
}

pub(super) fn next_step(survey: &Survey) -> Step<'_> {
    let status = survey.brokers.status.as_ref();
    let status = status.filter(|it| it.observed_generation == survey.brokers.metadata.generation);
    if status.is_none_or(|it| it.update_revision.is_none()) {
        let message = format!("Waiting for Kubernetes to act on the StatefulSet {}.", survey.name);
        return Step::Wait(Verdict::waiting("AwaitingBrokers", message));
    }
    let outdated: Vec<_> =
        (survey.pods.brokers.iter().rev()).filter(|(_, pod)| survey.is_outdated(pod)).collect();
    let Some(&(next_id, next)) = outdated.first() else { return Step::Done };

    let (left, all) = (outdated.len(), survey.pods.brokers.len());
    let wait = |blocker: &str| {
        let message = format!("Still to restart: {left} of {all} brokers. {blocker}");
        Step::Wait(Verdict::waiting(REASON, message.trim_end()))
    };
    let (coordinators, their_pods) = (&survey.coordinators, &survey.pods.coordinators);
    let coordinators_roll = pods::unfinished_roll(coordinators, their_pods, survey.now);

    // The change may be what mends these, and waiting for them to be ready would wait for ever.
    let unready = outdated.iter().map(|(_, pod)| *pod);
    let unready: Vec<_> = unready
        .filter(|it| !pods::is_serving(it) && !pods::is_stopping(it) && !pods::is_out_of_touch(it))
        .collect();
    // A coordinator needs no broker to become ready, but it may need the room that one takes up.
    let may_go_first = coordinators_roll.is_none() || pods::lacks_room(coordinators, their_pods);
    if !unready.is_empty() && may_go_first {
        return Step::Restart(unready);
    }
    if let Some(cause) = coordinators_roll {
        return wait(&format!("Waiting for the coordinators to be up to date and ready. {cause}"));
    }

    let blocker = health::check_steady(survey).map(|verdict| verdict.message).or_else(|| {
        let mut brokers = survey.described.iter().flat_map(|it| &it.brokers);
        let next = brokers.find(|it| it.broker.as_ref().is_some_and(|it| it.id == *next_id))?;
        let blocker = &next.restart_blocker;
        (!blocker.is_empty()).then(|| format!("Broker {next_id} cannot stop yet: {blocker}"))
    });
    match blocker {
        None => Step::Restart(vec![next]),
        Some(blocker) => wait(&blocker),
    }
}

pub(super) async fn restart(
    children: &Children<'_>,
    context: &Context,
    survey: &Survey,
    pods: &[&Pod],
) -> Result<Verdict, Interruption> {
    let cluster = children.parent;
    for (&id, pod) in survey.pods.brokers.iter().filter(|(_, pod)| pods.contains(pod)) {
        // A policy may have changed since the spec was checked.
        match children
            .check_admission(&stateful_set::specimen(&survey.brokers, id), Some(pod))
            .await
        {
            Err(Interruption::Verdict(Verdict { reason, message, .. })) => {
                let name = pod.name_any();
                let message =
                    format!("Pod {name} is not restarted, since it could not come back. {message}");
                return Ok(Verdict::stalled(reason, message));
            }
            outcome => outcome?,
        }
        // The decision was about this very pod, in this very state.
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
    Ok(Verdict::waiting(REASON, format!("Restarting {} to bring it up to date.", names.join(", "))))
}
