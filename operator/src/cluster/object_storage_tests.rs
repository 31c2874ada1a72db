//! A bucket's credentials, its status and its conditions, and what a restore leaves alone.

use std::collections::BTreeSet;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::Secret;
use kube::ResourceExt;
use millrace_crds::status::BACKED_UP;
use millrace_crds::{CONFIRM_ANNOTATION, StreamCluster};
use millrace_ids::ClusterId;
use millrace_metadata::mirror::Mirror;
use millrace_metadata::object_storage::{
    ObjectStorageProblem, ObjectStorageStatus, ProblemReason, credentials_file,
};
use millrace_rpc::proto::{DescribeResponse, describe_response};
use serde_json::{Value, json};

use super::bucket_credentials::{self, Observed};
use super::object_storage::{Inputs, ObjectStorageFindings};
use super::restored_mirrors::RestoredMirrors;
use super::status::{self, Findings};
use crate::condition::{Condition, State};
use crate::fixtures::{cluster, day, options};
use crate::objects::secret::Files;

const URL: &str = "s3://streams/events";

fn with_bucket(mut spec: Value) -> StreamCluster {
    spec["objectStorage"] = json!({ "url": format!("{URL}/"), "ambientCredentials": true });
    cluster(spec)
}

fn backed_up() -> ObjectStorageStatus {
    ObjectStorageStatus {
        url: URL.into(),
        generation: 1,
        last_backup_time_ms: Some(0),
        backup_age_ms: Some(5000),
        ..Default::default()
    }
}

fn with_problem(reason: ProblemReason) -> ObjectStorageStatus {
    ObjectStorageStatus { problems: vec![ObjectStorageProblem::new(reason, "Why.")], ..backed_up() }
}

fn running(object_storage: ObjectStorageStatus) -> DescribeResponse {
    let (cluster_id, object_storage) = (Some(ClusterId(1).into()), Some(object_storage));
    DescribeResponse { cluster_id, object_storage, ..Default::default() }
}

fn inputs(described: Option<&DescribeResponse>) -> Inputs<'_> {
    Inputs { described, credentials_fault: None, is_delivering: false, now: day(0) }
}

/// Writes the status of a pass that has otherwise found `outcome`, and returns its condition.
fn pass(cluster: &mut StreamCluster, inputs: Inputs<'_>, outcome: Condition) -> Condition {
    let object_storage = Some(ObjectStorageFindings::new(cluster, inputs));
    let findings = Findings { object_storage, ..Findings::default() };
    let mut report = status::plan(cluster, &options(), findings, Ok(outcome)).report;
    report.condition.record(&mut report.status.progress, 1, day(0));
    cluster.status = Some(report.status);
    report.condition
}

fn healthy_pass(cluster: &mut StreamCluster, described: Option<&DescribeResponse>) -> Condition {
    pass(cluster, inputs(described), Condition::ready(""))
}

fn backup_condition(cluster: &StreamCluster) -> Option<String> {
    let condition = cluster.status.as_ref()?.progress.condition(BACKED_UP)?;
    Some(format!("{} {}", condition.status, condition.reason))
}

#[test]
fn each_report_gives_its_conditions() {
    use ProblemReason::{AwaitingUpgrade, BucketUnavailable, Detaching, NotBucketOwner};
    use State::{Ready, Reconciling, Stalled};
    let unattached = |reason| ObjectStorageStatus { generation: 0, ..with_problem(reason) };
    let first = ObjectStorageStatus { last_backup_time_ms: None, ..backed_up() };
    let late = ObjectStorageStatus { backup_age_ms: Some(151_000), ..backed_up() };
    let partial = ObjectStorageStatus { topics_not_backed_up_count: 1, ..backed_up() };
    let restoring = ObjectStorageStatus { restoring_partitions: 1, ..first.clone() };
    for (reported, state, reason, backup) in [
        (backed_up(), Ready, "Ready", "True BackedUp"),
        (partial, Ready, "Ready", "True TopicsLeftOut"),
        (first, Ready, "Ready", "False AwaitingBackup"),
        (late, Ready, "Ready", "False BackupLate"),
        (restoring, Reconciling, "Restoring", "False AwaitingBackup"),
        (with_problem(BucketUnavailable), Ready, "Ready", "False BucketUnavailable"),
        (
            unattached(BucketUnavailable),
            Reconciling,
            "BucketUnavailable",
            "False BucketUnavailable",
        ),
        (unattached(AwaitingUpgrade), Ready, "Ready", "False AwaitingUpgrade"),
        (with_problem(Detaching), Reconciling, "Detaching", "False Detaching"),
        (with_problem(NotBucketOwner), Stalled, "NotBucketOwner", "False NotBucketOwner"),
    ] {
        let mut cluster = with_bucket(json!({}));
        let condition = healthy_pass(&mut cluster, Some(&running(reported)));
        assert_eq!((condition.state, condition.reason), (state, reason), "{backup}");
        assert_eq!(backup_condition(&cluster).unwrap(), backup);
    }
}

#[test]
fn no_backup_is_claimed_without_a_coordinator_that_reports_one() {
    let mut declared = with_bucket(json!({}));
    healthy_pass(&mut declared, Some(&running(backed_up())));
    healthy_pass(&mut declared, None);
    assert_eq!(backup_condition(&declared).unwrap(), "Unknown AwaitingCoordinator");
    assert!(declared.status.as_ref().unwrap().object_storage.is_some());

    let first_release = DescribeResponse { object_storage: None, ..running(backed_up()) };
    healthy_pass(&mut declared, Some(&first_release));
    assert_eq!(backup_condition(&declared).unwrap(), "False AwaitingUpgrade");
    assert_eq!(declared.status.as_ref().unwrap().object_storage, None);

    declared.spec.object_storage = None;
    healthy_pass(&mut declared, Some(&first_release));
    assert_eq!(backup_condition(&declared), None);
}

#[test]
fn backups_change_the_status_once_a_minute_and_a_problem_shows_the_exact_time() {
    let mut cluster = with_bucket(json!({}));
    let after = |second: u32, base| ObjectStorageStatus {
        last_backup_time_ms: Some(i64::from(second) * 1000),
        backup_bytes: second.into(),
        history_bytes: second.into(),
        ..base
    };
    let mut changed_at = Vec::new();
    for second in (0..=130).step_by(10) {
        let before = cluster.status.clone();
        healthy_pass(&mut cluster, Some(&running(after(second, backed_up()))));
        changed_at.extend((cluster.status != before).then_some(second));
    }
    assert_eq!(changed_at, [0, 60, 120]);

    let outage = after(130, with_problem(ProblemReason::BucketUnavailable));
    healthy_pass(&mut cluster, Some(&running(outage)));
    let status = cluster.status.unwrap().object_storage.unwrap();
    assert_eq!(status.last_backup_time.unwrap(), "1970-01-01T00:02:10Z");
}

#[test]
fn a_restore_that_needs_confirmation_stalls_with_the_command_until_it_is_given() {
    let problem = ObjectStorageProblem::new(ProblemReason::OwnerAlive, "é".repeat(2000));
    let problems = vec![problem.confirmed_by("take-over-1".into())];
    let reported = running(ObjectStorageStatus { problems, ..Default::default() });
    let described = DescribeResponse { cluster_id: None, waiting_for: "why".into(), ..reported };
    let mut cluster = with_bucket(json!({ "restore": { "mode": "TakeOver" } }));
    for (annotation, state) in [("", State::Stalled), ("a, take-over-1", State::Reconciling)] {
        cluster.annotations_mut().insert(CONFIRM_ANNOTATION.into(), annotation.into());
        let otherwise = Condition::waiting("AwaitingBrokers", "The coordinator is waiting: why.");
        let condition = pass(&mut cluster, inputs(Some(&described)), otherwise);
        assert_eq!((condition.state, condition.reason), (state, "OwnerAlive"));
        let command = "kubectl -n shop annotate --overwrite streamcluster events \
                       millrace.dev/confirm=take-over-1";
        assert_eq!(condition.message.ends_with(command), state == State::Stalled);
    }
}

#[test]
fn denied_access_is_explained_by_a_missing_secret_or_by_a_delivery() {
    let described = running(with_problem(ProblemReason::BucketAccessDenied));
    let fault = Some(Condition::stalled("InvalidSecret", ""));
    for (credentials_fault, is_delivering, expected) in [
        (None, false, (State::Stalled, "BucketAccessDenied")),
        (None, true, (State::Reconciling, "BucketAccessDenied")),
        (fault, true, (State::Stalled, "InvalidSecret")),
    ] {
        let inputs = Inputs { credentials_fault, is_delivering, ..inputs(Some(&described)) };
        let condition = pass(&mut with_bucket(json!({})), inputs, Condition::ready(""));
        assert_eq!((condition.state, condition.reason), expected);
    }
}

#[test]
fn a_spec_that_disagrees_about_a_drill_stalls() {
    for (restore, is_read_only, reason) in [
        (json!({ "mode": "ReadOnly" }), true, "Ready"),
        (json!({ "mode": "TakeOver" }), false, "Ready"),
        (json!({ "mode": "ReadOnly" }), false, "RestoreModeFixed"),
        (json!({ "mode": "TakeOver" }), true, "RestoreModeFixed"),
        (Value::Null, true, "RestoreModeFixed"),
    ] {
        let described = running(ObjectStorageStatus { is_read_only, ..backed_up() });
        let mut cluster = with_bucket(json!({ "restore": restore }));
        assert_eq!(healthy_pass(&mut cluster, Some(&described)).reason, reason, "{restore}");
    }
}

fn secret(values: &[(&str, &[u8])]) -> Secret {
    let data = values.iter().map(|&(key, bytes)| (key.to_owned(), ByteString(bytes.to_vec())));
    Secret { data: Some(data.collect()), ..Secret::default() }
}

#[test]
fn the_file_has_the_credentials_and_only_the_certificate_of_the_ca() {
    let pem = "-----BEGIN CERTIFICATE-----";
    let keys = secret(&[("AWS_ACCESS_KEY_ID", b"id"), ("AWS_SECRET_ACCESS_KEY", b"hidden\n")]);
    let authority = secret(&[("ca.crt", pem.as_bytes()), ("tls.key", b"hidden")]);
    let text = bucket_credentials::contents(Some(&keys), Some(&authority)).unwrap();
    assert_eq!(
        serde_json::from_str::<Value>(&text).unwrap(),
        json!({ "AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "hidden", "ca.crt": pem })
    );
    assert_eq!(bucket_credentials::contents(None, None).unwrap(), "{}");

    for (credentials, authority, cause) in [
        (secret(&[]), None, "is empty"),
        (secret(&[("KEY", b"hidden\xff")]), None, "\"KEY\" is not UTF-8"),
        (secret(&[("KEY", "hidden".repeat(20_000).as_bytes())]), None, "exceed 64 KiB"),
        (keys, Some(secret(&[("ca.crt", b"hidden")])), "no ca.crt"),
    ] {
        let fault = bucket_credentials::contents(Some(&credentials), authority.as_ref());
        let message = fault.unwrap_err().message;
        assert!(message.contains(cause) && !message.contains("hidden"), "{message}");
    }
}

#[test]
fn a_file_goes_only_once_the_coordinator_has_shown_that_it_is_not_needed() {
    let mut stored = Files::default();
    stored.set("tls.key", "other");
    for url in ["s3://a", "s3://b"] {
        stored.set(&credentials_file(url), format!("old-{url}"));
    }
    let (fresh, missing) = (Ok("new".to_owned()), Err(Condition::stalled("InvalidSecret", "")));
    for (declared, in_use, expected, has_fault) in [
        (None, None, &["old-s3://a", "old-s3://b"][..], false),
        (None, Some(&["s3://a"][..]), &["old-s3://a"], false),
        (None, Some(&[]), &[], false),
        (Some(("s3://a", fresh.clone())), Some(&["s3://a"]), &["new"], false),
        (Some(("s3://c", fresh)), Some(&["s3://a"]), &["new", "old-s3://a"], false),
        (Some(("s3://b", missing)), Some(&[]), &["old-s3://b"], true),
        (Some(("s3://c", Ok("x".repeat(192 << 10)))), Some(&["s3://a"]), &["old-s3://a"], true),
    ] {
        let observed = Observed {
            declared: declared.map(|(url, contents)| (credentials_file(url), contents)),
            in_use: in_use.map(|urls| urls.iter().copied().map(credentials_file).collect()),
        };
        let plan = bucket_credentials::plan(&observed, &stored);
        let texts = BTreeSet::from_iter(plan.files.values().map(String::as_str));
        assert_eq!((&*Vec::from_iter(texts), plan.fault.is_some()), (expected, has_fault));
    }
}

#[test]
fn both_the_attached_and_the_declared_bucket_are_in_use() {
    let cluster = with_bucket(json!({}));
    let mut described = running(ObjectStorageStatus { url: "s3://old".into(), ..backed_up() });
    let both = BTreeSet::from([URL, "s3://old"].map(credentials_file));
    assert_eq!(bucket_credentials::in_use(&cluster, &described), Some(both));
    described.waiting_for = "the brokers' images".into();
    assert_eq!(bucket_credentials::in_use(&cluster, &described), None);
}

#[test]
fn a_restored_mirror_is_kept_until_a_resource_has_claimed_it() {
    let restored = |restored_backup_time_ms, names: &[&str]| {
        let entry = |name: &&str| describe_response::Mirror {
            mirror: Some(Mirror { name: (*name).into(), ..Mirror::default() }),
            progress: None,
        };
        let status = ObjectStorageStatus { restored_backup_time_ms, ..backed_up() };
        DescribeResponse { mirrors: names.iter().map(entry).collect(), ..running(status) }
    };
    let mut record = None;
    for (described, resource, unclaimed) in [
        (restored(None, &["a"]), "", ""),
        (restored(Some(1), &["a", "b", "c"]), "a", "b c"),
        (restored(Some(1), &["a", "b", "c", "later"]), "b", "c"),
        (restored(None, &["a", "b", "c"]), "", "c"),
        (restored(Some(2), &["a", "b"]), "", "a b"),
    ] {
        record = RestoredMirrors::plan(record.as_ref(), &described, |name| name == resource);
        let names = Vec::from_iter(record.iter().flat_map(|record| record.unclaimed.clone()));
        assert_eq!(names.join(" "), unclaimed);
    }
}
