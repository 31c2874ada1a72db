//! Settings as Kafka's admin APIs report them.

use millrace_ids::BrokerId;

use super::catalog::SETTINGS;
use super::check::cluster_keys;
use super::setting::{Kind, Setting};
use super::throttle::is_dynamic;
use super::{Config, Layers};
use crate::{ClusterSpec, ClusterState};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ConfigEntry {
    pub name: &'static str,
    pub value: String,
    pub source: ConfigSource,
    pub value_type: ConfigType,
    pub doc: &'static str,
    /// Each key that gives it a value, with that value, in order of precedence.
    pub synonyms: Vec<(&'static str, String, ConfigSource)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConfigSource {
    Topic,
    /// An admin client has set it for this broker.
    Broker,
    /// Or for all.
    AllBrokers,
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

/// Every topic setting, in the order of their names.
pub fn describe_topic(
    cluster: &Config,
    topic: &Config,
    replication_factor: usize,
) -> Vec<ConfigEntry> {
    describe(&Layers { cluster, topic, replicas: replication_factor }, |it| it.topic_key)
}

/// Every cluster setting that has a value, in the order of their names.
pub fn describe_cluster(spec: &ClusterSpec) -> Vec<ConfigEntry> {
    let layers = Layers {
        cluster: &spec.config,
        topic: &Config::new(),
        replicas: spec.broker_count as usize,
    };
    let mut described = describe(&layers, |it| it.cluster_key);
    described.retain(|it| it.source != ConfigSource::Default || !is_dynamic(it.name));
    described
}

/// The same, under what admin clients have set. `None` gives only what they have set for all.
pub fn describe_broker(state: &ClusterState, broker: Option<BrokerId>) -> Vec<ConfigEntry> {
    let mut described = broker.map_or_else(Vec::new, |_| describe_cluster(state.spec()));
    let own = broker.map(|_| (broker, ConfigSource::Broker));
    for (scope, source) in [(None, ConfigSource::AllBrokers)].into_iter().chain(own) {
        let layers =
            Layers { cluster: state.broker_config(scope), topic: &Config::new(), replicas: 0 };
        for setting in describe(&layers, |it| it.cluster_key) {
            if setting.source == ConfigSource::Cluster {
                let below = described.extract_if(.., |it| it.name == setting.name);
                let mut synonyms = vec![(setting.name, setting.value.clone(), source)];
                synonyms.extend(below.flat_map(|it| it.synonyms));
                described.push(ConfigEntry { source, synonyms, ..setting });
            }
        }
    }
    described
}

/// Whether this topic setting holds items, with commas between them.
pub fn is_list(key: &str) -> bool {
    SETTINGS.iter().any(|it| it.topic_key == Some(key) && value_type(it) == ConfigType::List)
}

fn describe(layers: &Layers<'_>, key: fn(&Setting) -> Option<&'static str>) -> Vec<ConfigEntry> {
    let describe_one = |setting: &Setting| {
        let (value, source) = layers.value(setting);
        let (value_type, synonyms) = (value_type(setting), synonyms(layers, setting));
        Some(ConfigEntry {
            name: key(setting)?,
            value,
            source,
            value_type,
            doc: setting.doc,
            synonyms,
        })
    };
    let mut described: Vec<_> = SETTINGS.iter().filter_map(describe_one).collect();
    described.sort_by_key(|setting| setting.name);
    described
}

fn synonyms(layers: &Layers<'_>, setting: &Setting) -> Vec<(&'static str, String, ConfigSource)> {
    let set = |config: &Config, key, source| Some((key, String::clone(config.get(key)?), source));
    let own = setting.topic_key.and_then(|key| set(layers.topic, key, ConfigSource::Topic));
    let shared = cluster_keys(setting)
        .filter_map(|(key, _)| set(layers.cluster, key, ConfigSource::Cluster));
    let default = |key| (key, setting.default.value(layers.replicas), ConfigSource::Default);
    own.into_iter().chain(shared).chain(setting.cluster_key.map(default)).collect()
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
