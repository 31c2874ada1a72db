//! Finds out whether the pods have their latest certificates, and prompts the kubelets to refresh
//! them.
//!
//! A kubelet refreshes a mounted Secret within a minute or two, or at once when the pod changes.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::jiff::Timestamp;
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use millrace_metadata::access::{Fingerprint, fingerprint};
use millrace_rpc::pem;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use serde_json::json;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::pods::{self, Pods};
use crate::children::Children;
use crate::objects::secret::CA;
use crate::objects::{Component, OPERATOR_NAME};
use crate::pki::{CertificateInfo, Identity};

const ANNOTATION: &str = "millrace.dev/refreshed";
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// A pod that has not responded for this long is assumed to have the files, or to be out of
/// service.
const GRACE: Duration = Duration::from_secs(3 * 60);
/// A kubelet may see the pod's change before the Secret's, so one change of the pod may not be
/// enough.
const TOUCH_AGAIN_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ProbeResult {
    Latest,
    Previous,
    NoResponse,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    UpToDate,
    Wait,
    Touch,
}

/// A pod that was not known to have the latest certificate, and the certificate that it presents.
struct Probe<'a> {
    pod: &'a Pod,
    result: ProbeResult,
    last_outdated: Option<Timestamp>,
}

/// Returns the names of the component's pods that may not have `leaf` yet.
pub(super) async fn run(
    children: &Children<'_>,
    pods: &Pods,
    component: Component,
    leaf: &CertificateInfo,
    identity: &Identity,
    now: Timestamp,
) -> kube::Result<Vec<String>> {
    forget_deleted_pods(children, pods);
    let mut lagging = Vec::new();
    for Probe { pod, result, last_outdated } in
        observe(children, pods, component, leaf, identity).await
    {
        let last_outdated = if result == ProbeResult::Previous { Some(now) } else { last_outdated };
        let step = plan(pod, result, leaf.issued, last_outdated, now);
        children.memory.lock().lagging_pods.extend(last_outdated.map(|time| (pod.uid(), time)));
        match step {
            Step::UpToDate => {
                children.memory.lock().up_to_date_pods.insert(pod.uid(), leaf.fingerprint);
                continue;
            }
            Step::Wait => {}
            Step::Touch => touch(children, pod, now).await?,
        }
        lagging.push(pod.name_any());
    }
    Ok(lagging)
}

fn forget_deleted_pods(children: &Children<'_>, pods: &Pods) {
    let exists = |uid: &Option<String>| {
        pods.brokers.values().chain(&pods.coordinators).any(|pod| pod.metadata.uid == *uid)
    };
    let mut memory = children.memory.lock();
    memory.up_to_date_pods.retain(|uid, _| exists(uid));
    memory.lagging_pods.retain(|uid, _| exists(uid));
}

/// A pod that is known to have `leaf` is not probed again. A pod without a node has mounted nothing.
async fn observe<'a>(
    children: &Children<'_>,
    pods: &'a Pods,
    component: Component,
    leaf: &CertificateInfo,
    identity: &Identity,
) -> Vec<Probe<'a>> {
    let mut candidates = match component {
        Component::Broker => Vec::from_iter(pods.brokers.values()),
        Component::Coordinator => Vec::from_iter(&pods.coordinators),
    };
    candidates.retain(|pod| {
        let known = children.memory.lock().up_to_date_pods.get(&pod.metadata.uid).copied();
        pods::node(pod).is_some() && known != Some(leaf.fingerprint)
    });
    let probes = candidates.into_iter().map(|pod| async move {
        let result = probe(pod, component, leaf.fingerprint, identity).await;
        let last_outdated = children.memory.lock().lagging_pods.get(&pod.metadata.uid).copied();
        Probe { pod, result, last_outdated }
    });
    join_all(probes).await
}

/// `last_outdated` is when it last showed an earlier leaf.
pub(super) fn plan(
    pod: &Pod,
    result: ProbeResult,
    issued: Timestamp,
    last_outdated: Option<Timestamp>,
    now: Timestamp,
) -> Step {
    let touched = pod.annotations().get(ANNOTATION).and_then(|time| time.parse().ok());
    let created = pod.creation_timestamp().map(|time| time.0);
    // The last time that the kubelet had a reason to refresh the Secret.
    let refreshed = touched.or(created).unwrap_or(Timestamp::MIN);
    match result {
        ProbeResult::Latest => Step::UpToDate,
        ProbeResult::NoResponse if issued.max(last_outdated.unwrap_or(issued)) + GRACE < now => {
            Step::UpToDate
        }
        _ if refreshed < issued => Step::Touch,
        ProbeResult::Previous if touched.is_none() || refreshed < now - TOUCH_AGAIN_AFTER => {
            Step::Touch
        }
        ProbeResult::Previous | ProbeResult::NoResponse => Step::Wait,
    }
}

async fn touch(children: &Children<'_>, pod: &Pod, now: Timestamp) -> kube::Result<()> {
    let api = Api::<Pod>::namespaced(children.client.clone(), &pod.namespace().unwrap_or_default());
    let patch =
        Patch::Merge(json!({ "metadata": { "annotations": { ANNOTATION: now.to_string() } } }));
    let params = PatchParams { field_manager: Some(OPERATOR_NAME.into()), ..Default::default() };
    match api.patch_metadata(&pod.name_any(), &params, &patch).await {
        // The pod is gone, or a policy forbids the patch. The kubelet refreshes the Secret later
        // anyway.
        Ok(_) | Err(kube::Error::Api(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

async fn probe(
    pod: &Pod,
    component: Component,
    latest: Fingerprint,
    identity: &Identity,
) -> ProbeResult {
    let Some(address) = pods::address(pod, component) else { return ProbeResult::NoResponse };
    match tokio::time::timeout(PROBE_TIMEOUT, presented(address, component, identity)).await {
        Ok(Ok(leaf)) if leaf == Some(latest) => ProbeResult::Latest,
        Ok(Ok(_)) => ProbeResult::Previous,
        // The certificate has expired, or its CA is no longer trusted.
        Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => ProbeResult::Previous,
        Ok(Err(_)) | Err(_) => ProbeResult::NoResponse,
    }
}

/// Returns the fingerprint of the certificate that the pod presents. Nothing is sent after the
/// handshake.
async fn presented(
    address: SocketAddr,
    component: Component,
    identity: &Identity,
) -> io::Result<Option<Fingerprint>> {
    let name = ServerName::try_from(component.role().dns_name()).map_err(io::Error::other)?;
    let config = client_config(identity).expect("an identity has served for this before");
    let socket = TcpStream::connect(address).await?;
    let stream = TlsConnector::from(Arc::new(config)).connect(name, socket).await?;
    Ok(stream.get_ref().1.peer_certificates().and_then(<[_]>::first).map(|leaf| fingerprint(leaf)))
}

fn client_config(Identity { bundle, leaf, .. }: &Identity) -> Option<ClientConfig> {
    let roots = pem::roots(CA, bundle.as_bytes()).ok()?;
    let chain = pem::certificates(pem::CERTIFICATE_FILE, leaf.certificate.as_bytes()).ok()?;
    let key = pem::key(leaf.key.as_bytes()).ok()?;
    let builder = ClientConfig::builder_with_provider(pem::provider());
    let builder = builder.with_protocol_versions(&[&rustls::version::TLS13]).ok()?;
    builder.with_root_certificates(roots).with_client_auth_cert(chain, key).ok()
}
