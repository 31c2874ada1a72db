//! What the flags and manifests ask for, checked before anything starts.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;

use millrace_cluster::settings::{
    ClusterSettings, check_cluster_config, check_topic_config, check_topic_name,
};
use millrace_cluster::{ClusterState, Config, Owner, Spec};
use millrace_crds::manifest::{Loaded, Manifests};
use millrace_crds::{DeclaredTopic, StreamCluster, StreamTopic};

use crate::failure::Failure;

const DEFAULT_BROKERS: u32 = 3;

#[derive(Debug)]
pub(super) struct Plan {
    pub spec: Spec,
    pub topics: Vec<PlannedTopic>,
    /// Held back until the start has succeeded, so that a failure is the only line.
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub(super) struct PlannedTopic {
    pub declared: DeclaredTopic,
    pub owner: Owner,
    file: PathBuf,
}

impl Plan {
    /// The flags override the StreamCluster.
    pub(super) fn new(
        brokers: Option<u32>,
        set: Config,
        manifests: &Manifests,
    ) -> Result<Plan, Failure> {
        check_cluster_config(&set)?;
        let mut spec = match &manifests.clusters[..] {
            [] => Spec { size: DEFAULT_BROKERS, ..Spec::default() },
            [cluster] => declared_spec(cluster)?,
            [first, second, ..] => {
                let cause = format!("dev runs one cluster, and {:?} has one", first.file);
                return Err(cluster_fault(second, cause));
            }
        };
        spec.size = brokers.unwrap_or(spec.size);
        spec.config.extend(set);

        let mut warnings = check_cluster_config(&spec.config)?;
        for Loaded { file, resource } in &manifests.skipped {
            warnings.push(format!("{file:?}: dev ignores the kind {resource:?}"));
        }
        warnings.extend(unsecured(manifests));
        let topics = plan_topics(manifests, &spec, &mut warnings)?;
        Ok(Plan { spec, topics, warnings })
    }

    /// The coordinator would refuse these too, but only after applying whatever came before them.
    pub(super) fn check_against(&self, stored: &ClusterState) -> Result<(), Failure> {
        for topic in &self.topics {
            let DeclaredTopic { name, partitions, .. } = &topic.declared;
            let Some(existing) = stored.topic_named(name) else { continue };
            let count = existing.partitions.len();
            if partitions.is_some_and(|asked| (asked as usize) < count) {
                let cause = format!("partitions cannot be fewer than the {count} that it has");
                return Err(topic.fault(cause));
            }
        }
        Ok(())
    }
}

impl PlannedTopic {
    pub(super) fn fault(&self, cause: impl Display) -> Failure {
        let resource = format!("StreamTopic {:?}", self.owner.name);
        Failure::Resource { file: self.file.clone(), resource, cause: cause.to_string() }
    }
}

fn declared_spec(cluster: &Loaded<StreamCluster>) -> Result<Spec, Failure> {
    let spec = &cluster.resource.spec;
    let config = spec.config.to_config().map_err(|error| cluster_fault(cluster, error))?;
    check_cluster_config(&config).map_err(|error| cluster_fault(cluster, error))?;
    let bad_throttle = |error| cluster_fault(cluster, format!("balancing.throttle: {error}"));
    let balancing = spec.balancing.declared().map_err(bad_throttle)?;
    let client_quotas = spec.declared_quotas().map_err(|error| cluster_fault(cluster, error))?;
    let size = spec.replicas.unsigned_abs();
    Ok(Spec { size, config, balancing, client_quotas, ..Spec::default() })
}

/// A warning for each thing that would have secured the cluster.
fn unsecured(manifests: &Manifests) -> Vec<String> {
    let mut ignored = Vec::new();
    for Loaded { file, resource: StreamCluster { spec, .. } } in &manifests.clusters {
        if !spec.listeners.is_empty() {
            ignored.push((file, "listeners"));
        }
        if !spec.allowed_namespaces.is_empty() {
            ignored.push((file, "allowedNamespaces"));
        }
    }
    ignored.extend(manifests.users.iter().map(|user| (&user.file, "StreamUsers")));
    ignored.dedup();
    let warning = |(file, what)| {
        format!("{file:?}: dev ignores {what}: it has no TLS, and allows every client everything")
    };
    ignored.into_iter().map(warning).collect()
}

fn cluster_fault(cluster: &Loaded<StreamCluster>, cause: impl Display) -> Failure {
    let name = cluster.resource.metadata.name.as_deref().unwrap_or_default();
    let resource = format!("StreamCluster {name:?}");
    Failure::Resource { file: cluster.file.clone(), resource, cause: cause.to_string() }
}

fn plan_topics(
    manifests: &Manifests,
    spec: &Spec,
    warnings: &mut Vec<String>,
) -> Result<Vec<PlannedTopic>, Failure> {
    // Without a StreamCluster, dev stands in for the one that the first topic names.
    let mut cluster_name =
        manifests.clusters.first().and_then(|c| c.resource.metadata.name.clone());
    let default_factor = ClusterSettings::resolve(spec).default_replication_factor;
    let mut owners = BTreeMap::new();
    let mut topics = Vec::new();
    for loaded in &manifests.topics {
        let topic = plan_topic(loaded);
        let DeclaredTopic { name, replication_factor, config, .. } = &topic.declared;
        let named = &loaded.resource.spec.cluster_ref.name;
        let ours = cluster_name.get_or_insert_with(|| named.clone());
        if named != ours {
            return Err(topic.fault(format!("clusterRef names {named:?}, and dev runs {ours:?}")));
        }
        check_topic_name(name).map_err(|error| topic.fault(error))?;
        if let Some(other) = owners.insert(name.clone(), topic.owner.name.clone()) {
            return Err(topic.fault(format!("StreamTopic {other:?} also declares {name:?}")));
        }
        let (factor, size) = (replication_factor.unwrap_or(default_factor), spec.size);
        if factor.unsigned_abs() > size {
            let cause = format!("replication factor {factor} is above the broker count, {size}");
            return Err(topic.fault(cause));
        }
        let idle = check_topic_config(config).map_err(|error| topic.fault(error))?;
        warnings.extend(idle.into_iter().map(|warning| topic.fault(warning).to_string()));
        topics.push(topic);
    }
    Ok(topics)
}

fn plan_topic(Loaded { file, resource }: &Loaded<StreamTopic>) -> PlannedTopic {
    let metadata = &resource.metadata;
    let owner = Owner {
        namespace: metadata.namespace.clone().unwrap_or_else(|| "default".to_owned()),
        name: metadata.name.clone().unwrap_or_default(),
        // A file has no uid, and is the same resource at every start.
        uid: "dev".to_owned(),
        ..Owner::default()
    };
    let declared = resource.declared().expect("loading refuses values that are not scalars");
    PlannedTopic { declared, owner, file: file.clone() }
}
