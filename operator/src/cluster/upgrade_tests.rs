//! Upgrades, rollbacks, losses and faults.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use millrace_crds::Upgrade;
use millrace_metadata::{DiskCondition, FormatLevel, Loss};
use millrace_rpc::proto::DescribeResponse;
use serde_json::{Value, json, to_value};

use super::images::Outcome;
use super::tests::{assert_step, described, workloads};
use super::upgrade::Finalization;
use super::workloads::ObservedWorkloads;
use super::*;
use crate::Versions;
use crate::condition::Condition;
use crate::fixtures::{cluster, day, parse, validate};
use crate::objects::{Component, deployment, image_check, stateful_set};

const HOUR: Duration = Duration::from_secs(3600);

fn coordinator(deleted_at: Option<&str>, status: Value) -> Pod {
    parse(json!({ "metadata": { "name": "c", "deletionTimestamp": deleted_at }, "status": status }))
}

/// A pod whose container of that name is in this state.
fn pod_with(container: &str, state: Value) -> Pod {
    let status = json!({
        "name": container, "image": "", "imageID": "", "ready": false, "restartCount": 0,
        "state": state,
    });
    parse(json!({
        "metadata": { "name": "p", "labels": { "controller-revision-hash": "new" } },
        "spec": { "containers": [{ "name": container, "image": "old" }] },
        "status": { "containerStatuses": [status] },
    }))
}

fn exited(code: i32, message: &str) -> Value {
    json!({ "terminated": { "exitCode": code, "message": message } })
}

#[test]
fn no_broker_restarts_until_the_last_old_coordinator_has_gone() {
    for brokers in ["old old old", "old old old-unready"] {
        let mut rolling = workloads(brokers);
        rolling.coordinators.status.as_mut().unwrap().updated_replicas = Some(1);
        assert_step(&rolling, "Waiting for the coordinators");

        let mut ending = workloads(brokers);
        ending.pods.coordinators = vec![coordinator(None, json!({})); 2];
        ending.pods.coordinators.push(coordinator(Some("2026-01-01T00:00:20Z"), json!({})));
        assert_step(&ending, "An old pod is stopping");
        // Its node is dead, so it will never be seen to stop.
        ending.now += HOUR;
        assert_step(&ending, r#"delete ["b-2"]"#);
    }
}

#[test]
fn an_unready_broker_goes_first_if_the_coordinators_lack_room() {
    let unscheduled = json!({ "conditions": [{ "type": "PodScheduled", "status": "False" }] });
    for (brokers, step) in [("old old-unready old", r#"["b-1"]"#), ("old old old", "coordinators")]
    {
        let mut workloads = workloads(brokers);
        workloads.coordinators.status.as_mut().unwrap().updated_replicas = Some(1);
        workloads.pods.coordinators = vec![coordinator(None, unscheduled.clone())];
        assert_step(&workloads, step);
    }
}

#[test]
fn the_delay_runs_only_while_every_pod_is_as_the_spec_says() {
    let is_rolled_out = |workloads: &ObservedWorkloads| {
        upgrade::is_rolled_out(
            &workloads.brokers,
            &workloads.coordinators,
            &workloads.pods,
            workloads.now,
        )
    };
    assert!(is_rolled_out(&workloads("new new new")));
    assert!(!is_rolled_out(&workloads("new old new")));
    let (mut brokers, mut coordinators) = (workloads("new new new"), workloads("new new new"));
    brokers.brokers.metadata.generation = Some(2);
    coordinators.coordinators.metadata.generation = Some(2);
    assert!(!is_rolled_out(&brokers) && !is_rolled_out(&coordinators));

    let (default, never) = (Upgrade::default(), Upgrade { finalize_after: "Never".into() });
    assert_eq!(Finalization::decide(Some(&default), true).delay(), Some(HOUR));
    assert_eq!(Finalization::decide(Some(&default), false).delay(), None);
    assert_eq!(Finalization::decide(Some(&never), true).delay(), None);
    assert_eq!(Finalization::decide(None, true).delay(), None);
}

#[test]
fn the_status_of_a_pending_upgrade_stays_the_same_while_the_delay_runs() {
    let config = [("clock.jump.hold.ms", "1"), ("num.partitions", "1")];
    let config = config.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
    let status = |before, now, finalize_in| {
        let versions = Versions {
            format_level: Some(FormatLevel::V1),
            is_rollback_possible: true,
            finalize_in: Some(finalize_in),
            ..Versions::of(&DescribeResponse::default())
        };
        upgrade::status(versions, Finalization::After(HOUR), Some(&config), before, now).unwrap()
    };
    let first = status(None, day(0), HOUR);
    assert_eq!(first.finalize_at, Some((day(0) + HOUR).to_string()));
    assert_eq!(first.waiting_settings, ["clock.jump.hold.ms"]);
    let late = Duration::from_millis(1700);
    assert_eq!(status(Some(&first), day(0) + HOUR / 2 + late, HOUR / 2), first);
    assert_ne!(status(Some(&first), day(0) + HOUR / 2, HOUR), first, "the delay began again");
}

#[test]
fn each_new_image_is_checked_once_and_only_above_the_first_level() {
    let running = cluster(json!({}));
    let running = validate(&running).unwrap();
    let (brokers, coordinators) =
        (stateful_set::build(&running, 3, None), deployment::build(&running, None));
    let only_brokers = json!({ "spec": { "containers": [{ "name": "broker", "image": "b" }] } });
    for (spec, expected) in [
        (json!({ "replicas": 5, "image": "millrace:test" }), vec![]),
        (json!({ "image": "a" }), vec!["a"]),
        (json!({ "podTemplate": only_brokers }), vec!["b"]),
        (json!({ "image": "a", "podTemplate": only_brokers }), vec!["a", "b"]),
    ] {
        let edited = cluster(spec);
        let changes =
            images::changes(&validate(&edited).unwrap(), Some(&brokers), Some(&coordinators));
        let images = images::to_check(&changes, FormatLevel::V2);
        assert_eq!(Vec::from_iter(images.iter().map(|(_, image)| image)), expected);
        assert!(images::to_check(&changes, FormatLevel::V1).is_empty());
    }
}

#[test]
fn the_checking_pod_is_no_coordinator_and_has_no_credentials() {
    let secrets = json!([{ "name": "registry" }]);
    let cluster = cluster(json!({ "podTemplate": { "spec": { "imagePullSecrets": secrets } } }));
    let build = |image: &str| {
        let images = [(Component::Coordinator, image.to_owned())];
        image_check::build(&validate(&cluster).unwrap(), &images, FormatLevel::V2)
    };
    let pod = to_value(build("a")).unwrap();
    assert_eq!(pod["metadata"]["labels"]["app.kubernetes.io/component"], "image-check");
    assert_eq!(pod["spec"]["containers"][0]["args"], json!(["format-level", "--require=2"]));
    assert_eq!(pod["spec"]["imagePullSecrets"], secrets);
    assert_eq!(pod["spec"]["automountServiceAccountToken"], false);
    assert!(pod["spec"]["volumes"].is_null());
    assert!(image_check::is_same_check(&build("a"), &build("a")));
    assert!(!image_check::is_same_check(&build("a"), &build("b")));
}

#[test]
fn an_image_that_is_too_old_is_told_from_one_that_does_not_start() {
    let images = [(Component::Coordinator, "x".to_owned())];
    let outcome = |state| images::outcome(&pod_with("coordinator", state), &images);
    assert_eq!(outcome(exited(0, "")), Outcome::Supported);
    for words in [
        "error: unrecognized subcommand 'format-level'\n\nUsage: millrace",
        "error: this build supports format levels up to 2, and not 3",
    ] {
        assert_eq!(outcome(exited(2, words)), Outcome::TooOld("x".into()));
    }
    assert!(matches!(outcome(exited(2, "sh: no such file")), Outcome::Failed(_)));
    assert!(matches!(outcome(exited(137, "")), Outcome::Failed(_)));
    let unpulled = outcome(json!({ "waiting": { "reason": "ErrImagePull", "message": "no" } }));
    assert_eq!(unpulled, Outcome::Pending("Pod p cannot start: ErrImagePull: no".into()));
}

#[test]
fn a_rejected_image_changes_no_pod_and_lets_the_size_change() {
    let (before, after) = (cluster(json!({ "image": "new" })), cluster(json!({ "image": "old" })));
    let running = stateful_set::build(&validate(&before).unwrap(), 3, None);
    let mut wanted = stateful_set::build(&validate(&after).unwrap(), 5, Some(&running));
    stateful_set::keep_template(&mut wanted, &running);
    assert_eq!(wanted, stateful_set::build(&validate(&before).unwrap(), 5, Some(&running)));
}

#[test]
fn an_old_image_on_kept_volumes_is_named_as_the_cause() {
    let mut workloads = workloads("new new new");
    assert_eq!(images::find_too_old(&workloads), None);
    let words = "error: the cluster's format level is 2, and this build supports only 1\n";
    workloads.pods.brokers.insert(0, pod_with("broker", exited(1, words)));
    let condition = images::find_too_old(&workloads).unwrap();
    assert_eq!((condition.state, condition.reason), (State::Stalled, "ImageTooOld"));
    workloads.brokers.status.as_mut().unwrap().update_revision = Some("fixed".into());
    assert_eq!(images::find_too_old(&workloads), None, "the roll is about to replace it");
}

fn loss(id: &str, is_certain: bool) -> Loss {
    Loss { id: id.to_owned(), is_certain, range_count: 1, ..Loss::default() }
}

#[test]
fn a_loss_stays_in_the_status_until_the_spec_names_it() {
    let both = losses::status(&[], &[loss("a", true), loss("b", false)], &[]);
    assert_eq!(losses::status(&both, &[], &[]), both, "the coordinator has forgotten them");
    assert_eq!(losses::status(&both, &[loss("b", false)], &["a".to_owned()]), both[1..]);

    let many = Vec::from_iter((0..63).map(|number| loss(&number.to_string(), false)));
    let bounded = losses::status(&both, &many, &[]);
    assert_eq!((bounded.len(), bounded[0].id.as_str()), (64, "a"));
}

#[test]
fn faults_show_in_the_condition_or_in_the_warnings() {
    type Change = fn(&mut DescribeResponse);
    let cases: [(Change, _, _, _); 8] = [
        (|_| {}, State::Ready, "Ready", 0),
        (|response| response.losses = vec![loss("a", false)], State::Ready, "Ready", 0),
        (
            |response| response.losses = vec![loss("a", true)],
            State::Stalled,
            "LossNotAcknowledged",
            0,
        ),
        (
            |response| response.brokers[1].set_disk(DiskCondition::Full),
            State::Stalled,
            "DiskUnhealthy",
            1,
        ),
        (
            |response| response.brokers[1].set_disk(DiskCondition::Failing),
            State::Stalled,
            "DiskUnhealthy",
            1,
        ),
        (|response| response.brokers[1].set_disk(DiskCondition::Slow), State::Ready, "Ready", 1),
        (|response| response.brokers[1].corrupt_ranges = 2, State::Ready, "Ready", 1),
        (|response| response.under_min_isr_partitions = 2, State::Reconciling, "WritesRejected", 1),
    ];
    for (change, state, reason, warnings) in cases {
        let mut workloads = workloads("old old old");
        change(described(&mut workloads));
        let losses = losses::status(&[], &described(&mut workloads).losses, &[]);
        let waiting = Condition::waiting("AwaitingBrokers", "");
        let waiting = faults::explain(waiting, described(&mut workloads), &losses);
        assert_eq!(waiting.reason == "DiskUnhealthy", reason == "DiskUnhealthy");
        let condition = faults::explain(Condition::ready(""), described(&mut workloads), &losses);
        assert_eq!((condition.state, condition.reason), (state, reason));
        assert_eq!(faults::warnings(described(&mut workloads)).count(), warnings, "{reason}");
        assert_step(&workloads, r#"delete ["b-2"]"#);
    }
}
