use std::collections::BTreeSet;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::world::*;

fn owner(name: &str, uid: &str) -> OwningResource {
    OwningResource {
        namespace: "shop".into(),
        name: name.into(),
        uid: uid.into(),
        ..OwningResource::default()
    }
}

#[test]
fn replicas_are_in_different_racks_and_evenly_spread() {
    let mut world = World::founded(6);
    let racks = (0..6).map(|id| (BrokerId(id), format!("zone-{}", id / 2))).collect();
    world.declare(|it| it.racks = racks).unwrap();
    world.create(sized(24, 3)).unwrap();
    let placed = world.replicas();
    for brokers in &placed {
        assert_eq!(BTreeSet::from_iter(brokers.iter().map(|id| id / 2)).len(), 3, "{brokers:?}");
    }
    for id in 0..6 {
        let seconds = placed.iter().filter(|it| it[0] == id).map(|it| it[1]);
        assert_eq!(seconds.clone().count(), 4, "led by {id}");
        assert_eq!(BTreeSet::from_iter(seconds).len(), 4, "its death loads no single broker");
        let held = placed.iter().flatten().filter(|&&it| it == id).count();
        assert!((11..=13).contains(&held), "{id} holds {held}");
    }
}

#[test]
fn small_topics_do_not_pile_up_on_one_broker() {
    let mut world = World::founded(3);
    for id in 1..=3 {
        world.create(topic(id, &format!("t{id}"))).unwrap();
    }
    let leaders = world.stored.topics().map(|topic| topic.partitions[0].leader);
    assert_eq!(BTreeSet::from_iter(leaders).len(), 3);
}

#[test]
fn a_topic_made_while_a_broker_is_down_keeps_its_factor() {
    let mut world = World::founded(3);
    world.kill(&[0]);
    world.create(topic(1, "t")).unwrap();
    assert_eq!(world.replicas(), [[1, 2, 0]]);
    world.expect("leader 1, in sync 1 2");
}

#[test]
fn a_refused_declaration_changes_nothing() {
    let mut world = World::founded(3);
    let mine = owner("mine", "1");
    world.ask_topic(Request::ApplyTopic(sized(4, 3), mine.clone())).unwrap();
    let before = world.stored.clone();
    let config = [("retension.ms".to_owned(), "1".to_owned())].into();
    for (declared, owner, reason) in [
        (sized(3, 3), &mine, Reason::InvalidPartitions),
        (sized(5, 4), &mine, Reason::InvalidReplicationFactor),
        (NewTopic { config, ..sized(5, 3) }, &mine, Reason::InvalidConfig),
        (NewTopic { name: "u".into(), ..sized(1, 4) }, &mine, Reason::InvalidReplicationFactor),
        (topic(2, "__consumer_offsets"), &mine, Reason::InvalidName),
        (sized(5, 3), &owner("rival", "2"), Reason::Owned),
    ] {
        let refusal = world.ask_topic(Request::ApplyTopic(declared, owner.clone())).unwrap_err();
        assert_eq!(refusal.reason, reason);
    }
    world.ask_topic(Request::ApplyTopic(sized(4, 3), mine)).unwrap();
    assert_eq!(world.stored, before);
}

#[test]
fn only_its_present_owner_deletes_a_topic() {
    let mut world = World::trio();
    let release = |uid, delete| Request::ReleaseTopic { id: TOPIC, owner: owner("t", uid), delete };
    world.ask_topic(release("1", true)).unwrap();
    for uid in ["1", "2"] {
        let adopted = world.ask_topic(Request::ApplyTopic(topic(9, "t"), owner("t", uid)));
        assert_eq!(adopted.unwrap().id, Some(TOPIC));
    }
    for request in [release("1", true), Request::DeleteTopics(vec![TOPIC])] {
        assert_eq!(world.ask_topic(request).unwrap_err().reason, Reason::Owned);
    }
    assert!(!world.stored.is_topic_deleted(TOPIC));
    world.ask_topic(release("2", true)).unwrap();
    assert!(world.stored.is_topic_deleted(TOPIC));
}

#[test]
fn clients_change_only_what_the_resource_does_not_declare() {
    let mut world = World::trio();
    let declare = |world: &mut World, partitions, config: &[(&str, &str)]| {
        let config = config.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let declared = NewTopic { partitions, config, ..topic(9, "t") };
        world.ask_topic(Request::ApplyTopic(declared, owner("t", "1"))).unwrap();
    };
    let alter = |world: &mut World, change| {
        let alterations = vec![TopicAlteration { topic: TOPIC, change }];
        let result = world.ask_topic(Request::AlterTopics { alterations, validate_only: false });
        result.map(drop).map_err(|refusal| refusal.reason)
    };
    let set = |key: &str, replace| TopicChange::Configure {
        edits: vec![(key.into(), ConfigEdit::Set("7".into()))],
        replace,
    };
    let grow = |partitions| TopicChange::AddPartitions { partitions, assignments: None };
    let keys =
        |world: &World| Vec::from_iter(world.stored.topic(TOPIC).unwrap().config.keys().cloned());

    alter(&mut world, set("retention.bytes", false)).unwrap();
    declare(&mut world, None, &[("retention.ms", "1")]);
    assert_eq!(alter(&mut world, set("retention.ms", false)), Err(Reason::Owned));
    assert_eq!(alter(&mut world, set("segment.ms", true)), Err(Reason::Owned));
    alter(&mut world, set("segment.ms", false)).unwrap();
    alter(&mut world, grow(2)).unwrap();
    assert_eq!(keys(&world), ["retention.bytes", "retention.ms", "segment.ms"]);

    declare(&mut world, Some(2), &[]);
    assert_eq!(keys(&world), ["retention.bytes", "segment.ms"]);
    assert_eq!(alter(&mut world, grow(3)), Err(Reason::Owned));
}

#[test]
fn the_preferred_replica_is_elected_on_request_only_from_the_in_sync_set() {
    let mut world = World::trio();
    let elect = |world: &mut World| {
        world.ask_topic(Request::ElectPreferred(vec![PARTITION])).map_err(|it| it.reason).err()
    };
    assert_eq!(elect(&mut world), Some(Reason::ElectionNotNeeded));
    world.restart_unclean(0);
    assert_eq!(elect(&mut world), Some(Reason::PreferredUnavailable));
    world.propose(&[0, 1, 2]);
    assert_eq!(elect(&mut world), None);
    world.expect("leader 0, in sync 0 1 2");
}
