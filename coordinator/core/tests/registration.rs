//! Bootstrapping a cluster, and registering and fencing brokers.

use std::sync::Arc;

use millrace_coordinator_core::*;
use millrace_ids::*;
use millrace_metadata::*;

use crate::harness::*;

fn register(cluster: &mut TestCluster, id: i32) -> Result<Response, Rejection> {
    cluster.request(Request::Register(registration(id)))
}

#[test]
fn a_cluster_is_bootstrapped_when_all_its_brokers_are_registering() {
    let mut cluster = TestCluster::claim(Arc::default(), 2, Vec::new());
    assert!(matches!(register(&mut cluster, 0), Err(Rejection::Retriable(_))));
    cluster.wait(11_000);
    assert!(
        matches!(register(&mut cluster, 1), Err(Rejection::Retriable(_))),
        "the request of broker 0 has expired"
    );
    assert_eq!(cluster.stored.id(), None);
    assert_eq!(register(&mut cluster, 0), Ok(Response::Registered(cluster.identity(0))));
    assert_eq!(cluster.stored.id(), Some(CLUSTER));
    assert_ne!(cluster.broker(0).epoch, cluster.broker(1).epoch);
}

#[test]
fn a_process_keeps_its_epoch_and_its_successor_fences_it() {
    let mut cluster = TestCluster::three_replicas();
    let first = cluster.identity(0);
    cluster.report_health(&[0], BrokerHealth::Unresponsive);
    cluster.report_health(&[0], BrokerHealth::Alive);
    assert_eq!(register(&mut cluster, 0), Ok(Response::Registered(first)));
    assert_eq!(cluster.broker(0).status, BrokerStatus::Live);
    cluster.restart_unclean(0);
    assert_eq!(cluster.broker(0).epoch, BrokerEpoch(4));
    assert!(matches!(cluster.request(Request::BeginShutdown(first)), Err(Rejection::Permanent(_))));

    let reports = [(BrokerId(0), (first.epoch, BrokerHealth::Gone))].into();
    cluster.active.handle_report(HealthReport { health: reports, ..HealthReport::default() });
    cluster.run_effects();
    assert_eq!(
        cluster.broker(0).status,
        BrokerStatus::Live,
        "that report was about the previous process"
    );
}

#[test]
fn a_live_brokers_id_is_not_given_to_another_volume() {
    let mut cluster = TestCluster::three_replicas();
    assert!(matches!(cluster.restart_empty(1), Err(Rejection::Retriable(_))));
    cluster.expect("leader 0, ISR 0 1 2");
    cluster.kill(&[1]);
    assert!(cluster.restart_empty(1).is_ok());
}

#[test]
fn a_volume_of_another_cluster_and_an_older_build_are_rejected() {
    type Change = fn(&mut RegistrationRequest);
    let cases: [(Change, &str); 3] = [
        (|request| request.cluster = Some(ClusterId(8)), "belongs to cluster"),
        (|request| request.broker.max_format_level = FormatLevel::V1, "format level"),
        (|request| request.broker.id = BrokerId(-1), "negative"),
    ];
    for (change, cause) in cases {
        let mut cluster = TestCluster::three_replicas();
        let (before, mut registration) = (cluster.stored.clone(), cluster.new_process(0));
        change(&mut registration);
        let response = cluster.request(Request::Register(registration));
        assert!(
            matches!(&response, Err(Rejection::Permanent(message)) if message.contains(cause)),
            "{response:?}"
        );
        assert_eq!(cluster.stored, before);
    }
}

#[test]
fn half_the_brokers_are_fenced_only_once_a_standby_has_had_its_chance() {
    let mut cluster = TestCluster::three_replicas();
    cluster.active.handle_standby(cluster.now);
    cluster.report_health(&[0, 1], BrokerHealth::Unresponsive);
    cluster.wait(3900);
    cluster.expect("leader 0, ISR 0 1 2");
    cluster.wait(100);
    cluster.expect("leader 2, ISR 2, ELR 0 1");
}
