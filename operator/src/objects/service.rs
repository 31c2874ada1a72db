//! The Services by which clients, brokers and coordinators find each other.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;
use millrace_crds::{Listener, ListenerType, StreamCluster, TrafficPolicy, expand_template};

use super::Component::{Broker, Coordinator};
use super::{COORDINATOR_PORT, Component, POD_NAME_LABEL, ValidatedSpec, host, listener};

/// The headless Service that gives each broker's pod its DNS name.
pub(crate) fn brokers(validated: &ValidatedSpec) -> Service {
    let ports = internal_listeners(validated)
        .map(|listener| port(listener::port_name(listener), listener.pod_port()));
    headless(validated.cluster, Broker, ports.collect())
}

/// Leads a client's first connection to any broker that is ready. `None` without an internal listener.
pub(crate) fn bootstrap(validated: &ValidatedSpec) -> Option<Service> {
    internal_listeners(validated).next()?;
    let metadata = Broker.metadata(validated.cluster, bootstrap_name(validated.cluster));
    let spec =
        spec(validated.cluster, Broker, internal_listeners(validated).map(client_port).collect());
    Some(Service { metadata, spec: Some(spec), status: None })
}

/// Gives a broker an IP address that outlives its pod. A JVM caches a pod's address for 30 s, and
/// keeps connecting to it after the pod is replaced.
pub(crate) fn direct(validated: &ValidatedSpec, id: i32) -> Service {
    let metadata = Broker.metadata(validated.cluster, direct_name(validated.cluster, id));
    let mut spec =
        spec(validated.cluster, Broker, internal_listeners(validated).map(client_port).collect());
    select_broker(&mut spec, validated.cluster, id);
    Service { metadata, spec: Some(spec), status: None }
}

pub(crate) fn direct_host(cluster: &StreamCluster, id: i32) -> String {
    host(cluster, &direct_name(cluster, id))
}

/// There is no hyphen before the id, since that could clash with an external listener's Service.
fn direct_name(cluster: &StreamCluster, id: i32) -> String {
    format!("{}{id}", Broker.name(cluster))
}

fn internal_listeners<'a>(validated: &'a ValidatedSpec) -> impl Iterator<Item = &'a Listener> {
    validated.listeners.iter().filter(|listener| !listener.is_external())
}

fn select_broker(spec: &mut ServiceSpec, cluster: &StreamCluster, id: i32) {
    let pod = format!("{}-{id}", Broker.name(cluster));
    spec.selector.get_or_insert_default().insert(POD_NAME_LABEL.into(), pod);
    spec.publish_not_ready_addresses = Some(true);
}

pub(crate) fn coordinators(cluster: &StreamCluster) -> Service {
    headless(cluster, Coordinator, vec![port("grpc".into(), COORDINATOR_PORT)])
}

/// The Service for one broker, or the bootstrap Service if `broker` is `None`.
pub(crate) fn external(
    cluster: &StreamCluster,
    listener: &Listener,
    broker: Option<i32>,
) -> Service {
    let id = broker.map_or("bootstrap".to_owned(), |id| id.to_string());
    let mut metadata =
        Broker.metadata(cluster, format!("{}-{}-{id}", cluster.name_any(), listener.name));
    for (key, value) in &listener.service_annotations {
        metadata
            .annotations
            .get_or_insert_default()
            .insert(key.clone(), expand_template(value, &id));
    }
    let mut spec = spec(cluster, Broker, vec![client_port(listener)]);
    let is_balanced = listener.type_ == ListenerType::LoadBalancer;
    spec.type_ = Some(if is_balanced { "LoadBalancer" } else { "NodePort" }.into());
    let is_local = listener.external_traffic_policy == Some(TrafficPolicy::Local);
    spec.external_traffic_policy = Some(if is_local { "Local" } else { "Cluster" }.into());
    if let Some(id) = broker {
        select_broker(&mut spec, cluster, id);
    }
    Service { metadata, spec: Some(spec), status: None }
}

pub(crate) fn bootstrap_host(cluster: &StreamCluster) -> String {
    host(cluster, &bootstrap_name(cluster))
}

pub(crate) fn broker_host(cluster: &StreamCluster, id: i32) -> String {
    format!("{}-{id}.{}", Broker.name(cluster), host(cluster, &Broker.headless_name(cluster)))
}

/// The host names by which a pod may reach the internal Services.
pub(crate) fn internal_hosts(cluster: &StreamCluster) -> BTreeSet<String> {
    let (short, namespace) = (bootstrap_name(cluster), cluster.namespace().unwrap_or_default());
    let brokers = format!("*.{}", host(cluster, &Broker.headless_name(cluster)));
    let long =
        [bootstrap_host(cluster), brokers].map(|name| [format!("{name}.cluster.local"), name]);
    long.into_iter().flatten().chain([format!("{short}.{namespace}"), short]).collect()
}

/// Ignores readiness: a broker that is catching up may lead partitions, and needs a coordinator.
fn headless(cluster: &StreamCluster, component: Component, ports: Vec<ServicePort>) -> Service {
    let spec = ServiceSpec {
        cluster_ip: Some("None".into()),
        publish_not_ready_addresses: Some(true),
        ..spec(cluster, component, ports)
    };
    let metadata = component.metadata(cluster, component.headless_name(cluster));
    Service { metadata, spec: Some(spec), status: None }
}

fn bootstrap_name(cluster: &StreamCluster) -> String {
    format!("{}-bootstrap", cluster.name_any())
}

fn spec(cluster: &StreamCluster, component: Component, ports: Vec<ServicePort>) -> ServiceSpec {
    let selector = Some(component.selector_labels(cluster));
    ServiceSpec {
        selector,
        ports: Some(ports).filter(|ports| !ports.is_empty()),
        ..Default::default()
    }
}

fn client_port(listener: &Listener) -> ServicePort {
    let target_port = Some(IntOrString::Int(listener.pod_port()));
    ServicePort { target_port, ..port(listener::port_name(listener), listener.port) }
}

fn port(name: String, port: i32) -> ServicePort {
    ServicePort {
        name: Some(name),
        port,
        protocol: Some("TCP".into()),
        // Keeps a service mesh from guessing a protocol by the port's name.
        app_protocol: Some("tcp".into()),
        ..Default::default()
    }
}
