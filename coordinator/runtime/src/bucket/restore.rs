//! Examines the bucket before a cluster is bootstrapped, and takes it over for a restore.

use millrace_backup::owner_watch::{OwnerLiveness, OwnerWatch, WATCH_TIME};
use millrace_backup::ownership::{LOST_GENERATIONS, takeover_confirmation};
use millrace_backup::proto::OwnerRecord;
use millrace_coordinator_core::{BucketEvent, LoadedBackup};
use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason};

use super::backup_loader::{load_backup, may_fall_back, no_backup};
use super::context::{JobContext, Outcome};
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
    let owner = StoredOwner::read(context).await?.record;
    Ok(BucketEvent::BackupLoaded(load_backup(context, owner.as_ref()).await?))
}

pub(super) async fn take_over(
    context: &JobContext,
    deployment: &str,
    has_seen_live_owner: bool,
    watch: &mut Option<OwnerWatch>,
) -> Outcome<BucketEvent> {
    let asked_at = context.runtime.now();
    let mut stored = StoredOwner::read(context).await?;
    let record = stored.record.clone();
    if let Some(owner) = record.as_ref().filter(|owner| !owner.is_unfinished_claim_of(deployment)) {
        let latest = owner.restorable_catalog().ok_or_else(no_backup)?;
        // An earlier backup is offered only after the watch, so its confirmation stands for both.
        let is_confirmed = context.confirmation
            == takeover_confirmation(owner.cluster(), owner.generation)
            || (may_fall_back(context)
                && load_backup(context, Some(owner)).await?.catalog.reference != latest);
        if !is_confirmed {
            let watch =
                watch.get_or_insert_with(|| OwnerWatch::new(owner.clone(), context.runtime.now()));
            let liveness = if has_seen_live_owner {
                OwnerLiveness::Alive
            } else {
                watch.observe(owner, asked_at)
            };
            if liveness == OwnerLiveness::Alive && !has_seen_live_owner {
                context.send(BucketEvent::OwnerAlive).await;
            }
            check_is_gone(owner, liveness)?;
        }
    }
    // A backup that cannot be loaded must leave the bucket with its owner.
    let backup = load_backup(context, record.as_ref()).await?;
    let reference = backup.catalog.reference;
    let owner = record.unwrap_or_else(|| OwnerRecord {
        cluster_id: backup.snapshot.id().map(Into::into),
        generation: reference.generation + LOST_GENERATIONS,
        format_level: backup.snapshot.format_level().0,
        ..OwnerRecord::default()
    });
    let mut generation = owner.generation;
    if !owner.is_unfinished_claim_of(deployment) {
        let claim =
            OwnerRecord { previous_catalog: Some(reference), ..owner.taken_over_by(deployment) };
        generation = claim.generation;
        stored.claim(context, claim).await?;
    }
    Ok(BucketEvent::BackupLoaded(LoadedBackup { claimed_generation: Some(generation), ..backup }))
}

fn check_is_gone(owner: &OwnerRecord, liveness: OwnerLiveness) -> Outcome<()> {
    let cluster = owner.cluster();
    let (reason, message) = match liveness {
        OwnerLiveness::Gone => return Ok(()),
        OwnerLiveness::Alive => (
            ProblemReason::OwnerAlive,
            format!(
                "the cluster {cluster} has written to the bucket since this restore began. Restore \
                 it read-only to test its backup. Otherwise stop it for good, and confirm the takeover"
            ),
        ),
        OwnerLiveness::Unknown => (
            ProblemReason::WatchingOwner,
            format!(
                "the restore watches the bucket for {} s, to be sure that the cluster {cluster} is gone",
                WATCH_TIME.as_secs()
            ),
        ),
    };
    let confirmation = takeover_confirmation(cluster, owner.generation);
    Err(ObjectStorageProblem::new(reason, message).confirmed_by(confirmation))
}
