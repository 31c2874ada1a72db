//! Decides which address each broker advertises, and the bootstrap addresses.
//!
//! The Java client gives up on a certificate that lacks the name that it connected to. So a new
//! host is used only once the broker has a certificate that names it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::net::IpAddr;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::Service;
use kube::ResourceExt;
use millrace_crds::{Listener, ListenerStatus, ListenerType, StreamCluster, expand_template};
use millrace_metadata::proto;
use serde::{Deserialize, Serialize};

use crate::objects::{Component, service};

/// On the StatefulSet. It keeps the addresses that the coordinator was last told, for a broker
/// whose pod is being replaced.
const ANNOTATION: &str = "millrace.dev/addresses";
const BOOTSTRAP_BROKERS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Address(String, u16);

impl Address {
    /// Normalizes the host to the form that it has in a certificate.
    fn new(host: &str, port: i32) -> Option<Self> {
        let host = host.parse::<IpAddr>().map_or(host.to_ascii_lowercase(), |ip| ip.to_string());
        Some(Self(host, port.try_into().ok()?))
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(host, port) if host.contains(':') => write!(f, "[{host}]:{port}"),
            Self(host, port) => write!(f, "{host}:{port}"),
        }
    }
}

/// The advertised addresses, by listener and broker id. A broker that has none for an internal
/// listener advertises its pod's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Addresses(BTreeMap<String, BTreeMap<i32, Address>>);

impl Addresses {
    pub(super) fn recorded(brokers: &StatefulSet) -> Self {
        let text = brokers.annotations().get(ANNOTATION);
        Self(text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default())
    }

    pub(super) fn record(&self, brokers: &mut StatefulSet) {
        if !self.0.is_empty() {
            let text = serde_json::to_string(&self.0).expect("integers and strings are JSON");
            brokers.annotations_mut().insert(ANNOTATION.to_owned(), text);
        }
    }

    pub(super) fn has(&self, listener: &str) -> bool {
        self.0.contains_key(listener)
    }

    pub(super) fn declared(&self) -> Vec<proto::Address> {
        let all = self
            .0
            .iter()
            .flat_map(|(listener, all)| all.iter().map(move |entry| (listener, entry)));
        let one = |(listener, (&broker, Address(host, port))): (&String, (&i32, &Address))| {
            let (listener, host) = (listener.clone(), host.clone());
            proto::Address { listener, broker, host, port: (*port).into() }
        };
        all.map(one).collect()
    }
}

/// A listener, with the Services and addresses that Kubernetes has assigned to it.
pub(super) struct ListenerEndpoints {
    pub listener: Listener,
    /// The CA from the listener's own certificate Secret, if it has one.
    pub own_ca: Option<String>,
    /// Whether the listener is internal, and each broker advertises its own Service.
    pub is_direct: bool,
    pub bootstrap: Option<Service>,
    /// One entry for each broker that may be running, indexed by id.
    pub brokers: Vec<BrokerEndpoint>,
}

#[derive(Default)]
pub(super) struct BrokerEndpoint {
    pub service: Option<Service>,
    /// The address of the broker's node.
    pub node: Option<String>,
    /// The broker's own Service is so new that DNS or the nodes may not know it yet.
    pub is_new: bool,
}

/// The addresses that can be advertised now.
#[derive(Default)]
pub(super) struct AddressPlan {
    pub addresses: Addresses,
    pub statuses: Vec<ListenerStatus>,
    /// A sentence about the first address that cannot be advertised yet.
    pub awaited: Option<String>,
}

/// The hosts that the certificate from the cluster's CA must name: those in use, and those about to
/// be.
pub(super) fn hosts(
    cluster: &StreamCluster,
    all: &[ListenerEndpoints],
    advertised: &Addresses,
) -> BTreeSet<String> {
    let mut hosts = service::internal_hosts(cluster);
    for endpoints in all.iter().filter(|endpoints| endpoints.uses_cluster_ca()) {
        let found = endpoints
            .found(cluster)
            .into_iter()
            .flatten()
            .chain(endpoints.bootstrap_load_balancer());
        let advertised = advertised
            .0
            .get(&endpoints.listener.name)
            .into_iter()
            .flat_map(|by_broker| by_broker.values().cloned());
        hosts.extend(found.chain(advertised).map(|Address(host, _)| host));
        if endpoints.is_direct {
            hosts.extend(
                (0..).zip(&endpoints.brokers).map(|(id, _)| service::direct_host(cluster, id)),
            );
        }
    }
    hosts
}

/// `lagging` are the pods that may not have the certificate for the new hosts yet.
pub(super) fn plan(
    cluster: &StreamCluster,
    all: &[ListenerEndpoints],
    advertised: &Addresses,
    lagging: &BTreeSet<String>,
) -> AddressPlan {
    let mut planned = AddressPlan::default();
    for endpoints in all {
        let Listener { name, tls, .. } = &endpoints.listener;
        let mut awaits = |what: String| {
            let sentence = format!("The listener {name:?} is waiting for {what}.");
            planned.awaited.get_or_insert(sentence);
        };
        let (mut addresses, mut lagging_pod) = (BTreeMap::new(), None);
        for (id, found) in (0..).zip(endpoints.found(cluster)) {
            let pod = format!("{}-{id}", Component::Broker.name(cluster));
            let is_lagging = endpoints.uses_cluster_ca() && lagging.contains(&pod);
            let advertised = advertised.0.get(name).and_then(|all| all.get(&id)).cloned();
            let usable = match found {
                Some(found) if !is_lagging || Some(&found) == advertised.as_ref() => Some(found),
                Some(_) => {
                    awaits(format!("pod {pod} to load a new certificate"));
                    advertised
                }
                None => {
                    awaits(describe_missing_address(
                        endpoints.brokers[id as usize].service.as_ref(),
                    ));
                    advertised
                }
            };
            addresses.extend(usable.map(|address| (id, address)));
            lagging_pod = lagging_pod.or(is_lagging.then_some(pod));
        }

        let mut published = cluster.status.iter().flat_map(|status| &status.listeners);
        let published = published
            .find(|listener| listener.name == *name)
            .map(|listener| listener.bootstrap_servers.clone());
        let bootstrap_servers =
            match (endpoints.bootstrap_servers(cluster, &addresses), lagging_pod) {
                (None, _) => {
                    awaits(describe_missing_address(endpoints.bootstrap.as_ref()));
                    published
                }
                (found, Some(pod)) if found != published => {
                    awaits(format!("pod {pod} to load a new certificate"));
                    published
                }
                (found, _) => found,
            };
        planned.statuses.extend(bootstrap_servers.map(|bootstrap_servers| ListenerStatus {
            name: name.clone(),
            bootstrap_servers,
            tls: tls.is_some(),
            authentication: endpoints.listener.authentication(),
            own_ca: endpoints.own_ca.clone(),
        }));
        if !addresses.is_empty() {
            planned.addresses.0.insert(name.clone(), addresses);
        }
    }
    planned
}

fn describe_missing_address(service: Option<&Service>) -> String {
    service.map_or("an address".to_owned(), |service| {
        format!("an address; if that lasts, see `kubectl describe service {}`", service.name_any())
    })
}

impl ListenerEndpoints {
    fn uses_cluster_ca(&self) -> bool {
        self.listener.tls.is_some() && self.listener.certificate_secret().is_none()
    }

    /// Each broker's address, indexed by id. The list is empty if the brokers know their own
    /// addresses.
    fn found(&self, cluster: &StreamCluster) -> Vec<Option<Address>> {
        let listener = &self.listener;
        let one = |(id, BrokerEndpoint { service, node, is_new }): (i32, &BrokerEndpoint)| {
            let service = service.as_ref();
            let (host, port) = match listener.type_ {
                ListenerType::Internal if self.is_direct => {
                    ((!is_new).then(|| service::direct_host(cluster, id)), Some(listener.port))
                }
                ListenerType::Internal => {
                    (Some(service::broker_host(cluster, id)), Some(listener.pod_port()))
                }
                ListenerType::NodePort => (node.clone(), service.and_then(node_port)),
                ListenerType::LoadBalancer => (service.and_then(ingress), Some(listener.port)),
            };
            let host = listener
                .advertised_host
                .as_ref()
                .map(|template| expand_template(template, id))
                .or(host);
            let port = listener
                .advertised_port
                .as_ref()
                .map_or(port, |template| template.for_broker(id).map(i32::from));
            Address::new(&host?, port?)
        };
        if !listener.is_external() && !listener.has_address_template() && !self.is_direct {
            return Vec::new();
        }
        (0..).zip(&self.brokers).map(one).collect()
    }

    /// The address of the bootstrap load balancer.
    fn bootstrap_load_balancer(&self) -> Option<Address> {
        Address::new(&ingress(self.bootstrap.as_ref()?)?, self.listener.port)
    }

    fn bootstrap_servers(
        &self,
        cluster: &StreamCluster,
        brokers: &BTreeMap<i32, Address>,
    ) -> Option<String> {
        let first = brokers.values().take(BOOTSTRAP_BROKERS);
        let servers: BTreeSet<_> = match self.listener.type_ {
            // Only the brokers' own addresses are known to work from where the clients are.
            _ if self.listener.has_address_template() => first.cloned().collect(),
            ListenerType::Internal => {
                [Address::new(&service::bootstrap_host(cluster), self.listener.port)?].into()
            }
            ListenerType::NodePort => {
                let port = node_port(self.bootstrap.as_ref()?)?;
                first.filter_map(|Address(node, _)| Address::new(node, port)).collect()
            }
            ListenerType::LoadBalancer => [self.bootstrap_load_balancer()?].into(),
        };
        let servers: Vec<_> = servers.iter().map(Address::to_string).collect();
        (!servers.is_empty()).then(|| servers.join(","))
    }
}

fn node_port(service: &Service) -> Option<i32> {
    service.spec.as_ref()?.ports.as_ref()?.first()?.node_port
}

fn ingress(service: &Service) -> Option<String> {
    let ingress = service.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref()?.first()?;
    ingress.hostname.clone().filter(|hostname| !hostname.is_empty()).or(ingress.ip.clone())
}
