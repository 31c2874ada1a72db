//! The declaration of every setting. Ranges and defaults are those of Kafka 4.1, unless a
//! description says otherwise.

use super::setting::DefaultValue::{ByReplicas, Fixed};
use super::setting::Kind::{Boolean, Integer, ListOf, OneOf, Ratio, Replicas, Text};
use super::setting::{Alias, DefaultValue, KeyFamily, Kind, Risk, Setting, Support};
use crate::FormatLevel;

const NEVER: &str = "9223372036854775807";
const WEEK_MS: &str = "604800000";
const HOUR_MS: i64 = 3_600_000;

pub(super) const MIN_ISR: Setting = both("min.insync.replicas", "min.insync.replicas", int(1))
    .default(ByReplicas {
        rule: |factor| if factor >= 3 { 2 } else { 1 },
        doc: "2 with three or more replicas, otherwise 1",
    })
    .risk(Risk::Lower)
    .doc(
        "The minimum number of in-sync replicas (ISR) that must hold a record before it is committed. It is capped at the replication factor.",
    );
pub(super) const FLUSH_MESSAGES: Setting =
    both("flush.messages", "log.flush.interval.messages", long(1))
        .default(Fixed(NEVER))
        .only(&["1", NEVER])
        .risk(Risk::Higher)
        .doc("With 1, every replica in the ISR fsyncs a record before the record is acknowledged.");
pub(super) const MAX_MESSAGE_BYTES: Setting =
    both("max.message.bytes", "message.max.bytes", int(0))
        .default(Fixed("1048588"))
        .doc("The size of the largest record batch that a broker accepts, after compression.");
pub(super) const SEGMENT_BYTES: Setting = both("segment.bytes", "log.segment.bytes", int(1 << 20))
    .default(Fixed("1073741824"))
    .doc("The size at which a log rolls a new segment.");
pub(super) const SEGMENT_MS: Setting = both("segment.ms", "log.roll.ms", long(1))
    .aliases(&[Alias { key: "log.roll.hours", kind: int(1), unit_ms: HOUR_MS }])
    .default(Fixed(WEEK_MS))
    .doc("The age at which a log rolls a new segment.");
pub(super) const RETENTION_MS: Setting = both("retention.ms", "log.retention.ms", long(-1))
    .aliases(&[
        Alias { key: "log.retention.minutes", kind: int(-1), unit_ms: 60_000 },
        Alias { key: "log.retention.hours", kind: int(-1), unit_ms: HOUR_MS },
    ])
    .default(Fixed(WEEK_MS))
    .risk(Risk::Lower)
    .doc("A segment is deleted once its newest record is this old. -1 means never.");
pub(super) const RETENTION_BYTES: Setting = both(
    "retention.bytes",
    "log.retention.bytes",
    long(-1),
)
.default(Fixed("-1"))
.risk(Risk::Lower)
.doc("The size of a partition beyond which its oldest segments are deleted. -1 means no limit.");
pub(super) const TIMESTAMP_TYPE: Setting = both(
    "message.timestamp.type",
    "log.message.timestamp.type",
    OneOf(&["CreateTime", "LogAppendTime"]),
)
.default(Fixed("CreateTime"))
.risk(Risk::Leaving("LogAppendTime"))
.doc("Whether a record keeps the timestamp that its producer set, or gets the time at which the leader appended it.");
pub(super) const TIMESTAMP_BEFORE_MAX_MS: Setting =
    both("message.timestamp.before.max.ms", "log.message.timestamp.before.max.ms", long(0))
        .default(Fixed(NEVER))
        .doc("How far a producer's timestamp may be behind the leader's clock.");
pub(super) const TIMESTAMP_AFTER_MAX_MS: Setting =
    both("message.timestamp.after.max.ms", "log.message.timestamp.after.max.ms", long(0))
        .default(Fixed("3600000"))
        .doc("How far a producer's timestamp may be ahead of the leader's clock.");
pub(super) const REPLICA_LAG_MAX_MS: Setting = cluster("replica.lag.time.max.ms", long(1))
    .default(Fixed("10000"))
    .doc("A follower that has not caught up for this long is removed from the ISR. Kafka's default is 30000.");
pub(super) const AUTO_CREATE_TOPICS: Setting = cluster("auto.create.topics.enable", Boolean)
    .default(Fixed("true"))
    .doc("Whether a topic is created when a client requests its metadata and it does not exist. On Kubernetes the default is false.");
pub(super) const MAX_REAUTH_MS: Setting = cluster("connections.max.reauth.ms", long(0))
    .default(Fixed("0"))
    .risk(Risk::Higher)
    .doc("A SASL connection must reauthenticate within this time, or the broker closes it. With 0, connections never need to reauthenticate.");
pub(super) const DEFAULT_PARTITIONS: Setting = cluster("num.partitions", int(1))
    .default(Fixed("1"))
    .doc("The number of partitions of a topic that is created without a partition count.");
pub(super) const DEFAULT_REPLICATION_FACTOR: Setting =
    cluster("default.replication.factor", Integer { min: 1, max: i16::MAX as i64 })
        .default(ByReplicas {
            rule: |broker_count| broker_count.clamp(1, 3),
            doc: "3, or the number of brokers if that is lower",
        })
        .risk(Risk::Lower)
        .doc("The replication factor of a topic that is created without one. Changing it does not affect existing topics.");

pub(super) const CLEANUP_POLICY: Setting = both(
    "cleanup.policy",
    "log.cleanup.policy",
    ListOf(&["delete", "compact"]),
)
.default(Fixed("delete"))
.risk(Risk::Any)
.doc("With `delete`, retention deletes old segments. With `compact`, compaction keeps only the last record of each key.");
pub(super) const DELETE_RETENTION_MS: Setting = both(
    "delete.retention.ms",
    "log.cleaner.delete.retention.ms",
    long(0),
)
.default(Fixed("86400000"))
.risk(Risk::Lower)
.doc("The minimum time for which a tombstone is kept after compaction has first processed it.");
pub(super) const MIN_COMPACTION_LAG_MS: Setting =
    both("min.compaction.lag.ms", "log.cleaner.min.compaction.lag.ms", long(0))
        .default(Fixed("0"))
        .risk(Risk::Lower)
        .doc("A record is not compacted before it is this old.");
pub(super) const MAX_COMPACTION_LAG_MS: Setting =
    both("max.compaction.lag.ms", "log.cleaner.max.compaction.lag.ms", long(1))
        .default(Fixed(NEVER))
        .doc("A record is compacted once it is this old, even if the log is below `min.cleanable.dirty.ratio`.");
pub(super) const MIN_DIRTY_RATIO: Setting = both(
    "min.cleanable.dirty.ratio",
    "log.cleaner.min.cleanable.ratio",
    Ratio,
)
.default(Fixed("0.5"))
.doc("Compaction starts when this fraction of a log's closed segments has not been compacted yet.");
pub(super) const COMPRESSION_TYPE: Setting = both(
    "compression.type",
    "compression.type",
    OneOf(&["producer", "uncompressed", "gzip", "snappy", "lz4", "zstd"]),
)
.default(Fixed("producer"))
.doc(
    "The codec in which batches are stored. With any value but `producer`, the leader may have to recompress them.",
);
pub(super) const RACK_AWARE: &str = "org.apache.kafka.common.replica.RackAwareReplicaSelector";
pub(super) const REPLICA_SELECTOR: Setting = cluster("replica.selector.class", Text)
    .default(Fixed(RACK_AWARE))
    .only(&[RACK_AWARE, ""])
    .doc("A consumer that sets `client.rack` fetches from a replica in that rack. An empty value, which is Kafka's default, turns this off.");

pub(super) const GROUP_MIN_SESSION_MS: Setting = cluster("group.min.session.timeout.ms", int(1))
    .default(Fixed("6000"))
    .doc("The shortest session timeout that a member of a classic group may request.");
pub(super) const GROUP_MAX_SESSION_MS: Setting = cluster("group.max.session.timeout.ms", int(1))
    .default(Fixed("1800000"))
    .doc("The longest session timeout that a member of a classic group may request.");
pub(super) const GROUP_INITIAL_DELAY_MS: Setting =
    cluster("group.initial.rebalance.delay.ms", int(0))
        .default(Fixed("3000"))
        .doc("How long the first rebalance of an empty classic group waits for more members. Each member that joins restarts the wait.");
pub(super) const GROUP_MAX_SIZE: Setting = cluster("group.max.size", int(1))
    .default(Fixed("2147483647"))
    .doc("The maximum number of members of a classic group. No group can have more than 20,000.");
pub(super) const CONSUMER_SESSION_MS: Setting =
    cluster("group.consumer.session.timeout.ms", int(1))
        .default(Fixed("45000"))
        .doc("A member of a group that uses the consumer protocol (KIP-848) is removed if it sends no heartbeat for this long.");
pub(super) const CONSUMER_HEARTBEAT_MS: Setting =
    cluster("group.consumer.heartbeat.interval.ms", int(1))
        .default(Fixed("5000"))
        .doc("The heartbeat interval of members that use the consumer protocol. It is capped at a third of the session timeout.");
pub(super) const CONSUMER_MAX_SIZE: Setting = cluster("group.consumer.max.size", int(1))
    .default(Fixed("2147483647"))
    .doc("The maximum number of members of a group that uses the consumer protocol. No group can have more than 20,000.");
pub(super) const OFFSETS_RETENTION_MINUTES: Setting =
    cluster("offsets.retention.minutes", int(1)).default(Fixed("10080")).risk(Risk::Lower).doc(
        "How long a committed offset is kept once no member of its group subscribes to the topic.",
    );
pub(super) const OFFSET_METADATA_MAX_BYTES: Setting =
    cluster("offset.metadata.max.bytes", Integer { min: 0, max: i16::MAX as i64 })
        .default(Fixed("4096"))
        .doc("The maximum length of the metadata that a client may commit with an offset.");

pub(super) const TRANSACTION_MAX_MS: Setting = cluster("transaction.max.timeout.ms", int(1))
    .default(Fixed("900000"))
    .doc("The longest timeout that a producer may request for its transactions.");
pub(super) const TRANSACTIONAL_ID_EXPIRATION_MS: Setting =
    cluster("transactional.id.expiration.ms", int(1))
        .default(Fixed(WEEK_MS))
        .risk(Risk::Lower)
        .doc("A transactional id expires this long after its last transaction.");

pub(super) const LEADER_THROTTLED: Setting =
    topic("leader.replication.throttled.replicas", Replicas).doc(
        "While one of these replicas is the leader, it throttles the followers that are not in the ISR.",
    );
pub(super) const FOLLOWER_THROTTLED: Setting =
    topic("follower.replication.throttled.replicas", Replicas).doc(
        "These replicas are throttled while they are not in the ISR. A replica that a reassignment adds is always throttled.",
    );
pub(super) const LEADER_RATE: Setting = cluster("leader.replication.throttled.rate", long(1))
    .doc("How many bytes per second a broker sends to throttled replicas. It overrides `balancing.throttle`. Admin clients may also set it.");
pub(super) const FOLLOWER_RATE: Setting = cluster("follower.replication.throttled.rate", long(1))
    .doc("How many bytes per second a broker receives for its own throttled replicas. It overrides `balancing.throttle`. Admin clients may also set it.");
pub(super) const LOG_DIR_RATE: Setting =
    cluster("replica.alter.log.dirs.io.max.bytes.per.second", long(1))
        .no_effect("", "a broker has only one data directory");

pub(super) const CLOCK_JUMP_HOLD_MS: Setting = cluster("clock.jump.hold.ms", long(0))
    .default(Fixed("600000"))
    .since(FormatLevel::V2)
    .risk(Risk::Lower)
    .doc("Kafka has no such setting. If the clock of a cluster on a single machine jumps, data expires by the new time only after the jump has persisted this long.");
pub(super) const SCRUB_RATE: Setting = cluster("log.scrub.bytes.per.second", long(0))
    .default(Fixed("4194304"))
    .since(FormatLevel::V2)
    .doc("Kafka has no such setting. How many bytes per second each broker reads from its logs in the background, to detect corruption. 0 turns scrubbing off.");

pub(super) const REMOTE_STORAGE: Setting =
    both("remote.storage.enable", "remote.log.storage.system.enable", Boolean)
        .default(Fixed("false"))
        .doc("Whether records are uploaded to the bucket and backed up. With object storage the default is true, and without it the value must be false. Turning it off keeps the history in the bucket readable until it expires.");
pub(super) const LOCAL_RETENTION_MS: Setting =
    both("local.retention.ms", "log.local.retention.ms", long(-2))
        .default(Fixed("-2"))
        .doc("A segment that the bucket has is dropped from the volume once its newest record is this old. With -1 or -2, it stays until the volume is 70% full.");
pub(super) const LOCAL_RETENTION_BYTES: Setting =
    both("local.retention.bytes", "log.local.retention.bytes", long(-2))
        .default(Fixed("-2"))
        .doc("The size of a replica beyond which the oldest segments that the bucket has are dropped from the volume. With -1 or -2, they stay until the volume is 70% full.");
pub(super) const REMOTE_COPY_DISABLE: Setting = topic("remote.log.copy.disable", Boolean)
    .default(Fixed("false"))
    .doc("With true, the topic's new records are neither uploaded nor backed up, as with `remote.storage.enable=false`.");
pub(super) const REMOTE_DELETE_ON_DISABLE: Setting = topic("remote.log.delete.on.disable", Boolean)
    .default(Fixed("false"))
    .doc("With true, `remote.storage.enable=false` deletes the topic's history from the bucket, including the records that no volume has.");

const FIXED_LEVELS: &str = "each codec is used at its default level";
const OWN_FILE_LAYOUT: &str = "Millrace has its own file layout and indexes";

#[rustfmt::skip]
pub(super) static SETTINGS: &[Setting] = &[
    MIN_ISR, FLUSH_MESSAGES, MAX_MESSAGE_BYTES, SEGMENT_BYTES, SEGMENT_MS, RETENTION_MS,
    RETENTION_BYTES, TIMESTAMP_TYPE, TIMESTAMP_BEFORE_MAX_MS, TIMESTAMP_AFTER_MAX_MS,
    REPLICA_LAG_MAX_MS, AUTO_CREATE_TOPICS, DEFAULT_PARTITIONS, DEFAULT_REPLICATION_FACTOR,
    CLEANUP_POLICY, DELETE_RETENTION_MS, MIN_COMPACTION_LAG_MS, MAX_COMPACTION_LAG_MS,
    MIN_DIRTY_RATIO, COMPRESSION_TYPE, REPLICA_SELECTOR, GROUP_MIN_SESSION_MS, GROUP_MAX_SESSION_MS,
    GROUP_INITIAL_DELAY_MS, GROUP_MAX_SIZE, CONSUMER_SESSION_MS, CONSUMER_HEARTBEAT_MS,
    CONSUMER_MAX_SIZE, OFFSETS_RETENTION_MINUTES, OFFSET_METADATA_MAX_BYTES, TRANSACTION_MAX_MS,
    TRANSACTIONAL_ID_EXPIRATION_MS, LEADER_THROTTLED, FOLLOWER_THROTTLED, LEADER_RATE, FOLLOWER_RATE,
    LOG_DIR_RATE, MAX_REAUTH_MS, CLOCK_JUMP_HOLD_MS, SCRUB_RATE, REMOTE_STORAGE, LOCAL_RETENTION_MS,
    LOCAL_RETENTION_BYTES, REMOTE_COPY_DISABLE, REMOTE_DELETE_ON_DISABLE,

    both("flush.ms", "log.flush.interval.ms", long(0))
        .fixed(&[NEVER], "Logs are not flushed on a timer."),
    both("unclean.leader.election.enable", "unclean.leader.election.enable", Boolean)
        .fixed(&["false"], "A replica that is known to lack committed records is not elected leader automatically."),
    cluster("auto.leader.rebalance.enable", Boolean)
        .fixed(&["true"], "Leadership returns to the preferred replica once it has caught up."),
    cluster("controlled.shutdown.enable", Boolean)
        .fixed(&["true"], "A broker transfers the leadership of its partitions before it stops."),
    cluster("delete.topic.enable", Boolean)
        .fixed(&["true"], "Clients may delete topics that no resource owns."),

    both("compression.gzip.level", "compression.gzip.level", Integer { min: -1, max: 9 })
        .no_effect("-1", FIXED_LEVELS),
    both("compression.lz4.level", "compression.lz4.level", Integer { min: 1, max: 17 })
        .no_effect("9", FIXED_LEVELS),
    both("compression.zstd.level", "compression.zstd.level", Integer { min: -131_072, max: 22 })
        .no_effect("3", FIXED_LEVELS),
    both("file.delete.delay.ms", "log.segment.delete.delay.ms", long(0))
        .no_effect("60000", OWN_FILE_LAYOUT),
    both("index.interval.bytes", "log.index.interval.bytes", int(0)).no_effect("4096", OWN_FILE_LAYOUT),
    both("preallocate", "log.preallocate", Boolean).no_effect("false", OWN_FILE_LAYOUT),
    both("segment.index.bytes", "log.index.size.max.bytes", int(4))
        .no_effect("10485760", OWN_FILE_LAYOUT),
    both("segment.jitter.ms", "log.roll.jitter.ms", long(0))
        .aliases(&[Alias { key: "log.roll.jitter.hours", kind: int(0), unit_ms: HOUR_MS }])
        .no_effect("0", OWN_FILE_LAYOUT),
];

/// The Kafka keys that Millrace ignores or rejects. They are searched in order for a cluster key
/// that is not in `SETTINGS`.
#[rustfmt::skip]
pub(super) static KEY_FAMILIES: &[KeyFamily] = &[
    ignored("Millrace sizes its own threads, queues and buffers", &[
        "background.threads", "num.io.threads", "num.network.threads",
        "num.recovery.threads.per.data.dir", "queued.max.requests", "queued.max.request.bytes",
        "socket.listen.backlog.size", "socket.receive.buffer.bytes", "socket.request.max.bytes",
        "socket.send.buffer.bytes", "fetch.purgatory.purge.interval.requests",
        "producer.purgatory.purge.interval.requests", "max.incremental.fetch.session.cache.slots",
    ]),
    ignored("leaders stream to followers, with their own flow control", &[
        "num.replica.fetchers", "replica.fetch.*", "replica.socket.*",
        "replica.high.watermark.checkpoint.interval.ms", "inter.broker.*",
    ]),
    ignored("Millrace schedules its own background work", &[
        "log.retention.check.interval.ms", "log.flush.scheduler.interval.ms",
        "log.flush.offset.checkpoint.interval.ms", "log.flush.start.offset.checkpoint.interval.ms",
        "leader.imbalance.check.interval.seconds", "leader.imbalance.per.broker.percentage",
        "log.cleaner.enable", "log.cleaner.threads", "log.cleaner.backoff.ms",
        "log.cleaner.dedupe.buffer.size", "log.cleaner.io.*", "offsets.retention.check.interval.ms",
        "offsets.load.buffer.size", "group.coordinator.threads", "group.coordinator.append.linger.ms",
        "transaction.abort.timed.out.transaction.cleanup.interval.ms",
        "transaction.remove.expired.transaction.cleanup.interval.ms",
    ]),
    ignored("these keys limit per-group settings, which Millrace does not have", &[
        "group.consumer.min.*", "group.consumer.max.session.timeout.ms",
        "group.consumer.max.heartbeat.interval.ms",
    ]),
    ignored("the coordinator does the work of ZooKeeper and of Kafka's controller", &[
        "zookeeper.*", "controller.*", "process.roles", "metadata.log.*",
        "broker.heartbeat.interval.ms", "broker.session.timeout.ms",
    ]),
    ignored("Millrace configures its internal topics itself", &[
        "offsets.topic.*", "transaction.state.log.*", "share.coordinator.state.topic.*",
    ]),
    ignored("only the current record format is stored", &[
        "log.message.format.version", "log.message.downconversion.enable",
    ]),
    ignored("Millrace cannot load Java classes", &["metric.reporters", "kafka.metrics.*"]),
    ignored("a broker's identity, addresses and data directory come from its flags or its resource", &[
        "broker.id", "node.id", "broker.rack", "log.dir", "log.dirs", "listeners",
        "advertised.listeners",
    ]),
    rejected("listeners and super users are declared separately from the settings", &[
        "ssl.*", "sasl.*", "listener.name.*", "listener.security.protocol.map",
        "security.inter.broker.protocol", "authorizer.class.name", "super.users",
        "allow.everyone.if.no.acl.found", "principal.builder.class", "delegation.token.*",
    ]),
    rejected("there are no share groups, streams groups or two-phase commits", &[
        "group.share.*", "group.streams.*",
        "transaction.two.phase.commit.enable",
    ]),
    rejected("this limit or policy cannot be changed", &[
        "connections.max.idle.ms", "max.connections", "max.connections.per.ip",
        "max.connections.per.ip.overrides", "max.connection.creation.rate", "fetch.max.bytes",
        "producer.id.expiration.ms", "quota.window.*", "offsets.commit.timeout.ms",
        "group.consumer.assignors", "group.consumer.migration.policy",
        "group.coordinator.rebalance.protocols", "transaction.partition.verification.enable",
        "create.topic.policy.class.name", "alter.config.policy.class.name",
    ]),
];

const fn int(min: i64) -> Kind {
    Integer { min, max: i32::MAX as i64 }
}

const fn long(min: i64) -> Kind {
    Integer { min, max: i64::MAX }
}

/// Declares a setting that has a topic key and a cluster key.
const fn both(topic_key: &'static str, cluster_key: &'static str, kind: Kind) -> Setting {
    Setting { topic_key: Some(topic_key), ..cluster(cluster_key, kind) }
}

/// Declares a setting that has only a topic key.
const fn topic(key: &'static str, kind: Kind) -> Setting {
    Setting { cluster_key: None, ..both(key, key, kind) }
}

/// Declares a setting that has only a cluster key.
const fn cluster(key: &'static str, kind: Kind) -> Setting {
    Setting {
        topic_key: None,
        cluster_key: Some(key),
        aliases: &[],
        kind,
        default: Fixed(""),
        support: Support::Full,
        min_level: FormatLevel::V1,
        risk: Risk::None,
        doc: "",
    }
}

const fn ignored(reason: &'static str, keys: &'static [&'static str]) -> KeyFamily {
    KeyFamily { keys, is_accepted: true, reason }
}

const fn rejected(reason: &'static str, keys: &'static [&'static str]) -> KeyFamily {
    KeyFamily { keys, is_accepted: false, reason }
}

impl Setting {
    const fn aliases(self, aliases: &'static [Alias]) -> Setting {
        Setting { aliases, ..self }
    }

    const fn default(self, default: DefaultValue) -> Setting {
        Setting { default, ..self }
    }

    const fn only(self, values: &'static [&'static str]) -> Setting {
        Setting { support: Support::Only(values), ..self }
    }

    /// Sets the format level that a cluster needs before it may store the setting.
    const fn since(self, min_level: FormatLevel) -> Setting {
        Setting { min_level, ..self }
    }

    /// Makes the setting guarded: omitting it does not cause a change of this kind.
    const fn risk(self, risk: Risk) -> Setting {
        Setting { risk, ..self }
    }

    const fn doc(self, doc: &'static str) -> Setting {
        Setting { doc, ..self }
    }

    /// Declares that only the default value is supported.
    const fn fixed(self, value: &'static [&'static str; 1], doc: &'static str) -> Setting {
        self.default(Fixed(value[0])).only(value).doc(doc)
    }

    /// Declares that a value is validated and stored with a warning, but is not used.
    const fn no_effect(self, default: &'static str, reason: &'static str) -> Setting {
        Setting { support: Support::NoEffect, ..self.default(Fixed(default)).doc(reason) }
    }
}
