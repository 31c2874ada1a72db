//! Omitting a setting from a manifest never gives up records, durability or access control.

use millrace_coordinator_core::*;
use millrace_metadata::*;

use crate::harness::*;

fn config(text: &str) -> Config {
    let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

fn declare_topic(cluster: &mut TestCluster, uid: &str, settings: &str) -> Vec<String> {
    let owner = OwningResource { name: "t".into(), uid: uid.into(), ..OwningResource::default() };
    let declared = NewTopic { config: config(settings), ..topic(9, "t") };
    let outcome = cluster.admin_request(Request::ApplyTopic(declared, owner)).unwrap();
    outcome.omitted_settings.into_iter().map(|omission| omission.key).collect()
}

#[test]
fn a_topic_keeps_only_the_settings_whose_omission_is_risky() {
    for (cluster_settings, declared, kept) in [
        ("", "cleanup.policy=compact segment.ms=1", "cleanup.policy=compact"),
        ("", "retention.ms=-1 flush.messages=1", "retention.ms=-1 flush.messages=1"),
        ("", "min.insync.replicas=3", "min.insync.replicas=3"),
        ("", "message.timestamp.type=LogAppendTime", "message.timestamp.type=LogAppendTime"),
        ("", "retention.ms=1 retention.bytes=1 min.insync.replicas=2 cleanup.policy=delete", ""),
        ("log.retention.bytes=5", "retention.bytes=6", "retention.bytes=6"),
        ("log.cleanup.policy=delete,compact", "cleanup.policy=compact,delete", ""),
        ("min.insync.replicas=3", "min.insync.replicas=9", ""),
    ] {
        let mut cluster = TestCluster::three_replicas();
        cluster.declare(|spec| spec.config = config(cluster_settings)).unwrap();
        declare_topic(&mut cluster, "1", declared);
        // The second resource of that name stands for one that was deleted and applied again.
        for uid in ["1", "1", "2"] {
            assert_eq!(
                declare_topic(&mut cluster, uid, "").len(),
                config(kept).len(),
                "{declared}"
            );
            assert_eq!(cluster.stored.topic(TOPIC).unwrap().config, config(kept));
        }
    }
}

#[test]
fn an_explicit_value_confirms_the_change() {
    let mut cluster = TestCluster::three_replicas();
    declare_topic(&mut cluster, "1", "cleanup.policy=compact");
    assert_eq!(declare_topic(&mut cluster, "1", ""), ["cleanup.policy"]);
    for settings in ["cleanup.policy=delete", ""] {
        assert_eq!(declare_topic(&mut cluster, "1", settings), [""; 0]);
        assert_eq!(cluster.stored.topic(TOPIC).unwrap().config, config(settings));
    }
}

#[test]
fn a_cluster_keeps_them_under_any_of_their_keys() {
    for (before, after, kept) in [
        ("log.retention.hours=999 num.partitions=2", "", "log.retention.hours=999"),
        (
            "log.retention.ms=-1 log.retention.hours=1",
            "log.retention.hours=1",
            "log.retention.ms=-1",
        ),
        ("log.retention.ms=-1", "log.retention.hours=1", ""),
        ("log.retention.hours=1", "", ""),
        ("offsets.retention.minutes=99999", "", "offsets.retention.minutes=99999"),
        ("connections.max.reauth.ms=1000", "", "connections.max.reauth.ms=1000"),
        ("min.insync.replicas=2", "", ""),
    ] {
        let mut cluster = TestCluster::three_replicas();
        cluster.declare(|spec| spec.config = config(before)).unwrap();
        cluster.declare(|spec| spec.config = config(after)).unwrap();
        assert_eq!(cluster.stored.spec().config, config(&format!("{after} {kept}")), "{before}");
        assert_eq!(cluster.describe().omitted_settings.len(), config(kept).len(), "{before}");
    }
}

#[test]
fn a_default_that_is_weaker_only_for_some_topics_counts_too() {
    let mut cluster = TestCluster::bootstrapped(3);
    cluster.create(sized(1, 2)).unwrap();
    cluster.declare(|spec| spec.config = config("min.insync.replicas=2")).unwrap();
    cluster.declare(|spec| spec.config.clear()).unwrap();
    let warnings = cluster.describe().warnings.join("\n");
    assert!(warnings.contains(r#"by setting min.insync.replicas to "1""#), "{warnings}");
}

fn restart_with(cluster: &mut TestCluster, authenticates: bool) {
    cluster.kill(&[0]);
    let mut registration = cluster.new_process(0);
    registration.broker.listeners =
        vec![AdvertisedListener { name: "a".into(), address: None, authenticates }];
    cluster.request(Request::Register(registration)).unwrap();
    cluster.wait(100);
}

#[test]
fn a_cluster_stays_secured_until_it_is_declared_open() {
    let mut cluster = TestCluster::three_replicas();
    restart_with(&mut cluster, true);
    restart_with(&mut cluster, false);
    cluster.declare(|spec| spec.is_secured = None).unwrap();
    assert!(cluster.stored.is_secured());
    assert!(cluster.describe().warnings.join("\n").contains("--allow-unsecured"));
    cluster.declare(|spec| spec.is_secured = Some(false)).unwrap();
    cluster.wait(100);
    assert!(!cluster.stored.is_secured());
}

#[test]
fn the_exposure_is_kept_when_none_is_declared_and_is_not_stored_for_the_last_release() {
    for (level, stored) in [(FormatLevel::V2, "record"), (FormatLevel::V1, "")] {
        let mut cluster = TestCluster::three_replicas_at(level);
        cluster.declare(|spec| spec.exposure = "record".into()).unwrap();
        cluster.declare(|spec| spec.exposure.clear()).unwrap();
        assert_eq!(cluster.describe().exposure, stored);
    }
}
