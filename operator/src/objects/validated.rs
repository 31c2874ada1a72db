//! A cluster's spec after validation.

use std::collections::BTreeMap;
use std::fmt::Display;

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Affinity, PodTemplateSpec};
use k8s_openapi::api::networking::v1::NetworkPolicyPeer;
use millrace_crds::{Listener, NetworkPolicyMode, StreamCluster, StreamClusterSpec};
use millrace_metadata::access::{Quota, QuotaEntity};
use millrace_metadata::object_storage::ObjectStorageSpec;
use millrace_metadata::settings::check_cluster_config;
use millrace_metadata::{Balancing, Config};

use super::pod::LOG_FORMAT_VARIABLE;
use crate::Options;
use crate::condition::Condition;

const CHECKED: &str = "the spec has been checked";

/// A value of this type proves that the spec has passed the checks that the schema cannot make.
#[derive(Debug)]
pub(crate) struct ValidatedSpec<'a> {
    pub cluster: &'a StreamCluster,
    pub config: Config,
    pub balancing: Balancing,
    pub object_storage: Option<ObjectStorageSpec>,
    pub listeners: Vec<Listener>,
    pub client_quotas: BTreeMap<QuotaEntity, Quota>,
    pub warnings: Vec<String>,
    pub(super) image: String,
    pub(super) image_pull_policy: Option<String>,
    pub(super) json_logs: bool,
    /// The cluster waits for its turn to roll to this operator's version.
    pub(super) is_held_back: bool,
    pub(super) client_peers: Vec<NetworkPolicyPeer>,
    pub(super) metrics_peers: Vec<NetworkPolicyPeer>,
    pub(super) prometheus_namespace: Option<String>,
    pub(super) affinity: Affinity,
    pub(super) pod_template: PodTemplateSpec,
    pub(super) coordinator_template: PodTemplateSpec,
}

impl<'a> ValidatedSpec<'a> {
    pub(crate) fn new(cluster: &'a StreamCluster, options: &Options) -> Result<Self, Condition> {
        let spec = &cluster.spec;
        let mut config = spec.config.to_config().map_err(invalid_config)?;
        let mut warnings = check_cluster_config(&config).map_err(invalid_config)?;
        warnings.extend(access_warnings(spec));
        // On Kubernetes, topics are declared as resources, and a client's typo should not create
        // one.
        config.entry("auto.create.topics.enable".to_owned()).or_insert("false".to_owned());

        spec.check().map_err(|cause| Condition::stalled("InvalidSpec", cause))?;
        Ok(Self {
            cluster,
            config,
            balancing: spec.balancing.declared().expect(CHECKED),
            object_storage: spec.declared_object_storage().expect(CHECKED),
            listeners: spec.listeners(),
            client_quotas: spec.declared_quotas().expect(CHECKED),
            warnings,
            image: spec.image.clone().unwrap_or_else(|| options.image.clone()),
            image_pull_policy: options.image_pull_policy.clone(),
            json_logs: options.json_logs,
            is_held_back: false,
            client_peers: spec.network_policy.client_peers().expect(CHECKED),
            metrics_peers: spec.network_policy.metrics_peers().expect(CHECKED),
            prometheus_namespace: options.prometheus_namespace.clone(),
            affinity: spec
                .affinity
                .as_ref()
                .map(|affinity| affinity.parse().expect(CHECKED))
                .unwrap_or_default(),
            pod_template: (spec
                .pod_template
                .as_ref()
                .map(|template| template.parse().expect(CHECKED)))
            .unwrap_or_default(),
            coordinator_template: spec.coordinator.template().expect(CHECKED),
        })
    }

    /// Keeps what an earlier operator gave the pods. The coordinators show that best, since no
    /// template can change their image.
    pub(crate) fn hold_back(&mut self, coordinators: &Deployment) {
        let pod = coordinators.spec.as_ref().and_then(|spec| spec.template.spec.as_ref());
        let Some(container) = pod.and_then(|pod| pod.containers.first()) else { return };
        self.is_held_back = true;
        self.image = container.image.clone().unwrap_or_default();
        self.image_pull_policy = container.image_pull_policy.clone();
        self.json_logs =
            container.env.iter().flatten().any(|variable| variable.name == LOG_FORMAT_VARIABLE);
    }
}

fn access_warnings(spec: &StreamClusterSpec) -> Vec<String> {
    let mut warnings = Vec::new();
    if spec.network_policy.mode() == NetworkPolicyMode::OpenToClients {
        let exposed = spec
            .listeners()
            .into_iter()
            .filter(|listener| listener.is_anonymous() && !listener.is_external());
        warnings.extend(exposed.map(|listener| {
            format!(
                "every pod in every namespace can reach the anonymous listener {:?}, because \
                 spec.networkPolicy.mode is OpenToClients: set it to Auto, and name the clients of \
                 other namespaces in spec.networkPolicy.clients",
                listener.name
            )
        }));
    }
    if spec.super_users.iter().any(|user| user == "ANONYMOUS") {
        warnings.push(
            "spec.superUsers has ANONYMOUS, so no ACL limits a client of a listener without \
             authentication: give those clients users of their own, and remove the entry"
                .to_owned(),
        );
    }
    warnings
}

fn invalid_config(cause: impl Display) -> Condition {
    Condition::stalled("InvalidConfig", format!("spec.config: {cause}"))
}
