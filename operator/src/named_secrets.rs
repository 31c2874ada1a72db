//! Reads the Secrets that resources name, and never hands out a cluster's own keys.
//!
//! Whoever can create a StreamUser, a StreamMirror or a StreamConnect may not be trusted with the
//! CAs or with the pods' certificates, since those open the whole cluster.

use k8s_openapi::api::core::v1::{PodSpec, Secret};
use kube::{Resource, ResourceExt};
use millrace_crds::{CLUSTER_LABEL, Listener, StreamCluster};

use crate::condition::{Condition, ReconcileError};
use crate::context::Context;
use crate::objects::secret::is_own_secret;

/// Reads the Secret that `field` of `resource` names. `None` if it does not exist.
pub(crate) async fn read(
    resource: &impl Resource,
    context: &Context,
    field: &str,
    name: &str,
) -> Result<Option<Secret>, ReconcileError> {
    let namespace = resource.namespace().unwrap_or_default();
    let secret = context.api_in::<Secret>(&namespace).get_opt(name).await?;
    let clusters = context.clusters_in(&namespace).await?;
    // A CA outlives its cluster, so the label counts too.
    let labelled = secret.as_ref().and_then(|secret| secret.labels().get(CLUSTER_LABEL));
    let labelled = labelled.filter(|cluster| is_own_secret(cluster, name)).cloned();
    let user = clusters.iter().find(|cluster| holds_keys_of(cluster, name));
    let Some(cluster) = labelled.or(user.map(|cluster| cluster.name_any())) else {
        return Ok(secret);
    };
    let message = format!(
        "{field} names the Secret {name:?}, which holds a private key of the StreamCluster \
         {cluster:?} and is never handed out. A StreamUser's Secret has the CA's certificate."
    );
    Err(Condition::stalled("SecretNotAllowed", message).into())
}

fn holds_keys_of(cluster: &StreamCluster, name: &str) -> bool {
    let mut certificates = cluster.spec.listeners.iter().filter_map(Listener::certificate_secret);
    is_own_secret(&cluster.name_any(), name) || certificates.any(|secret| secret == name)
}

/// The Secrets that a pod would mount or take variables from.
pub(crate) fn used_by(pod: &PodSpec) -> Vec<String> {
    let mut names = Vec::new();
    for volume in pod.volumes.iter().flatten() {
        names.extend(volume.secret.iter().filter_map(|secret| secret.secret_name.clone()));
        let sources =
            volume.projected.iter().flat_map(|projected| projected.sources.iter().flatten());
        names.extend(sources.filter_map(|source| Some(source.secret.as_ref()?.name.clone())));
    }
    for container in pod.containers.iter().chain(pod.init_containers.iter().flatten()) {
        let values =
            container.env.iter().flatten().filter_map(|variable| variable.value_from.as_ref());
        names.extend(values.filter_map(|value| Some(value.secret_key_ref.as_ref()?.name.clone())));
        let sources = container.env_from.iter().flatten();
        names.extend(sources.filter_map(|source| Some(source.secret_ref.as_ref()?.name.clone())));
    }
    names
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{cluster, parse};

    #[test]
    fn the_cas_and_all_that_the_pods_mount_are_protected() {
        let tls = json!({ "certificateSecretRef": { "name": "public" } });
        let cluster = cluster(json!({ "listeners": [{ "name": "a", "port": 1, "tls": tls }] }));
        for end in ["internal-ca", "listeners-ca", "broker-tls", "coordinator-tls"] {
            assert!(holds_keys_of(&cluster, &format!("events-{end}")), "{end}");
        }
        assert!(holds_keys_of(&cluster, "public"));
        assert!(!holds_keys_of(&cluster, "events-admin"));
    }

    #[test]
    fn every_way_into_a_pod_is_found() {
        let pod = parse(json!({
            "volumes": [
                { "name": "v", "secret": { "secretName": "a" } },
                { "name": "w", "projected": { "sources": [{ "secret": { "name": "b" } }] } },
            ],
            "containers": [{ "name": "c", "env": [
                { "name": "E", "valueFrom": { "secretKeyRef": { "name": "c", "key": "k" } } },
            ]}],
            "initContainers": [{ "name": "i", "envFrom": [{ "secretRef": { "name": "d" } }] }],
        }));
        assert_eq!(used_by(&pod), ["a", "b", "c", "d"]);
    }
}
