//! Packs the newest records of many partitions into backup objects, and uploads those.

use std::ops::Range;

use millrace_backup::keys;
use millrace_backup::proto::BackupObject;
use millrace_bucket::{BucketClient, Condition};
use millrace_ids::Offset;
use millrace_metadata::object_storage::BackupObjectId;
use millrace_rpc::proto::BackupAttempt;
use millrace_tier::BackupObjectBuilder;
use tokio::sync::SemaphorePermit;

use super::error::TierError;
use super::led_partition::LedPartition;
use super::local_reader::read_committed;
use super::worker::UploadContext;

#[derive(Debug)]
pub(super) struct BackupWriter<'a> {
    context: &'a UploadContext,
    client: BucketClient,
    attempt: BackupAttempt,
    builder: BackupObjectBuilder,
    memory: Option<SemaphorePermit<'a>>,
    /// These have been uploaded. A partition's chunks are in the order of their offsets.
    objects: Vec<BackupObject>,
}

impl<'a> BackupWriter<'a> {
    pub(super) fn new(
        context: &'a UploadContext,
        client: BucketClient,
        attempt: BackupAttempt,
    ) -> Self {
        let (builder, memory, objects) = Default::default();
        BackupWriter { context, client, attempt, builder, memory, objects }
    }

    pub(super) async fn add(
        &mut self,
        led: &LedPartition,
        mut offsets: Range<Offset>,
    ) -> Result<(), TierError> {
        let object_bytes = self.context.limits.segment_bytes;
        while !offsets.is_empty() {
            if self.memory.is_none() {
                self.memory = Some(self.context.segments.reserve(object_bytes).await);
            }
            let max_bytes = object_bytes - self.builder.size_bytes();
            let read = read_committed(&led.replica, led.epoch, offsets.clone(), max_bytes).await?;
            self.builder.add(led.id(), offsets.start..read.end_offset, read.chunks);
            offsets.start = read.end_offset;
            if self.builder.size_bytes() >= object_bytes {
                self.upload().await?;
            }
        }
        Ok(())
    }

    /// Uploads what is left, and returns all objects.
    pub(super) async fn finish(mut self) -> Result<Vec<BackupObject>, TierError> {
        if !self.builder.is_empty() {
            self.upload().await?;
        }
        Ok(self.objects)
    }

    async fn upload(&mut self) -> Result<(), TierError> {
        let parts = std::mem::take(&mut self.builder).finish();
        let suffix = self.context.access.runtime.random_u64();
        let id = BackupObjectId { round: self.attempt.round, suffix };
        let object = BackupObject {
            id: Some(id),
            size_bytes: parts.iter().map(|part| part.len() as u64).sum(),
            index_bytes: parts[0].len() as u32,
            time_ms: self.context.clock.timestamp().0,
        };
        self.client
            .put(&keys::backup_object(self.attempt.generation, id), parts, Condition::None)
            .await?;
        self.memory = None;
        self.objects.push(object);
        Ok(())
    }
}
