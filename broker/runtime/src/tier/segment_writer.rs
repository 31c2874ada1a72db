//! Makes remote segments and pages of what a leader has, and uploads them.

use std::sync::Arc;

use bytes::Bytes;
use millrace_bucket::{BucketClient, Condition};
use millrace_ids::{LeaderEpoch, Offset};
use millrace_log::LogError;
use millrace_tier::{Entry, NewSegment, ObjectId, ObjectKind, TierLimits, encode_page};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::error::TierError;
use super::led_partition::LedPartition;
use crate::clock::BrokerClock;
use crate::replica::Batches;
use crate::storage::{DiskIo, ReadPriority};

/// A restored log learns of this many producers, the latest ones.
const MAX_STORED_PRODUCERS: usize = 1000;

#[derive(Debug)]
pub(super) struct SegmentWriter {
    clock: Arc<BrokerClock>,
    disk: Arc<DiskIo>,
    limits: TierLimits,
    /// A permit stands for one byte of records on their way to the bucket.
    memory: Semaphore,
}

/// An object that has not been uploaded yet.
#[derive(Debug)]
pub(super) struct NewObject {
    pub(super) entry: Entry,
    parts: Vec<Bytes>,
}

impl SegmentWriter {
    pub(super) fn new(clock: Arc<BrokerClock>, disk: Arc<DiskIo>, limits: TierLimits) -> Self {
        SegmentWriter {
            clock,
            disk,
            limits,
            memory: Semaphore::new(2 * limits.segment_bytes as usize),
        }
    }

    /// Waits until this many bytes fit the budget, or else one segment does.
    pub(super) async fn reserve(&self, size_bytes: u64) -> SemaphorePermit<'_> {
        let permits = size_bytes.clamp(self.limits.segment_bytes / 16, self.limits.segment_bytes);
        self.memory.acquire_many(permits as u32).await.expect("the semaphore is never closed")
    }

    /// Makes a segment of the batches that the leader has read from `base_offset` on.
    pub(super) async fn segment(
        &self,
        led: &LedPartition,
        random: u64,
        base_offset: Offset,
        Batches { chunks, end_offset }: Batches,
    ) -> Result<NewObject, TierError> {
        let (aborted, last_epoch, prefix) = led.replica.with(|replica| {
            let log = replica.serving(Some(led.epoch))?.log;
            // The log forgets the aborted transactions of the segments that it drops.
            if log.first_stored_offset() > base_offset {
                return Err(TierError::from(LogError::Stale));
            }
            let aborted = log.aborted_between(base_offset, end_offset)?;
            Ok((aborted, log.epoch_at(end_offset + -1), log.plan_prefix(end_offset)))
        })?;
        let object = object_id(led, random, base_offset, ObjectKind::Segment);
        let (uploaded_at, block_bytes) = (self.clock.timestamp(), self.limits.block_bytes);
        let encode = move || {
            let segment = NewSegment {
                object,
                end_offset,
                last_epoch: last_epoch.unwrap_or(LeaderEpoch(-1)),
                batches: chunks,
                aborted,
                state: prefix.run(MAX_STORED_PRODUCERS)?,
                uploaded_at,
            };
            Ok::<_, LogError>(segment.encode(block_bytes))
        };
        let (entry, parts) = self.disk.read(ReadPriority::Normal, encode).await?;
        Ok(NewObject { entry, parts })
    }
}

impl NewObject {
    pub(super) fn page(led: &LedPartition, random: u64, entries: &[Entry]) -> NewObject {
        let object = object_id(led, random, entries[0].base_offset, ObjectKind::Page);
        NewObject { entry: Entry::for_page(object, entries), parts: vec![encode_page(entries)] }
    }

    pub(super) async fn upload(
        self,
        client: &BucketClient,
        led: &LedPartition,
    ) -> Result<Entry, TierError> {
        client.put(&self.entry.object.key(led.id()), self.parts, Condition::None).await?;
        Ok(self.entry)
    }
}

fn object_id(led: &LedPartition, suffix: u64, base_offset: Offset, kind: ObjectKind) -> ObjectId {
    ObjectId { base_offset, generation: led.generation, leader_epoch: led.epoch, suffix, kind }
}
