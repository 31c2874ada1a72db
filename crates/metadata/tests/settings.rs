//! The validation, resolution and description of settings.

use std::time::Duration;

use millrace_metadata::ClusterSpec;
use millrace_metadata::settings::*;

/// Builds a config from `key=value` pairs that are separated by spaces.
fn config(pairs: &str) -> Config {
    let pair =
        |pair: &str| pair.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned()));
    pairs.split_whitespace().map(|text| pair(text).expect("a pair")).collect()
}

fn resolve(cluster: &str, topic: &str, factor: usize) -> TopicSettings {
    TopicSettings::resolve(&config(cluster), &config(topic), factor)
}

#[test]
fn the_manual_is_current() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/reference/settings.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, reference()).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == reference(),
        "docs/reference/settings.md is stale: run `UPDATE_DOCS=1 cargo test -p millrace-metadata`"
    );
}

#[test]
fn a_groups_size_can_only_be_lowered() {
    let sizes = |pairs| {
        let settings = ClusterSettings::resolve(&ClusterSpec {
            config: config(pairs),
            ..ClusterSpec::default()
        });
        (settings.groups.classic_max_size, settings.groups.consumer_max_size)
    };
    assert_eq!(sizes("group.max.size=5"), (5, 20_000));
    assert_eq!(sizes("group.consumer.max.size=7"), (20_000, 7));
}

#[test]
fn defaults() {
    let week = Duration::from_secs(7 * 86_400);
    let expected = TopicSettings {
        min_isr: 2,
        flush_every_write: false,
        max_message_bytes: 1_048_588,
        segment_bytes: 1 << 30,
        segment_age: week,
        retention_age: Some(week),
        retention_bytes: None,
        local_retention_age: None,
        local_retention_bytes: None,
        log_append_time: false,
        timestamp_before_max_ms: i64::MAX,
        timestamp_after_max_ms: 3_600_000,
        replica_lag_time_max: Duration::from_secs(10),
        has_delete_policy: true,
        compaction: None,
        codec_id: None,
    };
    assert_eq!(resolve("", "", 3), expected);
}

#[test]
fn a_topic_overrides_the_cluster() {
    let cluster = "min.insync.replicas=1 log.flush.interval.messages=1 message.max.bytes=5 \
        log.segment.bytes=2000000 log.roll.ms=7 log.retention.ms=8 log.retention.bytes=9 \
        log.message.timestamp.type=LogAppendTime log.message.timestamp.before.max.ms=10 \
        log.message.timestamp.after.max.ms=11 replica.lag.time.max.ms=12";
    let topic = "min.insync.replicas=3 max.message.bytes=6 retention.ms=-1 retention.bytes=0";
    assert_eq!(check_cluster_config(&config(cluster)), Ok(vec![]));
    assert_eq!(check_topic_config(&config(topic)), Ok(vec![]));
    let inherited = TopicSettings {
        min_isr: 1,
        flush_every_write: true,
        max_message_bytes: 5,
        segment_bytes: 2_000_000,
        segment_age: Duration::from_millis(7),
        retention_age: Some(Duration::from_millis(8)),
        retention_bytes: Some(9),
        local_retention_age: None,
        local_retention_bytes: None,
        log_append_time: true,
        timestamp_before_max_ms: 10,
        timestamp_after_max_ms: 11,
        replica_lag_time_max: Duration::from_millis(12),
        has_delete_policy: true,
        compaction: None,
        codec_id: None,
    };
    assert_eq!(resolve(cluster, "", 3), inherited);
    let overridden = TopicSettings {
        min_isr: 3,
        max_message_bytes: 6,
        retention_age: None,
        retention_bytes: Some(0),
        ..inherited
    };
    assert_eq!(resolve(cluster, topic, 3), overridden);
}

#[test]
fn retention_applies_only_with_the_policy_delete() {
    let resolved = |policy| {
        let settings = resolve("", &format!("retention.bytes=1 cleanup.policy={policy}"), 1);
        [
            settings.retention_age.is_some(),
            settings.retention_bytes.is_some(),
            settings.compaction.is_some(),
        ]
    };
    assert_eq!(resolved("compact"), [false, false, true]);
    assert_eq!(resolved("compact,delete"), [true; 3]);
    assert_eq!(resolved(""), [false; 3]);
}

#[test]
fn min_isr_follows_the_replication_factor() {
    assert_eq!([0, 1, 2, 3, 5].map(|factor| resolve("", "", factor).min_isr), [1, 1, 1, 2, 2]);
    assert_eq!(resolve("", "min.insync.replicas=5", 3).min_isr, 3);
}

#[test]
fn the_smallest_unit_wins() {
    for (cluster, ms) in [
        ("log.retention.hours=2", Some(7_200_000)),
        ("log.retention.hours=2 log.retention.minutes=3", Some(180_000)),
        ("log.retention.hours=2 log.retention.minutes=3 log.retention.ms=4", Some(4)),
        ("log.retention.hours=-1", None),
        ("log.retention.hours=2 log.retention.minutes=-1", None),
    ] {
        assert_eq!(check_cluster_config(&config(cluster)), Ok(vec![]));
        assert_eq!(resolve(cluster, "", 1).retention_age, ms.map(Duration::from_millis));
    }
    assert_eq!(resolve("log.roll.hours=1", "", 1).segment_age, Duration::from_secs(3600));
}

#[test]
fn an_unreadable_stored_value_counts_as_unset() {
    assert_eq!(resolve("message.max.bytes=5", "max.message.bytes=1MiB", 1).max_message_bytes, 5);
}

#[test]
fn cluster_settings() {
    let resolved = |size, pairs| {
        let settings = ClusterSettings::resolve(&ClusterSpec {
            broker_count: size,
            config: config(pairs),
            ..ClusterSpec::default()
        });
        (
            settings.auto_create_topics,
            settings.default_partitions,
            settings.default_replication_factor,
        )
    };
    assert_eq!(
        [0, 1, 2, 3, 9].map(|size| resolved(size, "")),
        [1, 1, 2, 3, 3].map(|factor| (true, 1, factor))
    );
    let pairs = "auto.create.topics.enable=FALSE num.partitions=6 default.replication.factor=4";
    assert_eq!(resolved(5, pairs), (false, 6, 4));
}

#[test]
fn a_description_names_each_source_and_is_itself_a_valid_config() {
    let described = describe_topic(&config("log.retention.hours=1"), &config("segment.ms=+5"), 3);
    let find = |name| {
        described.iter().find(|entry| entry.name == name).map(|entry| (&*entry.value, entry.source))
    };
    assert_eq!(find("segment.ms"), Some(("5", ConfigSource::Topic)));
    assert_eq!(find("retention.ms"), Some(("3600000", ConfigSource::Cluster)));
    assert_eq!(find("min.insync.replicas"), Some(("2", ConfigSource::Default)));
    assert_eq!(find("num.partitions"), None);
    assert!(described.is_sorted_by(|a, b| a.name < b.name));

    // Tools copy a topic by creating another one with the described config.
    let copy = described.iter().map(|entry| (entry.name.to_owned(), entry.value.clone())).collect();
    check_topic_config(&copy).unwrap();
}

#[test]
fn a_rejection_says_what_would_be_valid() {
    let topic = [
        (
            "retension.ms=1",
            r#"unknown setting "retension.ms"; the nearest valid key is "retention.ms""#,
        ),
        ("RETENTION_BYTES=1", r#"the nearest valid key is "retention.bytes""#),
        ("log.retention.hours=1", r#"for one topic it is called "retention.ms""#),
        ("num.partitions=1", "only for the whole cluster"),
        (
            "retention.ms=7d",
            r#""retention.ms" cannot be "7d": it must be a whole number from -1 up"#,
        ),
        ("retention.ms=-2", "from -1 up"),
        ("retention.ms=", "from -1 up"),
        ("segment.bytes=2147483648", "from 1048576 to 2147483647"),
        ("min.insync.replicas=0", "from 1 to"),
        ("min.cleanable.dirty.ratio=NaN", "from 0 to 1"),
        ("preallocate=yes", "true or false"),
        ("message.timestamp.type=createtime", "one of CreateTime, LogAppendTime"),
        ("cleanup.policy=shred", "any of delete, compact"),
        ("min.compaction.lag.ms=2 max.compaction.lag.ms=1", "at most max.compaction.lag.ms, 1"),
        ("unclean.leader.election.enable=True", "not supported yet"),
        ("flush.messages=2", "not supported yet: it can only be 1 or"),
    ];
    let cluster = [
        ("retention.ms=1", r#"for the whole cluster it is called "log.retention.ms""#),
        ("log.retention.hour=1", r#"the nearest valid key is "log.retention.hours""#),
        ("log.roll.hours=0", "from 1 to"),
        ("replica.selector.class=Mine", "RackAwareReplicaSelector or empty"),
        ("ssl.client.auth=required", "not supported yet"),
        ("transaction.two.phase.commit.enable=true", "not supported yet"),
    ];
    let rejections = topic
        .map(|(pair, expected)| (check_topic_config(&config(pair)), expected))
        .into_iter()
        .chain(cluster.map(|(pair, expected)| (check_cluster_config(&config(pair)), expected)));
    for (outcome, expected) in rejections {
        let message = outcome.expect_err(expected).to_string();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn a_rejection_is_one_short_line_whatever_the_input() {
    for (key, value) in [("a\nb", "1"), ("segment.ms", "1\n2"), (&"é".repeat(9000), "")] {
        let config = Config::from([(key.to_owned(), value.to_owned())]);
        let message = check_topic_config(&config).unwrap_err().to_string();
        assert!(!message.contains('\n') && message.len() < 200, "{message}");
    }
}

#[test]
fn settings_without_effect_produce_a_warning() {
    let pairs = "num.io.threads=8 num.partitions=2 transaction.state.log.min.isr=2";
    let warnings = check_cluster_config(&config(pairs)).unwrap();
    assert_eq!(warnings.len(), 2);
    assert!(warnings[0].starts_with(r#""num.io.threads" has no effect: "#), "{warnings:?}");
    let pairs = "cleanup.policy=delete index.interval.bytes=1 preallocate=true";
    assert_eq!(check_topic_config(&config(pairs)).unwrap().len(), 2);
}

#[test]
fn topic_names() {
    for name in ["a", "...", "Orders_v2.eu-1", &"x".repeat(249)] {
        assert_eq!(check_topic_name(name), Ok(()));
    }
    assert_eq!(check_topic_name(""), Err(TopicNameError::Empty));
    assert_eq!(check_topic_name("."), Err(TopicNameError::Dots));
    assert_eq!(check_topic_name(".."), Err(TopicNameError::Dots));
    assert_eq!(check_topic_name(&"x".repeat(250)), Err(TopicNameError::TooLong(250)));
    for (name, character) in [("a/b", '/'), ("a b", ' '), ("é", 'é'), ("a\0", '\0')] {
        let error = TopicNameError::Character { name: name.to_owned(), character };
        assert_eq!(check_topic_name(name), Err(error));
    }
}

#[test]
fn the_most_specific_throttle_wins_and_applies_to_the_listed_replicas() {
    use millrace_ids::{BrokerId, PartitionId, TopicId};
    use millrace_metadata::settings::{ThrottleDirection, is_throttled, throttle_bytes_per_second};
    use millrace_metadata::{Balancing, Change, ClusterState, Partition, Topic};

    let mut state = ClusterState::default();
    let broker = BrokerId(1);
    let sending =
        |rate| Config::from([("leader.replication.throttled.rate".into(), String::from(rate))]);
    let balancing = Balancing { is_off: false, throttle_bytes_per_second: 4.try_into().ok() };
    for (change, expected) in [
        (Change::ConfigureBroker(Some(BrokerId(2)), sending("9")), [100 << 20; 2]),
        (
            Change::SetSpec(ClusterSpec {
                balancing,
                config: sending("3"),
                ..ClusterSpec::default()
            }),
            [3, 4],
        ),
        (Change::ConfigureBroker(None, sending("2")), [2, 4]),
        (Change::ConfigureBroker(Some(broker), sending("1")), [1, 4]),
    ] {
        state.apply_to_draft(&change).unwrap();
        let rates = [ThrottleDirection::Sending, ThrottleDirection::Receiving]
            .map(|direction| throttle_bytes_per_second(&state, broker, direction).get());
        assert_eq!(rates, expected);
    }

    let leaders = "leader.replication.throttled.replicas";
    let followers = "follower.replication.throttled.replicas";
    let partition = Partition { leader: Some(BrokerId(0)), ..Partition::default() };
    let lists = [
        (followers, "0:2, 5:1", true),
        (followers, "5:0,1:5", false),
        (leaders, "5:0", true),
        (leaders, "5:1", false),
        (leaders, "*", true),
    ];
    for (id, (key, list, expected)) in (0..).map(TopicId).zip(lists) {
        let name = id.to_string().into();
        let config = Config::from([(key.into(), list.into())]);
        assert_eq!(check_topic_config(&config), Ok(Vec::new()));
        state
            .apply_to_draft(&Change::CreateTopic(Topic {
                id,
                name,
                config,
                owner: None,
                mirror_origin: None,
                partitions: Vec::new(),
            }))
            .unwrap();
        assert_eq!(
            is_throttled(&state, PartitionId { topic: id, index: 5 }, &partition, broker),
            expected,
            "{key} {list}"
        );
    }
    for list in ["5", "a:1", "*,0:1", "-1:0"] {
        assert!(
            check_topic_config(&Config::from([(leaders.into(), list.into())])).is_err(),
            "{list}"
        );
    }
}
