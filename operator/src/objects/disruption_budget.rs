//! Makes node drains take one broker, and one coordinator, at a time.

use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use millrace_crds::StreamCluster;

use super::Component;

pub(crate) fn build(cluster: &StreamCluster, component: Component) -> PodDisruptionBudget {
    one_at_a_time(component.metadata(cluster, component.name(cluster)), component.selector(cluster))
}

pub(super) fn one_at_a_time(metadata: ObjectMeta, pods: LabelSelector) -> PodDisruptionBudget {
    let spec = PodDisruptionBudgetSpec {
        max_unavailable: Some(IntOrString::Int(1)),
        selector: Some(pods),
        ..Default::default()
    };
    PodDisruptionBudget { metadata, spec: Some(spec), status: None }
}
