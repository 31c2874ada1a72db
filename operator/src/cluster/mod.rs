//! The StreamCluster reconciler.

mod deletion;
mod health;
mod pods;
mod racks;
mod released;
mod roll;
#[cfg(test)]
mod tests;
mod trust;

use std::sync::Arc;
use std::time::Duration;

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use kube::runtime::controller::Action;
use millrace_cluster::{ClusterId, proto};
use millrace_crds::{StreamCluster, StreamClusterStatus};
use millrace_rpc::proto::{ApplySpecRequest, DescribeResponse};

use crate::children::Children;
use crate::context::Context;
use crate::link::Link;
use crate::objects::{Component, Plan, deployment, disruption_budget, rbac, service, stateful_set};
use crate::verdict::{Interruption, State, Verdict};
use crate::{finalizer, report};
use pods::Pods;
use racks::Racks;

/// For what no watch reports: the coordinator's view, nodes' labels, Secrets and roles.
const RECHECK_AFTER: Duration = Duration::from_secs(15);

/// A cluster as one pass found it, having applied the spec.
struct Survey {
    name: String,
    brokers: StatefulSet,
    coordinators: Deployment,
    pods: Pods,
    described: Result<DescribeResponse, Verdict>,
}

pub(crate) async fn reconcile(
    cluster: Arc<StreamCluster>,
    context: Arc<Context>,
) -> kube::Result<Action> {
    let (cluster, context) = (&*cluster, &*context);
    let api = context.api_beside(cluster);
    let mut status = cluster.status.clone().unwrap_or_default();
    let pass = match (cluster.metadata.deletion_timestamp.is_some(), finalizer::is_held(cluster)) {
        (false, true) => converge(cluster, context, &mut status).await,
        (false, false) => {
            return finalizer::set(&api, cluster, true).await.map(|()| Action::await_change());
        }
        (true, true) => match deletion::carry_out(cluster, context).await {
            Ok(()) => {
                context.forget(cluster);
                return finalizer::set(&api, cluster, false).await.map(|()| Action::await_change());
            }
            Err(interruption) => Err(interruption),
        },
        (true, false) => return Ok(Action::await_change()),
    };
    let verdict = Interruption::settle(pass).map_err(|error| *error)?;
    report::conclude(context, cluster, status, |it| &mut it.progress, &verdict).await?;
    Ok(verdict.next_pass(RECHECK_AFTER))
}

/// A bad spec changes nothing, but a cluster that runs on its last good one is still looked after:
/// its certificates are renewed and its topics served.
async fn converge(
    cluster: &StreamCluster,
    context: &Context,
    status: &mut StreamClusterStatus,
) -> Result<Verdict, Interruption> {
    let memory = context.memory(cluster);
    let children = Children { client: &context.client, cluster, memory: &memory };
    let running = children.get::<StatefulSet>(&Component::Broker.name(cluster)).await?;
    let plan = match check(&children, context, running.as_ref()).await {
        Err(Interruption::Verdict(fault)) if running.is_some() => Err(fault),
        checked => Ok(checked?),
    };

    let pods = Pods::list(cluster, context).await?;
    let link = trust::establish(&children, pods.coordinator_addresses()).await?;
    apply_surroundings(&children).await?;
    status.listeners = service::listeners(cluster);
    status.selector = Some(Component::Broker.selector_text(cluster));
    status.replicas = Some(pods.brokers.len() as i32);
    status.ready_replicas =
        Some(pods.brokers.values().filter(|it| pods::is_ready(it)).count() as i32);

    let mut racks = running.as_ref().map(Racks::recorded).unwrap_or_default();
    let declared = match &plan {
        Ok(plan) => {
            let located = racks.located(cluster, &pods, context).await?;
            declare(&link, plan, &located).await.map(|()| racks = located)
        }
        Err(fault) => Err(fault.clone()),
    };
    let refusal = declared.clone().err().filter(|verdict| verdict.state == State::Stalled);
    let described = match &declared {
        Err(unanswered) if refusal.is_none() => Err(unanswered.clone()),
        _ => link.describe().await,
    };

    let replicas = replicas(cluster.spec.replicas, running.as_ref(), &declared, &described);
    memory.lock().may_place_topics = described.as_ref().is_ok_and(|it| racks.cover(it, replicas));
    if let Ok(described) = &described {
        if let Some(id) = described.cluster_id {
            status.cluster_id = Some(ClusterId::from(id).to_string());
        }
        let of_spec = plan.iter().flat_map(|plan| &plan.warnings).chain(&described.warnings);
        status.progress.warnings = of_spec.cloned().chain(racks.warnings(cluster, &pods)).collect();
        released::sweep(cluster, context, &link, described).await?;
    }

    let plan = plan?;
    if let (Some(refusal), Some(_)) = (&refusal, &running) {
        return Ok(refusal.clone());
    }
    let mut brokers = stateful_set::build(&plan, replicas, running.as_ref());
    racks.record(&mut brokers);
    let survey = Survey {
        name: Component::Broker.name(cluster),
        coordinators: children.apply(&deployment::build(&plan)).await?,
        brokers: children.apply(&brokers).await?,
        pods,
        described,
    };
    if let Some(refusal) = refusal {
        return Ok(refusal);
    }

    let verdict = match roll::next_step(&survey) {
        roll::Step::Restart(pods) => roll::restart(cluster, context, &pods).await?,
        roll::Step::Wait(verdict) => verdict,
        roll::Step::Done => health::check(&survey).unwrap_or_else(|| {
            Verdict::ready(format!("{replicas} of {replicas} brokers are ready."))
        }),
    };
    Ok(match stateful_set::storage_difference(&cluster.spec.storage, &survey.brokers) {
        Some(remedy) => Verdict::stalled(
            "StorageChangeUnsupported",
            format!(
                "Volumes cannot be changed: {remedy}, or, if they hold nothing of value, delete \
                 the cluster with its claims and create it again. The rest of the spec is applied. \
                 {}",
                verdict.message
            ),
        ),
        None => verdict,
    })
}

/// Finds what is wrong with the spec before anything changes.
async fn check<'a>(
    children: &Children<'a>,
    context: &Context,
    running: Option<&StatefulSet>,
) -> Result<Plan<'a>, Interruption> {
    let plan = Plan::new(children.cluster, &context.options)?;
    children.rehearse(&stateful_set::build(&plan, plan.cluster.spec.replicas, running)).await?;
    children.rehearse(&deployment::build(&plan)).await?;
    Ok(plan)
}

/// The objects that do not depend on the spec.
async fn apply_surroundings(children: &Children<'_>) -> Result<(), Interruption> {
    let cluster = children.cluster;
    children.apply(&rbac::account(cluster)).await?;
    children.apply(&rbac::role(cluster)).await?;
    children.apply(&rbac::binding(cluster)).await?;
    children.apply(&service::bootstrap(cluster)).await?;
    for component in Component::BOTH {
        children.apply(&service::headless(cluster, component)).await?;
        children.apply(&disruption_budget::build(cluster, component)).await?;
    }
    Ok(())
}

async fn declare(link: &Link, plan: &Plan<'_>, racks: &Racks) -> Result<(), Verdict> {
    let spec = proto::Spec {
        size: plan.cluster.spec.replicas.unsigned_abs(),
        config: plan.config.clone().into_iter().collect(),
        racks: racks.known().collect(),
    };
    match link.apply_spec(ApplySpecRequest { spec: Some(spec) }).await?.refusal {
        Some(refusal) => Err(Verdict::stalled(
            "RefusedByCoordinator",
            format!("The cluster keeps running as it was: {}", refusal.message),
        )),
        None => Ok(()),
    }
}

/// Brokers go only once the coordinator has accepted the smaller size.
fn replicas(
    wanted: i32,
    running: Option<&StatefulSet>,
    declared: &Result<(), Verdict>,
    described: &Result<DescribeResponse, Verdict>,
) -> i32 {
    if declared.is_ok() {
        return wanted;
    }
    let registered =
        described.iter().flat_map(|it| &it.brokers).filter_map(|it| it.broker.as_ref());
    let registered = registered.map(|broker| broker.id.saturating_add(1)).max();
    let present = running.and_then(|it| it.spec.as_ref()?.replicas).or(registered);
    wanted.max(present.unwrap_or_default())
}
