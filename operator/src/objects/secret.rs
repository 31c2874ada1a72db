//! The Secrets that hold the CAs and the pods' certificates.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::ResourceExt;
use millrace_crds::StreamCluster;

use super::Component;
use crate::clock::Time;
use crate::pki::{
    CaPurpose, CertificateAuthority, CertificateError, CertificateInfo, Credential, Stage, Subject,
};

pub(crate) const CA: &str = "ca.crt";
pub(super) const CLIENTS_CA: &str = "clients-ca.crt";
/// This name and the next two each stand for a pair of files, `.crt` and `.key`.
pub(crate) const TLS: &str = "tls";
pub(super) const LISTENER: &str = "listener";
const NEXT: &str = "next";
const PREVIOUS: &str = "previous.crt";
const DELIVERED_ANNOTATION: &str = "millrace.dev/delivered";
pub(crate) const REQUEST_ANNOTATION: &str = "millrace.dev/rotated";

/// A Secret's data, as text.
#[derive(Default, PartialEq, Eq)]
pub(crate) struct Files(BTreeMap<String, String>);

impl Files {
    pub(crate) fn of(secret: &Secret) -> Self {
        let text = |bytes: &ByteString| encoding_rs::UTF_8.decode(&bytes.0).0.into_owned();
        Self(
            secret.data.iter().flatten().map(|(name, bytes)| (name.clone(), text(bytes))).collect(),
        )
    }

    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, text)| (name.as_str(), text.as_str()))
    }

    /// A file that is missing reads as empty.
    pub(crate) fn credential(&self, stem: &str) -> Credential {
        let file = |end| self.get(&format!("{stem}.{end}")).unwrap_or_default().to_owned();
        Credential { certificate: file("crt"), key: file("key") }
    }

    pub(crate) fn set(&mut self, name: &str, text: impl Into<String>) {
        self.0.insert(name.to_owned(), text.into());
    }

    pub(crate) fn set_credential(&mut self, stem: &str, credential: &Credential) {
        self.set(&format!("{stem}.crt"), &credential.certificate);
        self.set(&format!("{stem}.key"), &credential.key);
    }

    pub(crate) fn into_data(self) -> BTreeMap<String, ByteString> {
        self.0.into_iter().map(|(name, text)| (name, ByteString(text.into_bytes()))).collect()
    }

    fn into_secret(self, metadata: ObjectMeta) -> Secret {
        let type_ = Some("kubernetes.io/tls".into());
        Secret { metadata, type_, data: Some(self.into_data()), ..Default::default() }
    }
}

/// Whether the Secret holds a CA of the cluster with that name, or is mounted by that cluster's
/// pods.
pub(crate) fn is_own_secret(cluster: &str, secret: &str) -> bool {
    let own = ["-internal-ca", "-listeners-ca", "-broker-tls", "-coordinator-tls"];
    secret.strip_prefix(cluster).is_some_and(|end| own.contains(&end))
}

pub(crate) fn authority_name(cluster: &StreamCluster, purpose: CaPurpose) -> String {
    match purpose {
        CaPurpose::Internal => format!("{}-internal-ca", cluster.name_any()),
        // A Strimzi cluster of the same name would already use the suffix `-clients-ca`.
        CaPurpose::Clients => format!("{}-listeners-ca", cluster.name_any()),
    }
}

/// The Secret of a CA, which no pod mounts. It has no owner, since it follows
/// `storage.deletionPolicy` as claims do.
pub(crate) fn authority(
    cluster: &StreamCluster,
    purpose: CaPurpose,
    authority: &CertificateAuthority,
) -> Secret {
    let mut files = Files::default();
    files.set(CA, authority.bundle());
    files.set_credential(TLS, &authority.signer);
    // Unused files are written empty. If they were left out, a file that a restore had put there
    // would stay.
    files.set_credential(NEXT, &Files::default().credential(NEXT));
    files.set(PREVIOUS, "");
    match &authority.stage {
        Stage::Steady => {}
        Stage::Trusting(next) => files.set_credential(NEXT, next),
        Stage::Retiring(previous) => files.set(PREVIOUS, previous),
    }
    let delivered = authority.delivered.map(|at| at.to_string()).unwrap_or_default();
    let annotations =
        [(DELIVERED_ANNOTATION, Some(delivered)), (REQUEST_ANNOTATION, authority.request.clone())];
    let annotations =
        annotations.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?)));
    let mut metadata = Component::Coordinator.metadata(cluster, authority_name(cluster, purpose));
    (metadata.annotations, metadata.owner_references) = (Some(annotations.collect()), None);
    files.into_secret(metadata)
}

pub(crate) fn stored_authority(secret: &Secret) -> CertificateAuthority {
    let (files, annotations) = (Files::of(secret), secret.annotations());
    let next = files.credential(NEXT);
    let stage = match files.get(PREVIOUS).filter(|previous| !previous.is_empty()) {
        Some(previous) => Stage::Retiring(previous.to_owned()),
        None if next.certificate.is_empty() => Stage::Steady,
        None => Stage::Trusting(next),
    };
    CertificateAuthority {
        signer: files.credential(TLS),
        stage,
        delivered: annotations.get(DELIVERED_ANNOTATION).and_then(|time| time.parse().ok()),
        request: annotations.get(REQUEST_ANNOTATION).cloned(),
    }
}

/// What the pods' certificates are made from.
pub(crate) struct Sources<'a> {
    pub internal: &'a CertificateAuthority,
    pub clients: &'a CertificateAuthority,
    /// The hosts that the listeners' certificate must name. `None` keeps the hosts that it names
    /// now.
    pub hosts: Option<&'a BTreeSet<String>>,
    /// The files with which the pods authenticate to buckets and to mirrors' sources.
    pub credentials: &'a BTreeMap<String, String>,
    pub now: Time,
}

/// The Secret that a component's pods mount: `stored`, with each outdated file replaced.
///
/// Any change also replaces the internal certificate. The kubelet swaps all files at once, so the
/// certificate that a pod presents tells which version of the Secret it has.
pub(crate) fn mounted(
    cluster: &StreamCluster,
    component: Component,
    stored: Option<&Secret>,
    &Sources { internal, clients, hosts, credentials, now }: &Sources,
) -> Result<Secret, CertificateError> {
    let stored = stored.map(Files::of).unwrap_or_default();
    let mut files = Files::default();
    files.set(CA, internal.bundle());
    if component == Component::Broker {
        let mut leaf = stored.credential(LISTENER);
        let named =
            CertificateInfo::of(&leaf.certificate).map(|info| info.hosts).unwrap_or_default();
        let subject = Subject::Listener(hosts.unwrap_or(&named));
        if !leaf.is_usable_for(subject, &clients.signer, now) {
            leaf = clients.signer.issue(subject, now)?;
        }
        files.set_credential(LISTENER, &leaf);
        files.set(CLIENTS_CA, clients.bundle());
    }
    files.0.extend(credentials.clone());
    let (leaf, subject) = (stored.credential(TLS), Subject::Component(component.role()));
    let is_unchanged = files.0.iter().all(|(name, text)| stored.get(name) == Some(text));
    if is_unchanged && leaf.is_usable_for(subject, &internal.signer, now) {
        files.set_credential(TLS, &leaf);
    } else {
        files.set_credential(TLS, &internal.signer.issue(subject, now)?);
    }
    Ok(files.into_secret(component.metadata(cluster, component.secret_name(cluster))))
}
