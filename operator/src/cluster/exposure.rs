//! The Services and NetworkPolicies by which listeners are reached.

use k8s_openapi::api::core::v1::{Node, Pod, Secret, Service};
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::Api;
use kube::api::ListParams;
use millrace_crds::{Listener, ListenerType};

use super::addresses::{Place, Sighting};
use super::pods::{self, Pods};
use crate::children::Children;
use crate::context::Context;
use crate::objects::secret::{CA, Files, TLS};
use crate::objects::{Component, Plan, network_policy, service};
use crate::pki::only_certificates;
use crate::verdict::{Interruption, Verdict};

/// Applies the external Services for `count` brokers, and reads what they were given.
pub(super) async fn open(
    children: &Children<'_>,
    context: &Context,
    plan: &Plan<'_>,
    count: i32,
    pods: &Pods,
) -> Result<Vec<Sighting>, Interruption> {
    let mut sightings = Vec::new();
    for listener in plan.listeners.iter().cloned() {
        let own_ca = own_ca(children, context, &listener).await?;
        let brokers = (0..count).map(|_| Place::default()).collect();
        sightings.push(Sighting { listener, own_ca, bootstrap: None, brokers });
    }
    for Sighting { listener, bootstrap, brokers, .. } in &mut sightings {
        if !listener.is_external() {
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
    Ok(sightings)
}

/// Applies the rest, and deletes what no listener or broker needs any more.
pub(super) async fn complete(
    children: &Children<'_>,
    context: &Context,
    plan: &Plan<'_>,
    sightings: &[Sighting],
) -> Result<(), Interruption> {
    let cluster = plan.cluster;
    for component in Component::BOTH {
        match network_policy::build(plan, component, context.client.default_namespace()) {
            Some(policy) => drop(children.apply(&policy).await?),
            None => {
                let policies = context.api_beside::<NetworkPolicy>(cluster);
                if let Some(policy) = policies.get_opt(&component.name(cluster)).await? {
                    children.discard(&policy).await?;
                }
            }
        }
    }
    let internal = service::internal(plan);
    for service in &internal {
        children.apply(service).await?;
    }
    let external = sightings
        .iter()
        .flat_map(|it| it.brokers.iter().filter_map(|it| it.service.as_ref()).chain(&it.bootstrap));
    let wanted: Vec<_> = external.chain(&internal).map(|it| &it.metadata.name).collect();
    let ours = ListParams::default().labels(&Component::Broker.selector_text(cluster));
    for service in context.api_beside::<Service>(cluster).list(&ours).await? {
        if !wanted.contains(&&service.metadata.name) {
            children.discard(&service).await?;
        }
    }
    Ok(())
}

/// Also checks the certificate, without which a broker that was restarted for it would not start.
async fn own_ca(
    children: &Children<'_>,
    context: &Context,
    listener: &Listener,
) -> Result<Option<String>, Interruption> {
    let Some(name) = listener.certificate_secret() else { return Ok(None) };
    let unusable = |cause: &str| {
        let listener = &listener.name;
        let message = format!("The listener {listener:?} cannot use the Secret {name:?}: {cause}.");
        Verdict::stalled("InvalidCertificate", message)
    };
    let secret = context.api_beside::<Secret>(children.parent).get_opt(name).await?;
    let files = Files::of(&secret.ok_or_else(|| unusable("it does not exist"))?);
    let checked = files.credential(TLS).check();
    checked.map_err(|error| unusable(&format!("it needs tls.crt and tls.key, and {error}")))?;
    Ok(Some(only_certificates(files.get(CA).unwrap_or_default())))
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
