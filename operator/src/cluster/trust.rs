//! Keeps a cluster's certificates current, the operator's own among them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use millrace_crds::{
    CertificatesStatus, ROTATE_CLIENTS_CA_ANNOTATION, ROTATE_INTERNAL_CA_ANNOTATION, StreamCluster,
};

use super::pods::Pods;
use super::{RECHECK_AFTER, delivery};
use crate::children::Children;
use crate::clock::{Comparison, Time};
use crate::context::Context;
use crate::link::Link;
use crate::objects::Component;
use crate::objects::secret::{self, Files, Sources};
use crate::pki::{Authority, CertificateError, Circumstances, Identity, Purpose, new_authority};
use crate::verdict::{Interruption, Verdict};
use crate::{mirror, user};

pub(super) const CLOCK_WARNING: &str = "the clocks of the operator, the Kubernetes API server and \
    the cluster disagree, or one has jumped: check the time service of their machines. No CA or \
    certificate is dropped by a time that they do not confirm";

pub(super) struct Trust {
    pub link: Link,
    /// The pods that may not have their latest certificates yet, by name.
    pub lagging: BTreeSet<String>,
    pub status: CertificatesStatus,
    /// Whether the next pass should come soon.
    pub is_moving: bool,
}

/// `hosts` are those that the listeners' certificate must name, if the spec is good enough to tell.
pub(super) async fn establish(
    children: &Children<'_>,
    context: &Context,
    pods: &Pods,
    hosts: Option<&BTreeSet<String>>,
    clocks: Comparison,
) -> Result<Trust, Interruption> {
    let (cluster, now) = (children.parent, clocks.time);
    let overlap = cluster.spec.certificates.overlap();
    let internal = authority(children, Purpose::Internal, Duration::ZERO, now).await?;
    let (identity, link) =
        link(children, &internal, pods.coordinator_addresses(), now.including(clocks.local))
            .map_err(|error| without_identity(cluster, clocks, &error))?;
    let clients = authority(children, Purpose::Clients, overlap, now).await?;

    let mut lagging = BTreeSet::new();
    for component in Component::BOTH {
        let stored = children.get::<Secret>(&component.secret_name(cluster)).await?;
        let mirrors = &match component {
            Component::Broker => {
                let files = stored.as_ref().map(Files::of).unwrap_or_default();
                mirror::credentials::gather(cluster, context, &files).await?
            }
            Component::Coordinator => BTreeMap::new(),
        };
        let sources = Sources { internal: &internal, clients: &clients, hosts, mirrors, now };
        // The internal authority has just signed for the operator.
        let wanted = secret::mounted(cluster, component, stored.as_ref(), &sources)
            .map_err(|error| unusable(cluster, Purpose::Clients, &error))?;
        children.apply(&wanted).await?;
        let leaf = Files::of(&wanted).credential(secret::TLS).check().expect("it was just checked");
        lagging.extend(
            delivery::hasten(children, pods, component, &leaf, &identity, now.earliest).await?,
        );
    }

    let memory = &mut *children.memory.lock();
    memory.delivered.clear();
    if lagging.is_empty() {
        memory.delivered.insert(internal.stamp());
        if user::are_all_briefed(context, cluster, memory, clients.stamp()) {
            memory.delivered.insert(clients.stamp());
        }
    }
    let status = CertificatesStatus {
        clients_ca: clients.bundle(),
        clients_rotation: clients.progress(overlap),
        internal_rotation: internal.progress(Duration::ZERO),
    };
    let is_moving = !lagging.is_empty()
        || internal.moves_within(Duration::ZERO, now, Duration::ZERO)
        || clients.moves_within(RECHECK_AFTER, now, overlap);
    memory.clients = Some(clients);
    Ok(Trust { link, lagging, status, is_moving })
}

/// Takes it a step along its timeline, and stores that before anything follows from it.
async fn authority(
    children: &Children<'_>,
    purpose: Purpose,
    overlap: Duration,
    now: Time,
) -> Result<Authority, Interruption> {
    let cluster = children.parent;
    let request = cluster.annotations().get(match purpose {
        Purpose::Internal => ROTATE_INTERNAL_CA_ANNOTATION,
        Purpose::Clients => ROTATE_CLIENTS_CA_ANNOTATION,
    });
    let mint = || new_authority(&cluster.name_any(), purpose, now);
    let authority = match children.get(&secret::authority_name(cluster, purpose)).await? {
        Some(stored) => {
            let stored = secret::stored_authority(&stored);
            let is_delivered = children.memory.lock().delivered.contains(&stored.stamp());
            stored.advance(Circumstances { now, overlap, request, is_delivered }, mint)
        }
        None => mint().map(|signer| Authority::new(signer, request)),
    };
    let authority = authority.map_err(|error| unusable(cluster, purpose, &error))?;
    children.apply(&secret::authority(cluster, purpose, &authority)).await?;
    Ok(authority)
}

fn unusable(cluster: &StreamCluster, purpose: Purpose, error: &CertificateError) -> Verdict {
    let name = secret::authority_name(cluster, purpose);
    let message = format!(
        "The authority in the Secret {name:?} is unusable: {error}. Delete the Secret to get a new \
         one; no data depends on it."
    );
    Verdict::stalled("InvalidAuthority", message)
}

/// The operator checks its own certificate by its own clock, so a sound authority can fail here.
fn without_identity(
    cluster: &StreamCluster,
    clocks: Comparison,
    error: &CertificateError,
) -> Verdict {
    if clocks.do_clocks_disagree && matches!(error, CertificateError::Use(_)) {
        let message =
            format!("The operator cannot connect to the cluster, because {CLOCK_WARNING}.");
        return Verdict::stalled("ClockSkew", message);
    }
    unusable(cluster, Purpose::Internal, error)
}

/// Keeps the last one, and so its connection, for as long as it serves.
fn link(
    children: &Children<'_>,
    authority: &Authority,
    addresses: Vec<String>,
    now: Time,
) -> Result<(Identity, Link), CertificateError> {
    let memory = &mut *children.memory.lock();
    let identity = match &mut memory.identity {
        Some(identity) if identity.is_current(authority, now) => identity,
        stale => {
            memory.link = None;
            stale.insert(Identity::new(authority, now)?)
        }
    };
    memory.link.take_if(|link| link.addresses != addresses);
    let link = memory.link.get_or_insert_with(|| Link::new(addresses, identity.security.clone()));
    Ok((identity.clone(), link.clone()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{cluster, day};
    use crate::verdict::State;

    #[test]
    fn a_damaged_authority_is_not_replaced_and_its_secret_is_named() {
        let now = Time::exactly(day(0));
        let circumstances =
            Circumstances { now, overlap: Duration::ZERO, request: None, is_delivered: true };
        let emptied = secret::stored_authority(&Secret::default());
        let error = emptied.advance(circumstances, || unreachable!()).err().unwrap();
        let verdict = unusable(&cluster(json!({})), Purpose::Clients, &error);
        assert_eq!((verdict.state, verdict.reason), (State::Stalled, "InvalidAuthority"));
        let cause = r#""events-listeners-ca" is unusable: it holds no certificate"#;
        assert!(verdict.message.contains(cause), "{}", verdict.message);
    }
}
