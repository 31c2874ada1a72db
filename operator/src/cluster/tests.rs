use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use millrace_metadata::proto::{self, broker_registration::Status};
use millrace_rpc::proto::describe_response;
use serde_json::{Value, json};

use super::consultation::replicas;
use super::racks::Racks;
use super::*;
use crate::fixtures::{cluster, parse};
use crate::link::unanswered;

/// A word a broker: `old` or `new` for its revision, with `-unready`, `-stopping`, `-sidecar` (only
/// another container fails), `-marked` (its node is missed) or `-gated`; or `gone`.
pub(super) fn survey(brokers: &str) -> Survey {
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
    Survey {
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

pub(super) fn described(survey: &mut Survey) -> &mut DescribeResponse {
    survey.described.as_mut().unwrap()
}

#[track_caller]
pub(super) fn assert_step(survey: &Survey, expected: &str) {
    let step = match roll::next_step(survey) {
        roll::Step::Done => "done".to_owned(),
        roll::Step::Wait(verdict) => format!("wait: {}", verdict.message),
        roll::Step::Restart(pods) => {
            format!("delete {:?}", pods.iter().map(|it| it.name_any()).collect::<Vec<_>>())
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
        ("old old old old-stopping", "Waiting for pod b-3 to go"),
        ("old-sidecar old-sidecar old-sidecar", r#"delete ["b-2"]"#),
        ("old-sidecar old-sidecar new", r#"delete ["b-1"]"#),
        ("old old new-sidecar", "Pod b-2 is not ready"),
        ("old-marked old-marked new-marked", "Pod b-0 is not ready"),
        ("old old-gated old", r#"delete ["b-1"]"#),
        ("new new new", "done"),
    ] {
        assert_step(&survey(brokers), step);
    }
}

#[test]
fn a_ready_broker_stops_only_when_all_agree() {
    type Change = fn(&mut Survey);
    let cases: [(Change, &str); 6] = [
        (
            |it| described(it).brokers[2].restart_blocker = "x lags".into(),
            "cannot stop yet: x lags",
        ),
        (|it| described(it).brokers[0].broker = None, "Broker 0 does not answer"),
        (|it| described(it).waiting_for = "recovery".into(), "is waiting: recovery"),
        (|it| it.described = Err(unanswered("refused")), "active coordinator: refused"),
        (|it| it.coordinators.metadata.generation = Some(2), "Waiting for the coordinators"),
        (|it| it.brokers.metadata.generation = Some(2), "Waiting for Kubernetes"),
    ];
    for (change, step) in cases {
        let mut survey = survey("old old old");
        change(&mut survey);
        assert_step(&survey, step);
    }
}

#[test]
fn an_offline_partition_is_not_ready() {
    let mut survey = survey("new new new");
    assert_eq!(health::check(&survey), None);
    described(&mut survey).offline_partitions = 1;
    assert_eq!(health::check(&survey).unwrap().reason, "PartitionsOffline");
}

#[test]
fn a_wait_that_only_the_owner_can_end_says_how() {
    let mut survey = survey("new new new-unready");
    let volume = Some(millrace_ids::VolumeId(0).into());
    described(&mut survey).awaited_volumes =
        vec![describe_response::AwaitedVolume { broker: 2, volume }];
    let verdict = health::check(&survey).unwrap();
    assert_eq!(verdict.reason, "AwaitingBrokers");
    assert!(verdict.message.ends_with("lostVolumes: AAAAAAAAAAAAAAAAAAAAAA (broker 2)."));

    described(&mut survey).awaited_losses = vec![Default::default()];
    assert_eq!(health::check(&survey).unwrap().reason, "DataLossNotAccepted");
}

#[test]
fn brokers_go_only_with_the_coordinators_consent() {
    let Survey { brokers, described, .. } = survey("new new new");
    let stored = |size, waiting_for: &str| {
        described.clone().map(|it| DescribeResponse {
            broker_count: size,
            waiting_for: waiting_for.into(),
            ..it
        })
    };
    assert_eq!(replicas(2, Some(&brokers), &stored(2, "")), 2);
    let mut draining = stored(1, "");
    draining.as_mut().unwrap().brokers[1].replicas = 1;
    assert_eq!(replicas(1, Some(&brokers), &draining), 2);
    assert_eq!(replicas(2, Some(&brokers), &stored(3, "")), 3);
    assert_eq!(replicas(2, Some(&brokers), &stored(2, "recovery")), 3);
    assert_eq!(replicas(2, Some(&brokers), &Err(unanswered(""))), 3);
    assert_eq!(replicas(2, None, &stored(3, "")), 3);
    assert_eq!(replicas(5, Some(&brokers), &Err(unanswered(""))), 5);
}

#[test]
fn topics_wait_until_every_live_broker_is_located() {
    let mut survey = survey("new new new");
    let mut racks = Racks([(0, Some("a".into())), (1, None)].into());
    assert!(!racks.cover(described(&mut survey)));
    described(&mut survey).broker_count = 2;
    assert!(racks.cover(described(&mut survey)), "one that is being emptied gets no replica");
    described(&mut survey).broker_count = 3;
    racks.0.insert(2, Some("c".into()));
    assert!(racks.cover(described(&mut survey)));
    assert!(!racks.cover(&DescribeResponse::default()));

    racks.record(&mut survey.brokers);
    assert_eq!(Racks::recorded(&survey.brokers), racks);
}

#[test]
fn weak_placements_are_warned_of() {
    let (cluster, mut pods) = (cluster(json!({})), survey("new new new").pods);
    assert!(Racks([(0, None), (1, None)].into()).warnings(&cluster, &pods).is_empty());
    pods.brokers.get_mut(&2).unwrap().spec.as_mut().unwrap().node_name = Some("node-0".into());
    let warnings = Racks([(0, Some("a".into())), (1, None)].into()).warnings(&cluster, &pods);
    assert!(warnings[0].starts_with("broker 1 has no rack"), "{warnings:?}");
    assert!(warnings[1].starts_with("brokers 0 and 2 share the node"), "{warnings:?}");
}

#[test]
fn a_pods_trouble_is_quoted() {
    let container = |state: Value, last: Value| {
        json!({ "containerStatuses": [{
            "name": "broker", "image": "", "imageID": "", "ready": false, "restartCount": 1,
            "state": state, "lastState": last,
        }]})
    };
    let waiting = |reason| json!({ "waiting": { "reason": reason, "message": "no luck" } });
    let exit = json!({ "terminated": { "exitCode": 1, "message": "starting\nerror: locked\n" } });
    let unscheduled = json!({ "type": "PodScheduled", "status": "False", "message": "no room" });
    for (status, trouble) in [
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
        assert_eq!(pods::trouble(&pod).unwrap(), trouble);
    }
}
