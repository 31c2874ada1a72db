//! Which address each broker advertises, and which ones clients start from.
//!
//! Java's client gives up on a certificate that lacks the name it dialled. So a new host is used
//! only once the broker has a certificate that names it.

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

/// On the StatefulSet: what the coordinator was last told, for a broker that is between pods.
const ANNOTATION: &str = "millrace.dev/addresses";
const BOOTSTRAP_BROKERS: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(super) struct Address(String, u16);

impl Address {
    /// The host as a certificate spells it.
    fn new(host: &str, port: i32) -> Option<Self> {
        let host = host.parse::<IpAddr>().map_or(host.to_ascii_lowercase(), |it| it.to_string());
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

/// By listener and broker. Without one for an internal listener, a broker advertises its pod's name.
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
        let all =
            self.0.iter().flat_map(|(listener, all)| all.iter().map(move |it| (listener, it)));
        let one = |(listener, (&broker, Address(host, port))): (&String, (&i32, &Address))| {
            let (listener, host) = (listener.clone(), host.clone());
            proto::Address { listener, broker, host, port: (*port).into() }
        };
        all.map(one).collect()
    }
}

/// A listener, with what Kubernetes has given it.
pub(super) struct Sighting {
    pub listener: Listener,
    /// From the owner's Secret.
    pub own_ca: Option<String>,
    /// It is internal, and each broker advertises its own Service.
    pub is_direct: bool,
    pub bootstrap: Option<Service>,
    /// By id, for as many as may run.
    pub brokers: Vec<Place>,
}

#[derive(Default)]
pub(super) struct Place {
    pub service: Option<Service>,
    /// The address of the broker's node.
    pub node: Option<String>,
    /// The broker's own Service is so new that DNS or the nodes may not know it yet.
    pub is_new: bool,
}

/// What can be told now.
#[derive(Default)]
pub(super) struct Settlement {
    pub addresses: Addresses,
    pub statuses: Vec<ListenerStatus>,
    /// A sentence on the first thing that cannot.
    pub awaited: Option<String>,
}

/// What the certificate from the cluster's CA must name: the hosts in use, and those to come.
pub(super) fn hosts(
    cluster: &StreamCluster,
    all: &[Sighting],
    told: &Addresses,
) -> BTreeSet<String> {
    let mut hosts = service::internal_hosts(cluster);
    for it in all.iter().filter(|it| it.is_signed_by_us()) {
        let found = it.found(cluster).into_iter().flatten().chain(it.entrance());
        let told = told.0.get(&it.listener.name).into_iter().flat_map(|it| it.values().cloned());
        hosts.extend(found.chain(told).map(|Address(host, _)| host));
        if it.is_direct {
            hosts.extend((0..).zip(&it.brokers).map(|(id, _)| service::direct_host(cluster, id)));
        }
    }
    hosts
}

/// `lagging` are the pods that may not have that certificate yet.
pub(super) fn settle(
    cluster: &StreamCluster,
    all: &[Sighting],
    told: &Addresses,
    lagging: &BTreeSet<String>,
) -> Settlement {
    let mut settlement = Settlement::default();
    for it in all {
        let Listener { name, tls, .. } = &it.listener;
        let mut awaits = |what: String| {
            let sentence = format!("The listener {name:?} is waiting for {what}.");
            settlement.awaited.get_or_insert(sentence);
        };
        let (mut addresses, mut laggard) = (BTreeMap::new(), None);
        for (id, found) in (0..).zip(it.found(cluster)) {
            let pod = format!("{}-{id}", Component::Broker.name(cluster));
            let is_lagging = it.is_signed_by_us() && lagging.contains(&pod);
            let told = told.0.get(name).and_then(|all| all.get(&id)).cloned();
            let usable = match found {
                Some(found) if !is_lagging || Some(&found) == told.as_ref() => Some(found),
                Some(_) => {
                    awaits(format!("pod {pod} to load a new certificate"));
                    told
                }
                None => {
                    awaits(lack(it.brokers[id as usize].service.as_ref()));
                    told
                }
            };
            addresses.extend(usable.map(|it| (id, it)));
            laggard = laggard.or(is_lagging.then_some(pod));
        }

        let mut published = cluster.status.iter().flat_map(|it| &it.listeners);
        let published =
            published.find(|it| it.name == *name).map(|it| it.bootstrap_servers.clone());
        let bootstrap_servers = match (it.bootstrap_servers(cluster, &addresses), laggard) {
            (None, _) => {
                awaits(lack(it.bootstrap.as_ref()));
                published
            }
            (found, Some(pod)) if found != published => {
                awaits(format!("pod {pod} to load a new certificate"));
                published
            }
            (found, _) => found,
        };
        settlement.statuses.extend(bootstrap_servers.map(|bootstrap_servers| ListenerStatus {
            name: name.clone(),
            bootstrap_servers,
            tls: tls.is_some(),
            authentication: it.listener.authentication(),
            own_ca: it.own_ca.clone(),
        }));
        if !addresses.is_empty() {
            settlement.addresses.0.insert(name.clone(), addresses);
        }
    }
    settlement
}

fn lack(service: Option<&Service>) -> String {
    service.map_or("an address".to_owned(), |it| {
        format!("an address; if that lasts, see `kubectl describe service {}`", it.name_any())
    })
}

impl Sighting {
    fn is_signed_by_us(&self) -> bool {
        self.listener.tls.is_some() && self.listener.certificate_secret().is_none()
    }

    /// By id. Empty if the brokers know their own.
    fn found(&self, cluster: &StreamCluster) -> Vec<Option<Address>> {
        let listener = &self.listener;
        let one = |(id, Place { service, node, is_new }): (i32, &Place)| {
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
            let host = listener.advertised_host.as_ref().map(|it| expand_template(it, id)).or(host);
            let port = listener
                .advertised_port
                .as_ref()
                .map_or(port, |it| it.for_broker(id).map(i32::from));
            Address::new(&host?, port?)
        };
        if !listener.is_external() && !listener.has_address_template() && !self.is_direct {
            return Vec::new();
        }
        (0..).zip(&self.brokers).map(one).collect()
    }

    /// Of the load balancer for first connections.
    fn entrance(&self) -> Option<Address> {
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
            ListenerType::LoadBalancer => [self.entrance()?].into(),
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
    ingress.hostname.clone().filter(|it| !it.is_empty()).or(ingress.ip.clone())
}
