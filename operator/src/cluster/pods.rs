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

pub(super) struct Pods {
    /// By broker id.
    pub brokers: BTreeMap<i32, Pod>,
    pub coordinators: Vec<Pod>,
    pub image_checks: Vec<Pod>,
}

impl Pods {
    /// From the API server itself: a cache could show the broker that was just stopped as ready.
    pub(super) async fn list(cluster: &StreamCluster, context: &Context) -> kube::Result<Self> {
        let api = context.api_beside::<Pod>(cluster);
        let [brokers, coordinators] =
            Component::BOTH.map(|it| ListParams::default().labels(&it.selector_text(cluster)));
        let image_checks = ListParams::default().labels(&image_check::selector_text(cluster));
        let prefix = format!("{}-", Component::Broker.name(cluster));
        let by_id = |pod: Pod| Some((pod.name_any().strip_prefix(&prefix)?.parse().ok()?, pod));
        Ok(Self {
            brokers: api.list(&brokers).await?.into_iter().filter_map(by_id).collect(),
            coordinators: api.list(&coordinators).await?.items,
            image_checks: api.list(&image_checks).await?.items,
        })
    }

    /// The internal listeners' ports on which some broker lets anyone in, until it is restarted.
    pub(super) fn anonymous_ports(&self) -> BTreeSet<i32> {
        self.brokers.values().flat_map(listener::anonymous_ports).collect()
    }

    pub(super) fn coordinator_addresses(&self) -> Vec<String> {
        self.coordinators.iter().filter_map(coordinator_address).collect()
    }

    pub(super) fn coordinator_at(&self, address: &str) -> Option<String> {
        let is_there = |pod: &&Pod| coordinator_address(pod).is_some_and(|it| it == address);
        self.coordinators.iter().find(is_there).map(Pod::name_any)
    }
}

fn coordinator_address(pod: &Pod) -> Option<String> {
    address(pod, Component::Coordinator).map(|it| it.to_string())
}

/// Where it serves gRPC, if it runs.
pub(super) fn address(pod: &Pod, component: Component) -> Option<SocketAddr> {
    let status = pod.status.as_ref().filter(|it| it.phase.as_deref() == Some("Running"))?;
    let ip = status.pod_ip.as_ref()?.parse().ok()?;
    Some(SocketAddr::new(ip, component.grpc_port() as u16))
}

pub(super) fn is_stopping(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

pub(crate) fn is_ready(pod: &Pod) -> bool {
    !is_stopping(pod) && condition(pod, "Ready").is_some_and(|it| it.status == "True")
}

/// Whether the broker itself is at work, whatever a container beside it does.
pub(super) fn is_serving(pod: &Pod) -> bool {
    let mut containers = pod.status.iter().flat_map(|it| it.container_statuses.iter().flatten());
    let is_broker_ready = containers.any(|it| it.name == Component::Broker.as_str() && it.ready);
    // On a dead node, only the pod's `Ready` condition is brought up to date.
    let has_failing_container =
        condition(pod, "ContainersReady").is_some_and(|it| it.status == "False");
    is_ready(pod) || (!is_stopping(pod) && is_broker_ready && has_failing_container)
}

/// Whether Kubernetes has marked the pod as not ready only because it misses the node. It can do so
/// to every pod at once, when the API server is back from an outage.
pub(super) fn is_out_of_touch(pod: &Pod) -> bool {
    let is_gated = |it: &PodCondition| it.reason.as_deref() == Some("ReadinessGatesNotReady");
    condition(pod, "ContainersReady").is_some_and(|it| it.status == "True")
        && condition(pod, "Ready").is_some_and(|it| it.status != "True" && !is_gated(it))
}

/// `None` once all of a Deployment's pods are up to date and ready, and else what holds it up.
pub(crate) fn unfinished_rollout(deployment: &Deployment, pods: &[Pod]) -> Option<String> {
    let wanted = deployment.spec.as_ref().and_then(|it| it.replicas).unwrap_or_default();
    let status = deployment.status.clone().unwrap_or_default();
    let counts = [status.replicas, status.updated_replicas, status.ready_replicas];
    if status.observed_generation == deployment.metadata.generation
        && counts.map(Option::unwrap_or_default) == [wanted; 3]
    {
        return None;
    }
    // One on a dead node stays "stopping" long after it has been replaced.
    let mut staying = pods.iter().filter(|pod| !is_stopping(pod));
    let mut conditions = status.conditions.into_iter().flatten();
    let refused = conditions.find(|it| it.type_ == "ReplicaFailure").and_then(|it| it.message);
    Some(refused.or_else(|| staying.find_map(trouble)).unwrap_or_default())
}

/// Like [`unfinished_rollout`], but it also waits for the pods that were replaced to stop.
pub(super) fn unfinished_roll(
    deployment: &Deployment,
    pods: &[Pod],
    now: Timestamp,
) -> Option<String> {
    // The kubelet kills a pod at its deletion time. One that outlasts that is on a dead node.
    let may_run = |pod: &&Pod| {
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        !matches!(phase, Some("Failed" | "Succeeded"))
            && pod.metadata.deletion_timestamp.as_ref().is_none_or(|deadline| now <= deadline.0)
    };
    let wanted = deployment.spec.as_ref().and_then(|it| it.replicas).unwrap_or_default();
    let has_extra_pod = pods.iter().filter(may_run).count() > wanted.unsigned_abs() as usize;
    let stopping = has_extra_pod.then(|| "An old pod is stopping.".to_owned());
    unfinished_rollout(deployment, pods).or(stopping)
}

/// Whether a Deployment's roll lacks a node with room, or is rejected by a quota.
pub(super) fn lacks_room(deployment: &Deployment, pods: &[Pod]) -> bool {
    let mut conditions = deployment.status.iter().flat_map(|it| it.conditions.iter().flatten());
    let is_unscheduled =
        |pod: &Pod| condition(pod, "PodScheduled").is_some_and(|it| it.status == "False");
    conditions.any(|it| it.type_ == "ReplicaFailure") || pods.iter().any(is_unscheduled)
}

pub(super) fn is_outdated(pod: &Pod, brokers: &StatefulSet) -> bool {
    let revision = brokers.status.as_ref().and_then(|it| it.update_revision.as_ref());
    pod.labels().get("controller-revision-hash") != revision
}

/// How the component's container last ended, if it ever has.
pub(super) fn last_exit(pod: &Pod, component: Component) -> Option<&ContainerStateTerminated> {
    let mut containers = pod.status.as_ref()?.container_statuses.iter().flatten();
    let container = containers.find(|it| it.name == component.as_str())?;
    container.state.iter().chain(&container.last_state).find_map(|it| it.terminated.as_ref())
}

pub(super) fn node(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// A sentence on why the pod is not ready, if it is not.
pub(super) fn trouble(pod: &Pod) -> Option<String> {
    if is_ready(pod) {
        return None;
    }
    let unscheduled = condition(pod, "PodScheduled").filter(|it| it.status == "False");
    let mut containers = pod
        .status
        .iter()
        .flat_map(|it| it.init_container_statuses.iter().chain(&it.container_statuses).flatten());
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
    let last_exit = container.last_state.as_ref().and_then(|it| it.terminated.as_ref());
    if let Some(exit) = state.terminated.as_ref().or(last_exit).filter(|it| it.exit_code != 0) {
        // The frames of a Java stack trace are indented, and say less than the line above them.
        let mut lines = exit.message.as_deref().unwrap_or_default().trim_end().lines();
        let last_words = lines.rfind(|it| !it.starts_with('\t'));
        let cause = match exit.reason.as_deref() {
            Some(reason @ "OOMKilled") => reason,
            reason => last_words.or(reason).unwrap_or_default(),
        };
        return Some(format!("exited with code {}: {cause}", exit.exit_code));
    }
    let waiting = state.waiting.as_ref()?;
    Some(format!("cannot start: {}: {}", waiting.reason.as_ref()?, waiting.message.as_ref()?))
}

fn condition<'a>(pod: &'a Pod, kind: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|it| it.type_ == kind)
}
