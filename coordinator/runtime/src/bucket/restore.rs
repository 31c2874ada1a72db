//! Examines the bucket before a cluster is bootstrapped, and loads the backup that it is to restore.

use millrace_backup::envelope::{self, FormatError};
use millrace_backup::keys;
use millrace_backup::owner_watch::{OwnerLiveness, OwnerWatch, WATCH_TIME};
use millrace_backup::ownership::takeover_confirmation;
use millrace_backup::proto::OwnerRecord;
use millrace_coordinator_core::{BucketEvent, LoadedBackup};
use millrace_metadata::ClusterState;
use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason};

use super::context::{JobContext, Outcome, unreadable};
use super::owner::{StoredOwner, check_has_no_backups};

pub(super) async fn check_unused(context: &JobContext) -> Outcome<BucketEvent> {
    let Some(owner) = StoredOwner::read(context).await?.record else {
        return check_has_no_backups(context).await.map(|()| BucketEvent::Unused);
    };
    let message = format!(
        "the bucket belongs to the cluster {}, and this cluster's volumes are empty. Declare a \
         restore to bring that cluster back, or choose another URL for a new one",
        owner.cluster()
    );
    Err(ObjectStorageProblem::new(ProblemReason::BucketInUse, message))
}

pub(super) async fn read_backup(context: &JobContext) -> Outcome<BucketEvent> {
    let owner = StoredOwner::read(context).await?.record.ok_or_else(no_backup)?;
    Ok(BucketEvent::BackupLoaded(load(context, &owner).await?))
}

pub(super) async fn take_over(
    context: &JobContext,
    deployment: &str,
    has_seen_live_owner: bool,
    watch: &mut Option<OwnerWatch>,
) -> Outcome<BucketEvent> {
    let asked_at = context.runtime.now();
    let mut stored = StoredOwner::read(context).await?;
    let owner = stored
        .record
        .clone()
        .filter(|owner| owner.restorable_catalog().is_some())
        .ok_or_else(no_backup)?;
    let is_claimed = owner.is_unfinished_claim_of(deployment);
    let confirmation = takeover_confirmation(owner.cluster(), owner.generation);
    if !is_claimed && context.confirmation != confirmation {
        let watch =
            watch.get_or_insert_with(|| OwnerWatch::new(owner.clone(), context.runtime.now()));
        let liveness = watch.observe(&owner, asked_at);
        if has_seen_live_owner || liveness == OwnerLiveness::Alive {
            if !has_seen_live_owner {
                context.send(BucketEvent::OwnerAlive).await;
            }
            let message = format!(
                "the cluster {} has written to the bucket since this restore began. Restore it \
                 read-only to test its backup. Otherwise stop it for good, and confirm the takeover",
                owner.cluster()
            );
            return Err(ObjectStorageProblem::new(ProblemReason::OwnerAlive, message)
                .confirmed_by(confirmation));
        }
        if liveness == OwnerLiveness::Unknown {
            let message = format!(
                "the restore watches the bucket for {} s, to be sure that the cluster {} is gone",
                WATCH_TIME.as_secs(),
                owner.cluster()
            );
            return Err(ObjectStorageProblem::new(ProblemReason::WatchingOwner, message)
                .confirmed_by(confirmation));
        }
    }
    // A backup that cannot be loaded must leave the bucket with its owner.
    let backup = load(context, &owner).await?;
    let mut generation = owner.generation;
    if !is_claimed {
        let claim = owner.taken_over_by(deployment);
        generation = claim.generation;
        stored.claim(context, claim).await?;
    }
    Ok(BucketEvent::BackupLoaded(LoadedBackup { claimed_generation: Some(generation), ..backup }))
}

async fn load(context: &JobContext, owner: &OwnerRecord) -> Outcome<LoadedBackup> {
    let reference = owner.restorable_catalog().ok_or_else(no_backup)?;
    let catalog = context.read_catalog(reference).await?;
    let (id, _) = catalog.catalog.metadata().ok_or_else(no_backup)?;
    let key = keys::metadata(reference.generation, id);
    let bytes = context.read(&key).await?;
    let decode = move || {
        ClusterState::decode(envelope::METADATA.open(&bytes)?).map_err(|_| FormatError::Corrupt)
    };
    let snapshot = context.runtime.run_blocking(decode).await.map_err(unreadable(&key))?;
    Ok(LoadedBackup { snapshot: Box::new(snapshot), catalog, claimed_generation: None })
}

fn no_backup() -> ObjectStorageProblem {
    let message =
        "the bucket has no complete backup. Check the URL, including its prefix, and the endpoint";
    ObjectStorageProblem::new(ProblemReason::NoBackup, message)
}
