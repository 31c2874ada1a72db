//! Keeps a cluster's CAs and certificates current, including the operator's own certificate.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use millrace_crds::{
    CertificatesStatus, ROTATE_CLIENTS_CA_ANNOTATION, ROTATE_INTERNAL_CA_ANNOTATION, StreamCluster,
};

use super::pods::Pods;
use super::status::RECHECK_AFTER;
use super::{bucket_credentials, certificate_delivery};
use crate::children::Children;
use crate::clock::{Comparison, Time};
use crate::condition::{Condition, ReconcileError};
use crate::context::Context;
use crate::coordinator_client::CoordinatorClient;
use crate::objects::Component;
use crate::objects::secret::{self, Files, Sources};
use crate::pki::{
    CaPurpose, CertificateAuthority, CertificateError, CertificateInfo, Identity,
    RotationParameters, new_authority,
};
use crate::{mirror, user};

pub(super) const CLOCK_WARNING: &str = "the clocks of the operator, the Kubernetes API server and \
    the cluster disagree, or one has jumped: check the time service of their machines. No CA or \
    certificate is dropped by a time that they do not confirm";

/// The result of this stage.
pub(super) struct Certificates {
    /// A client that authenticates with the operator's own certificate.
    pub coordinator: CoordinatorClient,
    /// The names of the pods that may not have their latest certificates yet.
    pub lagging_pods: BTreeSet<String>,
    pub status: CertificatesStatus,
    /// Whether a delivery or a rotation is under way, so that the next pass should come soon.
    pub is_changing: bool,
    /// Why the declared bucket's credentials are not in the pods' Secrets.
    pub bucket_fault: Option<Condition>,
}

/// Each CA is stored before anything is signed with it. `hosts` are the names that the listeners'
/// certificate must have, and are absent while the spec is paused or invalid.
pub(super) async fn run(
    children: &Children<'_>,
    context: &Context,
    pods: &Pods,
    hosts: Option<&BTreeSet<String>>,
    clocks: Comparison,
) -> Result<Certificates, ReconcileError> {
    let (cluster, now) = (children.parent, clocks.time);
    let internal = reconcile_authority(children, CaPurpose::Internal, now).await?;
    let (identity, coordinator) =
        connect(children, &internal, pods.coordinator_addresses(), now.including(clocks.local))
            .map_err(|error| without_identity(cluster, clocks, &error))?;
    let clients = reconcile_authority(children, CaPurpose::Clients, now).await?;

    let bucket = bucket_credentials::observe(cluster, context).await?;
    let (mut lagging_pods, mut bucket_fault) = (BTreeSet::new(), None);
    for component in Component::BOTH {
        let sources = Sources {
            internal: &internal,
            clients: &clients,
            hosts,
            credentials: &BTreeMap::new(),
            now,
        };
        let (leaf, fault) =
            reconcile_pod_secret(children, context, component, sources, &bucket).await?;
        bucket_fault = bucket_fault.or(fault);
        lagging_pods.extend(
            certificate_delivery::run(children, pods, component, &leaf, &identity, now.earliest)
                .await?,
        );
    }
    record_delivery(children, context, &internal, &clients, lagging_pods.is_empty());

    let overlap = cluster.spec.certificates.overlap();
    let status = CertificatesStatus {
        clients_ca: clients.bundle(),
        clients_rotation: clients.progress(overlap),
        internal_rotation: internal.progress(Duration::ZERO),
    };
    let is_changing = !lagging_pods.is_empty()
        || internal.moves_within(Duration::ZERO, now, Duration::ZERO)
        || clients.moves_within(RECHECK_AFTER, now, overlap);
    Ok(Certificates { coordinator, lagging_pods, status, is_changing, bucket_fault })
}

async fn reconcile_authority(
    children: &Children<'_>,
    purpose: CaPurpose,
    now: Time,
) -> Result<CertificateAuthority, ReconcileError> {
    let cluster = children.parent;
    let stored = children.get(&secret::authority_name(cluster, purpose)).await?;
    let delivered = children.memory.lock().delivered_trust_hashes.clone();
    let authority = plan_authority(cluster, purpose, stored.as_ref(), &delivered, now)?;
    children.apply(&secret::authority(cluster, purpose, &authority)).await?;
    Ok(authority)
}

/// Creates the CA, or takes it at most one step further in its rotation.
fn plan_authority(
    cluster: &StreamCluster,
    purpose: CaPurpose,
    stored: Option<&Secret>,
    delivered_trust_hashes: &BTreeSet<u64>,
    now: Time,
) -> Result<CertificateAuthority, Condition> {
    let (annotation, overlap) = match purpose {
        CaPurpose::Internal => (ROTATE_INTERNAL_CA_ANNOTATION, Duration::ZERO),
        CaPurpose::Clients => (ROTATE_CLIENTS_CA_ANNOTATION, cluster.spec.certificates.overlap()),
    };
    let request = cluster.annotations().get(annotation);
    let generate = || new_authority(&cluster.name_any(), purpose, now);
    let authority = match stored.map(secret::stored_authority) {
        Some(stored) => {
            let is_delivered = delivered_trust_hashes.contains(&stored.trust_hash());
            stored.advance(RotationParameters { now, overlap, request, is_delivered }, generate)
        }
        None => generate().map(|signer| CertificateAuthority::new(signer, request)),
    };
    authority.map_err(|error| unusable(cluster, purpose, &error))
}

/// Updates the Secret that the component's pods mount, and returns the certificate that they are to
/// present, and any fault of the bucket's credentials. All credentials are added to `sources` here.
async fn reconcile_pod_secret(
    children: &Children<'_>,
    context: &Context,
    component: Component,
    sources: Sources<'_>,
    bucket: &bucket_credentials::Observed,
) -> Result<(CertificateInfo, Option<Condition>), ReconcileError> {
    let cluster = children.parent;
    let stored = children.get::<Secret>(&component.secret_name(cluster)).await?;
    let stored_files = stored.as_ref().map(Files::of).unwrap_or_default();
    let bucket_credentials::Plan { files: mut credentials, fault } =
        bucket_credentials::plan(bucket, &stored_files);
    if component == Component::Broker {
        let wanted = mirror::credentials::observe(cluster, context, &stored_files).await?;
        let packing = mirror::credentials::pack(wanted, &stored_files);
        credentials.extend(packing.files);
        children.memory.lock().credentials_left_out = packing.left_out;
    }
    // The internal CA has just signed for the operator, so only the clients' CA can fail here.
    let wanted = secret::mounted(
        cluster,
        component,
        stored.as_ref(),
        &Sources { credentials: &credentials, ..sources },
    )
    .map_err(|error| unusable(cluster, CaPurpose::Clients, &error))?;
    children.apply(&wanted).await?;
    let leaf =
        Files::of(&wanted).credential(secret::TLS).check().expect("`mounted` has checked it");
    Ok((leaf, fault))
}

/// Remembers which CAs every holder has, so that the next pass may continue their rotation.
fn record_delivery(
    children: &Children<'_>,
    context: &Context,
    internal: &CertificateAuthority,
    clients: &CertificateAuthority,
    are_pods_up_to_date: bool,
) {
    let memory = &mut *children.memory.lock();
    memory.delivered_trust_hashes.clear();
    if are_pods_up_to_date {
        memory.delivered_trust_hashes.insert(internal.trust_hash());
        if user::ca_delivery::all_trust_ca(context, children.parent, memory, clients.trust_hash()) {
            memory.delivered_trust_hashes.insert(clients.trust_hash());
        }
    }
    memory.clients_ca = Some(clients.clone());
}

fn unusable(cluster: &StreamCluster, purpose: CaPurpose, error: &CertificateError) -> Condition {
    let name = secret::authority_name(cluster, purpose);
    let message = format!(
        "The CA in the Secret {name:?} is unusable: {error}. Delete the Secret to get a new \
         one; no data depends on it."
    );
    Condition::stalled("InvalidAuthority", message)
}

/// The operator checks its own certificate by its own clock, so a valid CA can fail that check.
fn without_identity(
    cluster: &StreamCluster,
    clocks: Comparison,
    error: &CertificateError,
) -> Condition {
    if clocks.do_clocks_disagree && matches!(error, CertificateError::Use(_)) {
        let message =
            format!("The operator cannot connect to the cluster, because {CLOCK_WARNING}.");
        return Condition::stalled("ClockSkew", message);
    }
    unusable(cluster, CaPurpose::Internal, error)
}

/// Reuses the last identity and client, and so the connection, for as long as they are valid.
fn connect(
    children: &Children<'_>,
    authority: &CertificateAuthority,
    addresses: Vec<String>,
    now: Time,
) -> Result<(Identity, CoordinatorClient), CertificateError> {
    let memory = &mut *children.memory.lock();
    let identity = match &mut memory.identity {
        Some(identity) if identity.is_current(authority, now) => identity,
        stale => {
            memory.coordinator = None;
            stale.insert(Identity::new(authority, now)?)
        }
    };
    memory.coordinator.take_if(|coordinator| coordinator.addresses != addresses);
    let coordinator = memory
        .coordinator
        .get_or_insert_with(|| CoordinatorClient::new(addresses, identity.security.clone()));
    Ok((identity.clone(), coordinator.clone()))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::condition::State;
    use crate::fixtures::{cluster, day};

    #[test]
    fn a_damaged_authority_is_not_replaced_and_its_secret_is_named() {
        let now = Time::exactly(day(0));
        let (cluster, emptied) = (cluster(json!({})), Secret::default());
        let planned =
            plan_authority(&cluster, CaPurpose::Clients, Some(&emptied), &BTreeSet::new(), now);
        let condition = planned.err().unwrap();
        assert_eq!((condition.state, condition.reason), (State::Stalled, "InvalidAuthority"));
        let cause = r#""events-listeners-ca" is unusable: it holds no certificate"#;
        assert!(condition.message.contains(cause), "{}", condition.message);
    }

    #[test]
    fn a_requested_rotation_goes_on_only_once_the_new_ca_is_delivered() {
        let (mut cluster, now) = (cluster(json!({})), Time::exactly(day(0)));
        let next = |cluster: &StreamCluster,
                    stored: Option<&CertificateAuthority>,
                    delivered: &[u64]| {
            let stored =
                stored.map(|stored| secret::authority(cluster, CaPurpose::Internal, stored));
            let delivered = delivered.iter().copied().collect();
            plan_authority(cluster, CaPurpose::Internal, stored.as_ref(), &delivered, now).unwrap()
        };
        let first = next(&cluster, None, &[]);
        cluster.annotations_mut().insert(ROTATE_INTERNAL_CA_ANNOTATION.into(), "now".into());
        let trusting = next(&cluster, Some(&first), &[]);
        assert!(trusting.signer == first.signer && trusting.bundle() != first.bundle());
        assert!(next(&cluster, Some(&trusting), &[first.trust_hash()]) == trusting);
        assert!(next(&cluster, Some(&trusting), &[trusting.trust_hash()]).signer != first.signer);
    }
}
