use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use millrace_ids::ClusterId;
use millrace_metadata::proto::{self, broker_registration::Status};
use millrace_rpc::proto::{DescribeResponse, describe_response};
use serde_json::{Value, json};

use super::coordinator_sync::replicas;
use super::pods::Pods;
use super::racks::Racks;
use super::workloads::ObservedWorkloads;
use super::*;
use crate::coordinator_client::coordinator_unavailable;
use crate::fixtures::{cluster, parse};

/// Takes one word for each broker: `gone`, or its revision `old` or `new`. A revision may end in
/// `-unready`, `-stopping`, `-sidecar` (only another container fails), `-marked` (its node is
/// unreachable) or `-gated`.
pub(super) fn workloads(brokers: &str) -> ObservedWorkloads {
    let pod = |(id, word): (i32, &str)| {
        let (revision, state) = word.split_once('-').unwrap_or((word, "ready"));
        let ready = if matches!(state, "unready" | "sidecar") { "False" } else { "True" };
        let pod_ready = if matches!(state, "marked" | "gated") { "False" } else { ready };
        let reason = (state == "gated").then_some("ReadinessGatesNotReady");
        let broker = json!({
            "name": "broker", "image": "", "imageID": "", "restartCount": 0,
            "ready": state != "unready",
        });
        let pod = parse(json!({
            "metadata": {
                "name": format!("b-{id}"),
                "labels": { "controller-revision-hash": revision },
                "deletionTimestamp": (state == "stopping").then_some("2026-01-01T00:00:00Z"),
            },
            "spec": { "containers": [], "nodeName": format!("node-{id}") },
            "status": { "containerStatuses": [broker], "conditions": [
                { "type": "Ready", "status": pod_ready, "reason": reason },
                { "type": "ContainersReady", "status": ready },
            ]},
        }));
        (word != "gone").then_some((id, pod))
    };
    let live = |id| describe_response::Broker {
        broker: Some(proto::BrokerRegistration {
            id,
            status: Status::Live.into(),
            ..Default::default()
        }),
        ..Default::default()
    };
    let workload = |replicas: i32, status: Value| {
        let spec = json!({ "replicas": replicas, "selector": {}, "template": {} });
        json!({ "metadata": { "generation": 1 }, "spec": spec, "status": status })
    };
    let set = json!({ "observedGeneration": 1, "replicas": 3, "updateRevision": "new" });
    let deployment =
        json!({ "observedGeneration": 1, "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2 });
    ObservedWorkloads {
        name: "b".into(),
        now: "2026-01-01T00:00:00Z".parse().unwrap(),
        brokers: parse(workload(3, set)),
        coordinators: parse(workload(2, deployment)),
        pods: Pods {
            brokers: (0..).zip(brokers.split(' ')).filter_map(pod).collect(),
            coordinators: Vec::new(),
            image_checks: Vec::new(),
        },
        described: Ok(DescribeResponse {
            cluster_id: Some(ClusterId(1).into()),
            brokers: (0..3).map(live).collect(),
            broker_count: 3,
            ..Default::default()
        }),
    }
}

pub(super) fn described(workloads: &mut ObservedWorkloads) -> &mut DescribeResponse {
    workloads.described.as_mut().unwrap()
}

#[track_caller]
pub(super) fn assert_step(workloads: &ObservedWorkloads, expected: &str) {
    let step = match rolling_restart::plan(workloads) {
        rolling_restart::Step::Done => "done".to_owned(),
        rolling_restart::Step::Wait(condition) => format!("wait: {}", condition.message),
        rolling_restart::Step::Restart(pods) => {
            format!("delete {:?}", pods.iter().map(|pod| pod.name_any()).collect::<Vec<_>>())
        }
    };
    assert!(step.contains(expected), "expected {expected}, got {step}");
}

#[test]
fn brokers_restart_one_at_a_time_and_the_unready_first() {
    for (brokers, step) in [
        ("old old old", r#"delete ["b-2"]"#),
        ("old old old-stopping", "Pod b-2 is stopping"),
        ("old old gone", "Pod b-2 does not exist"),
        ("old old new-unready", "Pod b-2 is not ready"),
        ("old old new", r#"delete ["b-1"]"#),
        ("old-unready old old-unready", r#"delete ["b-2", "b-0"]"#),
        ("old old old old-stopping", "Waiting for pod b-3 to be deleted"),
        ("old-sidecar old-sidecar old-sidecar", r#"delete ["b-2"]"#),
        ("old-sidecar old-sidecar new", r#"delete ["b-1"]"#),
        ("old old new-sidecar", "Pod b-2 is not ready"),
        ("old-marked old-marked new-marked", "Pod b-0 is not ready"),
        ("old old-gated old", r#"delete ["b-1"]"#),
        ("new new new", "done"),
    ] {
        assert_step(&workloads(brokers), step);
    }
}

#[test]
fn a_ready_broker_stops_only_when_all_agree() {
    type Change = fn(&mut ObservedWorkloads);
    let cases: [(Change, &str); 6] = [
        (
            |workloads| described(workloads).brokers[2].restart_blocker = "x lags".into(),
            "cannot stop yet: x lags",
        ),
        (|workloads| described(workloads).brokers[0].broker = None, "Broker 0 does not respond"),
        (|workloads| described(workloads).waiting_for = "recovery".into(), "is waiting: recovery"),
        (
            |workloads| workloads.described = Err(coordinator_unavailable("refused")),
            "active coordinator: refused",
        ),
        (
            |workloads| workloads.coordinators.metadata.generation = Some(2),
            "Waiting for the coordinators",
        ),
        (|workloads| workloads.brokers.metadata.generation = Some(2), "Waiting for Kubernetes"),
    ];
    for (change, step) in cases {
        let mut workloads = workloads("old old old");
        change(&mut workloads);
        assert_step(&workloads, step);
    }
}

#[test]
fn an_offline_partition_is_not_ready() {
    let mut workloads = workloads("new new new");
    assert_eq!(health::check(&workloads), None);
    described(&mut workloads).offline_partitions = 1;
    assert_eq!(health::check(&workloads).unwrap().reason, "PartitionsOffline");
}

#[test]
fn a_wait_that_only_an_administrator_can_end_says_how() {
    let mut workloads = workloads("new new new-unready");
    let volume = Some(millrace_ids::VolumeId(0).into());
    described(&mut workloads).awaited_volumes =
        vec![describe_response::AwaitedVolume { broker: 2, volume }];
    let condition = health::check(&workloads).unwrap();
    assert_eq!(condition.reason, "AwaitingBrokers");
    assert!(condition.message.ends_with("lostVolumes: AAAAAAAAAAAAAAAAAAAAAA (broker 2)."));

    described(&mut workloads).awaited_losses = vec![Default::default()];
    assert_eq!(health::check(&workloads).unwrap().reason, "DataLossNotAccepted");
}

#[test]
fn brokers_are_removed_only_once_the_coordinator_has_drained_them() {
    let ObservedWorkloads { brokers, described, .. } = workloads("new new new");
    let stored = |size, waiting_for: &str| {
        described.clone().map(|response| DescribeResponse {
            broker_count: size,
            waiting_for: waiting_for.into(),
            ..response
        })
    };
    assert_eq!(replicas(2, Some(&brokers), &stored(2, "")), 2);
    let mut draining = stored(1, "");
    draining.as_mut().unwrap().brokers[1].replicas = 1;
    assert_eq!(replicas(1, Some(&brokers), &draining), 2);
    assert_eq!(replicas(2, Some(&brokers), &stored(3, "")), 3);
    assert_eq!(replicas(2, Some(&brokers), &stored(2, "recovery")), 3);
    assert_eq!(replicas(2, Some(&brokers), &Err(coordinator_unavailable(""))), 3);
    assert_eq!(replicas(2, None, &stored(3, "")), 3);
    assert_eq!(replicas(5, Some(&brokers), &Err(coordinator_unavailable(""))), 5);
}

#[test]
fn topics_wait_until_every_live_broker_is_located() {
    let mut workloads = workloads("new new new");
    let mut racks = Racks([(0, Some("a".into())), (1, None)].into());
    assert!(!racks.cover(described(&mut workloads)));
    described(&mut workloads).broker_count = 2;
    assert!(racks.cover(described(&mut workloads)), "one that is being emptied gets no replica");
    described(&mut workloads).broker_count = 3;
    racks.0.insert(2, Some("c".into()));
    assert!(racks.cover(described(&mut workloads)));
    assert!(!racks.cover(&DescribeResponse::default()));

    racks.record(&mut workloads.brokers);
    assert_eq!(Racks::recorded(&workloads.brokers), racks);
}

#[test]
fn weak_placements_are_warned_of() {
    let (cluster, mut pods) = (cluster(json!({})), workloads("new new new").pods);
    assert!(Racks([(0, None), (1, None)].into()).warnings(&cluster, &pods).is_empty());
    pods.brokers.get_mut(&2).unwrap().spec.as_mut().unwrap().node_name = Some("node-0".into());
    let warnings = Racks([(0, Some("a".into())), (1, None)].into()).warnings(&cluster, &pods);
    assert!(warnings[0].starts_with("broker 1 has no rack"), "{warnings:?}");
    assert!(warnings[1].starts_with("brokers 0 and 2 share the node"), "{warnings:?}");
}

#[test]
fn the_reason_why_a_pod_is_not_ready_is_quoted() {
    let container = |state: Value, last: Value| {
        json!({ "containerStatuses": [{
            "name": "broker", "image": "", "imageID": "", "ready": false, "restartCount": 1,
            "state": state, "lastState": last,
        }]})
    };
    let waiting = |reason| json!({ "waiting": { "reason": reason, "message": "no luck" } });
    let exit = json!({ "terminated": { "exitCode": 1, "message": "starting\nerror: locked\n" } });
    let unscheduled = json!({ "type": "PodScheduled", "status": "False", "message": "no room" });
    for (status, unready_reason) in [
        (json!({ "conditions": [unscheduled] }), "Pod p cannot be scheduled: no room"),
        (
            container(waiting("ErrImagePull"), json!({})),
            "Pod p cannot start: ErrImagePull: no luck",
        ),
        (
            container(waiting("CrashLoopBackOff"), exit.clone()),
            "Pod p exited with code 1: error: locked",
        ),
        (container(json!({ "running": {} }), exit), "Pod p is not ready yet."),
    ] {
        let pod: Pod = parse(json!({ "metadata": { "name": "p" }, "status": status }));
        assert_eq!(pods::unready_reason(&pod).unwrap(), unready_reason);
    }
}
