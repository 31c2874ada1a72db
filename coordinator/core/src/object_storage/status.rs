//! Describes object storage for the status, the command line and the metrics.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_ids::{BrokerId, Moment};
use millrace_metadata::object_storage::{
    OBJECT_STORAGE_LEVEL, ObjectStorageProblem, ObjectStorageSpec, ObjectStorageStatus,
    ProblemReason, RestoreMode,
};
use millrace_metadata::{BrokerStatus, ClusterState, ClusterTime, Topic};

use super::job::BucketGoal;
use super::monitor::BucketMonitor;
use crate::broker_reports::BrokerReports;

const MAX_LISTED_TOPICS: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObjectStorageDescription {
    pub status: ObjectStorageStatus,
    /// The declared time between backups, and the time since the last one or else since the first
    /// attempt. It is `None` unless the cluster is meant to back up.
    pub backup_interval_and_age: Option<(Duration, Duration)>,
}

impl BucketMonitor {
    /// `declared` may be missing from the state, whose format level may be too low for it.
    pub(crate) fn describe(
        &self,
        (now, time): (Moment, ClusterTime),
        reports: &BrokerReports,
        state: &ClusterState,
        declared: Option<&ObjectStorageSpec>,
    ) -> Option<ObjectStorageDescription> {
        let url =
            state.bucket().map(|bucket| bucket.url()).or(declared.map(ObjectStorageSpec::url))?;
        let mut status = ObjectStorageStatus {
            url: url.to_owned(),
            generation: state.bucket().map_or(0, |bucket| bucket.generation),
            is_read_only: state.is_read_only(),
            problems: self.problems(reports, state),
            restoring_partitions: self.restoring.len() as u32,
            restored_backup_time_ms: state.restore_state().backup_time_ms,
            ..ObjectStorageStatus::default()
        };
        if !state.format_level().allows(OBJECT_STORAGE_LEVEL) && state.id().is_some() {
            let message = "the bucket is attached once the upgrade is finalized";
            status
                .problems
                .push(ObjectStorageProblem::new(ProblemReason::AwaitingUpgrade, message));
        }
        status.problems.extend(restore_mode_problem(state, declared));
        if let Some(committed) = &self.findings.catalog {
            let catalog = &committed.catalog;
            status.last_backup_time_ms = committed.reference.backup_time_ms;
            status.backup_age_ms =
                status.last_backup_time_ms.map(|taken_ms| backup_age_ms(taken_ms, time));
            status.history_bytes = catalog.history_bytes();
            status.backup_bytes = catalog.objects().iter().map(|object| object.size_bytes).sum();
            let is_missing =
                |topic: &Topic| topic.partitions_by_id().any(|(id, _)| catalog.cut(id).is_none());
            let missing = BTreeSet::from_iter(
                state.topics().filter(|topic| is_missing(topic)).map(|topic| &*topic.name),
            );
            status.topics_not_backed_up_count = missing.len() as u32;
            status.topics_not_backed_up =
                missing.into_iter().take(MAX_LISTED_TOPICS).map(str::to_owned).collect();
        }
        let age =
            status.backup_age_ms.map_or(now.since(self.findings.started_at), Duration::from_millis);
        let backup_interval_and_age = match self.job.as_ref().map(|job| job.goal) {
            Some(BucketGoal::Own { backup_interval, .. }) => Some((backup_interval, age)),
            _ => None,
        };
        Some(ObjectStorageDescription { status, backup_interval_and_age })
    }

    /// Logs each problem that needs a confirmation once. The job's own problem is logged as it arrives.
    pub(super) fn log_awaited_confirmations(
        &mut self,
        reports: &BrokerReports,
        state: &ClusterState,
    ) {
        let mut awaited = self.problems(reports, state);
        awaited.retain(|problem| {
            !problem.confirmation.is_empty() && Some(problem) != self.findings.problem.as_ref()
        });
        for problem in awaited
            .iter()
            .filter(|problem| !self.logged_confirmations.contains(&problem.confirmation))
        {
            tracing::warn!("object storage: {}", problem.describe());
        }
        self.logged_confirmations =
            awaited.into_iter().map(|problem| problem.confirmation).collect();
    }

    /// Returns at most one problem for each reason.
    pub(crate) fn problems(
        &self,
        reports: &BrokerReports,
        state: &ClusterState,
    ) -> Vec<ObjectStorageProblem> {
        let mut problems = Vec::from_iter(self.findings.problem.clone());
        problems.extend(self.detachment_problem(reports, state));
        for (broker, problem) in broker_problems(reports, state) {
            if problems.iter().any(|listed| listed.reason == problem.reason) {
                continue;
            }
            let message = format!("broker {broker}: {}", problem.message);
            match (problem.reason(), self.damage_confirmation(state)) {
                (ProblemReason::RestoreDamaged, None) => {}
                (reason @ ProblemReason::RestoreDamaged, Some(confirmation)) => {
                    let message = message
                        + ". Put the object back, or else confirm that the restore goes on without the records in damaged objects";
                    problems.push(
                        ObjectStorageProblem::new(reason, message).confirmed_by(confirmation),
                    );
                }
                (reason, _) => problems.push(ObjectStorageProblem::new(reason, message)),
            }
        }
        problems
    }
}

/// A backup is dated by the earliest time. If a clock has gone back since then, the latest time counts.
fn backup_age_ms(taken_ms: i64, time: ClusterTime) -> u64 {
    let now = if time.earliest.0 >= taken_ms { time.earliest } else { time.latest };
    (now.0 - taken_ms).max(0) as u64
}

/// Only the bootstrap decides whether a cluster is a drill.
fn restore_mode_problem(
    state: &ClusterState,
    declared: Option<&ObjectStorageSpec>,
) -> Option<ObjectStorageProblem> {
    state.id()?;
    let is_declared_read_only =
        declared.is_some_and(|declared| declared.restore() == RestoreMode::ReadOnly);
    let message = match (is_declared_read_only, state.is_read_only()) {
        (true, false) => {
            "a read-only restore is declared, but this cluster already existed, so it accepts writes. \
             Run the drill on empty volumes or data directories"
        }
        (false, true) => {
            "this cluster is a read-only drill for its whole life, so it rejects producers. To take \
             the bucket over, restore onto empty volumes or data directories"
        }
        _ => return None,
    };
    Some(ObjectStorageProblem::new(ProblemReason::RestoreModeFixed, message))
}

pub(super) fn broker_problems<'a>(
    reports: &'a BrokerReports,
    state: &'a ClusterState,
) -> impl Iterator<Item = (BrokerId, &'a ObjectStorageProblem)> {
    let brokers = state
        .brokers()
        .filter(|broker| broker.status != BrokerStatus::Dead && state.bucket().is_some());
    let reports = brokers
        .filter_map(|broker| Some((broker.id, reports.get(broker)?.object_storage.as_ref()?)));
    reports
        .flat_map(|(broker, report)| report.problems.iter().map(move |problem| (broker, problem)))
}
