//! One partition's move (KIP-455), and changes of the replication factor.

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::world::*;

/// Five brokers, and [`PARTITION`] on 0, 1 and 2.
fn roomy() -> World {
    let mut world = World::trio();
    world.declare(|it| it.balancing.is_off = true).unwrap();
    world.scale(5);
    world
}

/// An empty `target` cancels.
fn reassign(world: &mut World, target: &[i32]) -> Result<(), Reason> {
    let target =
        Some(Vec::from_iter(target.iter().copied().map(BrokerId))).filter(|it| !it.is_empty());
    let asked =
        Reassignment { partition: PARTITION, target, allow_replication_factor_change: true };
    world.ask_topic(Request::Reassign(vec![asked])).map(drop).map_err(|it| it.reason)
}

fn declare_factor(world: &mut World, partitions: i32, factor: i32) -> AdminOutcome {
    world
        .ask_topic(Request::ApplyTopic(sized(partitions, factor), OwningResource::default()))
        .unwrap()
}

#[test]
fn replicas_are_added_and_in_sync_before_any_is_dropped() {
    let mut world = roomy();
    reassign(&mut world, &[3, 4, 2]).unwrap();
    assert_eq!(world.replicas(), [[3, 4, 2, 0, 1]]);
    let described = world.describe();
    assert_eq!((described.under_replicated_partitions, described.moves.unwrap().moving), (0, 2));
    world.propose(&[0, 1, 2, 3]);
    world.wait(5000);
    world.expect("leader 0, in sync 3 2 0 1");
    world.commit(7);
    world.propose(&[0, 1, 2, 3, 4]);
    world.expect("leader 3, in sync 3 4 2");
    assert_eq!((world.replicas(), world.describe().moves), (vec![vec![3, 4, 2]], None));
    assert_eq!(
        (world.partition().leader_epoch, world.partition().known_high_watermark),
        (LeaderEpoch(1), Offset(7))
    );
}

#[test]
fn a_replica_in_sync_stays_while_one_of_the_target_is_not() {
    let mut world = roomy();
    world.kill(&[1]);
    reassign(&mut world, &[0, 1, 3]).unwrap();
    world.propose(&[0, 2, 3]);
    assert_eq!(world.replicas(), [[0, 1, 3, 2]]);
    let progress = world.describe().moves.unwrap().to_string();
    assert!(
        progress.ends_with(r#"partition 0 of "t" waits for broker 1, which is not live"#),
        "{progress}"
    );
    world.kill(&[2]);
    assert_eq!(world.replicas(), [[0, 1, 3]], "by then it added nothing");
}

#[test]
fn cancelling_restores_the_replicas_and_adding_one_again_starts_it_empty() {
    let mut world = roomy();
    let before = world.partition().replicas.clone();
    assert_eq!(reassign(&mut world, &[]), Err(Reason::NoReassignmentInProgress));
    reassign(&mut world, &[3, 1, 2]).unwrap();
    let first = world.partition().assignment(BrokerId(3)).unwrap();
    reassign(&mut world, &[4, 1, 2]).unwrap();
    assert_eq!(world.replicas(), [[4, 1, 2, 0]]);
    reassign(&mut world, &[]).unwrap();
    assert_eq!((&world.partition().replicas, &world.partition().reassignment), (&before, &None));
    reassign(&mut world, &[3, 1, 2]).unwrap();
    assert!(world.partition().assignment(BrokerId(3)).unwrap().assigned_at > first.assigned_at);
}

#[test]
fn cancelling_never_drops_the_only_current_copy() {
    let mut world = roomy();
    reassign(&mut world, &[3, 4, 2]).unwrap();
    world.propose(&[0, 3]);
    world.kill(&[0]);
    reassign(&mut world, &[]).unwrap();
    assert_eq!(world.replicas(), [[0, 1, 2, 3]]);
    world.expect("leader 3, in sync 3, eligible 0");
    world.restart_clean(0);
    world.propose(&[0, 1, 2, 3]);
    world.expect("leader 0, in sync 0 1 2");
}

#[test]
fn a_later_coordinator_finishes_what_was_begun_and_what_was_only_planned() {
    let mut world = World::founded(3);
    declare_factor(&mut world, 30, 1);
    world.sizes = (0..30).map(|index| (PartitionId { topic: TOPIC, index }, 1 << 30)).collect();
    world.wait(31_000);
    assert_eq!(declare_factor(&mut world, 30, 3).changing_partitions, 30);
    world.wait(3000);
    assert_eq!(
        world.describe().moves.unwrap().to_string(),
        "moving 12 of 60 replicas, 60.0 GiB left"
    );

    let mut world = World::claim(world.stored.clone(), 3, Vec::new());
    assert_eq!(world.come_to_rest(), 60);
    let outcome = declare_factor(&mut world, 30, 3);
    assert_eq!((outcome.replication_factor, outcome.changing_partitions), (3, 0));
}

#[test]
fn the_minimum_rises_only_with_the_replicas_and_a_filling_one_blocks_no_restart() {
    let mut world = World::founded(3);
    declare_factor(&mut world, 1, 1);
    declare_factor(&mut world, 1, 3);
    world.wait(1000);
    assert_eq!(
        (world.replicas(), world.partition().replication_factor()),
        (vec![vec![0, 1, 2]], 1)
    );
    assert!(world.describe().brokers.iter().all(|it| it.restart_blocker.is_none()));

    declare_factor(&mut world, 1, 1);
    world.wait(1000);
    assert_eq!((world.replicas(), world.describe().moves), (vec![vec![0]], None), "taken back");
}

#[test]
fn a_lower_factor_keeps_the_replicas_that_are_in_sync() {
    let mut world = World::trio();
    world.kill(&[0]);
    declare_factor(&mut world, 1, 2);
    world.wait(1000);
    assert_eq!(world.replicas(), [[1, 2]]);
    assert_eq!(reassign(&mut world, &[0, 1, 2]), Err(Reason::Owned));
    assert_eq!(reassign(&mut world, &[2, 1]), Ok(()));
}

#[test]
fn a_move_waits_for_room() {
    let mut world = World::founded(2);
    declare_factor(&mut world, 1, 1);
    (world.sizes, world.room_bytes) = ([(PARTITION, 900)].into(), 1000);
    world.wait(31_000);
    declare_factor(&mut world, 1, 2);
    assert_eq!(world.come_to_rest(), 0);
    assert!(world.describe().moves.unwrap().to_string().ends_with("waits for room on broker 1"));
    world.room_bytes = 2000;
    assert_eq!(world.come_to_rest(), 1);
}

#[test]
fn a_bad_assignment_changes_nothing() {
    let mut world = roomy();
    world.declare(|it| it.broker_count = 4).unwrap();
    let before = world.stored.clone();
    for target in [&[0, 0, 1][..], &[0, 1, 9], &[0, 1, 4]] {
        assert_eq!(reassign(&mut world, target), Err(Reason::InvalidAssignment));
    }
    assert_eq!(world.stored, before);
}

#[test]
fn a_copy_that_gains_nothing_is_reported() {
    let mut world = roomy();
    world.sizes.insert(PARTITION, 1 << 30);
    reassign(&mut world, &[3, 1, 2]).unwrap();
    world.wait(20_000);
    assert_eq!(world.describe().moves.unwrap().waiting_for, None);
    world.wait(20_000);
    assert!(world.describe().moves.unwrap().waiting_for.unwrap().contains("throttle"));
    world.room_bytes = 1000;
    world.wait(3000);
    assert!(world.describe().moves.unwrap().waiting_for.unwrap().ends_with("room on broker 3"));
}

#[test]
fn after_a_fork_each_broker_keeps_the_folder_that_it_filled() {
    let mut filled = roomy();
    let mut restored = World::claim(filled.stored.clone(), 5, Vec::new());
    reassign(&mut filled, &[3, 4, 2]).unwrap();
    filled.propose(&[0, 1, 2, 3, 4]);
    for target in [&[1, 0, 2], &[3, 1, 2], &[0, 1, 2], &[3, 1, 2]] {
        reassign(&mut restored, target).unwrap();
    }
    for id in (0..5).rev() {
        let copy = if id < 2 { restored.stored.clone() } else { filled.stored.clone() };
        restored.active.handle_broker_info(sighting(id, Some(&copy)));
    }
    restored.wait(100);
    for broker in [3, 4].map(BrokerId) {
        assert_eq!(restored.partition().assignment(broker), filled.partition().assignment(broker));
    }
    restored.expect("last known 3 1 2 0 4");
}
