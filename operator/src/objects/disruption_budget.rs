//! Makes node drains take one broker, and one coordinator, at a time.

use k8s_openapi::api::policy::v1::{PodDisruptionBudget, PodDisruptionBudgetSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use millrace_crds::StreamCluster;

use super::Component;

pub(crate) fn build(cluster: &StreamCluster, component: Component) -> PodDisruptionBudget {
    let spec = PodDisruptionBudgetSpec {
        max_unavailable: Some(IntOrString::Int(1)),
        selector: Some(component.selector(cluster)),
        ..Default::default()
    };
    let metadata = component.metadata(cluster, component.name(cluster));
    PodDisruptionBudget { metadata, spec: Some(spec), status: None }
}
