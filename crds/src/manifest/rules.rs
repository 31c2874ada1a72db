//! What a schema does not check: the CEL rules that apply on creation, repeated here so as to need
//! no CEL interpreter, and what the operator would stall on.

use kube::{CustomResourceExt, Resource, ResourceExt};
use millrace_metadata::Config;
use millrace_metadata::settings::{
    SettingError, check_cluster_config, check_topic_config, check_topic_name,
};
use serde::de::DeserializeOwned;

use super::locate::step;
use super::metadata::is_subdomain;
use super::schema::matches;
use super::{Diagnostic, Loaded, Manifests, Origin};
use crate::{
    ClusterRef, RawConfig, StreamCluster, StreamConnect, StreamConnector, StreamMirror,
    StreamTopic, StreamUser,
};

pub(super) trait Kind:
    CustomResourceExt + Resource<DynamicType = ()> + DeserializeOwned
{
    /// Returns the warnings.
    fn check(&self, origin: &Origin, earlier: &Manifests) -> Result<Vec<Diagnostic>, Diagnostic>;
}

impl Kind for StreamCluster {
    fn check(&self, origin: &Origin, _: &Manifests) -> Result<Vec<Diagnostic>, Diagnostic> {
        check_short_name(self, origin)?;
        self.spec.check().map_err(|cause| origin.diagnostic(cause))?;
        check_settings(&self.spec.config, origin, check_cluster_config)
    }
}

impl Kind for StreamTopic {
    fn check(&self, origin: &Origin, earlier: &Manifests) -> Result<Vec<Diagnostic>, Diagnostic> {
        check_name(self, Some("topicName"), origin)?;
        if self.topic_name().len() > 249 {
            return Err(origin.finding_at("metadata.name", Self::NAME_RULE));
        }
        let name = self.topic_name();
        check_topic_name(&name).map_err(|cause| origin.finding_at("spec.topicName", cause))?;
        let claim = |it: &Self| (cluster_of(it, &it.spec.cluster_ref), it.topic_name());
        check_unclaimed(self, &earlier.topics, claim, origin)?;
        check_settings(&self.spec.config, origin, check_topic_config)
    }
}

impl Kind for StreamMirror {
    fn check(&self, origin: &Origin, _: &Manifests) -> Result<Vec<Diagnostic>, Diagnostic> {
        check_name(self, None, origin)?;
        if self.name_any().len() > 63 {
            return Err(origin.finding_at("metadata.name", Self::NAME_RULE));
        }
        self.declared().map(|_| Vec::new()).map_err(|cause| origin.diagnostic(cause))
    }
}

impl Kind for StreamUser {
    fn check(&self, origin: &Origin, earlier: &Manifests) -> Result<Vec<Diagnostic>, Diagnostic> {
        check_name(self, Some("userName"), origin)?;
        self.declared().map_err(|cause| origin.diagnostic(cause))?;
        let claim = |it: &Self| (cluster_of(it, &it.spec.cluster_ref), it.user_name());
        check_unclaimed(self, &earlier.users, claim, origin).map(|()| Vec::new())
    }
}

impl Kind for StreamConnect {
    fn check(&self, origin: &Origin, _: &Manifests) -> Result<Vec<Diagnostic>, Diagnostic> {
        check_short_name(self, origin)?;
        self.declared().map(|_| Vec::new()).map_err(|cause| origin.diagnostic(cause))
    }
}

impl Kind for StreamConnector {
    fn check(&self, origin: &Origin, _: &Manifests) -> Result<Vec<Diagnostic>, Diagnostic> {
        check_name(self, None, origin)?;
        self.declared().map(|_| Vec::new()).map_err(|cause| origin.diagnostic(cause))
    }
}

impl Manifests {
    /// The connectors that name a Secret which their StreamConnect, if it is here too, does not list.
    pub fn unlisted_secrets(&self) -> impl Iterator<Item = Diagnostic> {
        self.connectors.iter().filter_map(|Loaded { origin, resource: connector }| {
            let named = (connector.namespace(), connector.spec.connect_ref.name.clone());
            let mut connects = self.connects.iter().map(|it| &it.resource);
            let connect = connects.find(|it| (it.namespace(), it.name_any()) == named)?;
            connector.check_secrets(connect).err().map(|cause| origin.diagnostic(cause))
        })
    }

    /// The topics that ask for more replicas than their cluster, if it is here too, has brokers.
    pub fn oversized_topics(&self) -> impl Iterator<Item = Diagnostic> {
        self.topics.iter().filter_map(|Loaded { origin, resource: topic }| {
            let named = cluster_of(topic, &topic.spec.cluster_ref);
            let mut clusters = self.clusters.iter().map(|it| &it.resource);
            let size = clusters.find(|it| (it.namespace(), it.name_any()) == named)?.spec.replicas;
            let factor = topic.spec.replication_factor.filter(|&factor| factor > size)?;
            let cause = format!("{factor} is above the StreamCluster's replicas, {size}");
            Some(origin.diagnostic(format!("spec.replicationFactor {cause}")))
        })
    }
}

/// A namespace and a name.
type Cluster = (Option<String>, String);

fn cluster_of(resource: &impl Kind, named: &ClusterRef) -> Cluster {
    (named.namespace.clone().or(resource.namespace()), named.name.clone())
}

fn check_short_name(resource: &impl Kind, origin: &Origin) -> Result<(), Diagnostic> {
    let fits = matches("^[a-z]([-a-z0-9]{0,38}[a-z0-9])?$", &resource.name_any());
    fits.then_some(()).ok_or_else(|| origin.diagnostic(StreamCluster::NAME_RULE))
}

/// `instead` is the field of the spec that takes a name of any other form.
fn check_name(
    resource: &impl Kind,
    instead: Option<&str>,
    origin: &Origin,
) -> Result<(), Diagnostic> {
    let advice = instead.map(|field| format!("; spec.{field} need not be")).unwrap_or_default();
    let cause = format!("metadata.name must be a lowercase DNS name{advice}");
    is_subdomain(&resource.name_any()).then_some(()).ok_or_else(|| origin.diagnostic(cause))
}

fn check_unclaimed<K: Kind>(
    resource: &K,
    earlier: &[Loaded<K>],
    claim: impl Fn(&K) -> (Cluster, String),
    origin: &Origin,
) -> Result<(), Diagnostic> {
    let own = claim(resource);
    let Some(first) = earlier.iter().find(|it| claim(&it.resource) == own) else { return Ok(()) };
    let (kind, first) = (K::kind(&()), first.resource.name_any());
    Err(origin.diagnostic(format!("{kind} {first:?} also declares {:?}", own.1)))
}

fn check_settings(
    raw: &RawConfig,
    origin: &Origin,
    check: fn(&Config) -> Result<Vec<String>, SettingError>,
) -> Result<Vec<Diagnostic>, Diagnostic> {
    // Each message names its setting first, in quotes.
    let finding = |cause: String| {
        let key = cause.split('"').nth(1).unwrap_or_default();
        origin.finding_at(&format!("spec.config{}", step(key)), format!("spec.config: {cause}"))
    };
    let config = raw.to_config().map_err(|error| finding(error.to_string()))?;
    let warnings = check(&config).map_err(|error| finding(error.to_string()))?;
    Ok(warnings.into_iter().map(finding).collect())
}
