//! What is no longer declared gives up no records, durability or access control.

use millrace_coordinator_core::*;
use millrace_metadata::*;

use crate::world::*;

fn config(text: &str) -> Config {
    let pairs = text.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(key, value)| (key.to_owned(), value.to_owned())).collect()
}

fn declare_topic(world: &mut World, uid: &str, settings: &str) -> Vec<String> {
    let owner = OwningResource { name: "t".into(), uid: uid.into(), ..OwningResource::default() };
    let declared = NewTopic { config: config(settings), ..topic(9, "t") };
    let outcome = world.ask_topic(Request::ApplyTopic(declared, owner)).unwrap();
    outcome.omitted_settings.into_iter().map(|omission| omission.key).collect()
}

#[test]
fn a_topic_keeps_only_the_settings_whose_omission_is_risky() {
    for (cluster, declared, kept) in [
        ("", "cleanup.policy=compact segment.ms=1", "cleanup.policy=compact"),
        ("", "retention.ms=-1 flush.messages=1", "retention.ms=-1 flush.messages=1"),
        ("", "min.insync.replicas=3", "min.insync.replicas=3"),
        ("", "message.timestamp.type=LogAppendTime", "message.timestamp.type=LogAppendTime"),
        ("", "retention.ms=1 retention.bytes=1 min.insync.replicas=2 cleanup.policy=delete", ""),
        ("log.retention.bytes=5", "retention.bytes=6", "retention.bytes=6"),
        ("log.cleanup.policy=delete,compact", "cleanup.policy=compact,delete", ""),
        ("min.insync.replicas=3", "min.insync.replicas=9", ""),
    ] {
        let mut world = World::trio();
        world.declare(|spec| spec.config = config(cluster)).unwrap();
        declare_topic(&mut world, "1", declared);
        // The second resource of that name stands for one that was deleted and applied again.
        for uid in ["1", "1", "2"] {
            assert_eq!(declare_topic(&mut world, uid, "").len(), config(kept).len(), "{declared}");
            assert_eq!(world.stored.topic(TOPIC).unwrap().config, config(kept));
        }
    }
}

#[test]
fn an_explicit_value_confirms_the_change() {
    let mut world = World::trio();
    declare_topic(&mut world, "1", "cleanup.policy=compact");
    assert_eq!(declare_topic(&mut world, "1", ""), ["cleanup.policy"]);
    for settings in ["cleanup.policy=delete", ""] {
        assert_eq!(declare_topic(&mut world, "1", settings), [""; 0]);
        assert_eq!(world.stored.topic(TOPIC).unwrap().config, config(settings));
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
        let mut world = World::trio();
        world.declare(|spec| spec.config = config(before)).unwrap();
        world.declare(|spec| spec.config = config(after)).unwrap();
        assert_eq!(world.stored.spec().config, config(&format!("{after} {kept}")), "{before}");
        assert_eq!(world.describe().omitted_settings.len(), config(kept).len(), "{before}");
    }
}

#[test]
fn a_default_that_is_weaker_only_for_some_topics_counts_too() {
    let mut world = World::founded(3);
    world.create(sized(1, 2)).unwrap();
    world.declare(|spec| spec.config = config("min.insync.replicas=2")).unwrap();
    world.declare(|spec| spec.config.clear()).unwrap();
    let warnings = world.describe().warnings.join("\n");
    assert!(warnings.contains(r#"by setting min.insync.replicas to "1""#), "{warnings}");
}

fn restart_with(world: &mut World, authenticates: bool) {
    world.kill(&[0]);
    let mut registration = world.successor(0);
    registration.broker.listeners =
        vec![AdvertisedListener { name: "a".into(), address: None, authenticates }];
    world.ask(Request::Register(registration)).unwrap();
    world.wait(100);
}

#[test]
fn a_cluster_stays_secured_until_it_is_declared_open() {
    let mut world = World::trio();
    restart_with(&mut world, true);
    restart_with(&mut world, false);
    world.declare(|spec| spec.is_secured = None).unwrap();
    assert!(world.stored.is_secured());
    assert!(world.describe().warnings.join("\n").contains("--allow-unsecured"));
    world.declare(|spec| spec.is_secured = Some(false)).unwrap();
    world.wait(100);
    assert!(!world.stored.is_secured());
}

#[test]
fn the_exposure_is_kept_when_none_is_declared_and_is_not_stored_for_the_last_release() {
    for (level, stored) in [(FormatLevel::V2, "record"), (FormatLevel::V1, "")] {
        let mut world = World::trio_at(level);
        world.declare(|spec| spec.exposure = "record".into()).unwrap();
        world.declare(|spec| spec.exposure.clear()).unwrap();
        assert_eq!(world.describe().exposure, stored);
    }
}
