//! A StreamConnect's pods, as its connectors need to know them.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};

use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use millrace_crds::SecretKeyRef;

use super::Hidden;
use crate::cluster::pods;
use crate::objects::connect::REST_PORT;
use crate::objects::connect::files::{self, REVISION_ANNOTATION};

const WITHHELD: &str = "(not shown until the workers that hold earlier Secrets are replaced)";

#[derive(Default, PartialEq, Eq)]
pub(crate) struct Workers {
    running: Vec<Worker>,
    /// The files of an up-to-date worker.
    paths: BTreeSet<String>,
    hidden: Hidden,
}

#[derive(PartialEq, Eq)]
pub(crate) struct Worker {
    pub pod: String,
    addresses: Vec<IpAddr>,
    is_ready: bool,
    is_stopping: bool,
    /// Whether it has the present files. Otherwise it may hold values that are no longer known.
    is_current: bool,
}

impl Workers {
    pub(crate) fn new(pods: &[Pod], files: Option<&Secret>) -> Self {
        let revision = files.and_then(|it| it.annotations().get(REVISION_ANNOTATION));
        let worker = |pod: &Pod| {
            let status = pod.status.as_ref().filter(|it| it.phase.as_deref() == Some("Running"))?;
            let addresses = status.pod_ips.iter().flatten().filter_map(|it| it.ip.parse().ok());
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
            hidden: files.map(files::hidden).unwrap_or_default(),
        }
    }

    /// Where the REST API of each ready one is.
    pub(super) fn ready(&self) -> impl Iterator<Item = SocketAddr> {
        let addresses = self.running.iter().filter(|it| it.is_ready).map(|it| it.addresses.first());
        addresses.flatten().map(|&ip| SocketAddr::new(ip, REST_PORT))
    }

    pub(crate) fn is_any_ready(&self) -> bool {
        self.ready().next().is_some()
    }

    /// One that is stopping takes no request, and on a dead node it stays for long.
    pub(crate) fn are_current(&self) -> bool {
        self.running.iter().all(|it| it.is_current || it.is_stopping)
    }

    pub(crate) fn have(&self, SecretKeyRef { name, key }: &SecretKeyRef) -> bool {
        self.paths.contains(&files::copy_path(name, key))
    }

    /// Connect's id of a worker is its address.
    pub(crate) fn with_id(&self, id: &str) -> Option<&Worker> {
        let ip = id.rsplit_once(':')?.0.trim_matches(['[', ']']).split('%').next()?.parse().ok()?;
        self.running.iter().find(|it| it.addresses.contains(&ip))
    }

    /// What may be shown of a worker's words. Without an `author`, any of them may have said it.
    pub(crate) fn quote(&self, author: Option<&Worker>, text: &str) -> String {
        // One that is stopping may still be the leader, to which the others pass requests.
        let are_all_current = || self.running.iter().all(|it| it.is_current);
        let is_known = author.map_or_else(are_all_current, |it| it.is_current);
        if is_known { self.hidden.scrub(text) } else { WITHHELD.to_owned() }
    }
}
