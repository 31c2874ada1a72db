use std::sync::Arc;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::world::*;

fn show(world: &mut World, id: i32, copy: Option<&Arc<ClusterState>>) {
    world.active.handle_broker_info(sighting(id, copy));
    world.settle();
}

#[test]
fn the_volumes_alone_bring_a_cluster_back_with_the_newest_copy() {
    let mut lost = World::trio();
    let older = lost.stored.clone();
    lost.kill(&[0]);

    let mut world = World::claim(Arc::default(), 3, vec![sighting(0, Some(&older))]);
    let empty = world.ask(Request::Register(registration(2)));
    assert!(matches!(empty, Err(Rejection::Retriable(_))));
    show(&mut world, 2, None);
    assert!(world.describe().waiting_for.unwrap().contains("needs brokers [1]"));
    assert!(world.published.is_none() && world.stored.id().is_none());

    show(&mut world, 1, Some(&lost.stored));
    world.expect("leader 1, in sync 1 2");
    assert_eq!(world.stored.id(), Some(CLUSTER));
    assert!(world.partition().leader_epoch > lost.partition().leader_epoch);
    assert!(world.stored.last_broker_epoch() > lost.stored.last_broker_epoch());
    assert!(world.stored.position().term > lost.stored.position().term);
    assert!(world.describe().warnings[0].contains("rebuilt"));
}

#[test]
fn a_restored_store_changes_nothing_once_a_newer_copy_shows() {
    let mut lost = World::trio();
    let backup = lost.stored.clone();
    lost.kill(&[0]);
    lost.create(topic(2, "later")).unwrap();

    let mut world = World::claim(backup.clone(), 3, Vec::new());
    world.published = None;
    let registration = lost.successor(1);
    assert!(matches!(world.ask(Request::Register(registration)), Err(Rejection::Retriable(_))));
    let writes = world.writes;
    world.kill(&[1]);
    assert!(matches!(world.ask(creation(topic(3, "u"))), Err(Rejection::Retriable(_))));
    assert_eq!(world.writes, writes);

    show(&mut world, 0, Some(&backup));
    (1..3).for_each(|id| show(&mut world, id, Some(&lost.stored)));
    assert!(world.stored.topic_by_name("later").is_some());
    assert!(world.published.is_some());
}

#[test]
fn copies_that_diverged_lose_no_topic_and_trust_no_leader() {
    let mut one = World::trio();
    let mut other = World::claim(one.stored.clone(), 3, Vec::new());
    one.create(topic(2, "one")).unwrap();
    other.create(topic(3, "other")).unwrap();
    other.kill(&[0]);

    let copies = [&one.stored, &other.stored, &other.stored];
    let seen = (0..).zip(copies).map(|(id, copy)| sighting(id, Some(copy))).collect();
    let mut world = World::claim(Arc::default(), 3, seen);
    assert_eq!(world.stored.topics().count(), 3);
    world.expect("last known 0 1 2");
    let history = world.published.clone().unwrap();
    assert_eq!(history.catch_up(Some(one.stored.position())), CatchUp::Snapshot);

    world.judge(&[0], BrokerHealth::Alive);
    let (longer, later) = (log(&[(0, 100)]), log(&[(0, 10), (1, 11)]));
    world.logs = [(0, longer.clone()), (1, longer), (2, later)].into();
    world.wait(60_000);
    world.expect("last known 0 1 2");
    world.kill(&[2]);
    world.logs.insert(2, log(&[]));
    world.restart_empty(2).unwrap();
    world.wait(2000);
    world.expect("leader 0, in sync 0");
    // Broker 1's log looks the same, and another leader of the same epoch may have written it.
    let assigned =
        |state: &ClusterState| state.topic(TopicId(1)).unwrap().partitions[0].replicas.clone();
    let (before, after) = (assigned(&one.stored), assigned(&world.stored));
    assert_eq!([0, 1, 2].map(|nth| before[nth] == after[nth]), [true, false, false]);
}

#[test]
fn a_stray_volume_of_a_smaller_cluster_is_not_adopted() {
    let stray = World::founded(1).stored;
    let mut world = World::claim(Arc::default(), 3, vec![sighting(0, Some(&stray))]);
    assert!(world.describe().waiting_for.unwrap().contains("has heard 1 of 3"));
}

#[test]
fn volumes_of_two_clusters_wait_for_the_owner() {
    let ours = World::trio().stored;
    let found = vec![Change::Bootstrap { id: ClusterId(8), format: FormatLevel::NEWEST }];
    let delta = Delta::new(MetadataPosition::default(), Term(1), Incarnation(9), found);
    let theirs = Arc::new(ClusterState::default().apply(&delta).unwrap());
    let seen = (0..).zip([&ours, &ours, &theirs]).map(|(id, copy)| sighting(id, Some(copy)));
    let mut world = World::claim(Arc::default(), 3, seen.collect());
    world.wait(60_000);
    assert!(world.describe().waiting_for.unwrap().contains("several clusters"));
    assert_eq!(world.stored.id(), None);
}
