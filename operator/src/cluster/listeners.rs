//! Checks the listeners' own certificates, and creates the Services that the brokers advertise.
//!
//! These Services come before all other objects, because certificates must name their addresses.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Node, Pod, Secret, Service};
use k8s_openapi::jiff::Timestamp;
use kube::{Api, ResourceExt};
use millrace_crds::{Listener, ListenerType};

use super::addresses::{Addresses, BrokerEndpoint, ListenerEndpoints};
use super::observed::Observed;
use super::pods;
use crate::children::Children;
use crate::condition::{Condition, ReconcileError};
use crate::context::Context;
use crate::objects::secret::{CA, Files, TLS};
use crate::objects::{ValidatedSpec, service};
use crate::pki::only_certificates;

/// Every node knows a new Service within this time. A client that connects sooner waits for a timeout.
pub(super) const SERVICE_PROPAGATION: Duration = Duration::from_secs(3);
/// A kubelet refreshes a mounted Secret within this time.
const SECRET_PROPAGATION: Duration = Duration::from_secs(3 * 60);

pub(super) struct ObservedListeners {
    /// The Secrets that listeners name for their certificates, by the Secret's name.
    pub secrets: BTreeMap<String, Secret>,
    /// The address of each broker's node, by broker id. Only NodePort listeners need them.
    pub node_addresses: BTreeMap<i32, String>,
    /// See `Memory::own_certificates_loaded`.
    pub certificates_loaded: BTreeMap<String, Instant>,
    pub now: Instant,
}

pub(super) struct Plan {
    /// Each Service in these is the desired object until the plan is applied.
    pub endpoints: Vec<ListenerEndpoints>,
    pub certificates_loaded: BTreeMap<String, Instant>,
    pub warnings: Vec<String>,
}

pub(super) async fn observe(
    children: &Children<'_>,
    context: &Context,
    validated: &ValidatedSpec<'_>,
    observed: &Observed,
) -> kube::Result<ObservedListeners> {
    let (mut secrets, mut node_addresses) = (BTreeMap::new(), BTreeMap::new());
    for name in validated.listeners.iter().filter_map(Listener::certificate_secret) {
        let secret = context.api_beside::<Secret>(children.parent).get_opt(name).await?;
        secrets.extend(secret.map(|secret| (name.to_owned(), secret)));
    }
    if validated.listeners.iter().any(|listener| listener.type_ == ListenerType::NodePort) {
        for (&id, pod) in &observed.pods.brokers {
            node_addresses.extend(node_address(context, pod).await?.map(|address| (id, address)));
        }
    }
    let certificates_loaded = children.memory.lock().own_certificates_loaded.clone();
    Ok(ObservedListeners { secrets, node_addresses, certificates_loaded, now: Instant::now() })
}

/// No external Service is planned unless the cluster `admits_clients`.
pub(super) fn plan(
    validated: &ValidatedSpec<'_>,
    observed: &Observed,
    found: ObservedListeners,
    admits_clients: bool,
) -> Result<Plan, Condition> {
    let cluster = validated.cluster;
    // A broker that is being drained still serves.
    let running = observed.brokers.as_ref().and_then(|brokers| brokers.spec.as_ref()?.replicas);
    let broker_ids = 0..running.unwrap_or_default().max(cluster.spec.replicas);
    let advertised = observed.brokers.as_ref().map(Addresses::recorded);
    let anonymous_ports = observed.pods.anonymous_ports();

    let (mut endpoints, mut warnings, mut loaded) =
        (Vec::new(), Vec::new(), found.certificates_loaded);
    for listener in &validated.listeners {
        let (name, own) = (&listener.name, own_certificate(listener, &found.secrets)?);
        let mut is_direct = !listener.is_external() && !listener.has_address_template();
        if is_direct && let Some(own) = &own {
            let mut hosts = broker_ids.clone().map(|id| service::direct_host(cluster, id));
            if let Some(missing) = hosts.find(|host| !own.names(host)) {
                warnings.push(format!(
                    "the certificate of the listener {name:?} does not name {missing}, so the \
                     brokers advertise their pods, and Java clients stall for 30 s after a \
                     restart: add that name for each broker"
                ));
                loaded.remove(name);
            } else {
                let may_lag = advertised.as_ref().is_some_and(|advertised| !advertised.has(name));
                let delay = if may_lag { SECRET_PROPAGATION } else { Duration::ZERO };
                loaded.entry(name.clone()).or_insert(found.now + delay);
            }
            is_direct = loaded.get(name).is_some_and(|loaded_at| *loaded_at <= found.now);
        }

        // Until the brokers have restarted, an external Service would publish an anonymous listener.
        let is_too_early =
            !listener.is_anonymous() && anonymous_ports.contains(&listener.pod_port());
        let is_published = listener.is_external() && admits_clients && !is_too_early;
        let broker = |id| {
            let mut endpoint = BrokerEndpoint::default();
            if !listener.is_external() {
                // This Service stays while it is not advertised: a client may know no other address.
                endpoint.service = Some(service::direct(validated, id));
            } else if is_published {
                endpoint.service = Some(service::external(cluster, listener, Some(id)));
                if listener.type_ == ListenerType::NodePort {
                    endpoint.node = found.node_addresses.get(&id).cloned();
                }
            }
            endpoint
        };
        endpoints.push(ListenerEndpoints {
            listener: listener.clone(),
            own_ca: own.map(|own| own.ca),
            is_direct,
            bootstrap: is_published.then(|| service::external(cluster, listener, None)),
            brokers: broker_ids.clone().map(broker).collect(),
        });
    }
    Ok(Plan { endpoints, certificates_loaded: loaded, warnings })
}

/// Applies the internal Services first. Returns the endpoints with the ports and addresses that
/// Kubernetes has assigned.
pub(super) async fn apply(
    children: &Children<'_>,
    plan: Plan,
) -> Result<Vec<ListenerEndpoints>, ReconcileError> {
    children.memory.lock().own_certificates_loaded = plan.certificates_loaded;
    let mut endpoints = plan.endpoints;
    let (external, internal): (Vec<_>, Vec<_>) =
        endpoints.iter_mut().partition(|endpoints| endpoints.listener.is_external());
    for broker in internal.into_iter().flat_map(|endpoints| &mut endpoints.brokers) {
        let Some(service) = &mut broker.service else { continue };
        *service = children.apply(service).await?;
        let created = service.creation_timestamp().map_or(Timestamp::MIN, |time| time.0);
        broker.is_new =
            Timestamp::now().duration_since(created).unsigned_abs() < SERVICE_PROPAGATION;
    }
    for ListenerEndpoints { bootstrap, brokers, .. } in external {
        for service in
            bootstrap.iter_mut().chain(brokers.iter_mut().flat_map(|broker| &mut broker.service))
        {
            *service = children.apply::<Service>(service).await?;
        }
    }
    Ok(endpoints)
}

/// A certificate that a listener takes from a Secret of the user's.
struct OwnCertificate {
    ca: String,
    hosts: BTreeSet<String>,
}

impl OwnCertificate {
    fn names(&self, host: &str) -> bool {
        let wildcard = host.split_once('.').map(|(_, domain)| format!("*.{domain}"));
        self.hosts.contains(host) || wildcard.is_some_and(|wildcard| self.hosts.contains(&wildcard))
    }
}

/// Fails if the certificate is unusable, since a broker that was restarted for it would not start.
fn own_certificate(
    listener: &Listener,
    secrets: &BTreeMap<String, Secret>,
) -> Result<Option<OwnCertificate>, Condition> {
    let Some(name) = listener.certificate_secret() else { return Ok(None) };
    let unusable = |cause: &str| {
        let listener = &listener.name;
        let message = format!("The listener {listener:?} cannot use the Secret {name:?}: {cause}.");
        Condition::stalled("InvalidCertificate", message)
    };
    let files = Files::of(secrets.get(name).ok_or_else(|| unusable("it does not exist"))?);
    let checked = files.credential(TLS).check();
    let info =
        checked.map_err(|error| unusable(&format!("it needs tls.crt and tls.key, and {error}")))?;
    let ca = only_certificates(files.get(CA).unwrap_or_default());
    Ok(Some(OwnCertificate { ca, hosts: info.hosts }))
}

/// The node's external address, or else the pod's host IP, or else the node's internal address.
async fn node_address(context: &Context, pod: &Pod) -> kube::Result<Option<String>> {
    let Some(name) = pods::node(pod) else { return Ok(None) };
    let node = match Api::<Node>::all(context.client.clone()).get_opt(name).await {
        Err(kube::Error::Api(status)) if status.code == 403 => None,
        node => node?,
    };
    let addresses = node.and_then(|node| node.status?.addresses).unwrap_or_default();
    let of_type = |kind| {
        addresses
            .iter()
            .find(|address| address.type_ == kind)
            .map(|address| address.address.clone())
    };
    let host = pod.status.as_ref().and_then(|status| status.host_ip.clone());
    Ok(of_type("ExternalIP").or(host).or_else(|| of_type("InternalIP")))
}
