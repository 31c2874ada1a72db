//! Where the internal authority and the leaves are kept.

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::jiff::Timestamp;
use kube::ResourceExt;
use millrace_crds::StreamCluster;
use millrace_rpc::Security;

use super::Component;
use crate::certificates::{Credential, is_due};

const CA: &str = "ca.crt";
const CERTIFICATE: &str = "tls.crt";
const KEY: &str = "tls.key";
const ISSUED_ANNOTATION: &str = "millrace.dev/issued";

pub(crate) fn authority_name(cluster: &StreamCluster) -> String {
    format!("{}-internal-ca", cluster.name_any())
}

/// No pod mounts this one.
pub(crate) fn authority(cluster: &StreamCluster, authority: &Credential) -> Secret {
    build(Component::Coordinator.metadata(cluster, authority_name(cluster)), authority, authority)
}

pub(crate) fn leaf(
    cluster: &StreamCluster,
    component: Component,
    authority: &Credential,
    (leaf, issued): &(Credential, Timestamp),
) -> Secret {
    let mut metadata = component.metadata(cluster, component.secret_name(cluster));
    metadata.annotations = Some([(ISSUED_ANNOTATION.into(), format!("{issued:.0}"))].into());
    build(metadata, authority, leaf)
}

pub(crate) fn credential(secret: &Secret) -> Credential {
    Credential { certificate: text(secret, CERTIFICATE), key: text(secret, KEY) }
}

/// The stored leaf and the time of its issue, unless it needs replacing.
pub(crate) fn current_leaf(
    secret: &Secret,
    authority: &Credential,
    now: Timestamp,
) -> Option<(Credential, Timestamp)> {
    let issued = secret.annotations().get(ISSUED_ANNOTATION)?.parse().ok()?;
    let leaf = credential(secret);
    let is_current = !is_due(issued, now)
        && text(secret, CA) == authority.certificate
        && Security::from_pem(&authority.certificate, &leaf.certificate, &leaf.key).is_ok();
    is_current.then_some((leaf, issued))
}

fn build(metadata: ObjectMeta, authority: &Credential, own: &Credential) -> Secret {
    let files = [(CA, &authority.certificate), (CERTIFICATE, &own.certificate), (KEY, &own.key)];
    let data = files.map(|(name, pem)| (name.to_owned(), ByteString(pem.clone().into_bytes())));
    let type_ = Some("kubernetes.io/tls".into());
    Secret { metadata, type_, data: Some(data.into()), ..Default::default() }
}

fn text(secret: &Secret, file: &str) -> String {
    let bytes = secret.data.as_ref().and_then(|data| data.get(file));
    bytes.map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned()).unwrap_or_default()
}
