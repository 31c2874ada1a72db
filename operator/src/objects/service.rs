//! The names by which clients and the parts find each other.

use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use kube::ResourceExt;
use millrace_crds::{ListenerStatus, StreamCluster};

use super::{COORDINATOR_PORT, Component, KAFKA_PORT, host};

/// Leads a client's first connection to any broker that is ready.
pub(crate) fn bootstrap(cluster: &StreamCluster) -> Service {
    let metadata = Component::Broker.metadata(cluster, bootstrap_name(cluster));
    Service { metadata, spec: Some(spec(cluster, Component::Broker)), status: None }
}

/// Ignores readiness: a broker that is catching up may lead partitions, and needs a coordinator.
pub(crate) fn headless(cluster: &StreamCluster, component: Component) -> Service {
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        publish_not_ready_addresses: Some(true),
        ..spec(cluster, component)
    };
    let metadata = component.metadata(cluster, component.headless_name(cluster));
    Service { metadata, spec: Some(spec), status: None }
}

pub(crate) fn listeners(cluster: &StreamCluster) -> Vec<ListenerStatus> {
    let bootstrap_servers = format!("{}:{KAFKA_PORT}", host(cluster, &bootstrap_name(cluster)));
    vec![ListenerStatus { name: "plain".into(), bootstrap_servers }]
}

fn bootstrap_name(cluster: &StreamCluster) -> String {
    format!("{}-bootstrap", cluster.name_any())
}

fn spec(cluster: &StreamCluster, component: Component) -> ServiceSpec {
    let (name, port) = match component {
        Component::Broker => ("kafka", KAFKA_PORT),
        Component::Coordinator => ("grpc", COORDINATOR_PORT),
    };
    let port = ServicePort {
        name: Some(name.into()),
        port,
        protocol: Some("TCP".into()),
        // Keeps a service mesh from guessing a protocol by the port's name.
        app_protocol: Some("tcp".into()),
        ..Default::default()
    };
    let selector = Some(component.selector_labels(cluster));
    ServiceSpec { selector, ports: Some(vec![port]), ..Default::default() }
}
