//! Reports on a cluster's bucket, and forwards an administrator's confirmation to the coordinator.

use std::collections::BTreeMap;
use std::sync::LazyLock;
use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{self as meta, Time};
use k8s_openapi::jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;
use millrace_crds::status::BACKED_UP;
use millrace_crds::{
    CONFIRM_ANNOTATION, ObjectStorageProblemStatus, ObjectStorageStatus, RestoreMode,
    StreamCluster, StreamClusterStatus,
};
use millrace_metadata::object_storage::{
    self as reported, DEFAULT_BACKUP_INTERVAL, OBJECT_STORAGE_LEVEL, ObjectStorageProblem,
    ProblemReason,
};
use millrace_rpc::proto::DescribeResponse;

use crate::condition::{Condition, State};
use crate::coordinator_client::CoordinatorClient;
use crate::{Versions, confirmation};

/// Each change of the status is a write to the API server, so figures that change with every backup
/// are refreshed only this often.
const REFRESH_AFTER: SignedDuration = SignedDuration::from_secs(60);
/// A backup is late once it is older than three intervals and this. The alert has the same limit.
const LATE_MARGIN: Duration = Duration::from_secs(120);
/// A condition's message is truncated, and must have room left for the command that confirms.
const MAX_PROBLEM_BYTES: usize = 700;

/// What the earlier stages of a pass have found.
pub(super) struct Inputs<'a> {
    /// Absent if no coordinator responds.
    pub described: Option<&'a DescribeResponse>,
    /// Why the declared bucket's credentials cannot reach the pods.
    pub credentials_fault: Option<Condition>,
    /// Whether some pods may not have the latest credentials yet.
    pub is_delivering: bool,
    pub now: Timestamp,
}

pub(super) struct ObjectStorageFindings {
    status: Option<ObjectStorageStatus>,
    /// The condition `BackedUp`, which a cluster without a bucket does not have.
    backed_up: Option<meta::Condition>,
    /// Why the cluster is not ready, if object storage is a reason.
    obstacle: Option<Condition>,
    /// Whether a problem keeps a new cluster from starting, and so explains every other wait.
    blocks_bootstrap: bool,
}

/// The coordinator forgets a confirmation when its term ends, so every pass sends it again for as
/// long as the problem lasts. That also retries a request that has failed.
pub(super) async fn confirm(
    cluster: &StreamCluster,
    coordinator: &CoordinatorClient,
    described: &DescribeResponse,
) {
    let mut problems = described.object_storage.iter().flat_map(|status| &status.problems);
    let Some(problem) = problems.find(|problem| is_confirmed(cluster, problem)) else { return };
    if let Err(failure) = coordinator.confirm(problem.confirmation.clone()).await {
        let (namespace, name) = (cluster.namespace(), cluster.name_any());
        tracing::warn!(namespace, cluster = name, cause = failure.message, "cannot confirm");
    }
}

fn is_confirmed(cluster: &StreamCluster, problem: &ObjectStorageProblem) -> bool {
    !problem.confirmation.is_empty() && confirmation::is_given(cluster, &problem.confirmation)
}

impl ObjectStorageFindings {
    pub(super) fn new(cluster: &StreamCluster, inputs: Inputs<'_>) -> Self {
        let before = cluster.status.as_ref().and_then(|status| status.object_storage.as_ref());
        // A coordinator that is still recovering may not know its bucket yet.
        let described = (inputs.described)
            .filter(|found| found.object_storage.is_some() || found.waiting_for.is_empty());
        let (status, backup, obstacle) = match described {
            None => (before.cloned(), Backup::unknown(), None),
            Some(described @ DescribeResponse { object_storage: None, .. }) => {
                (None, Backup::not_begun(described), None)
            }
            Some(described @ DescribeResponse { object_storage: Some(reported), .. }) => (
                Some(status(reported, before)),
                Backup::of(cluster, reported),
                obstacle(cluster, described, reported, inputs.is_delivering),
            ),
        };
        let has_bucket = status.is_some() || cluster.spec.object_storage.is_some();
        Self {
            status,
            backed_up: has_bucket.then(|| backup.into_condition(cluster, inputs.now)),
            blocks_bootstrap: obstacle.is_some()
                && described.is_some_and(|described| described.cluster_id.is_none()),
            obstacle: inputs.credentials_fault.or(obstacle),
        }
    }

    /// Combines these findings with the condition that the rest of the pass has found.
    pub(super) fn explain(&self, otherwise: Condition) -> Condition {
        let Some(obstacle) = self.obstacle.clone() else { return otherwise };
        // A partition that is being restored neither serves nor has a full ISR.
        let is_restoring = self.status.as_ref().is_some_and(|found| found.restoring_partitions > 0);
        let is_consequence = (self.blocks_bootstrap && otherwise.reason == "AwaitingBrokers")
            || (is_restoring && matches!(otherwise.reason, "PartitionsOffline" | "WritesRejected"));
        match (obstacle.state, otherwise.state) {
            _ if is_consequence => obstacle,
            (State::Stalled, _) | (_, State::Ready) => obstacle.combine_with(otherwise),
            _ => otherwise,
        }
    }

    pub(super) fn record(self, status: &mut StreamClusterStatus) {
        status.object_storage = self.status;
        status.progress.conditions.retain(|condition| condition.type_ != BACKED_UP);
        status.progress.conditions.extend(self.backed_up);
    }
}

fn status(
    reported: &reported::ObjectStorageStatus,
    before: Option<&ObjectStorageStatus>,
) -> ObjectStorageStatus {
    let time = |ms: i64| Some(format!("{:.0}", Timestamp::from_millisecond(ms).ok()?));
    let number = |count: u64| i64::try_from(count).unwrap_or(i64::MAX);
    let problem = |problem: &ObjectStorageProblem| ObjectStorageProblemStatus {
        reason: problem.reason().camel_case_name(),
        message: problem.message.clone(),
        confirmation: Some(problem.confirmation.clone()).filter(|value| !value.is_empty()),
    };
    let current = ObjectStorageStatus {
        url: reported.url.clone(),
        generation: number(reported.generation),
        read_only: reported.is_read_only,
        last_backup_time: reported.last_backup_time_ms.and_then(time),
        topics_not_backed_up: reported.topics_not_backed_up.clone(),
        topics_not_backed_up_count: reported.topics_not_backed_up_count.into(),
        restoring_partitions: reported.restoring_partitions.into(),
        restored_backup_time: reported.restored_backup_time_ms.and_then(time),
        history_bytes: number(reported.history_bytes),
        backup_bytes: number(reported.backup_bytes),
        problems: reported.problems.iter().map(problem).collect(),
    };
    match before {
        Some(before) if is_recent_enough(before, &current) => before.clone(),
        _ => current,
    }
}

/// Whether only the figures that change with every backup differ, and those not by much.
fn is_recent_enough(before: &ObjectStorageStatus, current: &ObjectStorageStatus) -> bool {
    let with_old_figures = ObjectStorageStatus {
        last_backup_time: before.last_backup_time.clone(),
        history_bytes: before.history_bytes,
        backup_bytes: before.backup_bytes,
        ..current.clone()
    };
    if with_old_figures != *before {
        return false;
    }
    let time = |status: &ObjectStorageStatus| -> Option<Timestamp> {
        status.last_backup_time.as_ref()?.parse().ok()
    };
    match (time(before), time(current)) {
        (Some(old), Some(new)) if old != new => {
            old < new && new.duration_since(old) < REFRESH_AFTER
        }
        // The history grows even while no backup completes, as during the first upload.
        (old, new) => {
            let growth = current.history_bytes.abs_diff(before.history_bytes);
            old == new && growth <= before.history_bytes.unsigned_abs() / 10
        }
    }
}

/// Returns why object storage keeps the cluster from being ready, if it does. An outage of a bucket
/// that is in use does not, because the cluster goes on serving.
fn obstacle(
    cluster: &StreamCluster,
    described: &DescribeResponse,
    reported: &reported::ObjectStorageStatus,
    is_delivering: bool,
) -> Option<Condition> {
    if described.cluster_id.is_some()
        && let Some(stall) = check_restore_mode(cluster, reported.is_read_only)
    {
        return Some(stall);
    }
    let problem = most_severe(reported);
    if let Some(problem) = problem.filter(|problem| problem.reason().needs_administrator()) {
        let (reason, message) = (reason_name(problem.reason()), advice(cluster, problem));
        let is_about_credentials = matches!(
            problem.reason(),
            ProblemReason::BucketAccessDenied | ProblemReason::BucketMisconfigured
        );
        if is_about_credentials && is_delivering {
            let message = format!("Waiting for the pods to get their latest Secrets. {message}");
            return Some(Condition::waiting(reason, message));
        }
        if is_confirmed(cluster, problem) {
            return Some(Condition::waiting(reason, message));
        }
        return Some(Condition::stalled(reason, message));
    }
    if reported.restoring_partitions > 0 {
        let mut message = format!(
            "{} of {} partitions are still loading their records from the bucket.",
            reported.restoring_partitions, described.partitions
        );
        message.extend(problem.map(|problem| format!(" {}", advice(cluster, problem))));
        return Some(Condition::waiting("Restoring", message));
    }
    let problem = problem?;
    let is_spec_pending = match problem.reason() {
        // Like a setting that waits for the format level, this may last as long as the owner likes.
        ProblemReason::AwaitingUpgrade => false,
        ProblemReason::Detaching => true,
        _ => reported.generation == 0 || described.cluster_id.is_none(),
    };
    is_spec_pending
        .then(|| Condition::waiting(reason_name(problem.reason()), advice(cluster, problem)))
}

fn check_restore_mode(cluster: &StreamCluster, is_read_only: bool) -> Option<Condition> {
    let mode = cluster.spec.restore.map(|restore| restore.mode);
    let message = match (mode == Some(RestoreMode::ReadOnly), is_read_only) {
        (true, false) => {
            "spec.restore.mode is ReadOnly, but this cluster already had data, so it accepts \
             writes. Remove spec.restore, and run the drill in a new \
             StreamCluster."
        }
        (false, true) => {
            "This cluster was restored with spec.restore.mode ReadOnly, which lasts for its life, \
             so it rejects producers. Declare that mode again. To take the bucket over, create a \
             new StreamCluster, on new volumes, with the mode TakeOver."
        }
        _ => return None,
    };
    Some(Condition::stalled(reason_name(ProblemReason::RestoreModeFixed), message))
}

fn most_severe(reported: &reported::ObjectStorageStatus) -> Option<&ObjectStorageProblem> {
    reported.problems.iter().min_by_key(|problem| !problem.reason().needs_administrator())
}

fn reason_name(reason: ProblemReason) -> &'static str {
    static NAMES: LazyLock<BTreeMap<ProblemReason, String>> = LazyLock::new(|| {
        let reasons = (0..).map_while(|number| ProblemReason::try_from(number).ok());
        reasons.map(|reason| (reason, reason.camel_case_name())).collect()
    });
    &NAMES[&reason]
}

/// The problem's message, and how to confirm its last remedy.
fn advice(cluster: &StreamCluster, problem: &ObjectStorageProblem) -> String {
    let message = &problem.message[..problem.message.floor_char_boundary(MAX_PROBLEM_BYTES)];
    let (mut message, value) = (message.trim_end_matches('.').to_owned(), &problem.confirmation);
    // A message that starts with a URL or a key must keep its spelling.
    if let Some((word, _)) = message.split_once(' ')
        && word.bytes().all(|letter| letter.is_ascii_lowercase())
    {
        message[..1].make_ascii_uppercase();
    }
    if value.is_empty() {
        return format!("{message}.");
    }
    if is_confirmed(cluster, problem) {
        return format!("The confirmation {value:?} is being carried out. {message}.");
    }
    let (namespace, name) = (cluster.namespace().unwrap_or_default(), cluster.name_any());
    format!(
        "{message}. To confirm, run: kubectl -n {namespace} annotate --overwrite streamcluster \
         {name} {CONFIRM_ANNOTATION}={value}"
    )
}

/// Whether the bucket has a recent backup of the cluster.
struct Backup {
    /// Absent if that is unknown.
    is_recent: Option<bool>,
    reason: &'static str,
    message: String,
}

impl Backup {
    fn missing(reason: &'static str, message: impl Into<String>) -> Self {
        Self { is_recent: Some(false), reason, message: message.into() }
    }

    fn unknown() -> Self {
        let message = "No coordinator reports on the bucket, and backups need one.".to_owned();
        Self { is_recent: None, reason: "AwaitingCoordinator", message }
    }

    /// The coordinator reports no bucket. One of release 0.1 ignores the field in the spec.
    fn not_begun(described: &DescribeResponse) -> Self {
        if Versions::of(described).max_format_level.allows(OBJECT_STORAGE_LEVEL) {
            return Self::missing("AwaitingBackup", "spec.objectStorage is not applied yet.");
        }
        let message = "Nothing is backed up until the cluster runs a release that has object \
                       storage, and that upgrade is finalized.";
        Self::missing(reason_name(ProblemReason::AwaitingUpgrade), message)
    }

    fn of(cluster: &StreamCluster, reported: &reported::ObjectStorageStatus) -> Self {
        if let Some(problem) = most_severe(reported) {
            return Self::missing(reason_name(problem.reason()), advice(cluster, problem));
        }
        if reported.is_read_only {
            return Self::missing("ReadOnly", "A drill never writes to the bucket.");
        }
        if reported.last_backup_time_ms.is_none() {
            return Self::missing("AwaitingBackup", "The first backup is not complete yet.");
        }
        let declared = cluster.spec.declared_object_storage().ok().flatten();
        let interval = declared.map_or(DEFAULT_BACKUP_INTERVAL, |spec| spec.backup_interval());
        let age = Duration::from_millis(reported.backup_age_ms.unwrap_or_default());
        if age > 3 * interval + LATE_MARGIN {
            let message = "No backup has completed since status.objectStorage.lastBackupTime.";
            return Self::missing("BackupLate", message);
        }
        let (reason, exception) = match reported.topics_not_backed_up_count {
            0 => ("BackedUp", ""),
            _ => ("TopicsLeftOut", ", except for status.objectStorage.topicsNotBackedUp"),
        };
        let message = format!("{} has a recent backup{exception}.", reported.url);
        Self { is_recent: Some(true), reason, message }
    }

    fn into_condition(self, cluster: &StreamCluster, now: Timestamp) -> meta::Condition {
        let status = match self.is_recent {
            Some(true) => "True",
            Some(false) => "False",
            None => "Unknown",
        };
        let before = cluster.status.as_ref().and_then(|old| old.progress.condition(BACKED_UP));
        let unchanged = before.filter(|old| old.status == status);
        meta::Condition {
            type_: BACKED_UP.to_owned(),
            status: status.to_owned(),
            reason: self.reason.to_owned(),
            message: self.message,
            observed_generation: cluster.metadata.generation,
            last_transition_time: unchanged
                .map_or(Time(now), |old| old.last_transition_time.clone()),
        }
    }
}
