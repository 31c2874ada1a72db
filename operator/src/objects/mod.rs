//! Pure builders of the Kubernetes objects that make up a cluster, with one file for each kind.
//!
//! Names, selectors and claim templates cannot change under a running cluster. If a new operator
//! changes the brokers' pod template, it restarts each cluster that names no image, one at a time.

pub(crate) mod connect;
pub(crate) mod deployment;
pub(crate) mod disruption_budget;
pub(crate) mod image_check;
pub(crate) mod listener;
pub(crate) mod network_policy;
pub(crate) mod pinning;
mod pod;
pub(crate) mod rbac;
pub(crate) mod secret;
pub(crate) mod service;
pub(crate) mod stateful_set;
#[cfg(test)]
mod tests;
mod validated;

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta};
use kube::{Resource, ResourceExt};
use millrace_crds::{CLUSTER_LABEL, PEER_PORT, StreamCluster};
use millrace_rpc::PeerRole;

pub(crate) use validated::ValidatedSpec;

/// The field manager, the source of Events, and the value of the `managed-by` label.
pub(crate) const OPERATOR_NAME: &str = "millrace-operator";
const NAME_LABEL: &str = "app.kubernetes.io/name";
pub(crate) const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
const COMPONENT_LABEL: &str = "app.kubernetes.io/component";
const POD_NAME_LABEL: &str = "statefulset.kubernetes.io/pod-name";

const COORDINATOR_PORT: i32 = 9094;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Component {
    Broker,
    Coordinator,
}

impl Component {
    pub(crate) const BOTH: [Self; 2] = [Self::Broker, Self::Coordinator];

    /// The component's name, which is also the name of its container.
    pub(crate) fn as_str(self) -> &'static str {
        match self {
            Self::Broker => "broker",
            Self::Coordinator => "coordinator",
        }
    }

    pub(crate) fn role(self) -> PeerRole {
        match self {
            Self::Broker => PeerRole::Broker,
            Self::Coordinator => PeerRole::Coordinator,
        }
    }

    pub(crate) fn grpc_port(self) -> i32 {
        match self {
            Self::Broker => PEER_PORT,
            Self::Coordinator => COORDINATOR_PORT,
        }
    }

    /// The name of the component's workload, disruption budget, NetworkPolicy and ServiceAccount.
    pub(crate) fn name(self, cluster: &StreamCluster) -> String {
        format!("{}-{}", cluster.name_any(), self.as_str())
    }

    pub(crate) fn headless_name(self, cluster: &StreamCluster) -> String {
        self.headless_name_in(&cluster.name_any())
    }

    fn headless_name_in(self, cluster_name: &str) -> String {
        format!("{cluster_name}-{}s", self.as_str())
    }

    pub(crate) fn secret_name(self, cluster: &StreamCluster) -> String {
        format!("{}-tls", self.name(cluster))
    }

    /// Selects the component's pods, and the brokers' claims.
    pub(crate) fn selector_text(self, cluster: &StreamCluster) -> String {
        format!("{CLUSTER_LABEL}={},{COMPONENT_LABEL}={}", cluster.name_any(), self.as_str())
    }

    fn selector_labels(self, cluster: &StreamCluster) -> BTreeMap<String, String> {
        [(CLUSTER_LABEL.into(), cluster.name_any()), (COMPONENT_LABEL.into(), self.as_str().into())]
            .into()
    }

    fn selector(self, cluster: &StreamCluster) -> LabelSelector {
        LabelSelector { match_labels: Some(self.selector_labels(cluster)), ..Default::default() }
    }

    /// `app.kubernetes.io/instance` is left out, because Argo CD may prune an object that has it.
    fn labels(self, cluster: &StreamCluster) -> BTreeMap<String, String> {
        let mut labels = self.selector_labels(cluster);
        labels.insert(NAME_LABEL.into(), "millrace".into());
        labels.insert(MANAGED_BY_LABEL.into(), OPERATOR_NAME.into());
        labels
    }

    fn metadata(self, cluster: &StreamCluster, name: String) -> ObjectMeta {
        ObjectMeta {
            name: Some(name),
            namespace: cluster.namespace(),
            labels: Some(self.labels(cluster)),
            owner_references: cluster.controller_owner_ref(&()).map(|owner| vec![owner]),
            ..Default::default()
        }
    }
}

/// Selects the claims of all clusters.
pub(crate) fn claims_selector() -> String {
    format!("{CLUSTER_LABEL},{COMPONENT_LABEL}={}", Component::Broker.as_str())
}

/// Selects the objects of all clusters.
pub(crate) fn managed_selector() -> String {
    format!("{MANAGED_BY_LABEL}={OPERATOR_NAME}")
}

/// Leaves the cluster domain to the resolver's search path, since it differs between installations.
fn host(cluster: &StreamCluster, service: &str) -> String {
    host_in(&cluster.namespace().unwrap_or_default(), service)
}

fn host_in(namespace: &str, service: &str) -> String {
    format!("{service}.{namespace}.svc")
}

/// The name that resolves to all of a StreamCluster's brokers, ready or not. By it, a coordinator
/// tells its own brokers from those of the cluster that its state was copied from.
pub fn brokers_host(cluster_name: &str, namespace: &str) -> String {
    host_in(namespace, &Component::Broker.headless_name_in(cluster_name))
}
