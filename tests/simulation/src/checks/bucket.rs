//! Checks the objects in the bucket, and who has written them.

use std::collections::BTreeSet;
use std::time::Duration;

use millrace_backup::proto::{CatalogReference, OwnerRecord};
use millrace_backup::{Catalog, envelope, keys};
use millrace_ids::{Offset, PartitionId};
use millrace_log::Log;
use millrace_metadata::object_storage::ProblemReason;
use millrace_tier::{Manifest, decode_page, manifest_key};

use super::liveness::{RECOVERY_TIME, expect, on_each_replica};
use crate::cluster::Role;
use crate::environment::bucket::BucketServer;
use crate::environment::executor::{now, sleep};
use crate::history::{Check, Place};
use crate::topics::{PERMANENT, WRITTEN};
use crate::world::World;

/// Damage that is reported for this long is taken to be beyond repair.
const REPAIR_TIME: Duration = Duration::from_secs(15);

/// Expects a backup of all that was written, and then the deletion of all that no backup needs.
pub(super) async fn check_bucket(world: &World) -> Option<()> {
    expect(world, Check::BackupsDoNotResume, RECOVERY_TIME, || check_backed_up(world)).await?;
    if world.history.borrow().is_bucket_damaged {
        return Some(());
    }
    // The group goes on committing offsets, so there are always newer objects that await deletion.
    let mut old_keys = world.bucket.keys();
    // A late write may bring the probe back. There is only one such key, which the next probe deletes.
    old_keys.retain(|key| key != keys::PROBE);
    let has_no_orphan = || {
        let needed = needed_keys(world)?;
        if let Some(key) = needed.iter().find(|key| world.bucket.read(key).is_none()) {
            return Err(format!("the backup needs {key}, which does not exist"));
        }
        let is_orphan = |key: &&String| !needed.contains(*key) && world.bucket.read(key).is_some();
        old_keys.iter().find(is_orphan).map_or(Ok(()), |key| Err(format!("{key} is never deleted")))
    };
    expect(world, Check::Orphan, RECOVERY_TIME, has_no_orphan).await
}

pub(super) async fn wait_until_damage_is_reported(world: &World) {
    let mut last_unreported_at = now();
    while now().since(last_unreported_at) < REPAIR_TIME {
        sleep(Duration::from_secs(1)).await;
        let history = world.history.borrow();
        if !history.is_bucket_damaged || !history.has_bucket_problem(ProblemReason::ObjectDamaged) {
            last_unreported_at = now();
        }
    }
    world.history.borrow_mut().has_reported_damage = true;
}

/// Only the main cluster may write to its bucket, or delete from it.
pub(crate) fn check_writers(world: &World) {
    for (&machine, key) in world.bucket.writers.lock().iter() {
        if !Role::Main.owns(machine) {
            let detail = format!("{machine:?} has tried to change {key}");
            world.history.borrow_mut().report(Check::ForeignWrite, Place::Cluster, detail);
        }
    }
}

/// Whether the backup that a restore would use has every permanent partition.
pub(crate) fn has_full_backup(world: &World) -> bool {
    let Some((_, catalog)) = restorable_catalog(&world.bucket) else { return false };
    let state = world.main.state();
    PERMANENT
        .iter()
        .all(|partition| partition.id(&state).is_some_and(|id| catalog.cut(id).is_some()))
}

fn restorable_catalog(bucket: &BucketServer) -> Option<(CatalogReference, Catalog)> {
    let owner: OwnerRecord = envelope::OWNER.decode(&bucket.read(keys::OWNER)?).ok()?;
    let reference = owner.restorable_catalog()?;
    let bytes = bucket.read(&keys::catalog(reference.generation, reference.id?))?;
    Some((reference, Catalog::decode(&bytes).ok()?))
}

fn check_backed_up(world: &World) -> Result<(), String> {
    let status = world.history.borrow().bucket_status.clone();
    if !status.problems.is_empty() || status.topics_not_backed_up_count > 0 {
        return Err(format!("the status is {status:?}"));
    }
    let (reference, catalog) =
        restorable_catalog(&world.bucket).ok_or("the bucket has no backup")?;
    let state = world.main.state();
    let attached = state.bucket().ok_or("no bucket is attached")?;
    if attached.generation != reference.generation || attached.source_generation.is_some() {
        return Err(format!("the last backup is {reference:?}, and the bucket is {attached:?}"));
    }
    for partition in WRITTEN {
        let bounds = |log: &Log| (log.log_start_offset(), log.end_offset());
        let (start_offset, end_offset) = on_each_replica(&world.main, partition, bounds)?[0];
        let point = partition.id(&state).and_then(|id| catalog.backed_up_records(id));
        let backed_up =
            point.map(|point| (Offset(point.log_start_offset), Offset(point.end_offset)));
        if !backed_up.is_some_and(|(start, end)| start >= start_offset && end == end_offset) {
            return Err(format!(
                "{partition} spans {start_offset}..{end_offset}, and the backup has {point:?}"
            ));
        }
    }
    Ok(())
}

/// Returns the keys that the owner record leads to.
fn needed_keys(world: &World) -> Result<BTreeSet<String>, String> {
    let (reference, catalog) =
        restorable_catalog(&world.bucket).ok_or("the bucket has no backup")?;
    let generation = reference.generation;
    let mut needed = catalog.referenced_keys(generation);
    needed
        .extend([keys::OWNER.into(), keys::catalog(generation, reference.id.unwrap_or_default())]);
    for topic in world.main.state().topics() {
        for index in 0..topic.partitions.len() as i32 {
            let id = PartitionId { topic: topic.id, index };
            needed.extend(partition_keys(&world.bucket, id, generation)?);
        }
    }
    Ok(needed)
}

fn partition_keys(
    bucket: &BucketServer,
    id: PartitionId,
    generation: u64,
) -> Result<Vec<String>, String> {
    let manifest_key = manifest_key(id, generation);
    let Some(bytes) = bucket.read(&manifest_key) else { return Ok(Vec::new()) };
    let manifest = Manifest::decode(&bytes).map_err(|error| format!("{manifest_key}: {error}"))?;
    let mut keys = vec![manifest_key];
    for entry in manifest.entries {
        let key = entry.object.key(id);
        if let Some(bytes) = bucket.read(&key).filter(|_| entry.is_page()) {
            let entries = decode_page(entry, &bytes).map_err(|error| format!("{key}: {error}"))?;
            keys.extend(entries.iter().map(|entry| entry.object.key(id)));
        }
        keys.push(key);
    }
    Ok(keys)
}
