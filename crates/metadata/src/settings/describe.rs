//! Settings as Kafka's admin APIs report them.

use millrace_ids::BrokerId;

use super::catalog::SETTINGS;
use super::check::cluster_keys;
use super::setting::{Kind, Setting};
use super::throttle::is_dynamic;
use super::{Config, ConfigLayers};
use crate::{ClusterSpec, ClusterState};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigEntry {
    pub name: &'static str,
    pub value: String,
    pub source: ConfigSource,
    pub value_type: ConfigType,
    pub doc: &'static str,
    /// Every key that gives the setting a value, with that value and its source, in order of
    /// precedence.
    pub synonyms: Vec<(&'static str, String, ConfigSource)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigSource {
    /// The topic's config sets the value.
    Topic,
    /// An admin client has set the value for this broker.
    Broker,
    /// An admin client has set the value for all brokers.
    AllBrokers,
    /// The cluster spec sets the value.
    Cluster,
    Default,
}

/// The discriminants are those of Kafka's protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigType {
    Boolean = 1,
    String = 2,
    Int = 3,
    Long = 5,
    Double = 6,
    List = 7,
}

/// Describes every topic setting, in the order of their names.
pub fn describe_topic(
    cluster: &Config,
    topic: &Config,
    replication_factor: usize,
) -> Vec<ConfigEntry> {
    describe(&ConfigLayers { cluster, topic, replicas: replication_factor }, |setting| {
        setting.topic_key
    })
}

/// Describes every cluster setting that has a value, in the order of their names.
pub fn describe_cluster(spec: &ClusterSpec) -> Vec<ConfigEntry> {
    let layers = ConfigLayers {
        cluster: &spec.config,
        topic: &Config::new(),
        replicas: spec.broker_count as usize,
    };
    let mut described = describe(&layers, |setting| setting.cluster_key);
    described.retain(|entry| entry.source != ConfigSource::Default || !is_dynamic(entry.name));
    described
}

/// Describes the cluster's settings with a broker's dynamic config applied on top. With `None`, it
/// describes only the dynamic config of all brokers.
pub fn describe_broker(state: &ClusterState, broker: Option<BrokerId>) -> Vec<ConfigEntry> {
    let mut described = Vec::new();
    let mut scopes = vec![(None, ConfigSource::AllBrokers)];
    if broker.is_some() {
        described = describe_cluster(state.spec());
        scopes.push((broker, ConfigSource::Broker));
    }
    for (scope, source) in scopes {
        let layers = ConfigLayers {
            cluster: state.broker_config(scope),
            topic: &Config::new(),
            replicas: 0,
        };
        for setting in describe(&layers, |setting| setting.cluster_key) {
            if setting.source == ConfigSource::Cluster {
                let overridden = described.extract_if(.., |entry| entry.name == setting.name);
                let mut synonyms = vec![(setting.name, setting.value.clone(), source)];
                synonyms.extend(overridden.flat_map(|entry| entry.synonyms));
                described.push(ConfigEntry { source, synonyms, ..setting });
            }
        }
    }
    described
}

/// Whether the value of this topic setting is a comma-separated list.
pub fn is_list(key: &str) -> bool {
    SETTINGS
        .iter()
        .any(|setting| setting.topic_key == Some(key) && value_type(setting) == ConfigType::List)
}

fn describe(
    layers: &ConfigLayers<'_>,
    key: fn(&Setting) -> Option<&'static str>,
) -> Vec<ConfigEntry> {
    let describe_one = |setting: &Setting| {
        let (value, source) = layers.value(setting);
        Some(ConfigEntry {
            name: key(setting)?,
            value,
            source,
            value_type: value_type(setting),
            doc: setting.doc,
            synonyms: synonyms(layers, setting),
        })
    };
    let mut described: Vec<_> = SETTINGS.iter().filter_map(describe_one).collect();
    described.sort_by_key(|setting| setting.name);
    described
}

fn synonyms(
    layers: &ConfigLayers<'_>,
    setting: &Setting,
) -> Vec<(&'static str, String, ConfigSource)> {
    let lookup =
        |config: &Config, key, source| Some((key, String::clone(config.get(key)?), source));
    let from_topic =
        setting.topic_key.and_then(|key| lookup(layers.topic, key, ConfigSource::Topic));
    let from_cluster = cluster_keys(setting)
        .filter_map(|(key, _)| lookup(layers.cluster, key, ConfigSource::Cluster));
    let default = |key| (key, setting.default.value(layers.replicas), ConfigSource::Default);
    from_topic.into_iter().chain(from_cluster).chain(setting.cluster_key.map(default)).collect()
}

fn value_type(setting: &Setting) -> ConfigType {
    match setting.kind {
        Kind::Integer { max: i64::MAX, .. } => ConfigType::Long,
        Kind::Integer { .. } => ConfigType::Int,
        Kind::Boolean => ConfigType::Boolean,
        Kind::Ratio => ConfigType::Double,
        Kind::ListOf(_) | Kind::Replicas => ConfigType::List,
        Kind::OneOf(_) | Kind::Text => ConfigType::String,
    }
}
