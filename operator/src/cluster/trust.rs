//! Keeps a cluster's certificates current, the operator's own among them.

use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use millrace_rpc::Role;

use crate::certificates::{CertificateError, Credential, Identity, issue, new_authority};
use crate::children::Children;
use crate::link::Link;
use crate::objects::{Component, secret};
use crate::verdict::{Interruption, Verdict};

/// Returns the link to the coordinators at `addresses`.
pub(super) async fn establish(
    children: &Children<'_>,
    addresses: Vec<String>,
) -> Result<Link, Interruption> {
    let (cluster, now) = (children.cluster, Timestamp::now());
    let name = secret::authority_name(cluster);
    let unusable = |error: CertificateError| {
        let message = format!(
            "The authority in the Secret {name:?} is unusable: {error}. Delete the Secret to get a \
             new one; no data depends on it."
        );
        Verdict::stalled("InvalidAuthority", message)
    };

    let authority = match children.get::<Secret>(&name).await? {
        Some(stored) => secret::credential(&stored),
        None => new_authority(&cluster.name_any(), now).map_err(unusable)?,
    };
    let link = link(children, &authority, addresses, now).map_err(unusable)?;
    children.apply(&secret::authority(cluster, &authority)).await?;

    for (component, role) in Component::BOTH.into_iter().zip([Role::Broker, Role::Coordinator]) {
        let stored = children.get::<Secret>(&component.secret_name(cluster)).await?;
        let leaf = match stored.and_then(|it| secret::current_leaf(&it, &authority, now)) {
            Some(leaf) => leaf,
            None => (issue(&authority, role, now).map_err(unusable)?, now),
        };
        children.apply(&secret::leaf(cluster, component, &authority, &leaf)).await?;
    }
    Ok(link)
}

/// Keeps the last one, and so its connection, for as long as it serves.
fn link(
    children: &Children<'_>,
    authority: &Credential,
    addresses: Vec<String>,
    now: Timestamp,
) -> Result<Link, CertificateError> {
    let memory = &mut *children.memory.lock();
    let identity = match &mut memory.identity {
        Some(identity) if identity.is_current(authority, now) => identity,
        stale => {
            memory.link = None;
            stale.insert(Identity::new(authority, now)?)
        }
    };
    memory.link.take_if(|link| link.addresses != addresses);
    Ok(memory.link.get_or_insert_with(|| Link::new(addresses, identity.security.clone())).clone())
}
