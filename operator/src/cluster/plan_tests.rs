//! The plan of each stage of a pass, and the status that follows from their findings.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use k8s_openapi::api::apps::v1::StatefulSet;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::ResourceExt;
use millrace_crds::{CONFIRM_ANNOTATION, DeletionPolicy};
use millrace_metadata::proto::OwningResource;
use millrace_metadata::{FormatLevel, Loss};
use millrace_rpc::proto::DescribeResponse;
use serde_json::{Value, json};

use super::addresses::Addresses;
use super::cluster_record::ClusterRecord;
use super::coordinator_sync::{Inputs, ObservedForSync, Synced};
use super::listeners::ObservedListeners;
use super::observed::Observed;
use super::operator_rollout::Rollout;
use super::racks::{NodeRack, Racks};
use super::readiness::Pending;
use super::status::{CoordinatorFindings, HealthFindings, PodCounts};
use super::upgrade::Finalization;
use super::*;
use crate::condition::Condition;
use crate::coordinator_client::coordinator_unavailable;
use crate::fixtures::{cluster, day, options, parse, paused, user, validate};
use crate::objects::{Component, deployment, stateful_set};

fn with_status(spec: Value, status: Value) -> StreamCluster {
    StreamCluster { status: Some(parse(status)), ..cluster(spec) }
}

/// The workloads that this spec has created.
fn running(spec: Value) -> Observed {
    let cluster = cluster(spec);
    let validated = validate(&cluster).unwrap();
    Observed {
        brokers: Some(stateful_set::build(&validated, cluster.spec.replicas, None)),
        coordinators: Some(deployment::build(&validated, None)),
        ..Observed::default()
    }
}

fn secured() -> Value {
    json!({ "listeners": [{ "name": "a", "port": 9096, "authentication": { "type": "Scram" } }] })
}

#[test]
fn clients_are_kept_away_until_the_earlier_exposure_is_known() {
    let declared = cluster(json!({}));
    assert!(effective_spec::plan(&declared, &Observed::default()).exposure.is_none());

    let earlier = Exposure::of(&cluster(secured()).spec);
    let record =
        ClusterRecord { encoded_exposure: Some(earlier.encode()), ..ClusterRecord::default() };
    assert!(record.plan(None, Some(earlier.clone())).annotations.is_empty());
    assert_eq!(record.plan(Some("id"), Some(Exposure::default())).annotations.len(), 2);
    let spec = effective_spec::plan(&declared, &Observed { record, ..Observed::default() });
    assert_eq!(spec.kept_listeners.as_ref(), Some(&earlier.listeners));
    assert_eq!((spec.exposure, spec.stall.unwrap().reason), (Some(earlier), "ChangeNotConfirmed"));

    let from_first_release = with_status(json!({}), json!({ "clusterId": "id" }));
    assert!(effective_spec::plan(&from_first_release, &running(json!({}))).exposure.is_some());
}

#[test]
fn one_ready_cluster_at_a_time_rolls_to_a_new_operator() {
    let outdated = with_status(json!({}), json!({ "clusterId": "id" }));
    let failed = with_status(json!({}), json!({ "clusterId": "id", "operatorRollout": "old" }));
    let pinned = with_status(json!({ "image": "mine" }), json!({ "clusterId": "id" }));
    let other = || Some(Arc::new(cluster(json!({}))));
    // The revision, and whether the cluster is held back, is rolling, and takes the turn.
    for (cluster, was_ready, rolling_cluster, expected) in [
        (&outdated, true, None, ("new", false, true, true)),
        (&outdated, false, None, ("unknown", true, false, false)),
        (&outdated, true, other(), ("unknown", true, false, false)),
        (&paused(outdated.clone()), true, None, ("unknown", true, false, false)),
        (&failed, false, other(), ("new", false, true, false)),
        (&pinned, true, None, ("pinned", false, false, false)),
    ] {
        let observed = operator_rollout::Observed { was_ready, has_turn: false, rolling_cluster };
        let plan =
            operator_rollout::plan(cluster, "new".into(), Some(&StatefulSet::default()), &observed);
        assert_eq!(
            (&*plan.revision, plan.hold.is_some(), plan.is_rolling, plan.takes_turn),
            expected
        );
    }
}

fn released_volume(policy: &str, annotations: Value) -> PersistentVolume {
    parse(json!({
        "metadata": { "name": "v", "annotations": annotations },
        "spec": { "claimRef": { "name": "c", "uid": "u" }, "persistentVolumeReclaimPolicy": policy },
        "status": { "phase": "Released" },
    }))
}

#[test]
fn a_cluster_starts_empty_beside_its_old_volumes_only_once_that_is_confirmed() {
    let volumes = [released_volume("Retain", json!({ "millrace.dev/cluster-id": "id" }))];
    let obstacle = |cluster: &StreamCluster| {
        let plan = preflight::plan(
            cluster,
            &options(),
            "home",
            &Observed::default(),
            &Rollout::default(),
            &volumes,
        );
        plan.err().map(|condition| condition.reason)
    };
    let mut cluster = cluster(json!({}));
    assert_eq!(obstacle(&cluster), Some("ChangeNotConfirmed"));
    cluster.annotations_mut().insert(CONFIRM_ANNOTATION.into(), "lost-id".into());
    assert_eq!(obstacle(&cluster), None);
}

#[test]
fn a_volume_gets_its_former_reclaim_policy_back_only_from_an_applied_spec() {
    let cluster = cluster(json!({ "storage": { "deletionPolicy": "Delete" } }));
    let retained = reclaim::plan_patch(
        &cluster,
        &released_volume("Delete", json!({})),
        "id",
        DeletionPolicy::Retain,
    );
    assert_eq!(retained["spec"]["persistentVolumeReclaimPolicy"], "Retain");
    let volume = released_volume("Retain", retained["metadata"]["annotations"].clone());
    let restored = reclaim::plan_patch(&cluster, &volume, "id", DeletionPolicy::Delete);
    assert_eq!(restored["spec"]["persistentVolumeReclaimPolicy"], "Delete");
    let policies = [false, true].map(|is_applied| reclaim::policy_in_effect(&cluster, is_applied));
    assert_eq!(policies, [None, Some(DeletionPolicy::Delete)]);
}

fn plan_listeners(
    cluster: &StreamCluster,
    observed: &Observed,
    admits_clients: bool,
) -> Result<listeners::Plan, Condition> {
    let found = ObservedListeners {
        secrets: BTreeMap::new(),
        node_addresses: [(0, "10.0.0.1".to_owned())].into(),
        certificates_loaded: BTreeMap::new(),
        now: Instant::now(),
    };
    listeners::plan(&validate(cluster).unwrap(), observed, found, admits_clients)
}

#[test]
fn external_services_wait_until_clients_are_admitted_and_draining_brokers_keep_theirs() {
    let outside = json!({ "name": "out", "port": 9096, "type": "NodePort", "tls": {}, "authentication": { "type": "Scram" } });
    let cluster = cluster(
        json!({ "replicas": 3, "listeners": [{ "name": "plain", "port": 9092 }, outside] }),
    );
    let (validated, observed) = (validate(&cluster).unwrap(), running(json!({ "replicas": 4 })));
    // Each broker has a Service for each open listener. The others are the headless and bootstrap ones.
    for (admits_clients, service_count, node) in
        [(false, 4 + 2, None), (true, 8 + 3, Some("10.0.0.1"))]
    {
        let endpoints = plan_listeners(&cluster, &observed, admits_clients).unwrap().endpoints;
        assert_eq!(endpoints[1].brokers[0].node.as_deref(), node);
        let network = network::plan_open(&validated, "home", &observed.pods, &endpoints);
        assert_eq!(network.kept_services.unwrap().len(), service_count);
    }
    let closed = network::plan_closed(&validated, "home");
    assert!(
        closed.kept_services.is_none()
            && closed.policies.iter().all(|(_, policy)| policy.is_some())
    );
}

#[test]
fn a_listener_without_its_certificate_stalls_the_spec() {
    let tls = json!({ "certificateSecretRef": { "name": "public" } });
    let cluster = cluster(json!({ "listeners": [{ "name": "a", "port": 9096, "tls": tls }] }));
    let plan = plan_listeners(&cluster, &Observed::default(), true);
    assert_eq!(plan.err().unwrap().reason, "InvalidCertificate");
}

#[test]
fn the_coordinator_gets_the_racks_of_the_declared_brokers() {
    let cluster = cluster(json!({ "replicas": 3 }));
    let (validated, addresses) = (validate(&cluster).unwrap(), Addresses::default());
    let finalization = Finalization::After(Duration::from_secs(1));
    let inputs =
        Inputs { spec: Ok(&validated), addresses: &addresses, finalization, exposure: None };
    let recorded = Racks((0..4).map(|id| (id, Some("old".to_owned()))).collect());
    let nodes = [
        (0, NodeRack::Label(Some("new".into()))),
        (1, NodeRack::Forbidden),
        (2, NodeRack::Label(None)),
    ];
    let found = ObservedForSync { nodes: nodes.into(), max_format_level: None };
    let coordinator_sync::Plan::ApplySpec { request, .. } =
        coordinator_sync::plan(&cluster, &inputs, &recorded, &found)
    else {
        panic!("the spec is valid")
    };
    let spec = request.spec.unwrap();
    assert_eq!(
        BTreeMap::from_iter(spec.racks),
        [(0, "new".to_owned()), (1, "old".to_owned())].into()
    );
    assert_eq!((request.finalize_after_ms, spec.is_secured), (Some(1000), None));
}

#[test]
fn a_spec_that_is_withheld_stops_the_finalization_while_a_rollback_is_possible() {
    let (invalid, addresses) = (Condition::stalled("InvalidSpec", ""), Addresses::default());
    let inputs = Inputs {
        spec: Err(&invalid),
        addresses: &addresses,
        finalization: Finalization::AwaitsSpec,
        exposure: None,
    };
    for rollback_possible in [false, true] {
        let mut cluster = cluster(json!({}));
        cluster.status.get_or_insert_default().versions.get_or_insert_default().rollback_possible =
            rollback_possible;
        let plan =
            coordinator_sync::plan(&cluster, &inputs, &Racks::default(), &Default::default());
        assert!(
            matches!(plan, coordinator_sync::Plan::Withhold { stops_finalization, .. } if stops_finalization == rollback_possible)
        );
    }
}

#[test]
fn a_recreated_user_keeps_the_old_credentials_only_while_it_can_replace_them() {
    let (cluster, mut resource) = (cluster(json!({})), user(json!({})));
    let claims = |resource: &_, uid: &str| {
        let owner = OwningResource { uid: uid.into(), ..Default::default() };
        garbage_collection::claims_user(resource, &cluster, &owner, "alice")
    };
    assert!(claims(&resource, "earlier"));
    let progress = &mut resource.status.get_or_insert_default().progress;
    Condition::stalled("InvalidSpec", "").record(progress, 1, day(0));
    assert_eq!([claims(&resource, "user-uid"), claims(&resource, "earlier")], [true, false]);
}

#[test]
fn a_new_image_is_checked_once_and_a_failed_check_is_repeated_later() {
    let (cluster, observed) = (cluster(json!({ "image": "new" })), running(json!({})));
    let validated = validate(&cluster).unwrap();
    let changes =
        images::changes(&validated, observed.brokers.as_ref(), observed.coordinators.as_ref());
    let plan = |changes: &[_], pods: &[_], may_retry| {
        images::plan(&validated, changes, FormatLevel::V2, pods, may_retry)
    };
    let summary =
        |plan: images::Plan| (plan.delete.len(), plan.create.is_some(), plan.hold.is_some());
    let mut pods = [plan(&changes, &[], true).create.unwrap()];
    assert_eq!(summary(plan(&changes, &pods, true)), (0, false, true));
    assert_eq!(summary(plan(&[], &pods, true)), (1, false, false));
    pods[0].status = Some(parse(json!({ "phase": "Failed" })));
    assert_eq!(summary(plan(&changes, &pods, false)), (0, false, true));
    assert_eq!(summary(plan(&changes, &pods, true)), (1, true, true));
}

#[test]
fn held_workloads_keep_their_image_and_still_grow() {
    let (cluster, observed) =
        (cluster(json!({ "image": "new", "replicas": 5 })), running(json!({})));
    let described = Err(coordinator_unavailable(""));
    let synced =
        Synced { racks: Racks::default(), rejection: None, recovery_rejection: None, described };
    for (keeps_pod_templates, image) in [(true, "millrace:test"), (false, "new")] {
        let (rollout, addresses) = (&Rollout::default(), &Addresses::default());
        let inputs = workloads::Inputs {
            synced: &synced,
            rollout,
            addresses,
            accepted_spec: None,
            keeps_pod_templates,
        };
        let planned = workloads::plan(&validate(&cluster).unwrap(), &observed, &inputs);
        for workload in [json!(planned.brokers), json!(planned.coordinators)] {
            assert_eq!(workload["spec"]["template"]["spec"]["containers"][0]["image"], image);
        }
        assert_eq!(planned.brokers.spec.unwrap().replicas, Some(5));
    }
}

#[test]
fn the_condition_names_the_most_urgent_of_the_pending_things() {
    let (waiting, stalled) = (
        |reason| Some(Condition::waiting(reason, "")),
        |reason| Some(Condition::stalled(reason, "")),
    );
    let none = Pending::default;
    for (pending, reason) in [
        (none(), "Ready"),
        (Pending { is_opening: true, ..none() }, "AwaitingAddresses"),
        (Pending { address: Some(String::new()), resize: waiting("Resize"), ..none() }, "Resize"),
        (Pending { restart: waiting("Restart"), resize: waiting("Resize"), ..none() }, "Restart"),
        (Pending { restart: waiting("Restart"), resize: stalled("Resize"), ..none() }, "Resize"),
        (Pending { restart: waiting("Restart"), image_hold: waiting("Image"), ..none() }, "Image"),
        (Pending { resize: stalled("Resize"), image_hold: waiting("Image"), ..none() }, "Resize"),
    ] {
        assert_eq!(
            readiness::condition(&tests::workloads("new new new"), 3, &[], pending).reason,
            reason
        );
    }
}

#[test]
fn a_pass_that_ends_early_keeps_what_it_did_not_get_to() {
    let before =
        json!({ "clusterId": "id", "replicas": 1, "activeCoordinator": "c", "warnings": ["old"] });
    let cluster = with_status(json!({}), before);
    let findings = Findings {
        omissions_stall: Some(Condition::stalled("ChangeNotConfirmed", "")),
        do_clocks_disagree: Some(true),
        pod_counts: Some(PodCounts { all: 3, ready: 2 }),
        ..Findings::default()
    };
    let failure = Condition::stalled("RefusedByKubernetes", "");
    let report = status::plan(&cluster, &options(), findings, Err(failure.clone())).report;
    assert_eq!((report.condition, report.status.replicas), (failure, Some(3)));
    assert_eq!(report.status.active_coordinator.as_deref(), Some("c"));
    assert_eq!(report.status.progress.warnings, ["old", certificates::CLOCK_WARNING]);
    assert_eq!(report.status.selector, Some(Component::Broker.selector_text(&cluster)));
}

#[test]
fn another_cluster_id_than_the_recorded_one_is_reported_as_lost_data() {
    for (id, reason) in [("recorded", "Ready"), ("other", "DataLost")] {
        let findings = Findings {
            recorded_cluster_id: Some("recorded".into()),
            coordinator: Some(CoordinatorFindings {
                cluster_id: Some(id.into()),
                ..Default::default()
            }),
            ..Findings::default()
        };
        let plan =
            status::plan(&cluster(json!({})), &options(), findings, Ok(Condition::ready("")));
        assert_eq!(plan.report.condition.reason, reason);
    }
}

#[test]
fn the_turn_to_roll_ends_when_the_cluster_is_ready() {
    for (condition, ends) in
        [(Condition::waiting("RollingRestart", ""), false), (Condition::ready(""), true)]
    {
        let rollout =
            Some(Rollout { revision: "new".into(), is_rolling: true, ..Rollout::default() });
        let findings = Findings { rollout, ..Findings::default() };
        let plan = status::plan(&cluster(json!({})), &options(), findings, Ok(condition));
        assert_eq!(
            (plan.ends_rollout_turn, plan.report.status.operator_rollout.is_none()),
            (ends, ends)
        );
    }
}

#[test]
fn work_in_progress_brings_the_next_pass_sooner_and_each_change_gets_one_event() {
    let plan = |cluster: &StreamCluster,
                described: &DescribeResponse,
                are_certificates_changing| {
        let health =
            HealthFindings::new(cluster, None, described, Finalization::Never, Vec::new(), day(0));
        let findings =
            Findings { health: Some(health), are_certificates_changing, ..Findings::default() };
        status::plan(cluster, &options(), findings, Ok(Condition::ready("")))
    };
    let (mut cluster, idle) = (cluster(json!({})), DescribeResponse::default());
    let losses = vec![Loss { id: "a".into(), is_certain: true, ..Loss::default() }];
    let busy = DescribeResponse { moves: Some(Default::default()), losses, ..idle.clone() };
    for (described, are_certificates_changing, seconds) in
        [(&idle, false, 15), (&busy, false, 2), (&busy, true, 1)]
    {
        assert_eq!(
            plan(&cluster, described, are_certificates_changing).recheck_after.as_secs(),
            seconds
        );
    }
    let first = plan(&cluster, &busy, false);
    assert_eq!(
        Vec::from_iter(first.events.iter().map(|event| event.reason)),
        ["MovingReplicas", "RecordsLost"]
    );
    cluster.status = Some(first.report.status);
    assert!(plan(&cluster, &busy, false).events.is_empty());
}

fn created_at(name: &str, time: &str) -> Value {
    json!({ "metadata": { "name": name, "creationTimestamp": format!("2026-01-01T{time}:00Z") }, "spec": {} })
}

/// Created at 01:00 and deleted at 05:00.
fn deleted_cluster(policy: &str) -> StreamCluster {
    let mut cluster = created_at("events", "01:00");
    cluster["metadata"]["deletionTimestamp"] = json!("2026-01-01T05:00:00Z");
    cluster["spec"] = json!({ "storage": { "deletionPolicy": policy } });
    parse(cluster)
}

#[test]
fn data_is_deleted_only_if_nothing_speaks_against_it() {
    let nothing = deletion::Observed::default;
    let beside =
        |time| deletion::Observed { clusters: vec![parse(created_at("other", time))], ..nothing() };
    let mut orphaning = deleted_cluster("Delete");
    orphaning.finalizers_mut().push("orphan".into());
    for (cluster, observed, expected) in [
        (deleted_cluster("Delete"), nothing(), "delete"),
        (deleted_cluster("Delete"), beside("04:49"), "delete"),
        (deleted_cluster("Delete"), beside("04:51"), "keep and warn"),
        (
            deleted_cluster("Delete"),
            deletion::Observed { is_definition_deleted: true, ..nothing() },
            "keep and warn",
        ),
        (
            deleted_cluster("Delete"),
            deletion::Observed { grace_period_end: Some(day(1)), ..nothing() },
            "wait",
        ),
        (deleted_cluster("Retain"), nothing(), "keep"),
        (orphaning, nothing(), "keep"),
    ] {
        let plan = match deletion::plan(&cluster, &observed) {
            Ok(deletion::Plan::DeleteData) => "delete",
            Ok(deletion::Plan::KeepData(None)) => "keep",
            Ok(deletion::Plan::KeepData(Some(_))) => "keep and warn",
            Err(_) => "wait",
        };
        assert_eq!(plan, expected);
    }
}

#[test]
fn a_cluster_that_never_ran_deletes_only_the_claims_that_it_created() {
    let [old, new] = [0, 1].map(|id| stateful_set::claim_name("events-broker", id));
    let claims = [(&*old, "00:00"), (&new, "02:00"), ("a-copy", "02:00")]
        .map(|(name, time)| parse(created_at(name, time)));
    let mut cluster = deleted_cluster("Delete");
    let (deleted, is_any_kept) = deletion::plan_claims(&cluster, claims.to_vec());
    assert_eq!(
        (Vec::from_iter(deleted.iter().map(|claim| claim.name_any())), is_any_kept),
        (vec![new], true)
    );
    cluster.status.get_or_insert_default().cluster_id = Some("id".into());
    let (deleted, is_any_kept) = deletion::plan_claims(&cluster, claims.to_vec());
    assert_eq!((deleted.len(), is_any_kept), (2, false));
}
