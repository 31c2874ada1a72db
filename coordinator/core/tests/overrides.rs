//! The waits that only an administrator override can end.

use std::sync::Arc;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::harness::*;

impl TestCluster {
    /// Each broker's first volume has the broker's number.
    fn declare_lost(&mut self, volumes: &[u128]) -> Result<Response, Rejection> {
        let lost_volumes = volumes.iter().copied().map(VolumeId).collect();
        self.request(Request::Recover(AdminOverride { lost_volumes, ..AdminOverride::default() }))
    }

    fn accept(&mut self, accepted_losses: Vec<DataLoss>) {
        self.request(Request::Recover(AdminOverride {
            accepted_losses,
            ..AdminOverride::default()
        }))
        .unwrap();
        self.wait(2000);
    }

    /// Checks that the partition stays offline, accepts the awaited loss, and returns its message.
    fn accept_awaited_losses(&mut self) -> String {
        self.wait(200_000);
        assert_eq!(self.partition().leader, None);
        let requested = self.describe().awaited_losses;
        self.accept(requested);
        let mut warnings = self.describe().warnings.into_iter();
        let report =
            warnings.find(|warning| warning.contains("lost data")).expect("no loss was reported");
        report.split_once("accepted: ").unwrap().1.to_owned()
    }

    fn awaited_volumes(&mut self) -> Vec<u128> {
        self.describe().awaited_volumes.iter().map(|(_, volume)| volume.0).collect()
    }

    fn loss(&self) -> DataLoss {
        let leader_epoch = self.partition().leader_epoch;
        DataLoss { topic: "t".into(), topic_id: Some(TOPIC), partition: 0, leader_epoch }
    }
}

/// Broker 2 fell behind at offset 4, and the others died with 10 committed.
fn only_a_lagging_replica_is_left() -> TestCluster {
    let mut cluster = TestCluster::three_replicas();
    cluster.alter_isr(&[0, 1]);
    cluster.commit(10);
    cluster.report_health(&[0, 1], BrokerHealth::Gone);
    cluster.logs.insert(2, log(&[(0, 4)]));
    cluster
}

fn recovering(stored: Arc<ClusterState>, images: &[(i32, &Arc<ClusterState>)]) -> TestCluster {
    TestCluster::claim(
        stored,
        3,
        images.iter().map(|&(id, image)| broker_info(id, Some(image))).collect(),
    )
}

#[track_caller]
fn assert_rejected(response: Result<Response, Rejection>, cause: &str) {
    assert!(
        matches!(&response, Err(Rejection::Permanent(message)) if message.contains(cause)),
        "{response:?}"
    );
}

#[test]
fn a_lost_volume_ends_the_wait_for_it_unless_the_best_log_is_short() {
    for end in [10, 7] {
        let mut cluster = TestCluster::three_replicas();
        cluster.commit(10);
        cluster.report_health(&[0, 1, 2], BrokerHealth::Gone);
        cluster.logs = [(0, log(&[(0, 6)])), (1, log(&[(0, end)]))].into();
        (0..2).for_each(|id| cluster.restart_unclean(id));
        cluster.wait(200_000);
        cluster.expect("ELR 2, last known ELR 0 1");
        assert_eq!(
            (cluster.awaited_volumes(), cluster.describe().awaited_losses),
            (vec![2], vec![])
        );

        cluster.declare_lost(&[2]).unwrap();
        if end == 10 {
            cluster.expect("leader 1, ISR 1, last known ELR 0");
        } else {
            assert!(cluster.accept_awaited_losses().contains("committed offsets 7 to 9 are lost"));
            cluster.expect("leader 1, ISR 1");
        }
    }
}

#[test]
fn losing_every_candidate_elects_nobody_until_the_loss_is_accepted() {
    let mut cluster = only_a_lagging_replica_is_left();
    assert_eq!(cluster.awaited_volumes(), [0, 1]);
    cluster.declare_lost(&[0, 1]).unwrap();
    assert_eq!(
        cluster.accept_awaited_losses(),
        "broker 2 leads from offset 4; committed offsets 4 to 9 are lost, and any after them"
    );
    cluster.expect("leader 2, ISR 2");
    assert_eq!(cluster.partition().known_high_watermark, Offset(4));
}

#[test]
fn a_replica_that_was_passed_over_leaves_the_elr() {
    let mut cluster = only_a_lagging_replica_is_left();
    cluster.accept(vec![cluster.loss()]);
    cluster.restart_clean(0);
    cluster.wait(60_000);
    cluster.expect("leader 2, ISR 2");
}

#[test]
fn a_loss_is_accepted_for_one_leader_epoch_of_one_partition() {
    let mut cluster = only_a_lagging_replica_is_left();
    let loss = cluster.loss();
    cluster.accept(vec![
        DataLoss { leader_epoch: LeaderEpoch(0), ..loss.clone() },
        DataLoss { leader_epoch: loss.leader_epoch.next(), ..loss.clone() },
        DataLoss { partition: -1, ..loss.clone() },
        DataLoss { topic: "u".into(), ..loss.clone() },
        DataLoss { topic_id: Some(TopicId(2)), ..loss.clone() },
    ]);
    cluster.expect("ELR 0 1");

    cluster.accept(vec![loss.clone()]);
    cluster.expect("leader 2, ISR 2");
    cluster.kill(&[2]);
    cluster.restart_empty(2).unwrap();
    cluster.accept(vec![loss]);
    cluster.expect("");
}

#[test]
fn a_loss_that_has_not_happened_can_be_withdrawn() {
    let mut cluster = only_a_lagging_replica_is_left();
    cluster.kill(&[2]);
    cluster.accept(vec![cluster.loss()]);
    assert_eq!(cluster.describe().pending_losses, 1);
    cluster.accept(Vec::new());
    cluster.restart_clean(2);
    cluster.wait(200_000);
    cluster.expect("ELR 0 1");
}

#[test]
fn an_accepted_loss_waits_for_a_live_replica_that_is_slow_to_respond() {
    let mut cluster = only_a_lagging_replica_is_left();
    cluster.logs.insert(0, log(&[]));
    let lagging = cluster.logs.remove(&2).unwrap();
    cluster.restart_empty(0).unwrap();
    cluster.accept(vec![cluster.loss()]);
    cluster.expect("ELR 1");
    cluster.logs.insert(2, lagging);
    cluster.wait(2000);
    cluster.expect("leader 2, ISR 2");
}

#[test]
fn a_failed_log_gives_way_to_an_empty_one() {
    let failed = LogEnd { failed: true, ..log(&[]) };
    for (second, leader, is_assigned_anew) in [(log(&[]), 1, false), (failed.clone(), 0, true)] {
        let mut cluster = TestCluster::three_replicas();
        let replicas = cluster.partition().replicas.clone();
        cluster.commit(10);
        cluster.report_health(&[0, 1, 2], BrokerHealth::Gone);
        cluster.logs = [(0, failed.clone()), (1, second), (2, failed.clone())].into();
        (0..3).for_each(|id| cluster.restart_unclean(id));
        let report = cluster.accept_awaited_losses();
        assert!(report.contains("offsets 0 to 9") && report.contains("2 discards its failed log"));
        cluster.expect(&format!("leader {leader}, ISR {leader}"));
        assert_eq!(
            cluster.partition().replicas[0].assigned_at > replicas[0].assigned_at,
            is_assigned_anew
        );
        assert_eq!(cluster.partition().replicas[1..], replicas[1..]);
    }
}

#[test]
fn of_a_fork_the_history_that_is_dropped_is_reported() {
    let mut one = TestCluster::three_replicas();
    let mut other = TestCluster::claim(one.stored.clone(), 3, Vec::new());
    one.create(topic(2, "one")).unwrap();
    other.kill(&[0]);
    let other = other.stored;
    let mut cluster = recovering(Arc::default(), &[(0, &one.stored), (1, &other), (2, &other)]);
    cluster.report_health(&[0], BrokerHealth::Alive);
    let later = log(&[(0, 10), (1, 11)]);
    cluster.logs = [(0, log(&[(0, 100)])), (1, later.clone()), (2, later)].into();
    assert!(cluster.accept_awaited_losses().ends_with("broker 0 discards its offsets 10 to 99"));
    cluster.expect("leader 1, ISR 1");
    assert!(!cluster.partition().has_forked_history);
}

#[test]
fn a_volume_in_use_cannot_be_declared_lost() {
    let mut cluster = only_a_lagging_replica_is_left();
    assert_rejected(cluster.declare_lost(&[0, 2]), "broker 2 is running on it");
    cluster.expect("ELR 0 1");

    let mut cluster = recovering(Arc::default(), &[(0, &cluster.stored)]);
    assert_rejected(cluster.declare_lost(&[0, 1]), "broker 0 is running on it");
    assert_eq!(cluster.awaited_volumes(), [1, 2]);
}

#[test]
fn a_lost_volume_is_never_trusted_again() {
    let mut cluster = only_a_lagging_replica_is_left();
    cluster.declare_lost(&[0]).unwrap();
    let writes = cluster.writes;
    cluster.declare_lost(&[0]).unwrap();
    assert_eq!(cluster.writes, writes, "repeating an override writes nothing");

    cluster.declare_lost(&[]).unwrap();
    cluster
        .declare(|spec| *spec = ClusterSpec { broker_count: 4, ..ClusterSpec::default() })
        .unwrap();
    let stored = ClusterState::decode(&cluster.stored.encode()).unwrap();
    let mut cluster = TestCluster::claim(Arc::new(stored), 3, Vec::new());
    cluster.report_health(&[0], BrokerHealth::Alive);
    assert_eq!(cluster.broker(0).status, BrokerStatus::Dead);
    assert_rejected(cluster.request(Request::BeginShutdown(cluster.identity(0))), "declared lost");
    let returning = cluster.new_process(0);
    assert_rejected(cluster.request(Request::Register(returning.clone())), "declared lost");

    cluster.restart_empty(0).unwrap();
    cluster.kill(&[0]);
    assert_rejected(cluster.request(Request::Register(returning)), "declared lost");
    cluster.expect("ELR 1");
}

#[test]
fn recovery_goes_on_without_a_lost_volume_whether_the_store_is_empty_or_old() {
    let mut before = TestCluster::three_replicas();
    let backup = before.stored.clone();
    before.create(topic(2, "later")).unwrap();
    let image = before.stored.clone();
    before.create(topic(3, "known-to-the-lost-volume-alone")).unwrap();

    for stored in [Arc::default(), backup] {
        let mut cluster = recovering(stored, &[(0, &image), (1, &image)]);
        cluster.wait(200_000);
        assert_eq!((cluster.awaited_volumes(), cluster.published.is_some()), (vec![2], false));
        cluster.declare_lost(&[2]).unwrap();
        cluster.expect("leader 0, ISR 0 1");
        assert!(
            cluster.stored.topic_by_name("later").is_some()
                && cluster.stored.is_volume_lost(VolumeId(2))
        );

        cluster.active.handle_broker_info(broker_info(2, Some(&before.stored)));
        assert_rejected(cluster.request(Request::Register(before.new_process(2))), "declared lost");
        assert_eq!(cluster.describe().waiting_for, None);
    }
}

#[test]
fn a_later_recovery_learns_from_the_images_what_is_lost() {
    let mut before = TestCluster::three_replicas();
    let mut diverged = TestCluster::claim(before.stored.clone(), 3, Vec::new());
    (2..9).for_each(|id| drop(diverged.create(topic(id, &format!("diverged-{id}")))));
    before.kill(&[2]);
    before.declare_lost(&[2]).unwrap();
    let images = [(2, &diverged.stored), (0, &before.stored), (1, &before.stored)];
    let cluster = recovering(Arc::default(), &images);
    cluster.expect("leader 0, ISR 0 1");
    assert_eq!(cluster.stored.topics().count(), 1);
}

/// Only the leader heard that broker 1 had left the ISR, and it went on committing with broker 2.
#[test]
fn the_followers_of_a_leader_that_lost_its_image_compare_logs() {
    let mut before = TestCluster::three_replicas();
    let image = before.stored.clone();
    before.alter_isr(&[0, 2]);
    for (stored, is_emptied) in
        [(Arc::default(), false), (Arc::default(), true), (image.clone(), false)]
    {
        let without_snapshot =
            BrokerInfo { snapshot: None, ..broker_info(0, Some(&before.stored)) };
        let infos =
            vec![without_snapshot, broker_info(1, Some(&image)), broker_info(2, Some(&image))];
        let mut cluster = TestCluster::claim(stored, 3, infos);
        cluster.logs = [(0, log(&[])), (1, log(&[(0, 5)])), (2, log(&[(0, 9)]))].into();
        if is_emptied {
            cluster.active.handle_broker_info(BrokerInfo {
                volume: Some(VolumeId(9)),
                ..broker_info(0, None)
            });
        } else {
            cluster.declare_lost(&[0]).unwrap();
        }
        cluster.wait(2000);
        cluster.expect("leader 2, ISR 2, last known ELR 1");
    }
}

#[test]
fn volumes_that_could_have_committed_among_themselves_are_a_loss_to_accept() {
    let mut cluster = recovering(Arc::default(), &[(0, &TestCluster::three_replicas().stored)]);
    cluster.logs.insert(0, log(&[(0, 5)]));
    cluster.declare_lost(&[1, 2]).unwrap();
    assert_eq!(
        cluster.accept_awaited_losses(),
        "broker 0 leads from offset 5; any records committed from there on are lost"
    );
}
