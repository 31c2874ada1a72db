//! Chooses the job on the bucket, and keeps what that job has reported.

use std::collections::BTreeSet;
use std::sync::Arc;

use millrace_ids::{MetadataSequence, Moment, PartitionId, TopicId};
use millrace_metadata::ClusterState;
use millrace_metadata::object_storage::{
    BucketMode, DEFAULT_BACKUP_INTERVAL, ObjectStorageProblem, ObjectStorageSpec, ProblemReason,
    RestoreMode,
};

use super::job::{BucketEvent, BucketGoal, BucketJob, CommittedCatalog, LoadedBackup};
use crate::queries::partitions;

#[derive(Debug, Default)]
pub(crate) struct BucketMonitor {
    /// What an administrator has confirmed. It is empty if nothing.
    pub(crate) confirmation: String,
    pub(super) job: Option<BucketJob>,
    pub(super) findings: Findings,
    /// The partitions that have a restore point in the stored state.
    pub(super) restoring: Vec<PartitionId>,
    /// When this term first saw the bucket being detached, and a delta that has that mode.
    pub(super) detaching_since: Option<(Moment, MetadataSequence)>,
    /// The confirmations that the log has named, and that are still awaited.
    pub(super) logged_confirmations: Vec<String>,
}

/// What the current job has reported.
#[derive(Debug, Default)]
pub(super) struct Findings {
    pub(super) started_at: Moment,
    pub(super) problem: Option<ObjectStorageProblem>,
    pub(super) is_unused: bool,
    pub(super) is_owner_alive: bool,
    pub(super) backup: Option<LoadedBackup>,
    /// The claimed generation, and its source generation.
    pub(super) claimed: Option<(u64, Option<u64>)>,
    pub(super) catalog: Option<CommittedCatalog>,
    pub(super) restored_catalog: Option<CommittedCatalog>,
    pub(super) purged_topics: Arc<BTreeSet<TopicId>>,
}

/// What a cluster on empty volumes starts from.
pub(crate) enum BootstrapSource<'a> {
    Nothing,
    Backup(&'a LoadedBackup),
    /// The bucket must be examined first.
    Unknown,
}

impl BucketMonitor {
    pub(crate) fn new(confirmation: String) -> BucketMonitor {
        BucketMonitor { confirmation, ..BucketMonitor::default() }
    }

    pub(crate) fn job(&self) -> Option<&BucketJob> {
        self.job.as_ref()
    }

    /// Replaces the job if `stored` calls for another one, and returns whether it did.
    ///
    /// A cluster that is not bootstrapped leaves the bucket alone until all of its brokers have shown
    /// empty volumes. It may be the bucket's owner, and have lost only its store.
    pub(crate) fn update_job(
        &mut self,
        now: Moment,
        stored: &ClusterState,
        has_empty_volumes: bool,
    ) -> bool {
        let job = self.wanted_job(stored).filter(|_| stored.id().is_some() || has_empty_volumes);
        if job == self.job {
            return false;
        }
        (self.job, self.findings) = (job, Findings { started_at: now, ..Findings::default() });
        true
    }

    pub(crate) fn handle_state(&mut self, stored: &ClusterState) {
        self.restoring.clear();
        if stored.bucket().is_some() {
            let restoring =
                partitions(stored).filter(|(_, _, partition)| partition.restore_point.is_some());
            self.restoring.extend(restoring.map(|(_, id, _)| id));
        }
    }

    pub(crate) fn handle_event(&mut self, event: BucketEvent) {
        let findings = &mut self.findings;
        match event {
            BucketEvent::Problem(problem) => {
                match &problem {
                    _ if problem == findings.problem => {}
                    Some(problem) => tracing::warn!("object storage: {}", problem.describe()),
                    None => tracing::info!("the problem with object storage has ended"),
                }
                findings.problem = problem;
            }
            BucketEvent::Unused => findings.is_unused = true,
            BucketEvent::OwnerAlive => findings.is_owner_alive = true,
            BucketEvent::BackupLoaded(backup) => findings.backup = Some(backup),
            BucketEvent::Claimed { generation, source_generation } => {
                findings.claimed = Some((generation, source_generation));
            }
            BucketEvent::Committed(catalog) => {
                findings.restored_catalog.take_if(|_| catalog.reference.backup_time_ms.is_some());
                findings.catalog = Some(catalog);
            }
            BucketEvent::RestoredCatalog(catalog) => findings.restored_catalog = Some(catalog),
            BucketEvent::Purged(topics) => findings.purged_topics = topics,
        }
    }

    pub(crate) fn bootstrap_source(&self, state: &ClusterState) -> BootstrapSource<'_> {
        let is_current = self.job == self.wanted_job(state);
        match &self.findings.backup {
            _ if state.spec().object_storage.is_none() => BootstrapSource::Nothing,
            None if is_current && self.findings.is_unused => BootstrapSource::Nothing,
            Some(backup) if is_current => BootstrapSource::Backup(backup),
            _ => BootstrapSource::Unknown,
        }
    }

    /// Says what the bootstrap waits for, once the brokers have started.
    pub(crate) fn bootstrap_obstacle(&self) -> String {
        match &self.findings.problem {
            Some(problem) => format!("the cluster waits for its bucket: {}", problem.describe()),
            None => "the cluster is bootstrapped once its bucket has been read".to_owned(),
        }
    }

    /// Returns whether the cluster has no more objects of these topics to delete.
    pub(crate) fn has_purged(&self, topics: &BTreeSet<TopicId>) -> bool {
        !self.may_own_attached_bucket() || topics.is_subset(&self.findings.purged_topics)
    }

    /// Returns whether the cluster writes to its bucket, or will once it can reach it.
    pub(super) fn may_own_attached_bucket(&self) -> bool {
        let goal = self.job.as_ref().map(|job| job.goal);
        let reason = self.findings.problem.as_ref().map(ObjectStorageProblem::reason);
        matches!(goal, Some(BucketGoal::Own { generation: Some(_), .. }))
            && !matches!(reason, Some(ProblemReason::NotBucketOwner | ProblemReason::BucketInUse))
    }

    fn wanted_job(&self, state: &ClusterState) -> Option<BucketJob> {
        let declared = state.spec().object_storage.as_ref();
        let backup_interval =
            declared.map_or(DEFAULT_BACKUP_INTERVAL, ObjectStorageSpec::backup_interval);
        let (location, goal) = match state.bucket() {
            Some(bucket) if bucket.mode() != BucketMode::ReadWrite => return None,
            Some(bucket) => (
                &bucket.location,
                BucketGoal::Own { generation: Some(bucket.generation), backup_interval },
            ),
            None => {
                let has_seen_live_owner = state.restore_state().has_seen_live_owner;
                let goal = match declared?.restore() {
                    RestoreMode::ReadOnly if state.id().is_some() => return None,
                    _ if state.id().is_some() => {
                        BucketGoal::Own { generation: None, backup_interval }
                    }
                    RestoreMode::None => BucketGoal::CheckUnused,
                    RestoreMode::ReadOnly => BucketGoal::ReadBackup,
                    RestoreMode::TakeOver => BucketGoal::TakeOver { has_seen_live_owner },
                };
                (&declared?.location, goal)
            }
        };
        Some(BucketJob {
            location: location.clone()?,
            goal,
            confirmation: self.confirmation.clone(),
        })
    }
}
