//! Topic and cluster settings, under Kafka's names.
//!
//! Each setting is declared once, in `catalog`. Validation, the effective values and
//! `docs/reference/settings.md` are all derived from that declaration.

mod catalog;
mod check;
mod describe;
mod omission;
mod reference;
mod remote_storage;
mod setting;
mod throttle;
mod topic_name;

use std::time::Duration;

pub use check::{
    SettingError, check_broker_config, check_cluster_config, check_topic_config, key_min_level,
};
pub(crate) use check::{check_readable, min_level};
pub use describe::{
    ConfigEntry, ConfigSource, ConfigType, describe_broker, describe_cluster, describe_topic,
    is_list,
};
pub use omission::{OmittedSetting, omitted_cluster_settings, omitted_topic_settings};
pub use reference::reference;
pub use remote_storage::key_that_needs_bucket;
pub(crate) use remote_storage::{RemoteStorage, remote_storage};
pub use throttle::{ThrottleDirection, is_dynamic, is_throttled, throttle_bytes_per_second};
pub use topic_name::{
    OFFSETS_TOPIC, TRANSACTIONS_TOPIC, TopicNameError, check_topic_name, is_internal_topic,
};

use crate::ClusterSpec;
use setting::Setting;

/// Settings by key, exactly as an administrator or a client supplied them.
pub type Config = std::collections::BTreeMap<String, String>;

/// The effective settings of one topic.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TopicSettings {
    /// The effective `min.insync.replicas`. It is at least 1, and at most the replication factor.
    pub min_isr: usize,
    pub flush_every_write: bool,
    pub max_message_bytes: usize,
    pub segment_bytes: u64,
    pub segment_age: Duration,
    /// How long records are retained. `None` retains them for ever.
    pub retention_age: Option<Duration>,
    pub retention_bytes: Option<u64>,
    /// How long a replica keeps the segments that the bucket has. `None` keeps them while there is space.
    pub local_retention_age: Option<Duration>,
    pub local_retention_bytes: Option<u64>,
    pub log_append_time: bool,
    pub timestamp_before_max_ms: i64,
    pub timestamp_after_max_ms: i64,
    pub replica_lag_time_max: Duration,
    /// Whether `cleanup.policy` includes `delete`. If it does not, both retention limits are
    /// `None`.
    pub has_delete_policy: bool,
    pub compaction: Option<CompactionSettings>,
    /// The id of the codec in which batches are stored. `None` keeps the producer's codec.
    pub codec_id: Option<u8>,
}

/// The settings that decide when a topic with `cleanup.policy=compact` is compacted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CompactionSettings {
    pub min_dirty_ratio: f64,
    pub min_lag: Duration,
    pub max_lag: Duration,
    pub delete_retention: Duration,
}

impl TopicSettings {
    /// Takes each setting from the topic's config, or else from the cluster's config, or else from
    /// its default.
    ///
    /// The values were validated before they were stored, and again when they were loaded.
    pub fn resolve(cluster: &Config, topic: &Config, replication_factor: usize) -> TopicSettings {
        let layers = ConfigLayers { cluster, topic, replicas: replication_factor };
        let limit = |setting| u64::try_from(layers.integer(setting)).ok();
        let unsigned = |setting| limit(setting).expect("the setting's range excludes negatives");
        let (policy, _) = layers.value(&catalog::CLEANUP_POLICY);
        let has_delete_policy = policy.contains("delete");
        let (min_dirty_ratio, _) = layers.value(&catalog::MIN_DIRTY_RATIO);
        let compaction = policy.contains("compact").then(|| CompactionSettings {
            min_dirty_ratio: min_dirty_ratio.parse().expect("the setting is declared as a ratio"),
            min_lag: layers.millis(&catalog::MIN_COMPACTION_LAG_MS),
            max_lag: layers.millis(&catalog::MAX_COMPACTION_LAG_MS),
            delete_retention: layers.millis(&catalog::DELETE_RETENTION_MS),
        });
        let (codec, _) = layers.value(&catalog::COMPRESSION_TYPE);
        let mut codecs = (0..).zip(["uncompressed", "gzip", "snappy", "lz4", "zstd"]);
        TopicSettings {
            has_delete_policy,
            compaction,
            codec_id: codecs.find(|(_, name)| *name == codec).map(|(id, _)| id),
            min_isr: (unsigned(&catalog::MIN_ISR) as usize).min(replication_factor.max(1)),
            flush_every_write: layers.integer(&catalog::FLUSH_MESSAGES) == 1,
            max_message_bytes: unsigned(&catalog::MAX_MESSAGE_BYTES) as usize,
            segment_bytes: unsigned(&catalog::SEGMENT_BYTES),
            segment_age: layers.millis(&catalog::SEGMENT_MS),
            retention_age: limit(&catalog::RETENTION_MS)
                .filter(|_| has_delete_policy)
                .map(Duration::from_millis),
            retention_bytes: limit(&catalog::RETENTION_BYTES).filter(|_| has_delete_policy),
            local_retention_age: limit(&catalog::LOCAL_RETENTION_MS).map(Duration::from_millis),
            local_retention_bytes: limit(&catalog::LOCAL_RETENTION_BYTES),
            log_append_time: layers.value(&catalog::TIMESTAMP_TYPE).0 == "LogAppendTime",
            timestamp_before_max_ms: layers.integer(&catalog::TIMESTAMP_BEFORE_MAX_MS),
            timestamp_after_max_ms: layers.integer(&catalog::TIMESTAMP_AFTER_MAX_MS),
            replica_lag_time_max: layers.millis(&catalog::REPLICA_LAG_MAX_MS),
        }
    }
}

/// The effective settings that do not belong to a topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClusterSettings {
    pub auto_create_topics: bool,
    pub default_partitions: i32,
    pub default_replication_factor: i32,
    pub fetch_from_follower: bool,
    pub groups: GroupSettings,
    pub transaction_max_timeout: Duration,
    pub transactional_id_expiration: Duration,
    /// How long a SASL authentication is valid. `None` means no limit.
    pub max_reauth_interval: Option<Duration>,
    /// How long a jump of the only machine's clock must persist before data expires by the new
    /// time.
    pub clock_jump_hold: Duration,
    /// How many bytes each broker scrubs per second. 0 turns the scrubber off.
    pub scrub_bytes_per_second: u64,
}

/// The settings of consumer groups and their offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GroupSettings {
    pub classic_min_session_timeout: Duration,
    pub classic_max_session_timeout: Duration,
    pub classic_initial_rebalance_delay: Duration,
    pub classic_max_size: usize,
    pub consumer_session_timeout: Duration,
    pub consumer_heartbeat_interval: Duration,
    pub consumer_max_size: usize,
    pub offsets_retention: Duration,
    pub offset_metadata_max_bytes: usize,
}

impl ClusterSettings {
    pub fn resolve(spec: &ClusterSpec) -> ClusterSettings {
        let layers = ConfigLayers {
            cluster: &spec.config,
            topic: &Config::new(),
            replicas: spec.broker_count as usize,
        };
        let count = |setting| {
            i32::try_from(layers.integer(setting)).expect("the setting's range fits 32 bits")
        };
        /// A group cannot have more members than its group coordinator can have connections.
        const MAX_MEMBERS: i32 = 20_000;
        let consumer_session_timeout = layers.millis(&catalog::CONSUMER_SESSION_MS);
        let groups = GroupSettings {
            classic_min_session_timeout: layers.millis(&catalog::GROUP_MIN_SESSION_MS),
            classic_max_session_timeout: layers.millis(&catalog::GROUP_MAX_SESSION_MS),
            classic_initial_rebalance_delay: layers.millis(&catalog::GROUP_INITIAL_DELAY_MS),
            classic_max_size: count(&catalog::GROUP_MAX_SIZE).min(MAX_MEMBERS) as usize,
            consumer_session_timeout,
            consumer_heartbeat_interval: layers
                .millis(&catalog::CONSUMER_HEARTBEAT_MS)
                .min(consumer_session_timeout / 3),
            consumer_max_size: count(&catalog::CONSUMER_MAX_SIZE).min(MAX_MEMBERS) as usize,
            offsets_retention: Duration::from_mins(
                count(&catalog::OFFSETS_RETENTION_MINUTES) as u64
            ),
            offset_metadata_max_bytes: count(&catalog::OFFSET_METADATA_MAX_BYTES) as usize,
        };
        ClusterSettings {
            groups,
            clock_jump_hold: layers.millis(&catalog::CLOCK_JUMP_HOLD_MS),
            scrub_bytes_per_second: layers.integer(&catalog::SCRUB_RATE).unsigned_abs(),
            transaction_max_timeout: layers.millis(&catalog::TRANSACTION_MAX_MS),
            transactional_id_expiration: layers.millis(&catalog::TRANSACTIONAL_ID_EXPIRATION_MS),
            max_reauth_interval: Some(layers.millis(&catalog::MAX_REAUTH_MS))
                .filter(|interval| !interval.is_zero()),
            fetch_from_follower: layers.value(&catalog::REPLICA_SELECTOR).0 == catalog::RACK_AWARE,
            auto_create_topics: layers.value(&catalog::AUTO_CREATE_TOPICS).0 == "true",
            default_partitions: count(&catalog::DEFAULT_PARTITIONS),
            default_replication_factor: count(&catalog::DEFAULT_REPLICATION_FACTOR),
        }
    }
}

/// The configs in which the value of a setting is looked up.
struct ConfigLayers<'alias> {
    cluster: &'alias Config,
    topic: &'alias Config,
    /// The replica count that some defaults depend on: a topic's replication factor, or the number
    /// of brokers.
    replicas: usize,
}

impl ConfigLayers<'_> {
    /// Returns the effective value of a setting in normalized form, and the source of that value.
    fn value(&self, setting: &Setting) -> (String, ConfigSource) {
        let read = |config: &Config, key| setting.kind.normalize(config.get(key?)?);
        if let Some(value) = read(self.topic, setting.topic_key) {
            return (value, ConfigSource::Topic);
        }
        let by_alias =
            || setting.aliases.iter().find_map(|alias| alias.to_ms(self.cluster.get(alias.key)?));
        match read(self.cluster, setting.cluster_key).or_else(by_alias) {
            Some(value) => (value, ConfigSource::Cluster),
            None => (setting.default.value(self.replicas), ConfigSource::Default),
        }
    }

    fn millis(&self, setting: &Setting) -> Duration {
        Duration::from_millis(self.integer(setting).unsigned_abs())
    }

    fn integer(&self, setting: &Setting) -> i64 {
        self.value(setting).0.parse().expect("the setting is declared as an integer")
    }
}
