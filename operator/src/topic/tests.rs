use millrace_rpc::proto::admin_rejection::Reason;
use millrace_rpc::proto::{AdminRejection, AdminResult};
use serde_json::{Value, json};

use super::plan::request;
use super::*;
use crate::attachment::{CLUSTER_NOT_FOUND, is_attached};
use crate::condition::{Condition, State};
use crate::coordinator_client::coordinator_unavailable;
use crate::fixtures::{cluster, observed_cluster, parse, paused};

fn topic(mut spec: Value) -> StreamTopic {
    spec["clusterRef"]["name"] = json!("events");
    let metadata = json!({ "name": "orders", "namespace": "shop", "uid": "u", "generation": 2 });
    parse(json!({ "metadata": metadata, "spec": spec }))
}

#[test]
fn a_bad_spec_stalls_before_the_coordinator_hears_of_it() {
    for (spec, reason, cause) in [
        (json!({ "config": { "retention.mss": 1 } }), "InvalidConfig", "\"retention.ms\""),
        (json!({ "config": { "retention.ms": [1] } }), "InvalidConfig", "must be a string"),
        (json!({ "topicName": ".." }), "InvalidName", ".."),
    ] {
        let condition = request(&topic(spec)).unwrap_err();
        assert_eq!((condition.state, condition.reason), (State::Stalled, reason));
        assert!(condition.message.contains(cause), "{condition:?}");
    }
}

#[test]
fn a_reference_to_another_namespace_does_not_attach_to_a_namesake() {
    let cluster = cluster(json!({}));
    assert!(is_attached(&topic(json!({ "clusterRef": { "namespace": "shop" } })), &cluster));
    assert!(!is_attached(&topic(json!({ "clusterRef": { "namespace": "bank" } })), &cluster));
}

#[test]
fn a_topic_keeps_its_status_while_the_coordinator_is_unavailable() {
    for (before, generation, is_kept) in [
        (Condition::ready(""), 2, true),
        (Condition::ready(""), 1, false),
        (Condition::stalled("InvalidReplicationFactor", ""), 2, true),
        (Condition::stalled(CLUSTER_NOT_FOUND, ""), 2, false),
    ] {
        let mut topic = topic(json!({}));
        let progress = &mut topic.status.get_or_insert_default().progress;
        before.record(progress, generation, Timestamp::UNIX_EPOCH);
        assert_eq!(
            keeps_previous_status(&topic, &coordinator_unavailable("")),
            is_kept,
            "{before:?}"
        );
        assert!(!keeps_previous_status(&topic, &Condition::stalled(CLUSTER_NOT_FOUND, "")));
    }
}

/// A topic whose status has the id `a` and 12 partitions.
fn created_topic() -> StreamTopic {
    let status = Some(parse(json!({ "topicId": "a", "partitions": 12 })));
    StreamTopic { status, ..topic(json!({})) }
}

#[test]
fn a_topic_is_applied_with_its_owner_unless_it_is_paused() {
    let observed = || Ok(observed_cluster(cluster(json!({}))));
    let Plan::Apply(_, request) = plan::plan(&created_topic(), observed()) else {
        panic!("the topic is applied")
    };
    assert_eq!((&*request.topic.unwrap().name, &*request.owner.unwrap().uid), ("orders", "u"));
    let Plan::Report(report) = plan::plan(&paused(created_topic()), observed()) else {
        panic!("the topic is paused")
    };
    assert_eq!((report.condition.reason, report.status.partitions), ("Paused", Some(12)));
}

#[test]
fn a_missing_cluster_detaches_the_topic_and_a_wait_does_not() {
    for (condition, expected) in [
        (Condition::stalled(CLUSTER_NOT_FOUND, ""), (None, Some("a"), None)),
        (Condition::waiting("AwaitingCluster", ""), (Some("a"), None, Some(12))),
    ] {
        let Plan::Report(Report { status, .. }) = plan::plan(&created_topic(), Err(condition))
        else {
            panic!("there is no cluster")
        };
        assert_eq!(
            (status.topic_id.as_deref(), status.previous_topic_id.as_deref(), status.partitions),
            expected
        );
    }
}

#[test]
fn the_condition_follows_the_partitions() {
    let created = AdminResult { partitions: 12, ..Default::default() };
    for (result, state, reason) in [
        (created.clone(), State::Ready, "Ready"),
        (
            AdminResult { changing_partitions: 1, ..created.clone() },
            State::Reconciling,
            "MovingReplicas",
        ),
        (
            AdminResult { under_min_isr_partitions: 1, ..created.clone() },
            State::Reconciling,
            "WritesRejected",
        ),
        (
            AdminResult { unwritable_partitions: 1, ..created.clone() },
            State::Reconciling,
            "WritesRejected",
        ),
        (AdminResult { offline_partitions: 1, ..created }, State::Reconciling, "PartitionsOffline"),
    ] {
        let Report { status, condition } = plan::report(&topic(json!({})), result, None);
        assert_eq!(
            (condition.state, condition.reason, status.partitions),
            (state, reason, Some(12))
        );
    }
}

#[test]
fn a_rejection_leaves_the_facts_in_the_status() {
    for (reason, state) in [
        (Reason::InvalidReplicationFactor, State::Stalled),
        (Reason::AwaitingBrokers, State::Reconciling),
    ] {
        let rejection = Some(AdminRejection { reason: reason.into(), message: "why".into() });
        let result = AdminResult { rejection, ..Default::default() };
        let Report { status, condition } = plan::report(&created_topic(), result, None);
        assert_eq!(
            (condition.state, &*condition.message, status.partitions),
            (state, "why", Some(12))
        );
    }
}

#[test]
fn a_new_topic_id_is_reported_ahead_of_an_expired_certificate() {
    let result = AdminResult { id: Some(millrace_ids::TopicId(1).into()), ..Default::default() };
    let reason = |topic| plan::report(&topic, result.clone(), Some("it expired")).condition.reason;
    assert_eq!(
        [reason(created_topic()), reason(topic(json!({})))],
        ["DataLost", "CertificateExpired"]
    );
}

#[test]
fn a_topic_is_deleted_only_if_nothing_speaks_against_it() {
    use deletion::Observed;
    use deletion::Plan::{Delete, Release};

    let (new_cluster, mut running) = (cluster(json!({})), cluster(json!({})));
    running.status.get_or_insert_default().cluster_id = Some("id".into());
    let in_grace_period =
        || Observed { grace_period_end: Some(Timestamp::MAX), ..Observed::default() };
    for (policy, cluster, observed, expected) in [
        ("Delete", &running, Observed::default(), Ok(Delete)),
        ("Delete", &running, in_grace_period(), Err("Deleting")),
        ("Delete", &running, Observed { has_successor: true, ..in_grace_period() }, Ok(Release)),
        (
            "Delete",
            &running,
            Observed { is_definition_deleted: true, ..Observed::default() },
            Ok(Release),
        ),
        ("Delete", &new_cluster, Observed::default(), Ok(Release)),
        ("Retain", &running, in_grace_period(), Ok(Release)),
    ] {
        let plan = deletion::plan(&topic(json!({ "deletionPolicy": policy })), cluster, &observed);
        assert_eq!(plan.map_err(|condition| condition.reason), expected);
    }
    assert_eq!(deletion::outcome(Release, Err(coordinator_unavailable(""))), Ok(()));
    assert_eq!(
        deletion::outcome(Delete, Err(coordinator_unavailable(""))).unwrap_err().reason,
        "Deleting"
    );
}
