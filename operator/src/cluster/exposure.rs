//! The Services and NetworkPolicies by which listeners are reached.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::{Node, Pod, Secret, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use k8s_openapi::jiff::Timestamp;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use millrace_crds::{Listener, ListenerType};

use super::addresses::{Addresses, Place, Sighting};
use super::pods::{self, Pods};
use crate::children::Children;
use crate::context::Context;
use crate::objects::secret::{CA, Files, TLS};
use crate::objects::{Component, Plan, network_policy, service};
use crate::pki::only_certificates;
use crate::verdict::{Interruption, Verdict};

/// A client that dials a Service before its node knows the address waits for a timeout.
pub(super) const SERVICE_PROPAGATION: Duration = Duration::from_secs(3);
/// A kubelet refreshes a mounted Secret within this time.
const SECRET_PROPAGATION: Duration = Duration::from_secs(3 * 60);

/// Checks the listeners' certificates, for `count` brokers, and changes nothing. It adds a warning to
/// the plan for a certificate that keeps the brokers from advertising their Services.
pub(super) async fn inspect(
    children: &Children<'_>,
    context: &Context,
    plan: &mut Plan<'_>,
    count: i32,
    told: Option<&Addresses>,
) -> Result<Vec<Sighting>, Interruption> {
    let mut sightings = Vec::new();
    for listener in plan.listeners.iter().cloned() {
        let own = own_certificate(children, context, &listener).await?;
        let mut is_direct = !listener.is_external() && !listener.has_address_template();
        if let Some(own) = own.as_ref().filter(|_| is_direct) {
            let loaded = &mut children.memory.lock().own_certificates_loaded;
            let mut hosts = (0..count).map(|id| service::direct_host(plan.cluster, id));
            if let Some(missing) = hosts.find(|host| !own.names(host)) {
                plan.warnings.push(format!(
                    "the certificate of the listener {:?} does not name {missing}, so the brokers \
                     advertise their pods, and Java clients stall for 30 s after a restart: add \
                     that name for each broker",
                    listener.name
                ));
                loaded.remove(&listener.name);
            } else {
                let may_lag = told.is_some_and(|told| !told.has(&listener.name));
                let delay = if may_lag { SECRET_PROPAGATION } else { Duration::ZERO };
                loaded.entry(listener.name.clone()).or_insert(Instant::now() + delay);
            }
            is_direct = loaded.get(&listener.name).is_some_and(|at| *at <= Instant::now());
        }
        let (own_ca, brokers) =
            (own.map(|it| it.ca), (0..count).map(|_| Place::default()).collect());
        sightings.push(Sighting { listener, own_ca, is_direct, bootstrap: None, brokers });
    }
    Ok(sightings)
}

/// Applies each broker's own Service. It stays while it is not advertised, since a client may know no
/// other address.
pub(super) async fn open_internal(
    children: &Children<'_>,
    plan: &Plan<'_>,
    sightings: &mut [Sighting],
) -> Result<(), Interruption> {
    for sighting in sightings.iter_mut().filter(|it| !it.listener.is_external()) {
        for (id, place) in (0..).zip(&mut sighting.brokers) {
            let service = children.apply(&service::direct(plan, id)).await?;
            let created = service.creation_timestamp().map_or(Timestamp::MIN, |time| time.0);
            let age = Timestamp::now().duration_since(created).unsigned_abs();
            (place.service, place.is_new) = (Some(service), age < SERVICE_PROPAGATION);
        }
    }
    Ok(())
}

/// Applies the external Services, and reads what they were given.
pub(super) async fn open_external(
    children: &Children<'_>,
    context: &Context,
    plan: &Plan<'_>,
    pods: &Pods,
    sightings: &mut [Sighting],
) -> Result<(), Interruption> {
    let anonymous_ports = pods.anonymous_ports();
    for Sighting { listener, bootstrap, brokers, .. } in sightings {
        // Until the brokers have restarted, such a Service would publish an anonymous listener.
        let is_early = !listener.is_anonymous() && anonymous_ports.contains(&listener.pod_port());
        if !listener.is_external() || is_early {
            continue;
        }
        let build = |id| service::external(plan.cluster, listener, id);
        *bootstrap = Some(children.apply(&build(None)).await?);
        for (id, place) in (0..).zip(brokers) {
            place.service = Some(children.apply(&build(Some(id))).await?);
            if let (ListenerType::NodePort, Some(pod)) = (listener.type_, pods.brokers.get(&id)) {
                place.node = node_address(context, pod).await?;
            }
        }
    }
    Ok(())
}

/// Applies the rest, and deletes what no listener or broker needs any more.
pub(super) async fn complete(
    children: &Children<'_>,
    context: &Context,
    plan: &Plan<'_>,
    pods: &Pods,
    sightings: &[Sighting],
) -> Result<(), Interruption> {
    let (cluster, home) = (plan.cluster, context.client.default_namespace());
    let anonymous_ports = pods.anonymous_ports();
    for component in Component::BOTH {
        match network_policy::build(plan, component, home, &anonymous_ports) {
            Some(policy) => drop(children.apply(&policy).await?),
            None => {
                let policies = context.api_beside::<NetworkPolicy>(cluster);
                if let Some(policy) = policies.get_opt(&component.name(cluster)).await? {
                    children.discard(&policy).await?;
                }
            }
        }
    }
    let internal = internal_services(plan);
    for service in &internal {
        children.apply(service).await?;
    }
    let advertised = sightings
        .iter()
        .flat_map(|it| it.brokers.iter().filter_map(|it| it.service.as_ref()).chain(&it.bootstrap));
    let wanted: Vec<_> = advertised.chain(&internal).map(|it| &it.metadata.name).collect();
    let ours = ListParams::default().labels(&Component::Broker.selector_text(cluster));
    for service in context.api_beside::<Service>(cluster).list(&ours).await? {
        if !wanted.contains(&&service.metadata.name) {
            children.discard(&service).await?;
        }
    }
    Ok(())
}

/// Keeps clients away from a cluster that is about to start. Its internal Services lead only to ports
/// that the policy closes, and are routed by the time that it opens them.
pub(super) async fn keep_closed(
    children: &Children<'_>,
    context: &Context,
    plan: &Plan<'_>,
) -> Result<(), Interruption> {
    for component in Component::BOTH {
        let policy = network_policy::closed(plan, component, context.client.default_namespace());
        children.apply(&policy).await?;
    }
    for service in internal_services(plan) {
        children.apply(&service).await?;
    }
    Ok(())
}

fn internal_services(plan: &Plan<'_>) -> Vec<Service> {
    [service::brokers(plan)].into_iter().chain(service::bootstrap(plan)).collect()
}

/// From the owner's Secret for a listener.
struct OwnCertificate {
    ca: String,
    hosts: BTreeSet<String>,
}

impl OwnCertificate {
    fn names(&self, host: &str) -> bool {
        let wildcard = host.split_once('.').map(|(_, domain)| format!("*.{domain}"));
        self.hosts.contains(host) || wildcard.is_some_and(|it| self.hosts.contains(&it))
    }
}

/// Checks the certificate, without which a broker that was restarted for it would not start.
async fn own_certificate(
    children: &Children<'_>,
    context: &Context,
    listener: &Listener,
) -> Result<Option<OwnCertificate>, Interruption> {
    let Some(name) = listener.certificate_secret() else { return Ok(None) };
    let unusable = |cause: &str| {
        let listener = &listener.name;
        let message = format!("The listener {listener:?} cannot use the Secret {name:?}: {cause}.");
        Verdict::stalled("InvalidCertificate", message)
    };
    let secret = context.api_beside::<Secret>(children.parent).get_opt(name).await?;
    let files = Files::of(&secret.ok_or_else(|| unusable("it does not exist"))?);
    let checked = files.credential(TLS).check();
    let facts =
        checked.map_err(|error| unusable(&format!("it needs tls.crt and tls.key, and {error}")))?;
    let ca = only_certificates(files.get(CA).unwrap_or_default());
    Ok(Some(OwnCertificate { ca, hosts: facts.hosts }))
}

/// The node's external address, or else the one that its pods know it by.
async fn node_address(context: &Context, pod: &Pod) -> kube::Result<Option<String>> {
    let Some(name) = pods::node(pod) else { return Ok(None) };
    let node = match Api::<Node>::all(context.client.clone()).get_opt(name).await {
        Err(kube::Error::Api(status)) if status.code == 403 => None,
        node => node?,
    };
    let addresses = node.and_then(|it| it.status?.addresses).unwrap_or_default();
    let of_type = |kind| addresses.iter().find(|it| it.type_ == kind).map(|it| it.address.clone());
    let host = pod.status.as_ref().and_then(|it| it.host_ip.clone());
    Ok(of_type("ExternalIP").or(host).or_else(|| of_type("InternalIP")))
}
