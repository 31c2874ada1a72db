//! The cluster that the flags and manifests describe, validated before anything starts.

use std::fmt::Display;

use millrace_crds::manifest::{Loaded, Manifests, Origin};
use millrace_crds::{DeclaredTopic, StreamCluster, StreamTopic};
use millrace_metadata::object_storage::ObjectStorageSpec;
use millrace_metadata::settings::{ClusterSettings, check_cluster_config};
use millrace_metadata::{ClusterSpec, ClusterState, Config, OwningResource};

use super::mirrors::{self, PlannedMirror};
use crate::failure::Failure;

const DEFAULT_BROKERS: u32 = 3;

#[derive(Debug)]
pub(super) struct Plan {
    pub spec: ClusterSpec,
    pub topics: Vec<PlannedTopic>,
    pub mirrors: Vec<PlannedMirror>,
    /// The warnings are logged only after a successful start, so that a failed start prints one
    /// line.
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub(super) struct PlannedTopic {
    pub declared: DeclaredTopic,
    pub owner: OwningResource,
    pub origin: Origin,
}

impl Plan {
    /// The flags override the StreamCluster.
    pub(super) fn new(
        brokers: Option<u32>,
        set: Config,
        object_storage: Option<ObjectStorageSpec>,
        manifests: &Manifests,
    ) -> Result<Plan, Failure> {
        let mut warnings = check_cluster_config(&set)?;
        let mut spec = match &manifests.clusters[..] {
            [] => ClusterSpec { broker_count: DEFAULT_BROKERS, ..ClusterSpec::default() },
            [cluster] => declared_spec(&cluster.resource),
            [first, second, ..] => {
                let cause = format!(
                    "dev runs one cluster, and {:?} already declares one",
                    first.origin.file()
                );
                return Err(second.origin.diagnostic(cause).into());
            }
        };
        spec.broker_count = brokers.unwrap_or(spec.broker_count);
        spec.config.extend(set);
        spec.object_storage = object_storage;

        warnings.extend(manifests.warnings.iter().map(ToString::to_string));
        let is_used = |kind: &str| kind == "Secret" && !manifests.mirrors.is_empty();
        for Loaded { origin, resource } in
            manifests.skipped.iter().filter(|skipped| !is_used(&skipped.resource))
        {
            warnings.push(format!("{:?}: dev ignores the kind {resource:?}", origin.file()));
        }
        warnings.extend(security_warnings(manifests));
        warnings.extend(bucket_warnings(manifests));
        warnings.extend(connect_warnings(manifests));
        let topics = plan_topics(manifests, &spec)?;
        Ok(Plan { spec, topics, mirrors: mirrors::plan(manifests)?, warnings })
    }

    /// Rejects changes that the stored state does not allow. The coordinator would reject them too,
    /// but only after it had applied the earlier manifests.
    pub(super) fn check_against(&self, stored: &ClusterState) -> Result<(), Failure> {
        self.mirrors.iter().try_for_each(|mirror| mirror.check_against(stored))?;
        for topic in &self.topics {
            let DeclaredTopic { name, partitions, .. } = &topic.declared;
            let Some(existing) = stored.topic_by_name(name) else { continue };
            let count = existing.partitions.len();
            if partitions.is_some_and(|requested| (requested as usize) < count) {
                let cause =
                    format!("spec.partitions cannot be fewer than the {count} that the topic has");
                return Err(topic.error(cause));
            }
        }
        Ok(())
    }
}

impl PlannedTopic {
    fn error(&self, cause: impl Display) -> Failure {
        self.origin.diagnostic(cause).into()
    }
}

fn declared_spec(StreamCluster { spec, .. }: &StreamCluster) -> ClusterSpec {
    const CHECKED: &str = "loading has validated the resource";
    ClusterSpec {
        broker_count: spec.replicas.unsigned_abs(),
        config: spec.config.to_config().expect(CHECKED),
        balancing: spec.balancing.declared().expect(CHECKED),
        client_quotas: spec.declared_quotas().expect(CHECKED),
        ..ClusterSpec::default()
    }
}

/// Returns a warning for each security feature in the manifests, because `dev` ignores them all.
fn security_warnings(manifests: &Manifests) -> Vec<String> {
    let mut ignored = Vec::new();
    for Loaded { origin, resource: StreamCluster { spec, .. } } in &manifests.clusters {
        let file = origin.file();
        if !spec.listeners.is_empty() {
            ignored.push((file, "listeners"));
        }
        if !spec.allowed_namespaces.is_empty() {
            ignored.push((file, "allowedNamespaces"));
        }
    }
    ignored.extend(manifests.users.iter().map(|user| (user.origin.file(), "StreamUsers")));
    ignored.dedup();
    let warning = |(file, what)| {
        format!(
            "{file:?}: dev ignores {what}: dev has no TLS, and allows every client to do everything"
        )
    };
    ignored.into_iter().map(warning).collect()
}

/// Returns a warning for a manifest's bucket, which probably belongs to a production cluster.
fn bucket_warnings(manifests: &Manifests) -> impl Iterator<Item = String> {
    let clusters = manifests.clusters.iter();
    clusters.filter(|cluster| cluster.resource.spec.object_storage.is_some()).map(|cluster| {
        let file = cluster.origin.file();
        format!("{file:?}: dev ignores objectStorage and restore: it uses only --object-storage")
    })
}

/// Returns a warning for each resource that needs Kafka Connect's workers.
fn connect_warnings(manifests: &Manifests) -> impl Iterator<Item = String> {
    let connects = manifests.connects.iter().map(|connect| &connect.origin);
    let origins = connects.chain(manifests.connectors.iter().map(|connector| &connector.origin));
    origins.map(|origin| {
        origin.diagnostic("dev ignores it: Kafka Connect runs only on Kubernetes").to_string()
    })
}

fn plan_topics(manifests: &Manifests, spec: &ClusterSpec) -> Result<Vec<PlannedTopic>, Failure> {
    // Without a StreamCluster, `dev` acts as the cluster that the first topic names.
    let mut cluster_name =
        manifests.clusters.first().and_then(|cluster| cluster.resource.metadata.name.clone());
    let default_factor = ClusterSettings::resolve(spec).default_replication_factor;
    let mut topics = Vec::new();
    for loaded in &manifests.topics {
        let topic = plan_topic(loaded);
        let referenced = &loaded.resource.spec.cluster_ref.name;
        let running = cluster_name.get_or_insert_with(|| referenced.clone());
        if referenced != running {
            return Err(topic
                .error(format!("spec.clusterRef names {referenced:?}, and dev runs {running:?}")));
        }
        let factor = topic.declared.replication_factor.unwrap_or(default_factor);
        let broker_count = spec.broker_count;
        if factor.unsigned_abs() > broker_count {
            let cause =
                format!("replication factor {factor} is above the broker count, {broker_count}");
            return Err(topic.error(cause));
        }
        topics.push(topic);
    }
    Ok(topics)
}

fn plan_topic(Loaded { origin, resource }: &Loaded<StreamTopic>) -> PlannedTopic {
    let metadata = &resource.metadata;
    let owner = OwningResource {
        namespace: metadata.namespace.clone().unwrap_or_else(|| "default".to_owned()),
        name: metadata.name.clone().unwrap_or_default(),
        // A manifest has no uid. A fixed uid makes it the same resource at every start.
        uid: "dev".to_owned(),
        ..OwningResource::default()
    };
    let declared = resource.declared().expect("loading rejects values that are not scalars");
    PlannedTopic { declared, owner, origin: origin.clone() }
}
