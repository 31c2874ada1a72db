//! One partition's move (KIP-455), and changes of the replication factor.

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::harness::*;

/// Five brokers, and [`PARTITION`] on 0, 1 and 2.
fn five_brokers() -> TestCluster {
    let mut cluster = TestCluster::three_replicas();
    cluster.declare(|spec| spec.balancing.is_off = true).unwrap();
    cluster.scale(5);
    cluster
}

/// An empty `target` cancels.
fn reassign(cluster: &mut TestCluster, target: &[i32]) -> Result<(), Reason> {
    let target = Some(Vec::from_iter(target.iter().copied().map(BrokerId)))
        .filter(|brokers| !brokers.is_empty());
    let requested =
        Reassignment { partition: PARTITION, target, allow_replication_factor_change: true };
    cluster
        .admin_request(Request::Reassign(vec![requested]))
        .map(drop)
        .map_err(|rejection| rejection.reason)
}

fn declare_factor(cluster: &mut TestCluster, partitions: i32, factor: i32) -> AdminOutcome {
    cluster
        .admin_request(Request::ApplyTopic(sized(partitions, factor), OwningResource::default()))
        .unwrap()
}

#[test]
fn replicas_are_added_and_in_sync_before_any_is_dropped() {
    let mut cluster = five_brokers();
    reassign(&mut cluster, &[3, 4, 2]).unwrap();
    assert_eq!(cluster.replicas(), [[3, 4, 2, 0, 1]]);
    let described = cluster.describe();
    assert_eq!((described.under_replicated_partitions, described.moves.unwrap().moving), (0, 2));
    cluster.alter_isr(&[0, 1, 2, 3]);
    cluster.wait(5000);
    cluster.expect("leader 0, ISR 3 2 0 1");
    cluster.commit(7);
    cluster.alter_isr(&[0, 1, 2, 3, 4]);
    cluster.expect("leader 3, ISR 3 4 2");
    assert_eq!((cluster.replicas(), cluster.describe().moves), (vec![vec![3, 4, 2]], None));
    assert_eq!(
        (cluster.partition().leader_epoch, cluster.partition().known_high_watermark),
        (LeaderEpoch(1), Offset(7))
    );
}

#[test]
fn a_replica_in_sync_stays_while_one_of_the_target_is_not() {
    let mut cluster = five_brokers();
    cluster.kill(&[1]);
    reassign(&mut cluster, &[0, 1, 3]).unwrap();
    cluster.alter_isr(&[0, 2, 3]);
    assert_eq!(cluster.replicas(), [[0, 1, 3, 2]]);
    let progress = cluster.describe().moves.unwrap().to_string();
    assert!(
        progress.ends_with(r#"partition 0 of "t" waits for broker 1, which is not live"#),
        "{progress}"
    );
    cluster.kill(&[2]);
    assert_eq!(cluster.replicas(), [[0, 1, 3]], "the dead replica is no longer needed");
}

#[test]
fn cancelling_restores_the_replicas_and_adding_one_again_starts_it_empty() {
    let mut cluster = five_brokers();
    let before = cluster.partition().replicas.clone();
    assert_eq!(reassign(&mut cluster, &[]), Err(Reason::NoReassignmentInProgress));
    reassign(&mut cluster, &[3, 1, 2]).unwrap();
    let first = cluster.partition().assignment(BrokerId(3)).unwrap();
    reassign(&mut cluster, &[4, 1, 2]).unwrap();
    assert_eq!(cluster.replicas(), [[4, 1, 2, 0]]);
    reassign(&mut cluster, &[]).unwrap();
    assert_eq!(
        (&cluster.partition().replicas, &cluster.partition().reassignment),
        (&before, &None)
    );
    reassign(&mut cluster, &[3, 1, 2]).unwrap();
    assert!(cluster.partition().assignment(BrokerId(3)).unwrap().assigned_at > first.assigned_at);
}

#[test]
fn cancelling_never_drops_the_only_current_copy() {
    let mut cluster = five_brokers();
    reassign(&mut cluster, &[3, 4, 2]).unwrap();
    cluster.alter_isr(&[0, 3]);
    cluster.kill(&[0]);
    reassign(&mut cluster, &[]).unwrap();
    assert_eq!(cluster.replicas(), [[0, 1, 2, 3]]);
    cluster.expect("leader 3, ISR 3, ELR 0");
    cluster.restart_clean(0);
    cluster.alter_isr(&[0, 1, 2, 3]);
    cluster.expect("leader 0, ISR 0 1 2");
}

#[test]
fn a_later_coordinator_finishes_what_was_begun_and_what_was_only_planned() {
    let mut cluster = TestCluster::bootstrapped(3);
    declare_factor(&mut cluster, 30, 1);
    cluster.sizes = (0..30).map(|index| (PartitionId { topic: TOPIC, index }, 1 << 30)).collect();
    cluster.wait(31_000);
    assert_eq!(declare_factor(&mut cluster, 30, 3).changing_partitions, 30);
    cluster.wait(3000);
    assert_eq!(
        cluster.describe().moves.unwrap().to_string(),
        "moving 12 of 60 replicas, 60.0 GiB left"
    );

    let mut cluster = TestCluster::claim(cluster.stored.clone(), 3, Vec::new());
    assert_eq!(cluster.finish_moves(), 60);
    let outcome = declare_factor(&mut cluster, 30, 3);
    assert_eq!((outcome.replication_factor, outcome.changing_partitions), (3, 0));
}

#[test]
fn the_minimum_rises_only_with_the_replicas_and_a_new_replica_blocks_no_restart() {
    let mut cluster = TestCluster::bootstrapped(3);
    declare_factor(&mut cluster, 1, 1);
    declare_factor(&mut cluster, 1, 3);
    cluster.wait(1000);
    assert_eq!(
        (cluster.replicas(), cluster.partition().replication_factor()),
        (vec![vec![0, 1, 2]], 1)
    );
    assert!(cluster.describe().brokers.iter().all(|broker| broker.restart_blocker.is_none()));

    declare_factor(&mut cluster, 1, 1);
    cluster.wait(1000);
    assert_eq!(
        (cluster.replicas(), cluster.describe().moves),
        (vec![vec![0]], None),
        "the move is cancelled"
    );
}

#[test]
fn a_lower_factor_keeps_the_replicas_that_are_in_sync() {
    let mut cluster = TestCluster::three_replicas();
    cluster.kill(&[0]);
    declare_factor(&mut cluster, 1, 2);
    cluster.wait(1000);
    assert_eq!(cluster.replicas(), [[1, 2]]);
    assert_eq!(reassign(&mut cluster, &[0, 1, 2]), Err(Reason::Owned));
    assert_eq!(reassign(&mut cluster, &[2, 1]), Ok(()));
}

#[test]
fn a_move_waits_for_disk_space() {
    let mut cluster = TestCluster::bootstrapped(2);
    declare_factor(&mut cluster, 1, 1);
    (cluster.sizes, cluster.available_bytes) = ([(PARTITION, 900)].into(), 1000);
    cluster.wait(31_000);
    declare_factor(&mut cluster, 1, 2);
    assert_eq!(cluster.finish_moves(), 0);
    assert!(
        cluster
            .describe()
            .moves
            .unwrap()
            .to_string()
            .ends_with("waits for free disk space on broker 1")
    );
    cluster.available_bytes = 2000;
    assert_eq!(cluster.finish_moves(), 1);
}

#[test]
fn a_bad_assignment_changes_nothing() {
    let mut cluster = five_brokers();
    cluster.declare(|spec| spec.broker_count = 4).unwrap();
    let before = cluster.stored.clone();
    for target in [&[0, 0, 1][..], &[0, 1, 9], &[0, 1, 4]] {
        assert_eq!(reassign(&mut cluster, target), Err(Reason::InvalidAssignment));
    }
    assert_eq!(cluster.stored, before);
}

#[test]
fn a_copy_that_gains_nothing_is_reported() {
    let mut cluster = five_brokers();
    cluster.sizes.insert(PARTITION, 1 << 30);
    reassign(&mut cluster, &[3, 1, 2]).unwrap();
    cluster.wait(20_000);
    assert_eq!(cluster.describe().moves.unwrap().waiting_for, None);
    cluster.wait(20_000);
    assert!(cluster.describe().moves.unwrap().waiting_for.unwrap().contains("throttle"));
    cluster.available_bytes = 1000;
    cluster.wait(3000);
    assert!(
        cluster
            .describe()
            .moves
            .unwrap()
            .waiting_for
            .unwrap()
            .ends_with("free disk space on broker 3")
    );
}

#[test]
fn after_a_fork_each_broker_keeps_the_directory_that_it_filled() {
    let mut filled = five_brokers();
    let mut restored = TestCluster::claim(filled.stored.clone(), 5, Vec::new());
    reassign(&mut filled, &[3, 4, 2]).unwrap();
    filled.alter_isr(&[0, 1, 2, 3, 4]);
    for target in [&[1, 0, 2], &[3, 1, 2], &[0, 1, 2], &[3, 1, 2]] {
        reassign(&mut restored, target).unwrap();
    }
    for id in (0..5).rev() {
        let image = if id < 2 { restored.stored.clone() } else { filled.stored.clone() };
        restored.active.handle_broker_info(broker_info(id, Some(&image)));
    }
    restored.wait(100);
    for broker in [3, 4].map(BrokerId) {
        assert_eq!(restored.partition().assignment(broker), filled.partition().assignment(broker));
    }
    restored.expect("last known ELR 3 1 2 0 4");
}
