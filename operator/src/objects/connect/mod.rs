//! The objects that make up a StreamConnect.

pub(crate) mod deployment;
pub(crate) mod files;
mod settings;

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicySpec,
};
use k8s_openapi::api::policy::v1::PodDisruptionBudget;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use kube::{Resource, ResourceExt};
use millrace_crds::{CONNECT_LABEL, StreamConnect};

use super::{
    COMPONENT_LABEL, MANAGED_BY_LABEL, NAME_LABEL, OPERATOR_NAME, disruption_budget, network_policy,
};

pub(crate) const REST_PORT: u16 = 8083;
/// Also the name of the workers' container.
const COMPONENT: &str = "connect";

pub(crate) fn service(connect: &StreamConnect) -> Service {
    let port = ServicePort {
        name: Some("http".into()),
        port: REST_PORT.into(),
        protocol: Some("TCP".into()),
        ..Default::default()
    };
    let selector = selector(connect).match_labels;
    let spec = ServiceSpec { selector, ports: Some(vec![port]), ..Default::default() };
    Service { metadata: metadata(connect, name(connect)), spec: Some(spec), status: None }
}

/// The REST API asks for no credentials, and runs any class in the image with the workers' own.
/// `operator_namespace` is the operator's namespace.
pub(crate) fn policy(connect: &StreamConnect, operator_namespace: &str) -> NetworkPolicy {
    let workers = NetworkPolicyPeer { pod_selector: Some(selector(connect)), ..Default::default() };
    let rule = NetworkPolicyIngressRule {
        from: Some(vec![workers, network_policy::operator(operator_namespace)]),
        ports: Some(vec![network_policy::port(("TCP", REST_PORT.into()))]),
    };
    let spec = NetworkPolicySpec {
        pod_selector: selector(connect).into(),
        policy_types: Some(vec!["Ingress".into()]),
        ingress: Some(vec![rule]),
        egress: None,
    };
    NetworkPolicy { metadata: metadata(connect, name(connect)), spec: Some(spec) }
}

pub(crate) fn budget(connect: &StreamConnect) -> PodDisruptionBudget {
    disruption_budget::one_at_a_time(metadata(connect, name(connect)), selector(connect))
}

/// The name of the Deployment, the Service, the NetworkPolicy, the disruption budget and the
/// workers' group.
pub(crate) fn name(connect: &StreamConnect) -> String {
    format!("{}-{COMPONENT}", connect.name_any())
}

pub(crate) fn url(connect: &StreamConnect) -> String {
    format!("http://{}.{}.svc:{REST_PORT}", name(connect), connect.namespace().unwrap_or_default())
}

pub(crate) fn selector_text(connect: &StreamConnect) -> String {
    format!("{CONNECT_LABEL}={},{COMPONENT_LABEL}={COMPONENT}", connect.name_any())
}

fn selector(connect: &StreamConnect) -> LabelSelector {
    network_policy::labelled(&[(CONNECT_LABEL, &connect.name_any()), (COMPONENT_LABEL, COMPONENT)])
}

/// These omit the cluster's label, which would make the cluster treat the objects as its own.
fn labels(connect: &StreamConnect) -> BTreeMap<String, String> {
    let mut labels = selector(connect).match_labels.unwrap_or_default();
    labels.insert(NAME_LABEL.into(), "kafka-connect".into());
    labels.insert(MANAGED_BY_LABEL.into(), OPERATOR_NAME.into());
    labels
}

fn metadata(connect: &StreamConnect, name: String) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        namespace: connect.namespace(),
        labels: Some(labels(connect)),
        owner_references: Some(Vec::from_iter(connect.controller_owner_ref(&()))),
        ..Default::default()
    }
}
