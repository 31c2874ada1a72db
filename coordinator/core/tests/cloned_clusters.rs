//! Clusters and volumes that were cloned, moved or have lost their metadata image.

use std::time::Duration;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::harness::*;

/// A new process on the broker's volume, or on a clone of it, at another address.
fn register_at_new_address(cluster: &mut TestCluster, id: i32) -> Request {
    let mut registration = cluster.new_process(id);
    registration.broker.peer_address = address(id + 50);
    Request::Register(registration)
}

fn retriable_message(response: Result<Response, Rejection>) -> String {
    let Err(Rejection::Retriable(message)) = response else {
        panic!("the request was not retriable: {response:?}")
    };
    message
}

#[test]
fn a_broker_of_a_clone_is_admitted_only_into_a_state_without_the_originals_brokers() {
    let mut clone = TestCluster::three_replicas().next_term();
    let [first, second] = [0, 1].map(|id| register_at_new_address(&mut clone, id));
    assert!(retriable_message(clone.request(first.clone())).ends_with("not heard from broker 1"));
    assert!(retriable_message(clone.request(second.clone())).ends_with("not heard from broker 2"));
    clone.kill(&[2]);
    clone.request(first).unwrap();
    clone.request(second).unwrap();
    let live = clone.stored.brokers().filter(|broker| broker.status == BrokerStatus::Live);
    assert_eq!(Vec::from_iter(live.map(|broker| broker.peer_address)), [address(50), address(51)]);
}

#[test]
fn a_broker_that_has_moved_is_admitted_beside_brokers_that_respond() {
    let mut cluster = TestCluster::three_replicas().next_term();
    cluster.report_health(&[1, 2], BrokerHealth::Alive);
    let request = register_at_new_address(&mut cluster, 0);
    cluster.request(request).unwrap();
}

#[test]
fn a_clone_of_a_volume_waits_until_the_broker_on_the_original_has_ended() {
    let mut cluster = TestCluster::three_replicas();
    let request = register_at_new_address(&mut cluster, 0);
    assert!(
        retriable_message(cluster.request(request.clone()))
            .ends_with("on this volume or a copy of it")
    );
    cluster.kill(&[0]);
    cluster.request(request).unwrap();
}

#[test]
fn a_process_that_is_not_the_coordinators_own_is_never_checked_and_counts_as_gone() {
    let mut checker = HealthChecker::new(INTERVAL);
    checker.handle_state(Moment::default(), TestCluster::three_replicas().stored);
    let mut gone_ms = Vec::new();
    for elapsed_ms in (0..5000).step_by(100) {
        let now = Moment(Duration::from_millis(elapsed_ms));
        for check in checker.poll_checks(now, |broker| broker.id != BrokerId(0)) {
            assert_ne!(check.broker, BrokerId(0));
            checker.handle_outcome(now, &check, CheckOutcome::Responded(Vec::new()));
        }
        let health = checker.poll_report().health.remove(&BrokerId(0));
        gone_ms.extend(health.map(|(_, health)| (elapsed_ms, health)));
    }
    assert_eq!((gone_ms, checker.reachable_brokers()), (vec![(3000, BrokerHealth::Gone)], 2));
}

#[test]
fn a_volume_that_has_lost_its_image_joins_only_the_cluster_that_knows_it() {
    let mut cluster = TestCluster::three_replicas();
    let broker = cluster.new_process(0).broker;
    let request =
        Request::Register(RegistrationRequest { broker, has_lost_image: true, ..registration(0) });

    let mut empty = TestCluster::claim(Default::default(), 1, Vec::new());
    retriable_message(empty.request(request.clone()));
    assert_eq!(empty.stored.id(), None);
    assert!(empty.describe().waiting_for.unwrap().starts_with("broker 0 has logs"));

    let mut other = TestCluster::three_replicas();
    other.kill(&[0]);
    other.restart_empty(0).unwrap();
    let mut stray = request.clone();
    if let Request::Register(registration) = &mut stray {
        registration.broker.incarnation = Incarnation(u64::MAX);
    }
    assert!(matches!(other.request(stray), Err(Rejection::Permanent(_))));

    cluster.request(request).unwrap();
}

#[test]
fn epochs_are_raised_when_no_image_can_confirm_the_store() {
    let mut cluster = TestCluster::bootstrapped(1);
    cluster.create(sized(1, 1)).unwrap();
    let (broker, clean_shutdown_epoch) =
        (cluster.new_process(0).broker, Some(cluster.broker(0).epoch));
    let registration = RegistrationRequest {
        broker,
        clean_shutdown_epoch,
        has_lost_image: true,
        ..registration(0)
    };
    cluster.request(Request::Register(registration)).unwrap();
    cluster.expect("leader 0, ISR 0");
    assert!(cluster.partition().leader_epoch.0 > 1000 && cluster.broker(0).epoch.0 > 1000);
    assert!(cluster.describe().warnings[0].contains("restored from a backup"));
}
