//! Reads the records that only the bucket has.

use std::ops::Range;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use kafka_protocol::ResponseError as Code;
use millrace_ids::{LeaderEpoch, Offset, PartitionId};
use millrace_kafka_wire::response::AbortedTransaction;
use millrace_replica::ServingReplica;
use millrace_tier::{
    Block, Entry, Manifest, ObjectId, SegmentIndex, batches_between, decode_state, manifest_key,
};
use tokio::sync::Notify;

use super::access::BucketAccess;
use super::cache::{Demand, DownloadCache};
use super::error::TierError;
use crate::api_error::ApiError;
use crate::replica::LocalReplica;
use crate::storage::DiskIo;
use crate::supervisor::Supervisor;
use crate::tier_status::Activity;

/// This many segments are read ahead, as far as the memory budget allows.
const READ_AHEAD_SEGMENTS: usize = 3;
const READ_AHEAD_BLOCKS: usize = 5;
/// The memory that is set aside for a manifest or a page before its size is known.
const EXPECTED_LIST_BYTES: usize = 4 << 10;
/// A manifest that has led to an error is read again once it is this old.
const MIN_MANIFEST_AGE: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct RemoteReader {
    pub(super) access: Arc<BucketAccess>,
    pub(super) disk: Arc<DiskIo>,
    manifests: DownloadCache<ManifestKey, Arc<Manifest>>,
    pages: DownloadCache<(PartitionId, ObjectId), Arc<[Entry]>>,
    indexes: DownloadCache<(PartitionId, ObjectId), Arc<SegmentIndex>>,
    /// The key ends in the block's position.
    blocks: DownloadCache<(PartitionId, ObjectId, u64), Bytes>,
}

/// The part of a partition that is read from the bucket.
///
/// Equal values share a manifest. One that was read once the records below `end_offset` were known
/// to be in the bucket stays valid for them, so the cache needs no invalidation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RemoteLog {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub end_offset: Offset,
    /// `None` stands for the cluster's own generation, and then its source.
    pub generation: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct RemoteRead {
    pub log: RemoteLog,
    pub offsets: Range<Offset>,
    /// The first batch is returned even if it exceeds this.
    pub max_bytes: usize,
    /// The reader will probably go on to the end of `offsets`.
    pub is_sequential: bool,
}

#[derive(Debug)]
pub struct RemoteBatches {
    /// These keep a whole block in memory. There are none only if the offsets have no batch.
    pub batches: Bytes,
    pub end_offset: Offset,
    pub aborted: Vec<AbortedTransaction>,
    pub compaction: RemoteCompaction,
}

/// What the manifest says about the compaction of its segments. See [`Manifest`].
#[derive(Clone, Copy, Debug, Default)]
pub struct RemoteCompaction {
    pub compacted_offset: Offset,
    pub horizon: Offset,
}

/// A log, a generation, and the source generation. While there is a source, a manifest may still lack
/// offsets of the log.
type ManifestKey = (RemoteLog, u64, Option<u64>);
type Polled<T> = Poll<Result<T, TierError>>;

impl RemoteLog {
    /// Returns a leader's remote history, if that has `offset`.
    pub fn holding(
        partition: PartitionId,
        serving: &ServingReplica<'_>,
        offset: Offset,
    ) -> Option<RemoteLog> {
        let (leader_epoch, end_offset) = (serving.leader_epoch, serving.log.first_stored_offset());
        serving.is_remote(offset).then_some(RemoteLog {
            partition,
            leader_epoch,
            end_offset,
            generation: None,
        })
    }
}

impl RemoteReader {
    pub(crate) fn new(
        supervisor: &Supervisor,
        access: Arc<BucketAccess>,
        disk: Arc<DiskIo>,
        budget_bytes: usize,
    ) -> RemoteReader {
        let list_bytes = budget_bytes / 24;
        RemoteReader {
            access,
            disk,
            manifests: DownloadCache::new(supervisor.clone(), list_bytes),
            pages: DownloadCache::new(supervisor.clone(), list_bytes),
            indexes: DownloadCache::new(supervisor.clone(), list_bytes),
            blocks: DownloadCache::new(supervisor.clone(), budget_bytes - 3 * list_bytes),
        }
    }

    /// Returns batches if they have been downloaded. Otherwise `wake` is notified when to ask again.
    pub fn poll_read(&self, read: &RemoteRead, wake: &Arc<Notify>) -> Polled<RemoteBatches> {
        self.poll_or_reload(read.log.partition, || self.poll_batches(read, Demand::Now(wake)))
    }

    pub(crate) async fn read(&self, read: &RemoteRead) -> Result<RemoteBatches, TierError> {
        self.wait(read.log.partition, |demand| self.poll_batches(read, demand)).await
    }

    /// Returns the leader epochs and the producers at the end of `log`, or at a later offset.
    pub(super) async fn read_state(&self, log: RemoteLog) -> Result<Bytes, TierError> {
        let last_offset = log.end_offset + -1;
        let poll = |demand: Demand<'_>| self.poll_segment(log, last_offset, demand);
        let (segment, _) = self.wait(log.partition, poll).await?;
        let key = segment.object.key(log.partition);
        self.access.read(&key, Some(segment.state_range()), |bytes| decode_state(&bytes)).await
    }

    /// Makes the next read of a partition start from its current manifest.
    pub(crate) fn forget_manifests(&self, partition: PartitionId) {
        self.manifests.forget(|(log, ..), _| log.partition == partition);
    }

    /// Returns the memory that downloads hold.
    pub fn used_bytes(&self) -> usize {
        self.manifests.used_bytes()
            + self.pages.used_bytes()
            + self.indexes.used_bytes()
            + self.blocks.used_bytes()
    }

    pub(super) fn drop_idle_downloads(&self) {
        self.manifests.drop_idle();
        self.pages.drop_idle();
        self.indexes.drop_idle();
        self.blocks.drop_idle();
    }

    /// Polls until there is a result.
    pub(super) async fn wait<T>(
        &self,
        partition: PartitionId,
        poll: impl Fn(Demand<'_>) -> Polled<T>,
    ) -> Result<T, TierError> {
        let wake = Arc::new(Notify::new());
        loop {
            let polled = self.poll_or_reload(partition, || poll(Demand::Now(&wake)));
            if let Poll::Ready(outcome) = polled {
                return outcome;
            }
            wake.notified().await;
        }
    }

    /// Returns damage only if a recent manifest has led to it. An older one may name objects that
    /// have rightly been deleted since.
    fn poll_or_reload<T>(&self, partition: PartitionId, poll: impl Fn() -> Polled<T>) -> Polled<T> {
        let outcome = ready!(poll());
        let is_outdated =
            |(log, ..): &ManifestKey, age| log.partition == partition && age >= MIN_MANIFEST_AGE;
        if outcome.as_ref().is_err_and(TierError::is_final) && self.manifests.forget(is_outdated) {
            return poll();
        }
        Poll::Ready(outcome)
    }

    fn poll_batches(&self, read: &RemoteRead, demand: Demand<'_>) -> Polled<RemoteBatches> {
        let (partition, Range { start: mut from, end: below }) =
            (read.log.partition, read.offsets.clone());
        let mut compaction = RemoteCompaction::default();
        while from < below {
            let segment;
            (segment, compaction) = ready!(self.poll_segment(read.log, from, demand))?;
            let index = ready!(self.poll_index(partition, segment, demand))?;
            let offsets = from..below.min(segment.end_offset);
            from = offsets.end;
            let Some(block) = index.blocks_after(offsets.start).next() else { continue };
            let polled = self.poll_block(partition, segment, &block, demand);
            if read.is_sequential {
                self.read_ahead(read.log, block.end_offset..below);
            }
            let (batches, end_offset) =
                batches_between(&ready!(polled)?, offsets.clone(), read.max_bytes);
            if !read.is_sequential
                || batches.is_empty()
                || end_offset >= block.end_offset.min(offsets.end)
            {
                self.release_block(partition, segment, &block);
            }
            if !batches.is_empty() {
                let aborted = index.aborted_between(offsets.start..end_offset);
                return Poll::Ready(Ok(RemoteBatches { batches, end_offset, aborted, compaction }));
            }
        }
        let (batches, aborted) = Default::default();
        Poll::Ready(Ok(RemoteBatches { batches, end_offset: below, aborted, compaction }))
    }

    fn read_ahead(&self, log: RemoteLog, offsets: Range<Offset>) {
        let (mut from, mut block_count) = (offsets.start, 0);
        for _ in 0..READ_AHEAD_SEGMENTS {
            if from >= offsets.end {
                return;
            }
            let Poll::Ready(Ok((segment, _))) = self.poll_segment(log, from, Demand::ReadAhead)
            else {
                return;
            };
            let Poll::Ready(Ok(index)) = self.poll_index(log.partition, segment, Demand::ReadAhead)
            else {
                return;
            };
            let mut block_start = from;
            for block in index.blocks_after(from).take(READ_AHEAD_BLOCKS - block_count) {
                if std::mem::replace(&mut block_start, block.end_offset) < offsets.end {
                    _ = self.poll_block(log.partition, segment, &block, Demand::ReadAhead);
                }
                block_count += 1;
            }
            from = segment.end_offset;
        }
    }

    /// Returns the segment that has `offset`.
    fn poll_segment(
        &self,
        log: RemoteLog,
        offset: Offset,
        demand: Demand<'_>,
    ) -> Polled<(Entry, RemoteCompaction)> {
        let (mut entry, compaction) = ready!(self.poll_entry(log, offset, demand))?;
        if entry.is_page() {
            let entries = ready!(self.poll_page(log.partition, entry, demand))?;
            entry = Entry::find(&entries, offset).expect("a page has the offsets of its entry");
        }
        Poll::Ready(Ok((entry, compaction)))
    }

    /// Returns the manifest's entry for `offset`, which may be a page.
    pub(super) fn poll_entry(
        &self,
        log: RemoteLog,
        offset: Offset,
        demand: Demand<'_>,
    ) -> Polled<(Entry, RemoteCompaction)> {
        let image = self.access.metadata.image();
        let generations = match (log.generation, image.bucket()) {
            (None, Some(bucket)) => [Some(bucket.generation), bucket.source_generation],
            (generation, _) => [generation, None],
        };
        for generation in generations.into_iter().flatten() {
            let access = self.access.clone();
            let download = move || async move {
                let manifest = access.read_manifest(log.partition, generation).await?;
                let size_bytes = size_of::<Manifest>() + size_of_val(&*manifest.entries);
                Ok((Arc::new(Manifest { unlisted: Vec::new(), ..manifest }), size_bytes))
            };
            let key = (log, generation, generations[1]);
            let manifest = ready!(self.manifests.poll(key, EXPECTED_LIST_BYTES, demand, download))?;
            self.manifests.mark_consumed(key);
            if offset < manifest.start_offset {
                return Poll::Ready(Err(TierError::Deleted(manifest.start_offset)));
            }
            if let Some(entry) = Entry::find(&manifest.entries, offset) {
                let Manifest { compacted_offset, compaction_horizon: horizon, .. } = *manifest;
                return Poll::Ready(Ok((entry, RemoteCompaction { compacted_offset, horizon })));
            }
        }
        let key = manifest_key(log.partition, generations[0].unwrap_or_default());
        let cause = format!("the object {key:?} is missing, or lacks the offset {offset}");
        Poll::Ready(Err(TierError::damaged(cause)))
    }

    pub(super) fn poll_page(
        &self,
        partition: PartitionId,
        page: Entry,
        demand: Demand<'_>,
    ) -> Polled<Arc<[Entry]>> {
        let access = self.access.clone();
        let download = move || async move {
            let entries = access.read_page(partition, page).await;
            let entries = entries.map_err(|error| error.ending_at(page.end_offset))?;
            let size_bytes = size_of_val(&*entries);
            Ok((entries.into(), size_bytes))
        };
        let entries = ready!(self.pages.poll(
            (partition, page.object),
            EXPECTED_LIST_BYTES,
            demand,
            download
        ));
        self.pages.mark_consumed((partition, page.object));
        Poll::Ready(entries)
    }

    pub(super) fn poll_index(
        &self,
        partition: PartitionId,
        segment: Entry,
        demand: Demand<'_>,
    ) -> Polled<Arc<SegmentIndex>> {
        let (access, size_bytes) = (self.access.clone(), 2 * segment.index_bytes as usize + 256);
        let download = move || async move {
            let key = segment.object.key(partition);
            let index = access
                .read(&key, Some(segment.index_range()), |bytes| SegmentIndex::decode(&bytes))
                .await;
            Ok((Arc::new(index.map_err(|error| error.ending_at(segment.end_offset))?), size_bytes))
        };
        let index =
            ready!(self.indexes.poll((partition, segment.object), size_bytes, demand, download));
        self.indexes.mark_consumed((partition, segment.object));
        Poll::Ready(index)
    }

    /// The caller must release the block once it is done with it.
    pub(super) fn poll_block(
        &self,
        partition: PartitionId,
        segment: Entry,
        block: &Block,
        demand: Demand<'_>,
    ) -> Polled<Bytes> {
        let Range { start, end } = block.positions;
        let size_bytes = (end - start) as usize;
        let download = || {
            let (access, block) = (self.access.clone(), block.clone());
            async move {
                let verify = |bytes: Bytes| block.verify(&bytes).map(|()| bytes);
                let bytes =
                    access.read(&segment.object.key(partition), Some(start..end), verify).await;
                let end_offset = block.end_offset.min(segment.end_offset);
                Ok((bytes.map_err(|error| error.ending_at(end_offset))?, size_bytes))
            }
        };
        self.blocks.poll((partition, segment.object, start), size_bytes, demand, download)
    }

    pub(super) fn release_block(&self, partition: PartitionId, segment: Entry, block: &Block) {
        self.blocks.mark_consumed((partition, segment.object, block.positions.start));
    }

    /// Handles the failure of a client's read, and returns the error for the client, which may retry.
    pub fn handle_failure(
        &self,
        replica: &Arc<LocalReplica>,
        log: RemoteLog,
        error: &TierError,
    ) -> ApiError {
        self.access.record_outcome(log.partition, Activity::Read, "read", Some(error));
        // Only the bucket shows a drill, or a copy of a cluster, what the owner's retention has deleted.
        if let TierError::Deleted(offset) = *error {
            let (offset, now) = (offset.min(log.end_offset), self.access.runtime.now());
            replica.with(|replica| replica.handle_remote_expiry(log.leader_epoch, offset, now));
        }
        Code::KafkaStorageError.into()
    }
}
