//! A cluster's spec, once checked.

use std::collections::BTreeMap;
use std::fmt::Display;

use k8s_openapi::api::core::v1::{Affinity, PodTemplateSpec};
use millrace_cluster::access::{Quota, QuotaEntity};
use millrace_cluster::settings::check_cluster_config;
use millrace_cluster::{Balancing, Config};
use millrace_crds::{Listener, StreamCluster};

use crate::Options;
use crate::verdict::Verdict;

const CHECKED: &str = "the spec has been checked";

/// Holding one proves that whatever the schema cannot check is in order.
#[derive(Debug)]
pub(crate) struct Plan<'a> {
    pub cluster: &'a StreamCluster,
    pub config: Config,
    pub balancing: Balancing,
    pub listeners: Vec<Listener>,
    pub client_quotas: BTreeMap<QuotaEntity, Quota>,
    pub warnings: Vec<String>,
    pub(super) image: String,
    pub(super) image_pull_policy: Option<String>,
    pub(super) json_logs: bool,
    pub(super) affinity: Affinity,
    pub(super) pod_template: PodTemplateSpec,
}

impl<'a> Plan<'a> {
    pub(crate) fn new(cluster: &'a StreamCluster, options: &Options) -> Result<Self, Verdict> {
        let spec = &cluster.spec;
        let mut config = spec.config.to_config().map_err(invalid_config)?;
        let warnings = check_cluster_config(&config).map_err(invalid_config)?;
        // Here topics are declared, and a client's typo should not make one.
        config.entry("auto.create.topics.enable".to_owned()).or_insert("false".to_owned());

        spec.check().map_err(|cause| Verdict::stalled("InvalidSpec", cause))?;
        Ok(Self {
            cluster,
            config,
            balancing: spec.balancing.declared().expect(CHECKED),
            listeners: spec.listeners(),
            client_quotas: spec.declared_quotas().expect(CHECKED),
            warnings,
            image: spec.image.clone().unwrap_or_else(|| options.image.clone()),
            image_pull_policy: options.image_pull_policy.clone(),
            json_logs: options.json_logs,
            affinity: spec
                .affinity
                .as_ref()
                .map(|it| it.parse().expect(CHECKED))
                .unwrap_or_default(),
            pod_template: (spec.pod_template.as_ref().map(|it| it.parse().expect(CHECKED)))
                .unwrap_or_default(),
        })
    }
}

fn invalid_config(cause: impl Display) -> Verdict {
    Verdict::stalled("InvalidConfig", format!("spec.config: {cause}"))
}
