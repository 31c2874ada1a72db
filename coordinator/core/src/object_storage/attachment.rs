//! Attaches the declared bucket, and detaches one that is no longer declared once that loses nothing.

use std::time::Duration;

use millrace_ids::{BrokerId, Moment};
use millrace_metadata::object_storage::{
    AttachedBucket, BucketMode, ObjectStorageProblem, ProblemReason, RestoreState, url_digest,
};
use millrace_metadata::{Change, ClusterState};

use super::monitor::BucketMonitor;
use crate::broker_reports::BrokerReports;
use crate::draft::Draft;

/// An eviction that had begun before the bucket was frozen shows in the brokers' reports by then.
const DRAIN_TIME: Duration = Duration::from_secs(15);

/// Whether any replica depends on the bucket.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Dependence {
    None,
    Some,
    /// This broker has not reported yet.
    Unknown(BrokerId),
}

impl BucketMonitor {
    pub(crate) fn apply(&mut self, now: Moment, reports: &BrokerReports, draft: &mut Draft) {
        if draft.id().is_none() {
            let seen = RestoreState { has_seen_live_owner: true, ..RestoreState::default() };
            if std::mem::take(&mut self.findings.is_owner_alive) && self.is_job_declared(draft) {
                draft.apply(Change::SetRestoreState(seen));
            }
            return;
        }
        let wanted = match draft.bucket() {
            None => self.claimed_bucket().filter(|_| self.is_job_declared(draft)),
            Some(bucket) => self.next_use(now, reports, draft, bucket),
        };
        if wanted.as_ref() != draft.bucket() {
            match &wanted {
                Some(bucket) => {
                    let (url, mode) = (bucket.url(), bucket.mode());
                    tracing::info!(url, bucket.generation, ?mode, "the use of the bucket changes");
                }
                None => tracing::info!("detaching the bucket"),
            }
            draft.apply(Change::SetBucket(wanted));
            self.detaching_since = None;
        }
        if draft.bucket().is_some_and(is_detaching) {
            self.detaching_since.get_or_insert((now, draft.latest_sequence()));
        }
        self.advance_restores(reports, draft);
        self.log_awaited_confirmations(reports, draft);
    }

    /// Says why a bucket that is no longer declared is still attached.
    pub(super) fn detachment_problem(
        &self,
        reports: &BrokerReports,
        state: &ClusterState,
    ) -> Option<ObjectStorageProblem> {
        let bucket = state.bucket().filter(|bucket| bucket.mode() != BucketMode::ReadOnly)?;
        if is_declared(state, bucket.url()) && !is_detaching(bucket) {
            return None;
        }
        let url = bucket.url();
        let message = match self.dependence(reports, state) {
            Dependence::Some if bucket.mode() == BucketMode::ReadWrite => {
                let message = format!(
                    "the cluster keeps using {url}, which alone has the oldest records of some \
                     partitions. Declare it again, or set remote.log.copy.disable=true on the topics \
                     and wait until those records expire. Otherwise confirm that the cluster gives \
                     them up"
                );
                let problem =
                    ObjectStorageProblem::new(ProblemReason::HistoryOnlyInBucket, message);
                return Some(problem.confirmed_by(discard_confirmation(state, bucket)));
            }
            Dependence::Unknown(broker) => {
                format!(
                    "{url} is detached once broker {broker} has reported that it does not need it"
                )
            }
            Dependence::Some | Dependence::None => format!("{url} is being detached"),
        };
        Some(ObjectStorageProblem::new(ProblemReason::Detaching, message))
    }

    /// Returns how the attached bucket is to be used now, or `None` if it can be detached.
    fn next_use(
        &self,
        now: Moment,
        reports: &BrokerReports,
        state: &ClusterState,
        bucket: &AttachedBucket,
    ) -> Option<AttachedBucket> {
        let mut next = bucket.clone();
        if bucket.mode() == BucketMode::ReadWrite {
            next = self.claimed_bucket().unwrap_or(next);
            let reference = self.findings.catalog.as_ref().map(|catalog| catalog.reference);
            if reference.is_some_and(|latest| {
                latest.generation == next.generation && latest.backup_time_ms.is_some()
            }) {
                next.source_generation = None;
            }
        }
        let declared =
            state.spec().object_storage.as_ref().filter(|declared| declared.url() == bucket.url());
        if let Some(declared) = declared {
            next.location.clone_from(&declared.location);
        }
        let has_drained =
            self.detaching_since.is_some_and(|(since, _)| now.since(since) >= DRAIN_TIME);
        let mode = match bucket.mode() {
            BucketMode::ReadOnly => BucketMode::ReadOnly,
            BucketMode::ReadWrite | BucketMode::Draining if declared.is_some() => {
                BucketMode::ReadWrite
            }
            mode => match (mode, self.dependence(reports, state)) {
                (BucketMode::ReadWrite, Dependence::None) => BucketMode::Draining,
                (BucketMode::ReadWrite, Dependence::Some)
                    if self.confirmation == discard_confirmation(state, bucket) =>
                {
                    BucketMode::Discarding
                }
                (BucketMode::Draining, Dependence::Some) => BucketMode::ReadWrite,
                (_, Dependence::None) if has_drained => return None,
                _ => mode,
            },
        };
        next.set_mode(mode);
        Some(next)
    }

    fn claimed_bucket(&self) -> Option<AttachedBucket> {
        let (generation, source_generation) = self.findings.claimed?;
        let location = Some(self.job.as_ref()?.location.clone());
        Some(AttachedBucket {
            location,
            generation,
            source_generation,
            mode: BucketMode::ReadWrite.into(),
        })
    }

    fn is_job_declared(&self, state: &ClusterState) -> bool {
        self.job.as_ref().is_some_and(|job| is_declared(state, &job.location.url))
    }

    fn dependence(&self, reports: &BrokerReports, state: &ClusterState) -> Dependence {
        if !self.restoring.is_empty() {
            return Dependence::Some;
        }
        let min_sequence = self.detaching_since.map_or(0, |(_, sequence)| sequence.0);
        let mut dependence = Dependence::None;
        for broker in state.brokers().filter(|broker| !state.is_volume_lost(broker.volume)) {
            let report = reports.get(broker).and_then(|report| report.object_storage.as_ref());
            match report.filter(|report| report.sequence >= min_sequence) {
                Some(report) if report.replicas_with_remote_history > 0 => return Dependence::Some,
                Some(_) => {}
                None => dependence = Dependence::Unknown(broker.id),
            }
        }
        dependence
    }
}

fn is_declared(state: &ClusterState, url: &str) -> bool {
    state.spec().object_storage.as_ref().is_some_and(|declared| declared.url() == url)
}

fn is_detaching(bucket: &AttachedBucket) -> bool {
    matches!(bucket.mode(), BucketMode::Draining | BucketMode::Discarding)
}

/// The value names the bucket and its generation, so that it confirms no later detachment.
fn discard_confirmation(state: &ClusterState, bucket: &AttachedBucket) -> String {
    let cluster = state.id().expect("a cluster with a bucket is bootstrapped");
    format!("discard-history-{cluster}-{}-{}", url_digest(bucket.url()), bucket.generation)
}
