//! The waits that only the owner can end.

use std::sync::Arc;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::world::*;

impl World {
    /// Each broker's first volume has the broker's number.
    fn lose(&mut self, volumes: &[u128]) -> Result<Response, Rejection> {
        let lost_volumes = volumes.iter().copied().map(VolumeId).collect();
        self.ask(Request::Recover(AdminOverride { lost_volumes, ..AdminOverride::default() }))
    }

    fn accept(&mut self, accepted_losses: Vec<DataLoss>) {
        self.ask(Request::Recover(AdminOverride { accepted_losses, ..AdminOverride::default() }))
            .unwrap();
        self.wait(2000);
    }

    /// Sees that the wait lasts, accepts what the description asks for, and returns the report.
    fn accept_what_is_asked(&mut self) -> String {
        self.wait(200_000);
        assert_eq!(self.partition().leader, None);
        let asked = self.describe().awaited_losses;
        self.accept(asked);
        let mut warnings = self.describe().warnings.into_iter();
        let report = warnings.find(|it| it.contains("lost data")).expect("no loss was reported");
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
fn only_a_laggard_is_left() -> World {
    let mut world = World::trio();
    world.propose(&[0, 1]);
    world.commit(10);
    world.judge(&[0, 1], BrokerHealth::Gone);
    world.logs.insert(2, log(&[(0, 4)]));
    world
}

fn recovering(stored: Arc<ClusterState>, copies: &[(i32, &Arc<ClusterState>)]) -> World {
    World::claim(stored, 3, copies.iter().map(|&(id, copy)| sighting(id, Some(copy))).collect())
}

#[track_caller]
fn assert_refused(answer: Result<Response, Rejection>, cause: &str) {
    assert!(matches!(&answer, Err(Rejection::Permanent(why)) if why.contains(cause)), "{answer:?}");
}

#[test]
fn a_lost_volume_ends_the_wait_for_it_unless_the_best_log_is_short() {
    for end in [10, 7] {
        let mut world = World::trio();
        world.commit(10);
        world.judge(&[0, 1, 2], BrokerHealth::Gone);
        world.logs = [(0, log(&[(0, 6)])), (1, log(&[(0, end)]))].into();
        (0..2).for_each(|id| world.restart_unclean(id));
        world.wait(200_000);
        world.expect("eligible 2, last known 0 1");
        assert_eq!((world.awaited_volumes(), world.describe().awaited_losses), (vec![2], vec![]));

        world.lose(&[2]).unwrap();
        if end == 10 {
            world.expect("leader 1, in sync 1, last known 0");
        } else {
            assert!(world.accept_what_is_asked().contains("committed offsets 7 to 9 are lost"));
            world.expect("leader 1, in sync 1");
        }
    }
}

#[test]
fn losing_every_candidate_elects_nobody_until_the_loss_is_accepted() {
    let mut world = only_a_laggard_is_left();
    assert_eq!(world.awaited_volumes(), [0, 1]);
    world.lose(&[0, 1]).unwrap();
    assert_eq!(
        world.accept_what_is_asked(),
        "broker 2 leads from offset 4; committed offsets 4 to 9 are lost, and any after them"
    );
    world.expect("leader 2, in sync 2");
    assert_eq!(world.partition().known_high_watermark, Offset(4));
}

#[test]
fn a_replica_that_was_passed_over_is_eligible_no_more() {
    let mut world = only_a_laggard_is_left();
    world.accept(vec![world.loss()]);
    world.restart_clean(0);
    world.wait(60_000);
    world.expect("leader 2, in sync 2");
}

#[test]
fn a_loss_is_accepted_for_one_spell_of_one_partition() {
    let mut world = only_a_laggard_is_left();
    let loss = world.loss();
    world.accept(vec![
        DataLoss { leader_epoch: LeaderEpoch(0), ..loss.clone() },
        DataLoss { leader_epoch: loss.leader_epoch.next(), ..loss.clone() },
        DataLoss { partition: -1, ..loss.clone() },
        DataLoss { topic: "u".into(), ..loss.clone() },
        DataLoss { topic_id: Some(TopicId(2)), ..loss.clone() },
    ]);
    world.expect("eligible 0 1");

    world.accept(vec![loss.clone()]);
    world.expect("leader 2, in sync 2");
    world.kill(&[2]);
    world.restart_empty(2).unwrap();
    world.accept(vec![loss]);
    world.expect("");
}

#[test]
fn a_loss_that_has_not_happened_can_be_withdrawn() {
    let mut world = only_a_laggard_is_left();
    world.kill(&[2]);
    world.accept(vec![world.loss()]);
    assert_eq!(world.describe().pending_losses, 1);
    world.accept(Vec::new());
    world.restart_clean(2);
    world.wait(200_000);
    world.expect("eligible 0 1");
}

#[test]
fn an_accepted_loss_waits_for_a_live_replica_that_is_slow_to_answer() {
    let mut world = only_a_laggard_is_left();
    world.logs.insert(0, log(&[]));
    let laggard = world.logs.remove(&2).unwrap();
    world.restart_empty(0).unwrap();
    world.accept(vec![world.loss()]);
    world.expect("eligible 1");
    world.logs.insert(2, laggard);
    world.wait(2000);
    world.expect("leader 2, in sync 2");
}

#[test]
fn a_failed_log_gives_way_to_an_empty_one() {
    let failed = LogEnd { failed: true, ..log(&[]) };
    for (second, leader, is_assigned_anew) in [(log(&[]), 1, false), (failed.clone(), 0, true)] {
        let mut world = World::trio();
        let replicas = world.partition().replicas.clone();
        world.commit(10);
        world.judge(&[0, 1, 2], BrokerHealth::Gone);
        world.logs = [(0, failed.clone()), (1, second), (2, failed.clone())].into();
        (0..3).for_each(|id| world.restart_unclean(id));
        let report = world.accept_what_is_asked();
        assert!(report.contains("offsets 0 to 9") && report.contains("2 discards its failed log"));
        world.expect(&format!("leader {leader}, in sync {leader}"));
        assert_eq!(
            world.partition().replicas[0].assigned_at > replicas[0].assigned_at,
            is_assigned_anew
        );
        assert_eq!(world.partition().replicas[1..], replicas[1..]);
    }
}

#[test]
fn of_a_fork_the_line_that_is_dropped_is_reported() {
    let mut one = World::trio();
    let mut other = World::claim(one.stored.clone(), 3, Vec::new());
    one.create(topic(2, "one")).unwrap();
    other.kill(&[0]);
    let other = other.stored;
    let mut world = recovering(Arc::default(), &[(0, &one.stored), (1, &other), (2, &other)]);
    world.judge(&[0], BrokerHealth::Alive);
    let later = log(&[(0, 10), (1, 11)]);
    world.logs = [(0, log(&[(0, 100)])), (1, later.clone()), (2, later)].into();
    assert!(world.accept_what_is_asked().ends_with("broker 0 discards its offsets 10 to 99"));
    world.expect("leader 1, in sync 1");
    assert!(!world.partition().has_forked_history);
}

#[test]
fn a_volume_in_use_cannot_be_declared_lost() {
    let mut world = only_a_laggard_is_left();
    assert_refused(world.lose(&[0, 2]), "broker 2 is running on it");
    world.expect("eligible 0 1");

    let mut world = recovering(Arc::default(), &[(0, &world.stored)]);
    assert_refused(world.lose(&[0, 1]), "broker 0 is running on it");
    assert_eq!(world.awaited_volumes(), [1, 2]);
}

#[test]
fn a_lost_volume_is_never_trusted_again() {
    let mut world = only_a_laggard_is_left();
    world.lose(&[0]).unwrap();
    let writes = world.writes;
    world.lose(&[0]).unwrap();
    assert_eq!(world.writes, writes, "a word that stays is inert");

    world.lose(&[]).unwrap();
    world
        .declare(|spec| *spec = ClusterSpec { broker_count: 4, ..ClusterSpec::default() })
        .unwrap();
    let stored = ClusterState::decode(&world.stored.encode()).unwrap();
    let mut world = World::claim(Arc::new(stored), 3, Vec::new());
    world.judge(&[0], BrokerHealth::Alive);
    assert_eq!(world.broker(0).status, BrokerStatus::Dead);
    assert_refused(world.ask(Request::BeginShutdown(world.member(0))), "declared lost");
    let returning = world.successor(0);
    assert_refused(world.ask(Request::Register(returning.clone())), "declared lost");

    world.restart_empty(0).unwrap();
    world.kill(&[0]);
    assert_refused(world.ask(Request::Register(returning)), "declared lost");
    world.expect("eligible 1");
}

#[test]
fn recovery_goes_on_without_a_lost_volume_whether_the_store_is_empty_or_old() {
    let mut before = World::trio();
    let backup = before.stored.clone();
    before.create(topic(2, "later")).unwrap();
    let copy = before.stored.clone();
    before.create(topic(3, "known-to-the-lost-volume-alone")).unwrap();

    for stored in [Arc::default(), backup] {
        let mut world = recovering(stored, &[(0, &copy), (1, &copy)]);
        world.wait(200_000);
        assert_eq!((world.awaited_volumes(), world.published.is_some()), (vec![2], false));
        world.lose(&[2]).unwrap();
        world.expect("leader 0, in sync 0 1");
        assert!(
            world.stored.topic_by_name("later").is_some()
                && world.stored.is_volume_lost(VolumeId(2))
        );

        world.active.handle_broker_info(sighting(2, Some(&before.stored)));
        assert_refused(world.ask(Request::Register(before.successor(2))), "declared lost");
        assert_eq!(world.describe().waiting_for, None);
    }
}

#[test]
fn a_later_recovery_learns_from_the_copies_what_is_lost() {
    let mut before = World::trio();
    let mut astray = World::claim(before.stored.clone(), 3, Vec::new());
    (2..9).for_each(|id| drop(astray.create(topic(id, &format!("astray-{id}")))));
    before.kill(&[2]);
    before.lose(&[2]).unwrap();
    let copies = [(2, &astray.stored), (0, &before.stored), (1, &before.stored)];
    let world = recovering(Arc::default(), &copies);
    world.expect("leader 0, in sync 0 1");
    assert_eq!(world.stored.topics().count(), 1);
}

/// Only the leader heard that broker 1 had left the set, and it went on committing with broker 2.
#[test]
fn the_followers_of_a_leader_that_took_its_copy_with_it_compare_logs() {
    let mut before = World::trio();
    let copy = before.stored.clone();
    before.propose(&[0, 2]);
    for (stored, is_emptied) in
        [(Arc::default(), false), (Arc::default(), true), (copy.clone(), false)]
    {
        let glimpse = BrokerInfo { snapshot: None, ..sighting(0, Some(&before.stored)) };
        let seen = vec![glimpse, sighting(1, Some(&copy)), sighting(2, Some(&copy))];
        let mut world = World::claim(stored, 3, seen);
        world.logs = [(0, log(&[])), (1, log(&[(0, 5)])), (2, log(&[(0, 9)]))].into();
        if is_emptied {
            world
                .active
                .handle_broker_info(BrokerInfo { volume: Some(VolumeId(9)), ..sighting(0, None) });
        } else {
            world.lose(&[0]).unwrap();
        }
        world.wait(2000);
        world.expect("leader 2, in sync 2, last known 1");
    }
}

#[test]
fn volumes_that_could_have_committed_among_themselves_are_a_loss_to_accept() {
    let mut world = recovering(Arc::default(), &[(0, &World::trio().stored)]);
    world.logs.insert(0, log(&[(0, 5)]));
    world.lose(&[1, 2]).unwrap();
    assert_eq!(
        world.accept_what_is_asked(),
        "broker 0 leads from offset 5; any records committed from there on are lost"
    );
}
