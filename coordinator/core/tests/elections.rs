//! Leader elections, and changes to the ISR and the ELR.

use millrace_coordinator_core::*;
use millrace_ids::*;

use crate::harness::*;

#[test]
fn a_dead_leader_is_replaced_in_one_write_that_records_what_was_committed() {
    let mut cluster = TestCluster::three_replicas();
    let writes = cluster.writes;
    cluster.commit(42);
    cluster.wait(60_000);
    assert_eq!(cluster.writes, writes, "an idle cluster writes nothing");
    cluster.kill(&[0]);
    cluster.expect("leader 1, ISR 1 2");
    let partition = cluster.partition();
    assert_eq!(
        (partition.leader_epoch, partition.known_high_watermark),
        (LeaderEpoch(1), Offset(42))
    );
    assert_eq!(cluster.writes, writes + 1);
}

/// KIP-966: only a replica that left below the minimum is sure to hold every committed record.
#[test]
fn only_an_elr_member_is_elected_from_outside_the_isr() {
    let mut cluster = TestCluster::three_replicas();
    cluster.kill(&[2, 1, 0]);
    cluster.expect("ELR 0 1");
    cluster.restart_clean(2);
    cluster.wait(60_000);
    cluster.expect("ELR 0 1");
    assert!(cluster.describe().warnings[0].ends_with("it waits for one of brokers [0, 1]"));
    cluster.restart_clean(1);
    cluster.expect("leader 1, ISR 1, ELR 0");
    cluster.alter_isr(&[1, 2]);
    cluster.expect("leader 1, ISR 1 2");
}

/// KIP-966, "the last replica standing".
#[test]
fn the_last_in_sync_replica_does_not_lead_after_a_crash() {
    let mut cluster = TestCluster::three_replicas();
    cluster.kill(&[2, 1]);
    cluster.restart_unclean(0);
    cluster.expect("ELR 1, last known ELR 0");
    cluster.report_health(&[1], BrokerHealth::Alive);
    cluster.expect("leader 1, ISR 1, last known ELR 0");
}

#[test]
fn a_clean_shutdown_marker_of_an_earlier_process_is_not_clean() {
    let mut cluster = TestCluster::three_replicas();
    let clean_shutdown_epoch = Some(cluster.broker(0).epoch);
    cluster.kill(&[2, 1]);
    cluster.restart_clean(0);
    cluster.expect("leader 0, ISR 0, ELR 1");
    assert_eq!(cluster.partition().leader_epoch, LeaderEpoch(1), "a new process, a new epoch");
    let registration = RegistrationRequest { clean_shutdown_epoch, ..cluster.new_process(0) };
    cluster.request(Request::Register(registration)).unwrap();
    cluster.expect("ELR 1, last known ELR 0");
}

fn all_crashed() -> TestCluster {
    let mut cluster = TestCluster::three_replicas();
    cluster.commit(10);
    cluster.report_health(&[0, 1, 2], BrokerHealth::Gone);
    cluster.expect("ELR 0 1 2");
    cluster
}

#[test]
fn after_all_crash_the_best_log_is_elected_once_all_have_responded() {
    let mut cluster = all_crashed();
    cluster.logs = [(0, log(&[(0, 8)])), (1, log(&[(0, 12)]))].into();
    cluster.restart_unclean(0);
    cluster.restart_unclean(1);
    cluster.restart_unclean(2);
    cluster.wait(60_000);
    cluster.expect("last known ELR 0 1 2");
    cluster.logs.insert(2, log(&[(0, 11)]));
    cluster.wait(2000);
    cluster.expect("leader 1, ISR 1, last known ELR 0 2");
    // Records committed since the last health check could be gone without any log looking short.
    let [warning] = &cluster.describe().warnings[..] else { panic!("expected one warning") };
    assert!(
        warning.contains("resumes at offset 12") && warning.contains("may be lost"),
        "{warning}"
    );
}

#[test]
fn a_later_epoch_beats_a_longer_log_and_a_loss_is_reported() {
    let mut cluster = all_crashed();
    cluster.logs = [(0, log(&[(0, 9)])), (1, log(&[(0, 5)])), (2, log(&[(0, 5), (1, 7)]))].into();
    (0..3).for_each(|id| cluster.restart_unclean(id));
    cluster.wait(100);
    cluster.expect("leader 2, ISR 2, last known ELR 0 1");
    assert_eq!(cluster.partition().known_high_watermark, Offset(7));
    assert!(cluster.describe().warnings[0].contains("lost committed records: offsets 7 to 9"));
}

/// Figure 8 of the Raft paper.
#[test]
fn a_replica_that_was_out_of_sync_wins_only_by_extending_the_best_known_log() {
    for (outsider, expected) in [
        (log(&[(0, 4), (1, 6)]), "leader 0, ISR 0, last known ELR 1"),
        (log(&[(0, 11)]), "leader 2, ISR 2, last known ELR 0 1"),
    ] {
        let mut cluster = TestCluster::three_replicas();
        cluster.kill(&[2, 1, 0]);
        cluster.logs = [(0, log(&[(0, 10)])), (1, log(&[(0, 9)])), (2, outsider)].into();
        [2, 1, 0].into_iter().for_each(|id| cluster.restart_unclean(id));
        cluster.wait(100);
        cluster.expect(expected);
    }
}

#[test]
fn a_new_volume_never_leads() {
    let mut cluster = all_crashed();
    cluster.logs = (0..3).map(|id| (id, log(&[]))).collect();
    for id in 0..3 {
        cluster.restart_empty(id).unwrap();
    }
    cluster.wait(60_000);
    cluster.expect("");
    assert!(cluster.describe().warnings[0].contains("was replaced"));
}

#[test]
fn a_failed_replica_that_will_be_rebuilt_is_no_candidate() {
    let mut cluster = TestCluster::three_replicas();
    cluster.kill(&[2]);
    cluster.request(Request::ReportFailedReplicas(cluster.identity(0), vec![PARTITION])).unwrap();
    cluster.expect("leader 1, ISR 1");
}

#[test]
fn a_failed_log_is_not_given_up_for_one_that_lacks_committed_records() {
    let mut cluster = all_crashed();
    let failed = LogEnd { failed: true, ..log(&[]) };
    cluster.logs = [(0, failed.clone()), (1, log(&[(0, 3)])), (2, failed)].into();
    (0..3).for_each(|id| cluster.restart_unclean(id));
    cluster.wait(60_000);
    cluster.expect("last known ELR 0 1 2");
    cluster.logs.insert(2, log(&[(0, 10)]));
    cluster.wait(2000);
    cluster.expect("leader 2, ISR 2, last known ELR 0 1");
}

#[test]
fn a_log_that_lacks_committed_records_waits_for_a_replica_that_had_left_the_isr() {
    let mut cluster = TestCluster::three_replicas();
    cluster.commit(10);
    cluster.kill(&[2, 1, 0]);
    cluster.logs = [(0, log(&[(0, 3)])), (1, log(&[(0, 4)])), (2, log(&[(0, 8)]))].into();
    [0, 1].into_iter().for_each(|id| cluster.restart_unclean(id));
    cluster.wait(600_000);
    cluster.expect("last known ELR 0 1");
    assert!(cluster.describe().warnings[0].contains("Start brokers [2]"));
    assert_eq!(cluster.describe().awaited_losses.len(), 1);
    let recovered = cluster.logs.remove(&2).unwrap();
    cluster.restart_unclean(2);
    cluster.wait(30_000);
    assert_eq!(cluster.describe().awaited_losses.len(), 0, "broker 2 is still recovering");
    cluster.logs.insert(2, recovered);
    cluster.wait(2000);
    cluster.expect("leader 2, ISR 2, last known ELR 0 1");
    assert!(cluster.describe().warnings[0].contains("lost committed records: offsets 8 to 9"));
}

#[test]
fn a_replica_that_is_slow_to_recover_is_still_awaited() {
    let mut cluster = TestCluster::three_replicas();
    cluster.logs = [(1, log(&[(0, 8)])), (2, log(&[(0, 9)]))].into();
    cluster.kill(&[0, 1, 2]);
    (0..3).for_each(|id| cluster.restart_unclean(id));
    cluster.wait(30_000);
    cluster.logs.insert(0, log(&[(0, 10)]));
    cluster.wait(2000);
    cluster.expect("leader 0, ISR 0, last known ELR 1 2");
}

#[test]
fn a_new_min_isr_empties_the_elr() {
    let mut cluster = TestCluster::three_replicas();
    cluster.kill(&[2, 1]);
    cluster.expect("leader 0, ISR 0, ELR 1");
    cluster
        .declare(|spec| drop(spec.config.insert("min.insync.replicas".into(), "3".into())))
        .unwrap();
    cluster.expect("leader 0, ISR 0, last known ELR 1");
}

/// KIP-497.
#[test]
fn a_delayed_duplicate_of_a_rejected_isr_change_is_never_applied() {
    let mut cluster = TestCluster::three_replicas();
    cluster.report_health(&[2], BrokerHealth::Unresponsive);
    let (isr_change, epoch) = (cluster.isr_change(&[0, 1, 2]), cluster.partition().partition_epoch);
    cluster.request(isr_change.clone()).unwrap();
    assert_eq!(cluster.partition().partition_epoch, epoch.next());
    cluster.report_health(&[2], BrokerHealth::Alive);
    cluster.request(isr_change).unwrap();
    cluster.expect("leader 0, ISR 0 1");
    cluster.alter_isr(&[0, 1, 2]);
    cluster.expect("leader 0, ISR 0 1 2");
}

/// KIP-903.
#[test]
fn a_follower_that_restarted_since_it_caught_up_does_not_join() {
    let mut cluster = TestCluster::three_replicas();
    cluster.alter_isr(&[0, 1]);
    let isr_change = cluster.isr_change(&[0, 1, 2]);
    cluster.restart_unclean(2);
    cluster.request(isr_change).unwrap();
    cluster.expect("leader 0, ISR 0 1");
}

#[test]
fn an_isr_without_its_leader_or_with_a_broker_twice_is_rejected() {
    for members in [&[1, 2][..], &[0, 1, 1], &[]] {
        let mut cluster = TestCluster::three_replicas();
        cluster.alter_isr(members);
        cluster.expect("leader 0, ISR 0 1 2");
    }
}

#[test]
fn leadership_leaves_a_stopping_broker_and_returns_once_it_has_caught_up() {
    let mut cluster = TestCluster::three_replicas();
    cluster.request(Request::BeginShutdown(cluster.identity(0))).unwrap();
    cluster.alter_isr(&[0, 1, 2]);
    cluster.expect("leader 1, ISR 1 2");
    assert!(cluster.describe().brokers[1].restart_blocker.is_some());
    cluster.restart_clean(0);
    cluster.wait(60_000);
    cluster.alter_isr(&[0, 1, 2]);
    cluster.expect("leader 1, ISR 0 1 2");
    assert_eq!(cluster.describe().brokers[1].restart_blocker, None);
    cluster.wait(3000);
    cluster.expect("leader 0, ISR 0 1 2");
}

#[test]
fn a_leader_that_reaches_no_follower_hands_over_with_backoff() {
    let mut cluster = TestCluster::three_replicas();
    cluster.alter_isr(&[0]);
    cluster.wait(5000);
    cluster.expect("leader 1, ISR 1, ELR 0 2");
    cluster.wait(9000);
    cluster.expect("leader 1, ISR 1, ELR 0 2");
    cluster.wait(1000);
    cluster.expect("leader 2, ISR 2, ELR 0 1");
}
