use std::collections::BTreeSet;

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::jiff::Timestamp;
use millrace_metadata::proto::{self, broker_registration::Status};
use millrace_rpc::proto::{DescribeResponse, describe_response};
use serde_json::{Value, json};

use super::addresses::{AddressPlan, Addresses, BrokerEndpoint, ListenerEndpoints};
use super::certificate_delivery::{ProbeResult, Step};
use super::*;
use crate::fixtures::{cluster, parse};

/// Broker N's Service has the node port 3000N, and the bootstrap Service has 30009. `hosts` are the
/// brokers' nodes and load balancers; `-` means none.
fn endpoints(mut listener: Value, hosts: &[&str]) -> ListenerEndpoints {
    let service = |port: i32, host: &str| {
        let ingress = Vec::from_iter((host != "-").then(|| json!({ "hostname": host })));
        Some(parse(json!({
            "metadata": { "name": format!("s{port}") },
            "spec": { "ports": [{ "port": 1, "nodePort": 30000 + port }] },
            "status": { "loadBalancer": { "ingress": ingress } },
        })))
    };
    let endpoint = |(id, host): (i32, &&str)| BrokerEndpoint {
        service: service(id, host),
        node: (*host != "-").then(|| (*host).to_owned()),
        is_new: *host == "-",
    };
    (listener["name"], listener["port"]) = (json!("out"), json!(9093));
    let brokers = (0..).zip(hosts).map(endpoint).collect();
    ListenerEndpoints {
        listener: parse(listener),
        own_ca: None,
        is_direct: false,
        bootstrap: service(9, "all"),
        brokers,
    }
}

fn plan_for(endpoints: ListenerEndpoints, before: &AddressPlan, lagging: &[&str]) -> AddressPlan {
    let mut cluster = cluster(json!({}));
    cluster.status.get_or_insert_default().listeners = before.statuses.clone();
    let lagging = lagging.iter().map(ToString::to_string).collect();
    addresses::plan(&cluster, &[endpoints], &before.addresses, &lagging)
}

/// What the brokers advertise, and then the bootstrap servers.
fn advertised(plan: &AddressPlan) -> String {
    let brokers = plan
        .addresses
        .declared()
        .into_iter()
        .map(|address| format!("{}:{} ", address.host, address.port));
    let bootstrap = plan.statuses.iter().map(|status| format!("| {}", status.bootstrap_servers));
    brokers.chain(bootstrap).collect()
}

#[test]
fn each_type_advertises_what_works_from_where_its_clients_are() {
    for (listener, expected) in [
        (json!({}), "| events-bootstrap.shop.svc:9093"),
        (json!({ "advertisedHost": "B{id}" }), "b0:19093 b1:19093 | b0:19093,b1:19093"),
        (json!({ "type": "NodePort" }), "a:30000 fd00::1:30001 | a:30009,[fd00::1]:30009"),
        (json!({ "type": "NodePort", "advertisedHost": "k" }), "k:30000 k:30001 | k:30000,k:30001"),
        (json!({ "type": "LoadBalancer" }), "a:9093 fd00::1:9093 | all:9093"),
        (
            json!({ "type": "LoadBalancer", "advertisedHost": "k", "advertisedPort": "99+{id}" }),
            "k:99 k:100 | k:99,k:100",
        ),
    ] {
        let planned =
            plan_for(endpoints(listener, &["a", "fd00:0::1"]), &AddressPlan::default(), &[]);
        assert_eq!((&*advertised(&planned), planned.awaited), (expected, None));
    }
}

#[test]
fn a_brokers_own_service_is_advertised_once_it_is_routed_and_certified() {
    let direct =
        |hosts| ListenerEndpoints { is_direct: true, ..endpoints(json!({ "tls": {} }), hosts) };
    let hosts = addresses::hosts(&cluster(json!({})), &[direct(&["-"])], &Addresses::default());
    assert!(hosts.contains("events-broker0.shop.svc"), "{hosts:?}");
    let planned = plan_for(direct(&["a", "-", "a"]), &AddressPlan::default(), &["events-broker-2"]);
    assert_eq!(advertised(&planned), "events-broker0.shop.svc:9093 ");
    assert!(planned.awaited.is_some());
}

#[test]
fn a_broker_without_an_address_is_awaited_and_keeps_its_last() {
    let balanced = |hosts| endpoints(json!({ "type": "LoadBalancer" }), hosts);
    let pending = plan_for(balanced(&["a", "-"]), &AddressPlan::default(), &[]);
    assert_eq!(advertised(&pending), "a:9093 | all:9093");
    assert!(pending.awaited.as_ref().unwrap().contains("describe service s1"));
    assert_eq!(
        advertised(&plan_for(balanced(&["-", "b"]), &pending, &[])),
        "a:9093 b:9093 | all:9093"
    );

    let mut brokers = StatefulSet::default();
    pending.addresses.record(&mut brokers);
    assert_eq!(Addresses::recorded(&brokers), pending.addresses);
}

#[test]
fn a_new_host_is_named_by_the_certificate_before_it_is_advertised() {
    let on = |hosts| endpoints(json!({ "type": "NodePort", "tls": {} }), hosts);
    let before = plan_for(on(&["a", "b"]), &AddressPlan::default(), &[]);
    let hosts = addresses::hosts(&cluster(json!({})), &[on(&["a", "c"])], &before.addresses);
    assert!(["a", "b", "c", "*.events-brokers.shop.svc"].iter().all(|host| hosts.contains(*host)));
    for (nodes, lagging, expected, is_awaited) in [
        (&["a", "b"], &["events-broker-1"][..], "a:30000 b:30001 | a:30009,b:30009", false),
        (&["a", "c"], &["events-broker-1"], "a:30000 b:30001 | a:30009,b:30009", true),
        (&["a", "c"], &["events-broker-0"], "a:30000 c:30001 | a:30009,b:30009", true),
        (&["a", "c"], &[], "a:30000 c:30001 | a:30009,c:30009", false),
    ] {
        let planned = plan_for(on(nodes), &before, lagging);
        assert_eq!((&*advertised(&planned), planned.awaited.is_some()), (expected, is_awaited));
    }
}

#[test]
fn a_pod_that_shows_an_earlier_certificate_is_never_taken_on_trust() {
    let at = |second| Timestamp::from_second(second).unwrap();
    // The certificate is from second 100.
    for (created, touched, result, now, step) in [
        (0, None, ProbeResult::Latest, 101, Step::UpToDate),
        (0, None, ProbeResult::Previous, 101, Step::Touch),
        (0, Some(101), ProbeResult::Previous, 102, Step::Wait),
        (0, Some(101), ProbeResult::Previous, 900, Step::Touch),
        (0, Some(99), ProbeResult::NoResponse, 101, Step::Touch),
        (0, Some(101), ProbeResult::NoResponse, 200, Step::Wait),
        (0, Some(101), ProbeResult::NoResponse, 300, Step::UpToDate),
        (100, None, ProbeResult::NoResponse, 101, Step::Wait),
    ] {
        let annotations = touched.map(|second| json!({ "millrace.dev/refreshed": at(second) }));
        let pod =
            json!({ "metadata": { "creationTimestamp": at(created), "annotations": annotations } });
        let found = certificate_delivery::plan(&parse(pod), result, at(100), None, at(now));
        assert_eq!(found, step, "at {now}");
    }
    let after_lagging = |now| {
        let pod = parse(json!({ "metadata": { "creationTimestamp": at(200) } }));
        certificate_delivery::plan(&pod, ProbeResult::NoResponse, at(100), Some(at(900)), at(now))
    };
    assert_eq!([901, 1100].map(after_lagging), [Step::Wait, Step::UpToDate]);
}

#[test]
fn a_cluster_is_closed_only_once_its_last_open_broker_has_restarted() {
    let broker = |names: &&[&str]| {
        let listener = |name: &&str| proto::AdvertisedListener {
            name: (*name).into(),
            authenticates: *name != "plain",
            ..Default::default()
        };
        let listeners = names.iter().map(listener).collect();
        let broker = proto::BrokerRegistration {
            listeners,
            status: Status::Live.into(),
            ..Default::default()
        };
        describe_response::Broker { broker: Some(broker), ..Default::default() }
    };
    type Names = &'static [&'static str];
    let cases: [(&[Names], Names, bool); 4] = [
        (&[], &[], false),
        (&[&["a"], &[]], &[], false),
        (&[&["a"], &["a", "plain"]], &["a"], false),
        (&[&["a", "b"], &["a"]], &["a"], true),
    ];
    for (brokers, served, is_closed) in cases {
        let described = DescribeResponse {
            brokers: brokers.iter().map(broker).collect(),
            ..Default::default()
        };
        let served = BTreeSet::from_iter(served.iter().map(ToString::to_string));
        assert_eq!(coordinator_sync::registered_listeners(&described), (served, is_closed));
    }
}
