//! Leadership and the ISR while disks are full, failing or slow.

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::DiskCondition::{Failing, Full, Healthy, Slow};
use millrace_metadata::*;

use crate::world::*;

fn report(world: &mut World, disks: &[(i32, DiskCondition)]) {
    report_with_latency(world, disks, 1000);
    if disks.iter().any(|&(_, condition)| condition == Full) {
        world.wait(1000);
    }
}

fn healthy_trio() -> World {
    let mut world = World::trio();
    report(&mut world, &[(0, Healthy), (1, Healthy), (2, Healthy)]);
    world
}

fn report_with_latency(world: &mut World, disks: &[(i32, DiskCondition)], micros: u64) {
    let mut report = HealthReport::default();
    for &(id, condition) in disks {
        let (condition, write_latency_micros) = (condition.into(), Some(micros));
        let disk = DiskReport { condition, write_latency_micros, ..DiskReport::default() };
        let own = BrokerReport { disk, ..BrokerReport::default() };
        report.brokers.0.insert(BrokerId(id), (world.broker(id).epoch, own));
    }
    world.active.handle_report(report);
    world.settle();
}

#[test]
fn an_unhealthy_leader_hands_over_and_leaves_the_isr_in_one_change() {
    for condition in [Full, Failing, Slow] {
        let mut world = healthy_trio();
        let writes = world.writes;
        report(&mut world, &[(0, condition)]);
        world.expect("leader 1, in sync 1 2");
        world.wait(60_000);
        assert_eq!(world.writes, writes + 1);
    }
}

#[test]
fn the_isr_never_falls_below_the_minimum_for_a_disk() {
    let mut world = healthy_trio();
    report(&mut world, &[(0, Full), (1, Full)]);
    world.expect("leader 2, in sync 0 1 2");
    report(&mut world, &[(1, Slow)]);
    world.expect("leader 2, in sync 1 2");
}

#[test]
fn nothing_changes_when_no_disk_is_better() {
    let mut world = healthy_trio();
    let writes = world.writes;
    report_with_latency(&mut world, &[(0, Slow), (1, Healthy), (2, Healthy)], 2_500_000);
    report(&mut world, &[(0, Full), (1, Full), (2, Failing)]);
    world.wait(600_000);
    assert_eq!(world.writes, writes);
}

#[test]
fn nothing_changes_when_all_fill_up_together_or_the_others_have_not_reported() {
    for mut world in [healthy_trio(), World::trio()] {
        let writes = world.writes;
        for broker in 0..3 {
            report_with_latency(&mut world, &[(broker, Full)], 1000);
            world.wait(400);
        }
        assert_eq!(world.writes, writes);
    }
    let mut world = World::trio();
    report(&mut world, &[(0, Failing)]);
    world.expect("leader 0, in sync 0 1 2");
}

#[test]
fn leadership_returns_only_after_a_probation_that_doubles_with_each_relapse() {
    let mut world = healthy_trio();
    for probation_ms in [5000, 10_000, 20_000] {
        report(&mut world, &[(0, Full)]);
        report(&mut world, &[(0, Healthy)]);
        world.propose(&[0, 1, 2]);
        world.wait(probation_ms - 100);
        world.expect("leader 1, in sync 0 1 2");
        world.wait(200);
        world.expect("leader 0, in sync 0 1 2");
    }
}

#[test]
fn a_restart_does_not_make_a_disk_healthy() {
    let mut world = healthy_trio();
    report(&mut world, &[(0, Full)]);
    world.restart_clean(0);
    world.propose(&[0, 1, 2]);
    world.wait(60_000);
    world.expect("leader 1, in sync 0 1 2");
}

#[test]
fn an_unhealthy_broker_is_elected_only_when_no_other_can_be() {
    let mut world = healthy_trio();
    report(&mut world, &[(1, Full), (2, Full)]);
    report(&mut world, &[(0, Full), (2, Healthy)]);
    world.expect("leader 2, in sync 0 1 2");
    world.kill(&[2]);
    world.expect("leader 0, in sync 0 1");
}

#[test]
fn a_hand_over_passes_an_eligible_replica_whose_disk_is_unhealthy() {
    let mut world = healthy_trio();
    report(&mut world, &[(1, Full), (2, Full)]);
    world.propose(&[0]);
    world.wait(60_000);
    world.expect("leader 0, in sync 0, eligible 1 2");
    report(&mut world, &[(2, Healthy)]);
    world.wait(5100);
    world.expect("leader 2, in sync 2, eligible 0 1");
}

#[test]
fn new_partitions_avoid_an_unhealthy_broker() {
    let mut world = World::founded(3);
    report(&mut world, &[(0, Full)]);
    world.create(sized(6, 2)).unwrap();
    assert!(world.replicas().iter().all(|brokers| !brokers.contains(&0)));
}
