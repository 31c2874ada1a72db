use millrace_coordinator_core::*;
use millrace_ids::*;

use crate::world::*;

#[test]
fn a_dead_leader_is_replaced_in_one_write_that_records_what_was_committed() {
    let mut world = World::trio();
    let writes = world.writes;
    world.commit(42);
    world.wait(60_000);
    assert_eq!(world.writes, writes, "a quiet cluster writes nothing");
    world.kill(&[0]);
    world.expect("leader 1, in sync 1 2");
    let partition = world.partition();
    assert_eq!(
        (partition.leader_epoch, partition.known_high_watermark),
        (LeaderEpoch(1), Offset(42))
    );
    assert_eq!(world.writes, writes + 1);
}

/// KIP-966: only a replica that left below the minimum is sure to hold every committed record.
#[test]
fn only_an_eligible_replica_is_elected_from_outside_the_set() {
    let mut world = World::trio();
    world.kill(&[2, 1, 0]);
    world.expect("eligible 0 1");
    world.restart_clean(2);
    world.wait(60_000);
    world.expect("eligible 0 1");
    assert!(world.describe().warnings[0].ends_with("it waits for one of brokers [0, 1]"));
    world.restart_clean(1);
    world.expect("leader 1, in sync 1, eligible 0");
    world.propose(&[1, 2]);
    world.expect("leader 1, in sync 1 2");
}

/// KIP-966, "the last replica standing".
#[test]
fn the_last_in_sync_replica_does_not_lead_after_a_crash() {
    let mut world = World::trio();
    world.kill(&[2, 1]);
    world.restart_unclean(0);
    world.expect("eligible 1, last known 0");
    world.judge(&[1], BrokerHealth::Alive);
    world.expect("leader 1, in sync 1, last known 0");
}

#[test]
fn a_marker_of_an_earlier_process_is_not_clean() {
    let mut world = World::trio();
    let clean_epoch = Some(world.broker(0).epoch);
    world.kill(&[2, 1]);
    world.restart_clean(0);
    world.expect("leader 0, in sync 0, eligible 1");
    assert_eq!(world.partition().leader_epoch, LeaderEpoch(1), "a new process, a new epoch");
    let registration =
        RegistrationRequest { clean_shutdown_epoch: clean_epoch, ..world.successor(0) };
    world.ask(Request::Register(registration)).unwrap();
    world.expect("eligible 1, last known 0");
}

fn all_crashed() -> World {
    let mut world = World::trio();
    world.commit(10);
    world.judge(&[0, 1, 2], BrokerHealth::Gone);
    world.expect("eligible 0 1 2");
    world
}

#[test]
fn after_all_crash_the_best_log_is_elected_once_all_are_heard() {
    let mut world = all_crashed();
    world.logs = [(0, log(&[(0, 8)])), (1, log(&[(0, 12)]))].into();
    world.restart_unclean(0);
    world.restart_unclean(1);
    world.restart_unclean(2);
    world.wait(60_000);
    world.expect("last known 0 1 2");
    world.logs.insert(2, log(&[(0, 11)]));
    world.wait(2000);
    world.expect("leader 1, in sync 1, last known 0 2");
    // Records committed since the last health check could be gone without any log looking short.
    let [warning] = &world.describe().warnings[..] else { panic!("one warning is due") };
    assert!(
        warning.contains("resumes at offset 12") && warning.contains("may be lost"),
        "{warning}"
    );
}

#[test]
fn a_later_epoch_beats_a_longer_log_and_a_loss_is_reported() {
    let mut world = all_crashed();
    world.logs = [(0, log(&[(0, 9)])), (1, log(&[(0, 5)])), (2, log(&[(0, 5), (1, 7)]))].into();
    (0..3).for_each(|id| world.restart_unclean(id));
    world.wait(100);
    world.expect("leader 2, in sync 2, last known 0 1");
    assert_eq!(world.partition().known_high_watermark, Offset(7));
    assert!(world.describe().warnings[0].contains("lost committed records: offsets 7 to 9"));
}

/// Figure 8 of the Raft paper.
#[test]
fn a_replica_that_was_out_of_sync_wins_only_by_extending_the_best_known_log() {
    for (outsider, expected) in [
        (log(&[(0, 4), (1, 6)]), "leader 0, in sync 0, last known 1"),
        (log(&[(0, 11)]), "leader 2, in sync 2, last known 0 1"),
    ] {
        let mut world = World::trio();
        world.kill(&[2, 1, 0]);
        world.logs = [(0, log(&[(0, 10)])), (1, log(&[(0, 9)])), (2, outsider)].into();
        [2, 1, 0].into_iter().for_each(|id| world.restart_unclean(id));
        world.wait(100);
        world.expect(expected);
    }
}

#[test]
fn a_new_volume_never_leads() {
    let mut world = all_crashed();
    world.logs = (0..3).map(|id| (id, log(&[]))).collect();
    for id in 0..3 {
        world.restart_empty(id).unwrap();
    }
    world.wait(60_000);
    world.expect("");
    assert!(world.describe().warnings[0].contains("was replaced"));
}

#[test]
fn a_failed_replica_that_will_be_rebuilt_is_no_candidate() {
    let mut world = World::trio();
    world.kill(&[2]);
    world.ask(Request::ReportFailedReplicas(world.member(0), vec![PARTITION])).unwrap();
    world.expect("leader 1, in sync 1");
}

#[test]
fn a_failed_log_is_not_given_up_for_one_that_lacks_committed_records() {
    let mut world = all_crashed();
    let failed = LogEnd { failed: true, ..log(&[]) };
    world.logs = [(0, failed.clone()), (1, log(&[(0, 3)])), (2, failed)].into();
    (0..3).for_each(|id| world.restart_unclean(id));
    world.wait(60_000);
    world.expect("last known 0 1 2");
    world.logs.insert(2, log(&[(0, 10)]));
    world.wait(2000);
    world.expect("leader 2, in sync 2, last known 0 1");
}

#[test]
fn a_replica_that_is_slow_to_recover_is_still_heard() {
    let mut world = World::trio();
    world.logs = [(1, log(&[(0, 8)])), (2, log(&[(0, 9)]))].into();
    world.kill(&[0, 1, 2]);
    (0..3).for_each(|id| world.restart_unclean(id));
    world.wait(30_000);
    world.logs.insert(0, log(&[(0, 10)]));
    world.wait(2000);
    world.expect("leader 0, in sync 0, last known 1 2");
}

#[test]
fn a_new_minimum_ends_eligibility() {
    let mut world = World::trio();
    world.kill(&[2, 1]);
    world.expect("leader 0, in sync 0, eligible 1");
    world.declare(|it| drop(it.config.insert("min.insync.replicas".into(), "3".into()))).unwrap();
    world.expect("leader 0, in sync 0, last known 1");
}

/// KIP-497.
#[test]
fn a_delayed_copy_of_a_refused_proposal_never_lands() {
    let mut world = World::trio();
    world.judge(&[2], BrokerHealth::Unresponsive);
    let (proposal, epoch) = (world.proposal(&[0, 1, 2]), world.partition().partition_epoch);
    world.ask(proposal.clone()).unwrap();
    assert_eq!(world.partition().partition_epoch, epoch.next());
    world.judge(&[2], BrokerHealth::Alive);
    world.ask(proposal).unwrap();
    world.expect("leader 0, in sync 0 1");
    world.propose(&[0, 1, 2]);
    world.expect("leader 0, in sync 0 1 2");
}

/// KIP-903.
#[test]
fn a_follower_that_restarted_since_it_caught_up_does_not_join() {
    let mut world = World::trio();
    world.propose(&[0, 1]);
    let proposal = world.proposal(&[0, 1, 2]);
    world.restart_unclean(2);
    world.ask(proposal).unwrap();
    world.expect("leader 0, in sync 0 1");
}

#[test]
fn a_set_without_its_leader_or_with_a_broker_twice_is_refused() {
    for members in [&[1, 2][..], &[0, 1, 1], &[]] {
        let mut world = World::trio();
        world.propose(members);
        world.expect("leader 0, in sync 0 1 2");
    }
}

#[test]
fn leadership_leaves_a_stopping_broker_and_returns_once_it_has_caught_up() {
    let mut world = World::trio();
    world.ask(Request::BeginShutdown(world.member(0))).unwrap();
    world.propose(&[0, 1, 2]);
    world.expect("leader 1, in sync 1 2");
    assert!(world.describe().brokers[1].restart_blocker.is_some());
    world.restart_clean(0);
    world.wait(60_000);
    world.propose(&[0, 1, 2]);
    world.expect("leader 1, in sync 0 1 2");
    assert_eq!(world.describe().brokers[1].restart_blocker, None);
    world.wait(3000);
    world.expect("leader 0, in sync 0 1 2");
}

#[test]
fn a_leader_that_reaches_no_follower_hands_over_with_backoff() {
    let mut world = World::trio();
    world.propose(&[0]);
    world.wait(5000);
    world.expect("leader 1, in sync 1, eligible 0 2");
    world.wait(9000);
    world.expect("leader 1, in sync 1, eligible 0 2");
    world.wait(1000);
    world.expect("leader 2, in sync 2, eligible 0 1");
}
