//! What the broker tells the coordinator about object storage. Health checks read it without any
//! replica's lock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use millrace_ids::{MetadataSequence, Moment, PartitionId};
use millrace_metadata::object_storage::{ObjectStorageProblem, ObjectStorageReport};
use parking_lot::Mutex;

/// A problem that has not recurred for this long has ended.
const PROBLEM_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Debug, Default)]
pub(crate) struct TierStatus {
    problems: Mutex<BTreeMap<(PartitionId, Activity), (ObjectStorageProblem, Moment)>>,
    report: Mutex<Option<ObjectStorageReport>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Activity {
    Upload,
    Read,
    Restore,
}

impl TierStatus {
    pub(crate) fn set_problem(
        &self,
        partition: PartitionId,
        activity: Activity,
        problem: ObjectStorageProblem,
        now: Moment,
    ) {
        let mut problems = self.problems.lock();
        // An outage is logged for its first partition, and not for thousands.
        let is_known = problems.contains_key(&(partition, activity))
            || problems
                .first_key_value()
                .is_some_and(|(_, (first, _))| first.reason == problem.reason);
        if !is_known {
            tracing::warn!(%partition, "{}", problem.message);
        }
        problems.insert((partition, activity), (problem, now));
    }

    pub(crate) fn clear_problem(&self, partition: PartitionId, activity: Activity) {
        self.problems.lock().remove(&(partition, activity));
    }

    /// Makes the report for the next health checks, with one problem of each kind.
    pub(crate) fn publish(
        &self,
        sequence: MetadataSequence,
        with_remote_history: u32,
        topics_with_remote_history: BTreeSet<u64>,
        now: Moment,
    ) {
        let mut problems = self.problems.lock();
        problems.retain(|_, (_, seen_at)| now.since(*seen_at) < PROBLEM_LIFETIME);
        let by_reason: BTreeMap<_, _> =
            problems.values().rev().map(|(problem, _)| (problem.reason, problem)).collect();
        *self.report.lock() = Some(ObjectStorageReport {
            sequence: sequence.0,
            replicas_with_remote_history: with_remote_history,
            topics_with_remote_history: topics_with_remote_history.into_iter().collect(),
            problems: by_reason.into_values().cloned().collect(),
        });
    }

    /// Forgets everything, because the cluster has no bucket.
    pub(crate) fn clear(&self) {
        self.problems.lock().clear();
        *self.report.lock() = None;
    }

    pub(crate) fn report(&self) -> Option<ObjectStorageReport> {
        self.report.lock().clone()
    }
}
