//! Rebuilding the store from the brokers' metadata images.

use std::sync::Arc;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::harness::*;

fn report_image(cluster: &mut TestCluster, id: i32, image: Option<&Arc<ClusterState>>) {
    cluster.active.handle_broker_info(broker_info(id, image));
    cluster.run_effects();
}

#[test]
fn the_volumes_alone_bring_a_cluster_back_with_the_newest_image() {
    let mut lost = TestCluster::three_replicas();
    let older = lost.stored.clone();
    lost.kill(&[0]);

    let mut cluster = TestCluster::claim(Arc::default(), 3, vec![broker_info(0, Some(&older))]);
    let empty = cluster.request(Request::Register(registration(2)));
    assert!(matches!(empty, Err(Rejection::Retriable(_))));
    report_image(&mut cluster, 2, None);
    assert!(cluster.describe().waiting_for.unwrap().contains("needs brokers [1]"));
    assert!(cluster.published.is_none() && cluster.stored.id().is_none());

    report_image(&mut cluster, 1, Some(&lost.stored));
    cluster.expect("leader 1, ISR 1 2");
    assert_eq!(cluster.stored.id(), Some(CLUSTER));
    assert!(cluster.partition().leader_epoch > lost.partition().leader_epoch);
    assert!(cluster.stored.last_broker_epoch() > lost.stored.last_broker_epoch());
    assert!(cluster.stored.position().term > lost.stored.position().term);
    assert!(cluster.describe().warnings[0].contains("rebuilt"));
}

#[test]
fn a_restored_store_changes_nothing_once_a_newer_image_is_reported() {
    let mut lost = TestCluster::three_replicas();
    let backup = lost.stored.clone();
    lost.kill(&[0]);
    lost.create(topic(2, "later")).unwrap();

    let mut cluster = TestCluster::claim(backup.clone(), 3, Vec::new());
    cluster.published = None;
    let registration = lost.new_process(1);
    assert!(matches!(
        cluster.request(Request::Register(registration)),
        Err(Rejection::Retriable(_))
    ));
    let writes = cluster.writes;
    cluster.kill(&[1]);
    assert!(matches!(cluster.request(create_request(topic(3, "u"))), Err(Rejection::Retriable(_))));
    assert_eq!(cluster.writes, writes);

    report_image(&mut cluster, 0, Some(&backup));
    (1..3).for_each(|id| report_image(&mut cluster, id, Some(&lost.stored)));
    assert!(cluster.stored.topic_by_name("later").is_some());
    assert!(cluster.published.is_some());
}

#[test]
fn images_that_diverged_lose_no_topic_and_trust_no_leader() {
    let mut one = TestCluster::three_replicas();
    let mut other = TestCluster::claim(one.stored.clone(), 3, Vec::new());
    one.create(topic(2, "one")).unwrap();
    other.create(topic(3, "other")).unwrap();
    other.kill(&[0]);

    let images = [&one.stored, &other.stored, &other.stored];
    let infos = (0..).zip(images).map(|(id, image)| broker_info(id, Some(image))).collect();
    let mut cluster = TestCluster::claim(Arc::default(), 3, infos);
    assert_eq!(cluster.stored.topics().count(), 3);
    cluster.expect("last known ELR 0 1 2");
    let history = cluster.published.clone().unwrap();
    assert_eq!(history.catch_up(Some(one.stored.position())), CatchUp::Snapshot);

    cluster.report_health(&[0], BrokerHealth::Alive);
    let (longer, later) = (log(&[(0, 100)]), log(&[(0, 10), (1, 11)]));
    cluster.logs = [(0, longer.clone()), (1, longer), (2, later)].into();
    cluster.wait(60_000);
    cluster.expect("last known ELR 0 1 2");
    cluster.kill(&[2]);
    cluster.logs.insert(2, log(&[]));
    cluster.restart_empty(2).unwrap();
    cluster.wait(2000);
    cluster.expect("leader 0, ISR 0");
    // Broker 1's log looks the same, and another leader of the same epoch may have written it.
    let assigned =
        |state: &ClusterState| state.topic(TopicId(1)).unwrap().partitions[0].replicas.clone();
    let (before, after) = (assigned(&one.stored), assigned(&cluster.stored));
    assert_eq!([0, 1, 2].map(|index| before[index] == after[index]), [true, false, false]);
}

#[test]
fn a_stray_volume_of_a_smaller_cluster_is_not_adopted() {
    let stray = TestCluster::bootstrapped(1).stored;
    let mut cluster = TestCluster::claim(Arc::default(), 3, vec![broker_info(0, Some(&stray))]);
    assert!(cluster.describe().waiting_for.unwrap().contains("has heard from 1 of 3"));
}

#[test]
fn volumes_of_two_clusters_wait_for_an_administrator() {
    let ours = TestCluster::three_replicas().stored;
    let bootstrap = vec![Change::Bootstrap { id: ClusterId(8), format: FormatLevel::NEWEST }];
    let delta = Delta::new(MetadataPosition::default(), Term(1), Incarnation(9), bootstrap);
    let theirs = Arc::new(ClusterState::default().apply(&delta).unwrap());
    let infos = (0..).zip([&ours, &ours, &theirs]).map(|(id, image)| broker_info(id, Some(image)));
    let mut cluster = TestCluster::claim(Arc::default(), 3, infos.collect());
    cluster.wait(60_000);
    assert!(cluster.describe().waiting_for.unwrap().contains("several clusters"));
    assert_eq!(cluster.stored.id(), None);
}
