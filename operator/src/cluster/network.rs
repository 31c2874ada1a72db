//! The NetworkPolicies and the internal Services, and the removal of Services that nothing needs.

use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::networking::v1::NetworkPolicy;
use kube::ResourceExt;
use kube::api::ListParams;

use super::addresses::ListenerEndpoints;
use super::pods::Pods;
use crate::children::Children;
use crate::condition::ReconcileError;
use crate::context::Context;
use crate::objects::{Component, ValidatedSpec, network_policy, service};

pub(super) struct Plan {
    /// Each component's policy. `None` deletes the policy.
    pub policies: [(Component, Option<NetworkPolicy>); 2],
    pub services: Vec<Service>,
    /// The names of the brokers' Services that stay, if all others are to be deleted.
    pub kept_services: Option<Vec<String>>,
}

/// Opens the cluster to the clients that the spec allows.
pub(super) fn plan_open(
    validated: &ValidatedSpec<'_>,
    operator_namespace: &str,
    pods: &Pods,
    endpoints: &[ListenerEndpoints],
) -> Plan {
    let anonymous_ports = pods.anonymous_ports();
    let policies = Component::BOTH.map(|component| {
        (
            component,
            network_policy::build(validated, component, operator_namespace, &anonymous_ports),
        )
    });
    let services = internal_services(validated);
    let advertised = endpoints.iter().flat_map(|endpoints| {
        endpoints.brokers.iter().flat_map(|broker| &broker.service).chain(&endpoints.bootstrap)
    });
    let kept_services = Some(advertised.chain(&services).map(Service::name_any).collect());
    Plan { policies, services, kept_services }
}

/// Keeps clients away from a cluster that is about to start. The internal Services lead only to ports
/// that the policy closes. They are created now, so that the nodes route them by the time it opens.
pub(super) fn plan_closed(validated: &ValidatedSpec<'_>, operator_namespace: &str) -> Plan {
    let policies = Component::BOTH.map(|component| {
        (component, Some(network_policy::closed(validated, component, operator_namespace)))
    });
    Plan { policies, services: internal_services(validated), kept_services: None }
}

pub(super) async fn apply(
    children: &Children<'_>,
    context: &Context,
    plan: Plan,
) -> Result<(), ReconcileError> {
    let cluster = children.parent;
    for (component, policy) in plan.policies {
        match policy {
            Some(policy) => drop(children.apply(&policy).await?),
            None => {
                children
                    .discard_named(
                        &context.api_beside::<NetworkPolicy>(cluster),
                        &component.name(cluster),
                    )
                    .await?
            }
        }
    }
    for service in &plan.services {
        children.apply(service).await?;
    }
    if let Some(kept) = plan.kept_services {
        let selector = ListParams::default().labels(&Component::Broker.selector_text(cluster));
        children.prune(&context.api_beside::<Service>(cluster), &selector, &kept).await?;
    }
    Ok(())
}

fn internal_services(validated: &ValidatedSpec<'_>) -> Vec<Service> {
    [service::brokers(validated)].into_iter().chain(service::bootstrap(validated)).collect()
}
