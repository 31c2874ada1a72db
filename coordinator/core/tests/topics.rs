//! The placement and ownership of topics.

use std::collections::BTreeSet;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::harness::*;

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
    let mut cluster = TestCluster::bootstrapped(6);
    let racks = (0..6).map(|id| (BrokerId(id), format!("zone-{}", id / 2))).collect();
    cluster.declare(|spec| spec.racks = racks).unwrap();
    cluster.create(sized(24, 3)).unwrap();
    let placed = cluster.replicas();
    for brokers in &placed {
        assert_eq!(BTreeSet::from_iter(brokers.iter().map(|id| id / 2)).len(), 3, "{brokers:?}");
    }
    for id in 0..6 {
        let second_replicas =
            placed.iter().filter(|replicas| replicas[0] == id).map(|replicas| replicas[1]);
        assert_eq!(second_replicas.clone().count(), 4, "led by {id}");
        assert_eq!(
            BTreeSet::from_iter(second_replicas).len(),
            4,
            "its death loads no single broker"
        );
        let replica_count = placed.iter().flatten().filter(|&&broker| broker == id).count();
        assert!((11..=13).contains(&replica_count), "{id} holds {replica_count}");
    }
}

#[test]
fn small_topics_do_not_pile_up_on_one_broker() {
    let mut cluster = TestCluster::bootstrapped(3);
    for id in 1..=3 {
        cluster.create(topic(id, &format!("t{id}"))).unwrap();
    }
    let leaders = cluster.stored.topics().map(|topic| topic.partitions[0].leader);
    assert_eq!(BTreeSet::from_iter(leaders).len(), 3);
}

#[test]
fn an_internal_topic_has_the_configured_partitions_whatever_the_request_says() {
    let mut cluster = TestCluster::bootstrapped(3);
    for (id, name) in [(1, "__consumer_offsets"), (2, "__transaction_state")] {
        let created = cluster.create(NewTopic { partitions: Some(1), ..topic(id, name) }).unwrap();
        assert_eq!(created.partitions, INTERNAL_PARTITIONS as usize);
    }
}

#[test]
fn a_topic_created_while_a_broker_is_down_keeps_its_factor() {
    let mut cluster = TestCluster::bootstrapped(3);
    cluster.kill(&[0]);
    cluster.create(topic(1, "t")).unwrap();
    assert_eq!(cluster.replicas(), [[1, 2, 0]]);
    cluster.expect("leader 1, ISR 1 2");
}

#[test]
fn a_rejected_declaration_changes_nothing() {
    let mut cluster = TestCluster::bootstrapped(3);
    let mine = owner("mine", "1");
    cluster.admin_request(Request::ApplyTopic(sized(4, 3), mine.clone())).unwrap();
    let before = cluster.stored.clone();
    let config = [("retension.ms".to_owned(), "1".to_owned())].into();
    for (declared, owner, reason) in [
        (sized(3, 3), &mine, Reason::InvalidPartitions),
        (sized(5, 4), &mine, Reason::InvalidReplicationFactor),
        (NewTopic { config, ..sized(5, 3) }, &mine, Reason::InvalidConfig),
        (NewTopic { name: "u".into(), ..sized(1, 4) }, &mine, Reason::InvalidReplicationFactor),
        (topic(2, "__consumer_offsets"), &mine, Reason::InvalidName),
        (sized(5, 3), &owner("rival", "2"), Reason::Owned),
    ] {
        let rejection =
            cluster.admin_request(Request::ApplyTopic(declared, owner.clone())).unwrap_err();
        assert_eq!(rejection.reason, reason);
    }
    cluster.admin_request(Request::ApplyTopic(sized(4, 3), mine)).unwrap();
    assert_eq!(cluster.stored, before);
}

#[test]
fn only_its_current_owner_deletes_a_topic() {
    let mut cluster = TestCluster::three_replicas();
    let release = |uid, delete| Request::ReleaseTopic { id: TOPIC, owner: owner("t", uid), delete };
    cluster.admin_request(release("1", true)).unwrap();
    for uid in ["1", "2"] {
        let adopted = cluster.admin_request(Request::ApplyTopic(topic(9, "t"), owner("t", uid)));
        assert_eq!(adopted.unwrap().id, Some(TOPIC));
    }
    for request in [release("1", true), Request::DeleteTopics(vec![TOPIC])] {
        assert_eq!(cluster.admin_request(request).unwrap_err().reason, Reason::Owned);
    }
    assert!(!cluster.stored.is_topic_deleted(TOPIC));
    cluster.admin_request(release("2", true)).unwrap();
    assert!(cluster.stored.is_topic_deleted(TOPIC));
}

#[test]
fn clients_change_only_what_the_resource_does_not_declare() {
    let mut cluster = TestCluster::three_replicas();
    let declare = |cluster: &mut TestCluster, partitions, config: &[(&str, &str)]| {
        let config = config.iter().map(|&(key, value)| (key.into(), value.into())).collect();
        let declared = NewTopic { partitions, config, ..topic(9, "t") };
        cluster.admin_request(Request::ApplyTopic(declared, owner("t", "1"))).unwrap();
    };
    let alter = |cluster: &mut TestCluster, change| {
        let alterations = vec![TopicAlteration { topic: TOPIC, change }];
        let result =
            cluster.admin_request(Request::AlterTopics { alterations, validate_only: false });
        result.map(drop).map_err(|rejection| rejection.reason)
    };
    let set = |key: &str, replace| TopicChange::Configure {
        edits: vec![(key.into(), ConfigEdit::Set("7".into()))],
        replace,
    };
    let grow = |partitions| TopicChange::AddPartitions { partitions, assignments: None };
    let keys = |cluster: &TestCluster| {
        Vec::from_iter(cluster.stored.topic(TOPIC).unwrap().config.keys().cloned())
    };

    alter(&mut cluster, set("retention.bytes", false)).unwrap();
    declare(&mut cluster, None, &[("retention.ms", "1")]);
    assert_eq!(alter(&mut cluster, set("retention.ms", false)), Err(Reason::Owned));
    assert_eq!(alter(&mut cluster, set("segment.ms", true)), Err(Reason::Owned));
    alter(&mut cluster, set("segment.ms", false)).unwrap();
    alter(&mut cluster, grow(2)).unwrap();
    assert_eq!(keys(&cluster), ["retention.bytes", "retention.ms", "segment.ms"]);

    declare(&mut cluster, Some(2), &[]);
    assert_eq!(keys(&cluster), ["retention.bytes", "segment.ms"]);
    assert_eq!(alter(&mut cluster, grow(3)), Err(Reason::Owned));
}

#[test]
fn the_preferred_replica_is_elected_on_request_only_from_the_isr() {
    let mut cluster = TestCluster::three_replicas();
    let elect = |cluster: &mut TestCluster| {
        cluster
            .admin_request(Request::ElectPreferred(vec![PARTITION]))
            .map_err(|rejection| rejection.reason)
            .err()
    };
    assert_eq!(elect(&mut cluster), Some(Reason::ElectionNotNeeded));
    cluster.restart_unclean(0);
    assert_eq!(elect(&mut cluster), Some(Reason::PreferredUnavailable));
    cluster.alter_isr(&[0, 1, 2]);
    assert_eq!(elect(&mut cluster), None);
    cluster.expect("leader 0, ISR 0 1 2");
}
