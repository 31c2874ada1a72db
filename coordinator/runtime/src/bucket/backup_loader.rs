//! Loads the backup that a restore starts from, or offers an earlier one if that is damaged.

use millrace_backup::envelope::{self, FormatError};
use millrace_backup::keys;
use millrace_backup::proto::{CatalogReference, OwnerRecord};
use millrace_coordinator_core::LoadedBackup;
use millrace_metadata::ClusterState;
use millrace_metadata::object_storage::{ObjectStorageProblem, ProblemReason};

use super::context::{JobContext, Outcome, cannot, unreadable};

const FALLBACK_PREFIX: &str = "restore-round-";
const MAX_LISTED_CATALOGS: usize = 100_000;
const MAX_TRIED_CATALOGS: usize = 64;

/// Returns whether an administrator may have confirmed a backup that the owner record does not name.
pub(super) fn may_fall_back(context: &JobContext) -> bool {
    context.confirmation.starts_with(FALLBACK_PREFIX)
}

/// Returns the last complete backup, or the one that an administrator has confirmed in its place.
pub(super) async fn load_backup(
    context: &JobContext,
    owner: Option<&OwnerRecord>,
) -> Outcome<LoadedBackup> {
    let latest = owner.map(|owner| owner.restorable_catalog().ok_or_else(no_backup)).transpose()?;
    let damage = match latest {
        None => None,
        Some(latest) => match load(context, latest).await {
            Err(problem) if problem.reason() == ProblemReason::ObjectDamaged => Some(problem),
            loaded => return loaded,
        },
    };
    let Some((backup, name)) = find_intact_backup(context, latest).await? else {
        return Err(damage.unwrap_or_else(no_backup));
    };
    let confirmation = format!("{FALLBACK_PREFIX}{name}");
    if confirmation == context.confirmation {
        return Ok(backup);
    }
    let cause =
        damage.map_or("the object \"owner\" is missing".to_owned(), |damage| damage.message);
    let message = format!(
        "{cause}. Put the object back, or else confirm the restore of the newest intact backup. That \
         backup may lack what compaction or retention has removed since"
    );
    Err(ObjectStorageProblem::new(ProblemReason::RestoreDamaged, message)
        .confirmed_by(confirmation))
}

/// Returns the newest backup that can be loaded and is no newer than `latest`, and its name.
async fn find_intact_backup(
    context: &JobContext,
    latest: Option<CatalogReference>,
) -> Outcome<Option<(LoadedBackup, String)>> {
    let is_catalog = |key: &str| keys::parse_catalog(key).is_some();
    let listed = context.client.list(keys::BACKUPS, MAX_LISTED_CATALOGS, is_catalog).await;
    let listed = listed.map_err(cannot("list the backups"))?;
    let mut catalogs = Vec::from_iter(listed.iter().filter_map(|key| keys::parse_catalog(key)));
    let limit = latest.and_then(|latest| Some((latest.generation, latest.id?.round)));
    catalogs.retain(|&(generation, id)| limit.is_none_or(|limit| (generation, id.round) <= limit));
    catalogs.sort_by_key(|&(generation, id)| (generation, id.round, id.suffix));
    for (generation, id) in catalogs.into_iter().rev().take(MAX_TRIED_CATALOGS) {
        match load(context, CatalogReference { generation, id: Some(id), backup_time_ms: None })
            .await
        {
            Ok(backup) => {
                return Ok(Some((backup, format!("{generation}-{}-{:016x}", id.round, id.suffix))));
            }
            Err(problem)
                if matches!(
                    problem.reason(),
                    ProblemReason::ObjectDamaged | ProblemReason::NoBackup
                ) => {}
            Err(problem) => return Err(problem),
        }
    }
    Ok(None)
}

pub(super) async fn load(
    context: &JobContext,
    reference: CatalogReference,
) -> Outcome<LoadedBackup> {
    let mut catalog = context.read_catalog(reference).await?;
    catalog.reference.backup_time_ms = reference.backup_time_ms.or(catalog.catalog.changed_at_ms);
    let (id, _) = catalog.catalog.metadata().ok_or_else(no_backup)?;
    let key = keys::metadata(reference.generation, id);
    let bytes = context.read(&key).await?;
    let decode = move || {
        ClusterState::decode(envelope::METADATA.open(&bytes)?).map_err(|_| FormatError::Corrupt)
    };
    let snapshot = context.runtime.run_blocking(decode).await.map_err(unreadable(&key))?;
    Ok(LoadedBackup { snapshot: Box::new(snapshot), catalog, claimed_generation: None })
}

pub(super) fn no_backup() -> ObjectStorageProblem {
    let message =
        "the bucket has no complete backup. Check the URL, including its prefix, and the endpoint";
    ObjectStorageProblem::new(ProblemReason::NoBackup, message)
}
