//! Checks a spec against Kubernetes, with dry runs, before a pass applies it.

use std::collections::BTreeSet;

use super::addresses::{Addresses, Sighting};
use super::rollout::Rollout;
use super::{Observed, exposure, reclaim};
use crate::children::Children;
use crate::context::Context;
use crate::objects::{Component, Plan, deployment, network_policy, stateful_set};
use crate::verdict::Interruption;

/// Finds what is wrong with the spec before anything changes but the advertised Services, whose
/// addresses the rest depends on.
pub(super) async fn check<'a>(
    children: &Children<'a>,
    context: &Context,
    observed: &Observed,
    rollout: &Rollout,
    admits_clients: bool,
) -> Result<(Plan<'a>, Vec<Sighting>), Interruption> {
    let (running, coordinators) = (observed.running.as_ref(), observed.coordinators.as_ref());
    let mut plan = Plan::new(children.parent, &context.options)?;
    if let (Some(_), Some(coordinators)) = (&rollout.hold, coordinators) {
        plan.hold_back(coordinators);
    }
    if running.is_none() && observed.claims.is_empty() {
        reclaim::check_start(plan.cluster, context).await?;
    }
    let brokers = stateful_set::build(&plan, plan.cluster.spec.replicas, running);
    children.rehearse(&brokers).await?;
    children.rehearse_pod(&stateful_set::specimen(&brokers, 0)).await?;
    children.rehearse(&deployment::build(&plan, coordinators)).await?;
    let home = context.client.default_namespace();
    if let Some(policy) = network_policy::build(&plan, Component::Broker, home, &BTreeSet::new()) {
        children.rehearse(&policy).await?;
    }
    // A broker that is being emptied still serves.
    let count = running.and_then(|it| it.spec.as_ref()?.replicas).unwrap_or_default();
    let count = count.max(plan.cluster.spec.replicas);
    let told = running.map(Addresses::recorded);
    let mut sightings =
        exposure::inspect(children, context, &mut plan, count, told.as_ref()).await?;
    exposure::open_internal(children, &plan, &mut sightings).await?;
    if admits_clients {
        exposure::open_external(children, context, &plan, &observed.pods, &mut sightings).await?;
    }
    Ok((plan, sightings))
}
