//! Keeps the internal ports to the cluster's own pods and the operator.

use std::collections::BTreeSet;

use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort,
    NetworkPolicySpec,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use millrace_crds::{Listener, METRICS_PORT, NetworkPolicyMode};

use super::{COMPONENT_LABEL, Component, NAME_LABEL, Plan};

/// `home` is the operator's namespace. `None` if the owner wants no policy.
pub(crate) fn build(plan: &Plan, component: Component, home: &str) -> Option<NetworkPolicy> {
    let cluster = plan.cluster;
    // A policy closes every port that it does not name. Ranges would be shorter, but some network
    // plugins ignore them.
    let mut open = BTreeSet::from([("TCP", METRICS_PORT)]);
    match cluster.spec.network_policy.mode {
        NetworkPolicyMode::None => return None,
        NetworkPolicyMode::OpenToClients if component == Component::Broker => {
            open.extend(plan.listeners.iter().map(Listener::pod_port).map(|port| ("TCP", port)));
            let added = plan
                .pod_template
                .spec
                .iter()
                .flat_map(|it| it.containers.iter().chain(it.init_containers.iter().flatten()));
            let ports = added.flat_map(|it| it.ports.iter().flatten());
            open.extend(
                ports.map(|it| (it.protocol.as_deref().unwrap_or("TCP"), it.container_port)),
            );
        }
        NetworkPolicyMode::OpenToClients | NetworkPolicyMode::ClosedToClients => {}
    }
    let internal = ("TCP", component.grpc_port());
    open.remove(&internal);

    let own = Component::BOTH.map(|it| NetworkPolicyPeer {
        pod_selector: Some(it.selector(cluster)),
        ..Default::default()
    });
    let peers = own.into_iter().chain([operator(home)]).collect();
    let ingress = vec![
        NetworkPolicyIngressRule { from: Some(peers), ports: Some(vec![port(internal)]) },
        NetworkPolicyIngressRule { from: None, ports: Some(open.into_iter().map(port).collect()) },
    ];
    let spec = NetworkPolicySpec {
        pod_selector: component.selector(cluster).into(),
        policy_types: Some(vec!["Ingress".into()]),
        ingress: Some(ingress),
        egress: None,
    };
    let metadata = component.metadata(cluster, component.name(cluster));
    Some(NetworkPolicy { metadata, spec: Some(spec) })
}

pub(super) fn operator(home: &str) -> NetworkPolicyPeer {
    NetworkPolicyPeer {
        namespace_selector: Some(labelled(&[("kubernetes.io/metadata.name", home)])),
        pod_selector: Some(labelled(&[(NAME_LABEL, "millrace"), (COMPONENT_LABEL, "operator")])),
        ip_block: None,
    }
}

pub(super) fn port((protocol, number): (&str, i32)) -> NetworkPolicyPort {
    let (protocol, port) = (Some(protocol.to_owned()), Some(IntOrString::Int(number)));
    NetworkPolicyPort { protocol, port, end_port: None }
}

pub(super) fn labelled(labels: &[(&str, &str)]) -> LabelSelector {
    let labels = labels.iter().map(|&(key, value)| (key.to_owned(), value.to_owned()));
    LabelSelector { match_labels: Some(labels.collect()), ..Default::default() }
}
