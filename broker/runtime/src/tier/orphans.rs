//! Finds the objects in a partition's directory that its manifest does not name, such as a segment
//! whose leader crashed before it wrote the manifest.

use std::collections::BTreeSet;

use millrace_backup::keys::partition_directory;
use millrace_bucket::BucketClient;
use millrace_tier::{Manifest, ObjectId, manifest_generation};

use super::access::BucketAccess;
use super::error::TierError;
use super::led_partition::LedPartition;

/// One search finds at most this many.
pub(super) const MAX_ORPHANS: usize = 1000;

#[derive(Debug, Default)]
pub(super) struct Orphans {
    /// These may be deleted only once a manifest lists them for deletion. That write makes every
    /// pending write of an earlier leader fail, which could otherwise still add one of them.
    pub(super) objects: Vec<ObjectId>,
    /// These are the keys of the manifests of earlier generations.
    pub(super) manifests: Vec<String>,
}

/// The generation must have no source any more.
pub(super) async fn find_orphans(
    access: &BucketAccess,
    client: &BucketClient,
    led: &LedPartition,
    manifest: &Manifest,
) -> Result<Orphans, TierError> {
    let partition = led.id();
    let mut known = BTreeSet::from_iter(manifest.unlisted.iter().copied());
    for entry in &manifest.entries {
        known.insert(entry.object);
        if entry.is_page() {
            known.extend(
                access.read_page(partition, *entry).await?.iter().map(|entry| entry.object),
            );
        }
    }
    let is_orphan = |key: &str| match ObjectId::parse(partition, key) {
        Some(object) => {
            (object.generation, object.leader_epoch) <= (led.generation, led.epoch)
                && !known.contains(&object)
        }
        None => manifest_generation(partition, key)
            .is_some_and(|generation| generation < led.generation),
    };
    let mut orphans = Orphans::default();
    for key in client.list(&partition_directory(partition), MAX_ORPHANS, is_orphan).await? {
        match ObjectId::parse(partition, &key) {
            Some(object) => orphans.objects.push(object),
            None => orphans.manifests.push(key),
        }
    }
    Ok(orphans)
}
