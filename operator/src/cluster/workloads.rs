//! The brokers' StatefulSet and the coordinators' Deployment.

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use millrace_crds::StreamClusterSpec;
use millrace_rpc::proto::DescribeResponse;

use super::addresses::Addresses;
use super::coordinator_sync::{self, Synced};
use super::observed::Observed;
use super::operator_rollout::Rollout;
use super::pods::{self, Pods};
use super::sharing_record;
use crate::children::Children;
use crate::condition::{Condition, ReconcileError};
use crate::objects::{ValidatedSpec, deployment, stateful_set};

/// What the earlier stages have decided about the workloads.
pub(super) struct Inputs<'a> {
    pub synced: &'a Synced,
    pub rollout: &'a Rollout,
    pub addresses: &'a Addresses,
    /// The last spec that the coordinator accepted.
    pub accepted_spec: Option<&'a StreamClusterSpec>,
    pub keeps_pod_templates: bool,
}

pub(super) struct Workloads {
    pub brokers: StatefulSet,
    pub coordinators: Deployment,
}

/// A cluster after this pass has applied its workloads.
pub(super) struct ObservedWorkloads {
    /// The name of the StatefulSet.
    pub name: String,
    pub brokers: StatefulSet,
    pub coordinators: Deployment,
    pub pods: Pods,
    pub described: Result<DescribeResponse, Condition>,
    pub now: Timestamp,
}

impl ObservedWorkloads {
    pub(super) fn is_outdated(&self, pod: &Pod) -> bool {
        pods::is_outdated(pod, &self.brokers)
    }

    pub(super) fn size(&self) -> i32 {
        self.brokers.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or_default()
    }
}

pub(super) fn plan(
    validated: &ValidatedSpec<'_>,
    observed: &Observed,
    inputs: &Inputs<'_>,
) -> Workloads {
    let (live_brokers, live_coordinators) =
        (observed.brokers.as_ref(), observed.coordinators.as_ref());
    let replicas = coordinator_sync::replicas(
        validated.cluster.spec.replicas,
        live_brokers,
        &inputs.synced.described,
    );
    let mut brokers = stateful_set::build(validated, replicas, live_brokers);
    let mut coordinators = deployment::build(validated, live_coordinators);
    if inputs.keeps_pod_templates {
        if let Some(live) = live_brokers {
            stateful_set::keep_template(&mut brokers, live);
        }
        if let Some(live) = live_coordinators {
            deployment::keep_template(&mut coordinators, live);
        }
    }
    // The StatefulSet's annotations carry what a restarted operator must know.
    inputs.synced.racks.record(&mut brokers);
    inputs.rollout.record(&mut brokers);
    sharing_record::record(inputs.accepted_spec, &mut brokers);
    inputs.addresses.record(&mut brokers);
    Workloads { brokers, coordinators }
}

/// Returns the workloads as they are afterwards.
pub(super) async fn apply(
    children: &Children<'_>,
    planned: &Workloads,
) -> Result<Workloads, ReconcileError> {
    let coordinators = children.apply(&planned.coordinators).await?;
    let brokers = children.apply(&planned.brokers).await?;
    Ok(Workloads { brokers, coordinators })
}
