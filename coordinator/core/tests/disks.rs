//! Leadership and the ISR while disks are full, failing or slow.

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::DiskCondition::{Failing, Full, Healthy, Slow};
use millrace_metadata::*;

use crate::harness::*;

fn report(cluster: &mut TestCluster, disks: &[(i32, DiskCondition)]) {
    report_with_latency(cluster, disks, 1000);
    if disks.iter().any(|&(_, condition)| condition == Full) {
        cluster.wait(1000);
    }
}

fn with_healthy_disks() -> TestCluster {
    let mut cluster = TestCluster::three_replicas();
    report(&mut cluster, &[(0, Healthy), (1, Healthy), (2, Healthy)]);
    cluster
}

fn report_with_latency(cluster: &mut TestCluster, disks: &[(i32, DiskCondition)], micros: u64) {
    let mut report = HealthReport::default();
    for &(id, condition) in disks {
        let (condition, write_latency_micros) = (condition.into(), Some(micros));
        let disk = DiskReport { condition, write_latency_micros, ..DiskReport::default() };
        let own = BrokerReport { disk, ..BrokerReport::default() };
        report.brokers.0.insert(BrokerId(id), (cluster.broker(id).epoch, own));
    }
    cluster.active.handle_report(report);
    cluster.run_effects();
}

#[test]
fn an_unhealthy_leader_hands_over_and_leaves_the_isr_in_one_change() {
    for condition in [Full, Failing, Slow] {
        let mut cluster = with_healthy_disks();
        let writes = cluster.writes;
        report(&mut cluster, &[(0, condition)]);
        cluster.expect("leader 1, ISR 1 2");
        cluster.wait(60_000);
        assert_eq!(cluster.writes, writes + 1);
    }
}

#[test]
fn the_isr_never_falls_below_the_minimum_for_a_disk() {
    let mut cluster = with_healthy_disks();
    report(&mut cluster, &[(0, Full), (1, Full)]);
    cluster.expect("leader 2, ISR 0 1 2");
    report(&mut cluster, &[(1, Slow)]);
    cluster.expect("leader 2, ISR 1 2");
}

#[test]
fn nothing_changes_when_no_disk_is_better() {
    let mut cluster = with_healthy_disks();
    let writes = cluster.writes;
    report_with_latency(&mut cluster, &[(0, Slow), (1, Healthy), (2, Healthy)], 2_500_000);
    report(&mut cluster, &[(0, Full), (1, Full), (2, Failing)]);
    cluster.wait(600_000);
    assert_eq!(cluster.writes, writes);
}

#[test]
fn nothing_changes_when_all_fill_up_together_or_the_others_have_not_reported() {
    for mut cluster in [with_healthy_disks(), TestCluster::three_replicas()] {
        let writes = cluster.writes;
        for broker in 0..3 {
            report_with_latency(&mut cluster, &[(broker, Full)], 1000);
            cluster.wait(400);
        }
        assert_eq!(cluster.writes, writes);
    }
    let mut cluster = TestCluster::three_replicas();
    report(&mut cluster, &[(0, Failing)]);
    cluster.expect("leader 0, ISR 0 1 2");
}

#[test]
fn leadership_returns_only_after_a_probation_that_doubles_with_each_recurrence() {
    let mut cluster = with_healthy_disks();
    for probation_ms in [5000, 10_000, 20_000] {
        report(&mut cluster, &[(0, Full)]);
        report(&mut cluster, &[(0, Healthy)]);
        cluster.alter_isr(&[0, 1, 2]);
        cluster.wait(probation_ms - 100);
        cluster.expect("leader 1, ISR 0 1 2");
        cluster.wait(200);
        cluster.expect("leader 0, ISR 0 1 2");
    }
}

#[test]
fn a_restart_does_not_make_a_disk_healthy() {
    let mut cluster = with_healthy_disks();
    report(&mut cluster, &[(0, Full)]);
    cluster.restart_clean(0);
    cluster.alter_isr(&[0, 1, 2]);
    cluster.wait(60_000);
    cluster.expect("leader 1, ISR 0 1 2");
}

#[test]
fn an_unhealthy_broker_is_elected_only_when_no_other_can_be() {
    let mut cluster = with_healthy_disks();
    report(&mut cluster, &[(1, Full), (2, Full)]);
    report(&mut cluster, &[(0, Full), (2, Healthy)]);
    cluster.expect("leader 2, ISR 0 1 2");
    cluster.kill(&[2]);
    cluster.expect("leader 0, ISR 0 1");
}

#[test]
fn a_handover_skips_an_elr_member_whose_disk_is_unhealthy() {
    let mut cluster = with_healthy_disks();
    report(&mut cluster, &[(1, Full), (2, Full)]);
    cluster.alter_isr(&[0]);
    cluster.wait(60_000);
    cluster.expect("leader 0, ISR 0, ELR 1 2");
    report(&mut cluster, &[(2, Healthy)]);
    cluster.wait(5100);
    cluster.expect("leader 2, ISR 2, ELR 0 1");
}

#[test]
fn new_partitions_avoid_an_unhealthy_broker() {
    let mut cluster = TestCluster::bootstrapped(3);
    report(&mut cluster, &[(0, Full)]);
    cluster.create(sized(6, 2)).unwrap();
    assert!(cluster.replicas().iter().all(|brokers| !brokers.contains(&0)));
}
