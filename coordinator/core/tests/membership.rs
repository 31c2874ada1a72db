use std::sync::Arc;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::world::*;

fn register(world: &mut World, id: i32) -> Result<Response, Rejection> {
    world.ask(Request::Register(registration(id)))
}

#[test]
fn a_cluster_is_founded_when_all_its_brokers_are_asking() {
    let mut world = World::claim(Arc::default(), 2, Vec::new());
    assert!(matches!(register(&mut world, 0), Err(Rejection::Retriable(_))));
    world.wait(11_000);
    assert!(matches!(register(&mut world, 1), Err(Rejection::Retriable(_))), "0 has gone quiet");
    assert_eq!(world.stored.id(), None);
    assert_eq!(register(&mut world, 0), Ok(Response::Registered(world.member(0))));
    assert_eq!(world.stored.id(), Some(CLUSTER));
    assert_ne!(world.broker(0).epoch, world.broker(1).epoch);
}

#[test]
fn a_process_keeps_its_epoch_and_its_successor_fences_it() {
    let mut world = World::trio();
    let first = world.member(0);
    world.judge(&[0], BrokerHealth::Unresponsive);
    world.judge(&[0], BrokerHealth::Alive);
    assert_eq!(register(&mut world, 0), Ok(Response::Registered(first)));
    assert_eq!(world.broker(0).status, BrokerStatus::Live);
    world.restart_unclean(0);
    assert_eq!(world.broker(0).epoch, BrokerEpoch(4));
    assert!(matches!(world.ask(Request::BeginShutdown(first)), Err(Rejection::Permanent(_))));

    let verdicts = [(BrokerId(0), (first.epoch, BrokerHealth::Gone))].into();
    world.active.handle_report(HealthReport { health: verdicts, ..HealthReport::default() });
    world.settle();
    assert_eq!(world.broker(0).status, BrokerStatus::Live, "that verdict was on its predecessor");
}

#[test]
fn a_live_brokers_id_is_not_given_to_another_volume() {
    let mut world = World::trio();
    assert!(matches!(world.restart_empty(1), Err(Rejection::Retriable(_))));
    world.expect("leader 0, in sync 0 1 2");
    world.kill(&[1]);
    assert!(world.restart_empty(1).is_ok());
}

#[test]
fn a_volume_of_another_cluster_and_an_older_build_are_refused() {
    type Change = fn(&mut RegistrationRequest);
    let cases: [(Change, &str); 3] = [
        (|it| it.cluster = Some(ClusterId(8)), "belongs to cluster"),
        (|it| it.broker.max_format_level = FormatLevel::V1, "format level"),
        (|it| it.broker.id = BrokerId(-1), "negative"),
    ];
    for (change, cause) in cases {
        let mut world = World::trio();
        let (before, mut registration) = (world.stored.clone(), world.successor(0));
        change(&mut registration);
        let answer = world.ask(Request::Register(registration));
        assert!(
            matches!(&answer, Err(Rejection::Permanent(why)) if why.contains(cause)),
            "{answer:?}"
        );
        assert_eq!(world.stored, before);
    }
}

#[test]
fn half_the_brokers_are_fenced_only_once_a_standby_has_had_its_chance() {
    let mut world = World::trio();
    world.active.handle_standby(world.now);
    world.judge(&[0, 1], BrokerHealth::Unresponsive);
    world.wait(3900);
    world.expect("leader 0, in sync 0 1 2");
    world.wait(100);
    world.expect("leader 2, in sync 2, eligible 0 1");
}
