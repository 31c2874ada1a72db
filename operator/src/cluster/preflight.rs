//! Finds what is wrong with a spec before anything changes, partly by dry runs against Kubernetes.

use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::PersistentVolume;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use millrace_crds::StreamCluster;

use super::observed::Observed;
use super::operator_rollout::Rollout;
use super::reclaim;
use crate::Options;
use crate::children::Children;
use crate::condition::{Condition, ReconcileError};
use crate::context::Context;
use crate::objects::{Component, ValidatedSpec, deployment, network_policy, stateful_set};

/// A valid spec, and the objects that Kubernetes must accept for it.
pub(super) struct Plan<'a> {
    validated: ValidatedSpec<'a>,
    brokers: StatefulSet,
    coordinators: Deployment,
    network_policy: Option<NetworkPolicy>,
}

pub(super) async fn run<'a>(
    children: &Children<'a>,
    context: &Context,
    observed: &Observed,
    rollout: &Rollout,
) -> Result<ValidatedSpec<'a>, ReconcileError> {
    let cluster = children.parent;
    let earlier_volumes = observe(cluster, context, observed).await?;
    let operator_namespace = context.client.default_namespace();
    let plan =
        plan(cluster, &context.options, operator_namespace, observed, rollout, &earlier_volumes)?;
    dry_run(children, &plan).await?;
    Ok(plan.validated)
}

/// For a cluster that would start empty, lists the volumes of earlier clusters of the same name.
async fn observe(
    cluster: &StreamCluster,
    context: &Context,
    observed: &Observed,
) -> kube::Result<Vec<PersistentVolume>> {
    if observed.brokers.is_some() || !observed.claims.is_empty() {
        return Ok(Vec::new());
    }
    reclaim::list_volumes(cluster, context).await
}

pub(super) fn plan<'a>(
    cluster: &'a StreamCluster,
    options: &Options,
    operator_namespace: &str,
    observed: &Observed,
    rollout: &Rollout,
    earlier_volumes: &[PersistentVolume],
) -> Result<Plan<'a>, Condition> {
    let mut validated = ValidatedSpec::new(cluster, options)?;
    if let (Some(_), Some(coordinators)) = (&rollout.hold, &observed.coordinators) {
        validated.hold_back(coordinators);
    }
    reclaim::check_start(cluster, earlier_volumes)?;
    Ok(Plan {
        brokers: stateful_set::build(&validated, cluster.spec.replicas, observed.brokers.as_ref()),
        coordinators: deployment::build(&validated, observed.coordinators.as_ref()),
        network_policy: network_policy::build(
            &validated,
            Component::Broker,
            operator_namespace,
            &BTreeSet::new(),
        ),
        validated,
    })
}

async fn dry_run(children: &Children<'_>, plan: &Plan<'_>) -> Result<(), ReconcileError> {
    children.dry_run(&plan.brokers).await?;
    children.dry_run_pod(&stateful_set::pod_for(&plan.brokers, 0)).await?;
    children.dry_run(&plan.coordinators).await?;
    if let Some(policy) = &plan.network_policy {
        children.dry_run(policy).await?;
    }
    Ok(())
}
