//! The checks that a CustomResourceDefinition does not state: the syntax of an object's name, and
//! everything for which the operator would mark a resource `Stalled`.

use kube::{CustomResourceExt, Resource, ResourceExt};
use millrace_metadata::Config;
use millrace_metadata::settings::{
    SettingError, check_cluster_config, check_topic_config, check_topic_name,
};
use serde::de::DeserializeOwned;

use super::yaml::path_segment;
use super::{Diagnostic, Loaded, Manifests, Origin};
use crate::syntax::is_dns_subdomain;
use crate::{
    ClusterRef, RawConfig, StreamCluster, StreamConnect, StreamConnector, StreamMirror,
    StreamTopic, StreamUser,
};

/// The warnings about a valid resource, or the first error in an invalid one.
type CheckResult = Result<Vec<Diagnostic>, Diagnostic>;

/// A kind of resource that users write.
pub(super) trait Kind:
    CustomResourceExt + Resource<DynamicType = ()> + DeserializeOwned
{
    /// The field of the spec that accepts a name which `metadata.name` cannot hold.
    const NAME_FIELD: Option<&str> = None;

    /// The list in which resources of this kind are collected.
    fn list(manifests: &mut Manifests) -> &mut Vec<Loaded<Self>>;

    /// Validates a resource that its schema has admitted. `earlier` holds those loaded before it.
    fn check(&self, origin: &Origin, earlier: &Manifests) -> CheckResult;
}

impl Kind for StreamCluster {
    fn list(manifests: &mut Manifests) -> &mut Vec<Loaded<Self>> {
        &mut manifests.clusters
    }

    fn check(&self, origin: &Origin, _: &Manifests) -> CheckResult {
        self.spec.check().map_err(|cause| origin.diagnostic(cause))?;
        check_settings(&self.spec.config, origin, check_cluster_config)
    }
}

impl Kind for StreamTopic {
    const NAME_FIELD: Option<&str> = Some("topicName");

    fn list(manifests: &mut Manifests) -> &mut Vec<Loaded<Self>> {
        &mut manifests.topics
    }

    fn check(&self, origin: &Origin, earlier: &Manifests) -> CheckResult {
        let name = self.topic_name();
        check_topic_name(&name).map_err(|cause| origin.diagnostic_at("spec.topicName", cause))?;
        let identity =
            |topic: &Self| (cluster_of(topic, &topic.spec.cluster_ref), topic.topic_name());
        check_unique(self, &earlier.topics, identity, origin)?;
        check_settings(&self.spec.config, origin, check_topic_config)
    }
}

impl Kind for StreamMirror {
    fn list(manifests: &mut Manifests) -> &mut Vec<Loaded<Self>> {
        &mut manifests.mirrors
    }

    fn check(&self, origin: &Origin, _: &Manifests) -> CheckResult {
        self.declared().map_err(|cause| origin.diagnostic(cause))?;
        Ok(Vec::new())
    }
}

impl Kind for StreamUser {
    const NAME_FIELD: Option<&str> = Some("userName");

    fn list(manifests: &mut Manifests) -> &mut Vec<Loaded<Self>> {
        &mut manifests.users
    }

    fn check(&self, origin: &Origin, earlier: &Manifests) -> CheckResult {
        self.declared().map_err(|cause| origin.diagnostic(cause))?;
        let identity = |user: &Self| (cluster_of(user, &user.spec.cluster_ref), user.user_name());
        check_unique(self, &earlier.users, identity, origin)?;
        Ok(Vec::new())
    }
}

impl Kind for StreamConnect {
    fn list(manifests: &mut Manifests) -> &mut Vec<Loaded<Self>> {
        &mut manifests.connects
    }

    fn check(&self, origin: &Origin, _: &Manifests) -> CheckResult {
        self.declared().map_err(|cause| origin.diagnostic(cause))?;
        Ok(Vec::new())
    }
}

impl Kind for StreamConnector {
    fn list(manifests: &mut Manifests) -> &mut Vec<Loaded<Self>> {
        &mut manifests.connectors
    }

    fn check(&self, origin: &Origin, _: &Manifests) -> CheckResult {
        self.declared().map_err(|cause| origin.diagnostic(cause))?;
        Ok(Vec::new())
    }
}

impl Manifests {
    /// Returns an error for each connector that uses a Secret which its StreamConnect does not list.
    /// A connector is skipped if its StreamConnect is not among these manifests.
    pub fn unlisted_secrets(&self) -> impl Iterator<Item = Diagnostic> {
        self.connectors.iter().filter_map(|Loaded { origin, resource: connector }| {
            let connect_key = (connector.namespace(), connector.spec.connect_ref.name.clone());
            let connect = find(&self.connects, &connect_key)?;
            connector.check_secrets(connect).err().map(|cause| origin.diagnostic(cause))
        })
    }

    /// Returns an error for each topic whose replication factor exceeds its cluster's broker count.
    /// A topic is skipped if its StreamCluster is not among these manifests.
    pub fn oversized_topics(&self) -> impl Iterator<Item = Diagnostic> {
        self.topics.iter().filter_map(|Loaded { origin, resource: topic }| {
            let cluster = find(&self.clusters, &cluster_of(topic, &topic.spec.cluster_ref))?;
            let brokers = cluster.spec.replicas;
            let factor = topic.spec.replication_factor.filter(|&factor| factor > brokers)?;
            let cause = format!("{factor} is above the StreamCluster's replicas, {brokers}");
            Some(origin.diagnostic(format!("spec.replicationFactor {cause}")))
        })
    }
}

/// The namespace and the name of an object.
type ObjectKey = (Option<String>, String);

fn find<'a, K: Kind>(loaded: &'a [Loaded<K>], key: &ObjectKey) -> Option<&'a K> {
    let mut resources = loaded.iter().map(|loaded| &loaded.resource);
    resources.find(|resource| (resource.namespace(), resource.name_any()) == *key)
}

fn cluster_of(resource: &impl Kind, cluster_ref: &ClusterRef) -> ObjectKey {
    (cluster_ref.namespace.clone().or(resource.namespace()), cluster_ref.name.clone())
}

/// Checks the API server's rule for the name of every custom resource.
pub(super) fn check_name<K: Kind>(resource: &K) -> Result<(), String> {
    if is_dns_subdomain(&resource.name_any()) {
        return Ok(());
    }
    let rule = "metadata.name must be a lowercase DNS name";
    match K::NAME_FIELD {
        Some(field) => Err(format!("{rule}; put any other name in spec.{field}")),
        None => Err(rule.to_owned()),
    }
}

/// Rejects a second resource for the same topic or user. `identity` returns a resource's cluster and
/// the name that it declares there.
fn check_unique<K: Kind>(
    resource: &K,
    earlier: &[Loaded<K>],
    identity: impl Fn(&K) -> (ObjectKey, String),
    origin: &Origin,
) -> Result<(), Diagnostic> {
    let own = identity(resource);
    let Some(first) = earlier.iter().find(|other| identity(&other.resource) == own) else {
        return Ok(());
    };
    let kind = K::kind(&());
    let first_name = first.resource.name_any();
    Err(origin.diagnostic(format!("{kind} {first_name:?} also declares {:?}", own.1)))
}

fn check_settings(
    raw: &RawConfig,
    origin: &Origin,
    check: fn(&Config) -> Result<Vec<String>, SettingError>,
) -> CheckResult {
    let at_key = |key: Option<&str>, cause: String| {
        let path = format!("spec.config{}", key.map(path_segment).unwrap_or_default());
        origin.diagnostic_at(&path, format!("spec.config: {cause}"))
    };
    let rejected = |error: SettingError| at_key(error.key(), error.to_string());
    let config = raw.to_config().map_err(|error| at_key(Some(&error.key), error.to_string()))?;
    // Some rules compare two settings, so the config is first checked as a whole.
    check(&config).map_err(rejected)?;

    // Checking each setting alone tells which key a warning belongs to.
    let mut warnings = Vec::new();
    for (key, value) in config {
        let messages = check(&Config::from([(key.clone(), value)])).map_err(rejected)?;
        warnings.extend(messages.into_iter().map(|message| at_key(Some(&key), message)));
    }
    Ok(warnings)
}
