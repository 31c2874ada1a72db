//! Reads and replaces one partition's manifest, and deletes the objects that have left it.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_backup::envelope::FormatError;
use millrace_bucket::{BucketClient, Condition, Version};
use millrace_ids::{LeaderEpoch, Moment, PartitionId};
use millrace_tier::{Manifest, ObjectId, manifest_key};

use super::error::TierError;

#[derive(Debug)]
pub(super) struct ManifestWriter {
    partition: PartitionId,
    generation: u64,
    epoch: LeaderEpoch,
    /// This is `None` until the manifest has been read, and after a write whose outcome is unknown.
    stored: Option<(Manifest, Option<Version>)>,
    /// When this leader first saw each unlisted object, or `None` once it has deleted the object. The
    /// next write leaves the deleted ones out.
    unlisted: BTreeMap<ObjectId, Option<Moment>>,
}

impl ManifestWriter {
    pub(super) fn new(partition: PartitionId, generation: u64, epoch: LeaderEpoch) -> Self {
        ManifestWriter { partition, generation, epoch, stored: None, unlisted: BTreeMap::new() }
    }

    pub(super) fn manifest(&self) -> Option<&Manifest> {
        self.stored.as_ref().map(|(manifest, _)| manifest)
    }

    /// A missing or corrupt manifest is taken for one that was never written, which the planner
    /// compares with what the catalog confirms.
    pub(super) async fn load(
        &mut self,
        client: &BucketClient,
        now: Moment,
    ) -> Result<(), TierError> {
        let key = manifest_key(self.partition, self.generation);
        let object = client.get(&key).await?;
        let manifest = match object.as_ref().map(|object| Manifest::decode(&object.bytes)) {
            Some(Ok(manifest)) => manifest,
            None | Some(Err(FormatError::Corrupt)) => Manifest::default(),
            Some(Err(error)) => return Err(TierError::of_format(&key, error)),
        };
        self.set_stored(manifest, object.map(|object| object.version), now);
        Ok(())
    }

    /// Replaces the manifest, unless another writer has changed it. After an error it must be read
    /// again, because the write may have landed.
    pub(super) async fn store(
        &mut self,
        client: &BucketClient,
        mut draft: Manifest,
        now: Moment,
    ) -> Result<(), TierError> {
        let (stored, version) =
            self.stored.take().expect("a draft is made from the stored manifest");
        draft.leader_epoch = self.epoch;
        draft.sequence = draft.sequence.max(stored.sequence) + 1;
        draft.unlisted.retain(|object| self.unlisted.get(object) != Some(&None));
        let key = manifest_key(self.partition, self.generation);
        let version = client.put(&key, vec![draft.encode()], Condition::replacing(version)).await?;
        self.set_stored(draft, Some(version), now);
        Ok(())
    }

    /// Returns the unlisted objects that no reader can still be using.
    pub(super) fn deletable(&self, grace: Duration, now: Moment) -> impl Iterator<Item = ObjectId> {
        let is_due =
            move |since: &Option<Moment>| since.is_some_and(|since| now.since(since) >= grace);
        self.unlisted.iter().filter(move |(_, since)| is_due(since)).map(|(&object, _)| object)
    }

    pub(super) async fn delete(
        &mut self,
        client: &BucketClient,
        objects: Vec<ObjectId>,
    ) -> Result<(), TierError> {
        client
            .delete(&Vec::from_iter(objects.iter().map(|object| object.key(self.partition))))
            .await?;
        self.unlisted.extend(objects.into_iter().map(|object| (object, None)));
        // The stored manifest still lists them, but the planner must not count them.
        if let Some((manifest, _)) = &mut self.stored {
            manifest.unlisted.retain(|object| self.unlisted.get(object) != Some(&None));
        }
        Ok(())
    }

    fn set_stored(&mut self, manifest: Manifest, version: Option<Version>, now: Moment) {
        let since = |object| self.unlisted.get(object).copied().flatten().or(Some(now));
        self.unlisted = manifest.unlisted.iter().map(|object| (*object, since(object))).collect();
        self.stored = Some((manifest, version));
    }
}
