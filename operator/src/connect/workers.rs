//! What a StreamConnect's connectors need to know about its pods.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use millrace_crds::SecretKeyRef;

use super::Redactor;
use crate::cluster::pods;
use crate::objects::connect::REST_PORT;
use crate::objects::connect::files::{self, REVISION_ANNOTATION};

const WITHHELD: &str = "(not shown until the workers that hold earlier Secrets are replaced)";

#[derive(Default, PartialEq, Eq)]
pub(crate) struct Workers {
    running: Vec<Worker>,
    /// The files of an up-to-date worker.
    paths: BTreeSet<String>,
    redactor: Redactor,
}

#[derive(PartialEq, Eq)]
pub(crate) struct Worker {
    pub pod: String,
    addresses: Vec<IpAddr>,
    is_ready: bool,
    is_stopping: bool,
    /// Whether the worker has the current files. If not, it may hold secrets that the operator no
    /// longer knows.
    is_current: bool,
}

impl Workers {
    pub(crate) fn new(pods: &[Pod], files: Option<&Secret>) -> Self {
        let revision = files.and_then(|files| files.annotations().get(REVISION_ANNOTATION));
        let worker = |pod: &Pod| {
            let status =
                pod.status.as_ref().filter(|status| status.phase.as_deref() == Some("Running"))?;
            let addresses =
                status.pod_ips.iter().flatten().filter_map(|address| address.ip.parse().ok());
            Some(Worker {
                pod: pod.name_any(),
                addresses: addresses.collect(),
                is_ready: pods::is_ready(pod),
                is_stopping: pod.metadata.deletion_timestamp.is_some(),
                is_current: revision.is_some()
                    && pod.annotations().get(REVISION_ANNOTATION) == revision,
            })
        };
        Self {
            running: pods.iter().filter_map(worker).collect(),
            paths: files.into_iter().flat_map(files::paths).map(|(_, path)| path).collect(),
            redactor: files.map(files::redactor).unwrap_or_default(),
        }
    }

    /// The address of each ready worker's REST API.
    pub(super) fn ready(&self) -> impl Iterator<Item = SocketAddr> {
        let addresses = self
            .running
            .iter()
            .filter(|worker| worker.is_ready)
            .map(|worker| worker.addresses.first());
        addresses.flatten().map(|&ip| SocketAddr::new(ip, REST_PORT))
    }

    pub(crate) fn is_any_ready(&self) -> bool {
        self.ready().next().is_some()
    }

    /// A stopping worker is ignored: it accepts no requests, and on a dead node it stays for a long
    /// time.
    pub(crate) fn are_current(&self) -> bool {
        self.running.iter().all(|worker| worker.is_current || worker.is_stopping)
    }

    pub(crate) fn have(&self, SecretKeyRef { name, key }: &SecretKeyRef) -> bool {
        self.paths.contains(&files::copy_path(name, key))
    }

    /// Connect identifies a worker by its address.
    pub(crate) fn with_id(&self, id: &str) -> Option<&Worker> {
        let ip = id.rsplit_once(':')?.0.trim_matches(['[', ']']).split('%').next()?.parse().ok()?;
        self.running.iter().find(|worker| worker.addresses.contains(&ip))
    }

    /// Returns the part of a worker's message that may be shown. Without an `author`, any worker
    /// may have written it.
    pub(crate) fn quote(&self, author: Option<&Worker>, text: &str) -> String {
        // A stopping worker may still be the leader, to which the others forward requests.
        let are_all_current = || self.running.iter().all(|worker| worker.is_current);
        let is_known = author.map_or_else(are_all_current, |worker| worker.is_current);
        if is_known { self.redactor.redact(text) } else { WITHHELD.to_owned() }
    }
}
