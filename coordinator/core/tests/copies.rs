use std::time::Duration;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::world::*;

/// A new process on the broker's volume, or on a copy of it, at another address.
fn moved(world: &mut World, id: i32) -> Request {
    let mut registration = world.successor(id);
    registration.broker.peer_address = address(id + 50);
    Request::Register(registration)
}

fn waits(answer: Result<Response, Rejection>) -> String {
    let Err(Rejection::Retriable(what)) = answer else { panic!("it did not wait: {answer:?}") };
    what
}

#[test]
fn a_broker_of_a_copy_is_admitted_only_into_a_state_without_the_originals_brokers() {
    let mut copy = World::trio().next_term();
    let [first, second] = [0, 1].map(|id| moved(&mut copy, id));
    assert!(waits(copy.ask(first.clone())).ends_with("not heard from broker 1"));
    assert!(waits(copy.ask(second.clone())).ends_with("not heard from broker 2"));
    copy.kill(&[2]);
    copy.ask(first).unwrap();
    copy.ask(second).unwrap();
    let live = copy.stored.brokers().filter(|broker| broker.status == BrokerStatus::Live);
    assert_eq!(Vec::from_iter(live.map(|broker| broker.peer_address)), [address(50), address(51)]);
}

#[test]
fn a_broker_that_has_moved_is_admitted_beside_brokers_that_respond() {
    let mut world = World::trio().next_term();
    world.judge(&[1, 2], BrokerHealth::Alive);
    let request = moved(&mut world, 0);
    world.ask(request).unwrap();
}

#[test]
fn a_copy_of_a_volume_waits_until_the_broker_on_the_original_has_ended() {
    let mut world = World::trio();
    let request = moved(&mut world, 0);
    assert!(waits(world.ask(request.clone())).ends_with("on this volume or a copy of it"));
    world.kill(&[0]);
    world.ask(request).unwrap();
}

#[test]
fn a_process_that_is_not_the_coordinators_own_is_never_checked_and_counts_as_gone() {
    let mut liveness = HealthChecker::new(INTERVAL);
    liveness.handle_state(Moment::default(), World::trio().stored);
    let mut gone_ms = Vec::new();
    for elapsed_ms in (0..5000).step_by(100) {
        let now = Moment(Duration::from_millis(elapsed_ms));
        for check in liveness.poll_checks(now, |broker| broker.id != BrokerId(0)) {
            assert_ne!(check.broker, BrokerId(0));
            liveness.handle_outcome(now, &check, CheckOutcome::Responded(Vec::new()));
        }
        let verdict = liveness.poll_report().health.remove(&BrokerId(0));
        gone_ms.extend(verdict.map(|(_, verdict)| (elapsed_ms, verdict)));
    }
    assert_eq!((gone_ms, liveness.reachable_brokers()), (vec![(3000, BrokerHealth::Gone)], 2));
}

#[test]
fn a_volume_that_has_lost_its_copy_joins_only_the_cluster_that_knows_it() {
    let mut world = World::trio();
    let broker = world.successor(0).broker;
    let request =
        Request::Register(RegistrationRequest { broker, has_lost_image: true, ..registration(0) });

    let mut unfounded = World::claim(Default::default(), 1, Vec::new());
    waits(unfounded.ask(request.clone()));
    assert_eq!(unfounded.stored.id(), None);
    assert!(unfounded.describe().waiting_for.unwrap().starts_with("broker 0 has logs"));

    let mut other = World::trio();
    other.kill(&[0]);
    other.restart_empty(0).unwrap();
    let mut stray = request.clone();
    if let Request::Register(registration) = &mut stray {
        registration.broker.incarnation = Incarnation(u64::MAX);
    }
    assert!(matches!(other.ask(stray), Err(Rejection::Permanent(_))));

    world.ask(request).unwrap();
}

#[test]
fn epochs_are_raised_when_no_copy_can_confirm_the_store() {
    let mut world = World::founded(1);
    world.create(sized(1, 1)).unwrap();
    let (broker, clean_epoch) = (world.successor(0).broker, Some(world.broker(0).epoch));
    let registration = RegistrationRequest {
        broker,
        clean_shutdown_epoch: clean_epoch,
        has_lost_image: true,
        ..registration(0)
    };
    world.ask(Request::Register(registration)).unwrap();
    world.expect("leader 0, in sync 0");
    assert!(world.partition().leader_epoch.0 > 1000 && world.broker(0).epoch.0 > 1000);
    assert!(world.describe().warnings[0].contains("restored from a backup"));
}
