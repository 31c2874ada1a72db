//! What the coordinator has its caller do with a bucket, and what the caller reports back.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use millrace_backup::Catalog;
use millrace_backup::proto::CatalogReference;
use millrace_ids::TopicId;
use millrace_metadata::ClusterState;
use millrace_metadata::object_storage::{BucketLocation, ObjectStorageProblem, RestorePoint};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketJob {
    pub location: BucketLocation,
    pub goal: BucketGoal,
    /// What an administrator has confirmed. It is empty if nothing.
    pub confirmation: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BucketGoal {
    /// Check that no cluster uses the bucket, before an empty cluster is bootstrapped.
    CheckUnused,
    /// Load the last complete backup, and write nothing.
    ReadBackup,
    /// Make sure that the owner is gone, start a generation, and load the last complete backup.
    TakeOver { has_seen_live_owner: bool },
    /// Claim the bucket, or back up to it if the cluster has attached this generation.
    Own { generation: Option<u64>, backup_interval: Duration },
}

#[derive(Debug)]
pub enum BucketEvent {
    /// This replaces the job's previous problem.
    Problem(Option<ObjectStorageProblem>),
    Unused,
    /// The owner has renewed its record during a takeover.
    OwnerAlive,
    BackupLoaded(LoadedBackup),
    /// The owner record names this cluster, with a generation that it has not attached yet.
    Claimed {
        generation: u64,
        source_generation: Option<u64>,
    },
    /// The cluster owns the bucket, and this is its latest catalog.
    Committed(CommittedCatalog),
    /// The cluster was restored from this catalog, and has no complete backup of its own yet.
    RestoredCatalog(CommittedCatalog),
    /// The bucket has no objects of these deleted topics.
    Purged(Arc<BTreeSet<TopicId>>),
}

#[derive(Clone, Debug, Default)]
pub struct CommittedCatalog {
    /// This has no id until the generation's first round.
    pub reference: CatalogReference,
    pub catalog: Arc<Catalog>,
}

#[derive(Debug)]
pub struct LoadedBackup {
    pub snapshot: Box<ClusterState>,
    pub catalog: CommittedCatalog,
    /// The generation that the restored cluster has claimed. It is `None` for a drill.
    pub claimed_generation: Option<u64>,
}

impl CommittedCatalog {
    /// Completes a restore point that the catalog has given.
    pub(super) fn locate(&self, point: RestorePoint) -> RestorePoint {
        RestorePoint { generation: self.reference.generation, catalog: self.reference.id, ..point }
    }
}
