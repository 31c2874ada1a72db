//! Lets a node drain evict one pod at a time, and no broker that an ISR (in-sync replica set)
//! needs.

use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{
    LabelSelector, LabelSelectorRequirement, ObjectMeta,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use millrace_crds::StreamCluster;

use super::Component::{Broker, Coordinator};
use super::POD_NAME_LABEL;

/// Which brokers a drain may evict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Evictable {
    AnyOne,
    /// Only this broker, which is out of service or out of sync already.
    Only(i32),
    None,
}

pub(crate) fn coordinators(cluster: &StreamCluster) -> PodDisruptionBudget {
    let metadata = Coordinator.metadata(cluster, Coordinator.name(cluster));
    one_at_a_time(metadata, Coordinator.selector(cluster))
}

/// With `protects_unready`, the budget also covers the pods that are not ready.
pub(crate) fn brokers(
    cluster: &StreamCluster,
    evictable: Evictable,
    protects_unready: bool,
) -> PodDisruptionBudget {
    let mut pods = Broker.selector(cluster);
    if let Evictable::Only(id) = evictable {
        pods.match_expressions = Some(vec![LabelSelectorRequirement {
            key: POD_NAME_LABEL.into(),
            operator: "NotIn".into(),
            values: Some(vec![format!("{}-{id}", Broker.name(cluster))]),
        }]);
    }
    let metadata = Broker.metadata(cluster, Broker.name(cluster));
    build(metadata, pods, (evictable == Evictable::AnyOne).into(), protects_unready)
}

pub(super) fn one_at_a_time(metadata: ObjectMeta, pods: LabelSelector) -> PodDisruptionBudget {
    build(metadata, pods, 1, false)
}

fn build(
    metadata: ObjectMeta,
    pods: LabelSelector,
    max_unavailable: i32,
    protects_unready: bool,
) -> PodDisruptionBudget {
    // Without AlwaysAllow, a pod that never becomes ready would block its node's drain forever.
    let unhealthy_pods = if protects_unready { "IfHealthyBudget" } else { "AlwaysAllow" };
    let spec = PodDisruptionBudgetSpec {
        max_unavailable: Some(IntOrString::Int(max_unavailable)),
        selector: Some(pods),
        unhealthy_pod_eviction_policy: Some(unhealthy_pods.into()),
        min_available: None,
    };
    PodDisruptionBudget { metadata, spec: Some(spec), status: None }
}
