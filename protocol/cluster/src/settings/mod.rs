//! Settings, under Kafka's names.
//!
//! Each is declared once, in `catalog`. Validation, the values in effect and `docs/settings.md`
//! all come from there.

mod catalog;
mod check;
mod reference;
mod setting;
mod topic_name;

use std::time::Duration;

pub use check::{SettingError, check_cluster_config, check_topic_config};
pub use reference::reference;
pub use topic_name::{TopicNameError, check_topic_name};

use crate::Spec;
use setting::Setting;

/// Settings as their owner gave them.
pub type Config = std::collections::BTreeMap<String, String>;

/// The settings in effect for one topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TopicSettings {
    /// At least 1, and at most the replication factor.
    pub min_in_sync: usize,
    pub flush_every_write: bool,
    pub max_message_bytes: usize,
    pub segment_bytes: u64,
    pub segment_age: Duration,
    /// `None` keeps records for ever.
    pub retention_age: Option<Duration>,
    pub retention_bytes: Option<u64>,
    pub log_append_time: bool,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    pub replica_lag_max: Duration,
}

impl TopicSettings {
    /// Takes each setting from the topic, or else the cluster, or else its default.
    ///
    /// Values were checked before they were stored. One that this build cannot read came from a
    /// newer build, and counts as unset.
    pub fn resolve(cluster: &Config, topic: &Config, replication_factor: usize) -> TopicSettings {
        let layers = Layers { cluster, topic, replicas: replication_factor };
        let limit = |setting| u64::try_from(layers.integer(setting)).ok();
        let unsigned = |setting| limit(setting).expect("the setting's range excludes negatives");
        TopicSettings {
            min_in_sync: (unsigned(&catalog::MIN_IN_SYNC) as usize).min(replication_factor.max(1)),
            flush_every_write: layers.integer(&catalog::FLUSH_MESSAGES) == 1,
            max_message_bytes: unsigned(&catalog::MAX_MESSAGE_BYTES) as usize,
            segment_bytes: unsigned(&catalog::SEGMENT_BYTES),
            segment_age: Duration::from_millis(unsigned(&catalog::SEGMENT_MS)),
            retention_age: limit(&catalog::RETENTION_MS).map(Duration::from_millis),
            retention_bytes: limit(&catalog::RETENTION_BYTES),
            log_append_time: layers.value(&catalog::TIMESTAMP_TYPE).0 == "LogAppendTime",
            timestamp_before_max_ms: layers.integer(&catalog::TIMESTAMP_BEFORE_MAX_MS),
            timestamp_after_max_ms: layers.integer(&catalog::TIMESTAMP_AFTER_MAX_MS),
            replica_lag_max: Duration::from_millis(unsigned(&catalog::REPLICA_LAG_MAX_MS)),
        }
    }
}

/// The settings in effect that belong to no topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClusterSettings {
    pub auto_create_topics: bool,
    pub default_partitions: i32,
    pub default_replication_factor: i32,
}

impl ClusterSettings {
    pub fn resolve(spec: &Spec) -> ClusterSettings {
        let layers =
            Layers { cluster: &spec.config, topic: &Config::new(), replicas: spec.size as usize };
        let count = |setting| {
            i32::try_from(layers.integer(setting)).expect("the setting's range fits 32 bits")
        };
        ClusterSettings {
            auto_create_topics: layers.value(&catalog::AUTO_CREATE_TOPICS).0 == "true",
            default_partitions: count(&catalog::DEFAULT_PARTITIONS),
            default_replication_factor: count(&catalog::DEFAULT_REPLICATION_FACTOR),
        }
    }
}

/// One setting of a topic, as Kafka's admin APIs report it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Described {
    pub name: &'static str,
    pub value: String,
    pub source: Source,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Topic,
    Cluster,
    Default,
}

/// Every topic setting, in the order of their names.
pub fn describe_topic(
    cluster: &Config,
    topic: &Config,
    replication_factor: usize,
) -> Vec<Described> {
    let layers = Layers { cluster, topic, replicas: replication_factor };
    let describe = |setting: &Setting| {
        let name = setting.topic_key?;
        let (value, source) = layers.value(setting);
        Some(Described { name, value, source })
    };
    let mut described: Vec<_> = catalog::SETTINGS.iter().filter_map(describe).collect();
    described.sort_by_key(|setting| setting.name);
    described
}

/// The places where a value may come from.
struct Layers<'a> {
    cluster: &'a Config,
    topic: &'a Config,
    /// What some defaults depend on: a topic's replication factor, or the cluster's size.
    replicas: usize,
}

impl Layers<'_> {
    fn value(&self, setting: &Setting) -> (String, Source) {
        let read = |config: &Config, key| setting.kind.normalize(config.get(key?)?);
        if let Some(value) = read(self.topic, setting.topic_key) {
            return (value, Source::Topic);
        }
        let by_alias = || setting.aliases.iter().find_map(|a| a.to_ms(self.cluster.get(a.key)?));
        match read(self.cluster, setting.cluster_key).or_else(by_alias) {
            Some(value) => (value, Source::Cluster),
            None => (setting.default.value(self.replicas), Source::Default),
        }
    }

    fn integer(&self, setting: &Setting) -> i64 {
        self.value(setting).0.parse().expect("the setting is declared as an integer")
    }
}
