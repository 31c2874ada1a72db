//! Decides who may reach a cluster's ports. The internal ones admit only its pods and the operator.

use std::collections::BTreeSet;

use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort,
    NetworkPolicySpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use millrace_crds::{METRICS_PORT, NetworkPolicyMode};

use super::{COMPONENT_LABEL, Component, NAME_LABEL, ValidatedSpec};

/// A policy closes every port that it does not name. Ranges would be shorter, but some network
/// plugins ignore them.
type Ports<'a> = BTreeSet<(&'a str, i32)>;

/// `None` if the owner wants no policy. `operator_namespace` is the operator's namespace. `anonymous_ports` are
/// those on which a broker lets anyone in now, although the spec may ask for authentication.
pub(crate) fn build(
    validated: &ValidatedSpec,
    component: Component,
    operator_namespace: &str,
    anonymous_ports: &BTreeSet<i32>,
) -> Option<NetworkPolicy> {
    let spec = &validated.cluster.spec.network_policy;
    let mode = Some(spec.mode()).filter(|mode| *mode != NetworkPolicyMode::None)?;
    let (mut for_everyone, mut for_clients, mut for_scrapers) =
        (Ports::new(), Ports::new(), Ports::new());
    let metrics = if spec.are_metrics_open() { &mut for_everyone } else { &mut for_scrapers };
    metrics.insert(("TCP", METRICS_PORT));
    if component == Component::Broker {
        for listener in &validated.listeners {
            let port = listener.pod_port();
            let is_public = match listener.is_anonymous() {
                true => listener.is_external(),
                false => !anonymous_ports.contains(&port),
            };
            let is_open = mode == NetworkPolicyMode::OpenToClients
                || (mode == NetworkPolicyMode::Auto && is_public);
            if is_open { &mut for_everyone } else { &mut for_clients }.insert(("TCP", port));
        }
        if mode == NetworkPolicyMode::OpenToClients {
            for_everyone.extend(sidecar_ports(validated));
        } else if mode == NetworkPolicyMode::Auto {
            for_clients.extend(sidecar_ports(validated));
            for_scrapers.extend(sidecar_ports(validated));
        }
    }

    let own_namespace =
        NetworkPolicyPeer { pod_selector: Some(LabelSelector::default()), ..Default::default() };
    let mut clients = validated.client_peers.clone();
    if mode == NetworkPolicyMode::Auto {
        clients.insert(0, own_namespace.clone());
    }
    let mut scrapers = vec![own_namespace];
    scrapers.extend(validated.prometheus_namespace.as_deref().map(namespace));
    scrapers.extend(validated.metrics_peers.clone());

    let mut policy = closed(validated, component, operator_namespace);
    let ingress = policy.spec.get_or_insert_default().ingress.get_or_insert_default();
    for (from, mut ports) in
        [(None, for_everyone), (Some(clients), for_clients), (Some(scrapers), for_scrapers)]
    {
        ports.remove(&("TCP", component.grpc_port()));
        // To Kubernetes, an empty list of peers or of ports means all of them.
        if !ports.is_empty() && from.as_ref().is_none_or(|peers| !peers.is_empty()) {
            let ports = Some(ports.into_iter().map(port).collect());
            ingress.push(NetworkPolicyIngressRule { from, ports });
        }
    }
    Some(policy)
}

/// Opens the internal port to the pods that need it, and closes everything else.
pub(crate) fn closed(
    validated: &ValidatedSpec,
    component: Component,
    operator_namespace: &str,
) -> NetworkPolicy {
    let cluster = validated.cluster;
    let own = Component::BOTH.map(|component| NetworkPolicyPeer {
        pod_selector: Some(component.selector(cluster)),
        ..Default::default()
    });
    let from = Some(own.into_iter().chain([operator(operator_namespace)]).collect());
    let ports = Some(vec![port(("TCP", component.grpc_port()))]);
    let spec = NetworkPolicySpec {
        pod_selector: component.selector(cluster).into(),
        policy_types: Some(vec!["Ingress".into()]),
        ingress: Some(vec![NetworkPolicyIngressRule { from, ports }]),
        egress: None,
    };
    let metadata = component.metadata(cluster, component.name(cluster));
    NetworkPolicy { metadata, spec: Some(spec) }
}

/// The ports that `podTemplate` adds.
fn sidecar_ports<'a>(validated: &'a ValidatedSpec) -> impl Iterator<Item = (&'a str, i32)> {
    let pods = validated.pod_template.spec.iter();
    let containers =
        pods.flat_map(|pod| pod.containers.iter().chain(pod.init_containers.iter().flatten()));
    let ports = containers.flat_map(|container| container.ports.iter().flatten());
    ports.map(|port| (port.protocol.as_deref().unwrap_or("TCP"), port.container_port))
}

fn namespace(name: &str) -> NetworkPolicyPeer {
    let namespace_selector = Some(labelled(&[("kubernetes.io/metadata.name", name)]));
    NetworkPolicyPeer { namespace_selector, ..Default::default() }
}

pub(super) fn operator(operator_namespace: &str) -> NetworkPolicyPeer {
    let pod_selector = Some(labelled(&[(NAME_LABEL, "millrace"), (COMPONENT_LABEL, "operator")]));
    NetworkPolicyPeer { pod_selector, ..namespace(operator_namespace) }
}

pub(super) fn port((protocol, number): (&str, i32)) -> NetworkPolicyPort {
    let (protocol, port) = (Some(protocol.to_owned()), Some(IntOrString::Int(number)));
    NetworkPolicyPort { protocol, port, end_port: None }
}

pub(super) fn labelled(labels: &[(&str, &str)]) -> LabelSelector {
    let labels = labels.iter().map(|&(key, value)| (key.to_owned(), value.to_owned()));
    LabelSelector { match_labels: Some(labels.collect()), ..Default::default() }
}
