//! A cluster's pods, and what their status says.

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;

use k8s_openapi::api::apps::v1::{Deployment, StatefulSet};
use k8s_openapi::api::core::v1::{ContainerStateTerminated, ContainerStatus, Pod, PodCondition};
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use kube::api::ListParams;
use millrace_crds::StreamCluster;

use crate::context::Context;
use crate::objects::{Component, image_check, listener};

#[derive(Clone, Default)]
pub(super) struct Pods {
    /// The keys are broker ids.
    pub brokers: BTreeMap<i32, Pod>,
    pub coordinators: Vec<Pod>,
    pub image_checks: Vec<Pod>,
}

impl Pods {
    /// Reads from the API server, because a cache could show a broker that was just stopped as
    /// ready.
    pub(super) async fn list(cluster: &StreamCluster, context: &Context) -> kube::Result<Self> {
        let api = context.api_beside::<Pod>(cluster);
        let [brokers, coordinators] = Component::BOTH
            .map(|component| ListParams::default().labels(&component.selector_text(cluster)));
        let image_checks = ListParams::default().labels(&image_check::selector_text(cluster));
        let prefix = format!("{}-", Component::Broker.name(cluster));
        let by_id = |pod: Pod| Some((pod.name_any().strip_prefix(&prefix)?.parse().ok()?, pod));
        Ok(Self {
            brokers: api.list(&brokers).await?.into_iter().filter_map(by_id).collect(),
            coordinators: api.list(&coordinators).await?.items,
            image_checks: api.list(&image_checks).await?.items,
        })
    }

    /// The internal listeners' ports on which some broker accepts anonymous clients until it is
    /// restarted.
    pub(super) fn anonymous_ports(&self) -> BTreeSet<i32> {
        self.brokers.values().flat_map(listener::anonymous_ports).collect()
    }

    pub(super) fn coordinator_addresses(&self) -> Vec<String> {
        self.coordinators.iter().filter_map(coordinator_address).collect()
    }

    pub(super) fn coordinator_at(&self, address: &str) -> Option<String> {
        let is_there =
            |pod: &&Pod| coordinator_address(pod).is_some_and(|candidate| candidate == address);
        self.coordinators.iter().find(is_there).map(Pod::name_any)
    }
}

fn coordinator_address(pod: &Pod) -> Option<String> {
    address(pod, Component::Coordinator).map(|address| address.to_string())
}

/// The pod's gRPC address, if the pod is running.
pub(super) fn address(pod: &Pod, component: Component) -> Option<SocketAddr> {
    let status = pod.status.as_ref().filter(|status| status.phase.as_deref() == Some("Running"))?;
    let ip = status.pod_ip.as_ref()?.parse().ok()?;
    Some(SocketAddr::new(ip, component.grpc_port() as u16))
}

pub(super) fn is_stopping(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

pub(crate) fn is_ready(pod: &Pod) -> bool {
    !is_stopping(pod) && condition(pod, "Ready").is_some_and(|ready| ready.status == "True")
}

/// Whether the broker's container is ready, even if a sidecar is not.
pub(super) fn is_serving(pod: &Pod) -> bool {
    let mut containers =
        pod.status.iter().flat_map(|status| status.container_statuses.iter().flatten());
    let is_broker_ready =
        containers.any(|container| container.name == Component::Broker.as_str() && container.ready);
    // On a dead node, only the pod's `Ready` condition is brought up to date.
    let has_failing_container = condition(pod, "ContainersReady")
        .is_some_and(|containers_ready| containers_ready.status == "False");
    is_ready(pod) || (!is_stopping(pod) && is_broker_ready && has_failing_container)
}

/// Whether Kubernetes has marked the pod as not ready only because its node is unreachable. That
/// can happen to all pods at once, when the API server returns from an outage.
pub(super) fn is_node_unreachable(pod: &Pod) -> bool {
    let is_gated = |ready: &PodCondition| ready.reason.as_deref() == Some("ReadinessGatesNotReady");
    condition(pod, "ContainersReady")
        .is_some_and(|containers_ready| containers_ready.status == "True")
        && condition(pod, "Ready").is_some_and(|ready| ready.status != "True" && !is_gated(ready))
}

/// Says what a Deployment's rollout waits for. Returns `None` once all pods are up to date and
/// ready.
pub(crate) fn unfinished_rollout(deployment: &Deployment, pods: &[Pod]) -> Option<String> {
    let wanted = deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or_default();
    let status = deployment.status.clone().unwrap_or_default();
    let counts = [status.replicas, status.updated_replicas, status.ready_replicas];
    if status.observed_generation == deployment.metadata.generation
        && counts.map(Option::unwrap_or_default) == [wanted; 3]
    {
        return None;
    }
    // A pod on a dead node stays "stopping" long after it has been replaced.
    let mut staying = pods.iter().filter(|pod| !is_stopping(pod));
    let mut conditions = status.conditions.into_iter().flatten();
    let rejection = conditions
        .find(|condition| condition.type_ == "ReplicaFailure")
        .and_then(|condition| condition.message);
    Some(rejection.or_else(|| staying.find_map(unready_reason)).unwrap_or_default())
}

/// Like [`unfinished_rollout`], but it also waits for the pods that were replaced to stop.
pub(super) fn unfinished_replacement(
    deployment: &Deployment,
    pods: &[Pod],
    now: Timestamp,
) -> Option<String> {
    // The kubelet kills a pod at its deletion time. A pod that outlasts that time is on a dead
    // node.
    let may_run = |pod: &&Pod| {
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        !matches!(phase, Some("Failed" | "Succeeded"))
            && pod.metadata.deletion_timestamp.as_ref().is_none_or(|deadline| now <= deadline.0)
    };
    let wanted = deployment.spec.as_ref().and_then(|spec| spec.replicas).unwrap_or_default();
    let has_extra_pod = pods.iter().filter(may_run).count() > wanted.unsigned_abs() as usize;
    let stopping = has_extra_pod.then(|| "An old pod is stopping.".to_owned());
    unfinished_rollout(deployment, pods).or(stopping)
}

/// Whether a Deployment's new pod cannot be scheduled, or is rejected by a quota.
pub(super) fn lacks_room(deployment: &Deployment, pods: &[Pod]) -> bool {
    let mut conditions =
        deployment.status.iter().flat_map(|status| status.conditions.iter().flatten());
    let is_unscheduled = |pod: &Pod| {
        condition(pod, "PodScheduled").is_some_and(|scheduled| scheduled.status == "False")
    };
    conditions.any(|condition| condition.type_ == "ReplicaFailure")
        || pods.iter().any(is_unscheduled)
}

pub(super) fn is_outdated(pod: &Pod, brokers: &StatefulSet) -> bool {
    let revision = brokers.status.as_ref().and_then(|status| status.update_revision.as_ref());
    pod.labels().get("controller-revision-hash") != revision
}

/// How the component's container last ended, if it ever has.
pub(super) fn last_exit(pod: &Pod, component: Component) -> Option<&ContainerStateTerminated> {
    let mut containers = pod.status.as_ref()?.container_statuses.iter().flatten();
    let container = containers.find(|container| container.name == component.as_str())?;
    container.state.iter().chain(&container.last_state).find_map(|state| state.terminated.as_ref())
}

pub(super) fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// A sentence on why the pod is not ready, if it is not.
pub(super) fn unready_reason(pod: &Pod) -> Option<String> {
    if is_ready(pod) {
        return None;
    }
    let unscheduled =
        condition(pod, "PodScheduled").filter(|scheduled| scheduled.status == "False");
    let mut containers = pod.status.iter().flat_map(|status| {
        status.init_container_statuses.iter().chain(&status.container_statuses).flatten()
    });
    let cause = if is_stopping(pod) {
        "is stopping.".to_owned()
    } else if let Some(condition) = unscheduled {
        format!("cannot be scheduled: {}", condition.message.as_deref().unwrap_or_default())
    } else {
        containers.find_map(failure).unwrap_or_else(|| "is not ready yet.".to_owned())
    };
    Some(format!("Pod {} {cause}", pod.name_any()))
}

fn failure(container: &ContainerStatus) -> Option<String> {
    let state = container.state.as_ref().filter(|state| state.running.is_none())?;
    let last_exit = container.last_state.as_ref().and_then(|state| state.terminated.as_ref());
    if let Some(exit) = state.terminated.as_ref().or(last_exit).filter(|exit| exit.exit_code != 0) {
        // The frames of a Java stack trace are indented, and say less than the line above them.
        let mut lines = exit.message.as_deref().unwrap_or_default().trim_end().lines();
        let last_output = lines.rfind(|line| !line.starts_with('\t'));
        let cause = match exit.reason.as_deref() {
            Some(reason @ "OOMKilled") => reason,
            reason => last_output.or(reason).unwrap_or_default(),
        };
        return Some(format!("exited with code {}: {cause}", exit.exit_code));
    }
    let waiting = state.waiting.as_ref()?;
    Some(format!("cannot start: {}: {}", waiting.reason.as_ref()?, waiting.message.as_ref()?))
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == kind)
}
