//! Finds out whether the pods have their latest certificates, and hurries the kubelets.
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
use crate::context::Memory;
use crate::objects::secret::CA;
use crate::objects::{Component, OPERATOR_NAME};
use crate::pki::{Facts, Identity};

const ANNOTATION: &str = "millrace.dev/refreshed";
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// A pod that has been silent this long is taken to have the files, or to be out of service.
const GRACE: Duration = Duration::from_secs(3 * 60);
/// A kubelet may hear of the pod before it hears of the Secret, so one change may not do.
const TOUCH_AGAIN_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Latest,
    Earlier,
    Silent,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Step {
    Settled,
    Wait,
    Touch,
}

/// Returns the names of the component's pods that may not have `leaf` yet. A pod that has it is not
/// asked again.
pub(super) async fn hasten(
    children: &Children<'_>,
    pods: &Pods,
    component: Component,
    leaf: &Facts,
    identity: &Identity,
    now: Timestamp,
) -> kube::Result<Vec<String>> {
    let mut unsettled = match component {
        Component::Broker => Vec::from_iter(pods.brokers.values()),
        Component::Coordinator => Vec::from_iter(&pods.coordinators),
    };
    {
        let Memory { settled_pods: settled, lagging_pods, .. } = &mut *children.memory.lock();
        let all = || pods.brokers.values().chain(&pods.coordinators);
        settled.retain(|uid, _| all().any(|pod| pod.metadata.uid == *uid));
        lagging_pods.retain(|uid, _| all().any(|pod| pod.metadata.uid == *uid));
        // One without a node has mounted nothing.
        unsettled.retain(|pod| {
            pods::node(pod).is_some() && settled.get(&pod.metadata.uid) != Some(&leaf.fingerprint)
        });
    }
    let answers = unsettled.iter().map(|pod| ask(pod, component, leaf.fingerprint, identity));
    let answers = join_all(answers).await;
    let mut lagging = Vec::new();
    for (pod, answer) in unsettled.into_iter().zip(answers) {
        if answer == Answer::Earlier {
            children.memory.lock().lagging_pods.insert(pod.uid(), now);
        }
        let heard = children.memory.lock().lagging_pods.get(&pod.metadata.uid).copied();
        match next_step(pod, answer, leaf.issued, heard, now) {
            Step::Settled => {
                children.memory.lock().settled_pods.insert(pod.uid(), leaf.fingerprint);
                continue;
            }
            Step::Wait => {}
            Step::Touch => touch(children, pod, now).await?,
        }
        lagging.push(pod.name_any());
    }
    Ok(lagging)
}

/// `heard` is when it last showed an earlier leaf.
pub(super) fn next_step(
    pod: &Pod,
    answer: Answer,
    issued: Timestamp,
    heard: Option<Timestamp>,
    now: Timestamp,
) -> Step {
    let touched = pod.annotations().get(ANNOTATION).and_then(|it| it.parse().ok());
    let created = pod.creation_timestamp().map(|it| it.0);
    // When the kubelet last had cause to look.
    let looked = touched.or(created).unwrap_or(Timestamp::MIN);
    match answer {
        Answer::Latest => Step::Settled,
        Answer::Silent if issued.max(heard.unwrap_or(issued)) + GRACE < now => Step::Settled,
        _ if looked < issued => Step::Touch,
        Answer::Earlier if touched.is_none() || looked < now - TOUCH_AGAIN_AFTER => Step::Touch,
        Answer::Earlier | Answer::Silent => Step::Wait,
    }
}

async fn touch(children: &Children<'_>, pod: &Pod, now: Timestamp) -> kube::Result<()> {
    let api = Api::<Pod>::namespaced(children.client.clone(), &pod.namespace().unwrap_or_default());
    let patch =
        Patch::Merge(json!({ "metadata": { "annotations": { ANNOTATION: now.to_string() } } }));
    let params = PatchParams { field_manager: Some(OPERATOR_NAME.into()), ..Default::default() };
    match api.patch_metadata(&pod.name_any(), &params, &patch).await {
        // It has gone, or a policy forbids this. The kubelet gets there by itself.
        Ok(_) | Err(kube::Error::Api(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

async fn ask(pod: &Pod, component: Component, latest: Fingerprint, identity: &Identity) -> Answer {
    let Some(address) = pods::address(pod, component) else { return Answer::Silent };
    match tokio::time::timeout(PROBE_TIMEOUT, presented(address, component, identity)).await {
        Ok(Ok(leaf)) if leaf == Some(latest) => Answer::Latest,
        Ok(Ok(_)) => Answer::Earlier,
        // It has expired, or its authority is trusted no more.
        Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => Answer::Earlier,
        Ok(Err(_)) | Err(_) => Answer::Silent,
    }
}

/// The leaf of a handshake, after which nothing is sent.
async fn presented(
    address: SocketAddr,
    component: Component,
    identity: &Identity,
) -> io::Result<Option<Fingerprint>> {
    let name = ServerName::try_from(component.role().dns_name()).map_err(io::Error::other)?;
    let config = client_config(identity).expect("an identity has served for this before");
    let socket = TcpStream::connect(address).await?;
    let stream = TlsConnector::from(Arc::new(config)).connect(name, socket).await?;
    Ok(stream.get_ref().1.peer_certificates().and_then(<[_]>::first).map(|it| fingerprint(it)))
}

fn client_config(Identity { bundle, leaf, .. }: &Identity) -> Option<ClientConfig> {
    let roots = pem::roots(CA, bundle.as_bytes()).ok()?;
    let chain = pem::certificates(pem::CERTIFICATE_FILE, leaf.certificate.as_bytes()).ok()?;
    let key = pem::key(leaf.key.as_bytes()).ok()?;
    let builder = ClientConfig::builder_with_provider(pem::provider());
    let builder = builder.with_protocol_versions(&[&rustls::version::TLS13]).ok()?;
    builder.with_root_certificates(roots).with_client_auth_cert(chain, key).ok()
}
