//! Repairs a replica's corrupt ranges, in rounds over its segments, until none is left.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use millrace_ids::{Offset, PartitionId};
use millrace_log::{Log, LogError, RangeCopy, RepairJob, RepairPatch, RepairRange};
use millrace_runtime::Runtime;
use tokio::sync::Semaphore;

use super::range_client::RangeClient;
use super::salvage_reader::SalvageReader;
use crate::coordinator::CoordinatorChannel;
use crate::corruption_counts::{CorruptionCounts, ReplicaCount};
use crate::replica::LocalReplica;
use crate::storage::{DiskIo, FreeSpace, ReadPriority};
use crate::tier::{RemoteLog, RemoteRead, RemoteReader, TierError};

/// Each repair holds a few batches, and may write a copy of a segment.
const MAX_CONCURRENT_REPAIRS: usize = 4;
const MAX_REMOTE_COPY_BYTES: usize = 1 << 20;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Repairer {
    runtime: Arc<dyn Runtime>,
    ranges: RangeClient,
    salvage: SalvageReader,
    remote_reader: Arc<RemoteReader>,
    coordinator: Arc<CoordinatorChannel>,
    disk: Arc<DiskIo>,
    free_space: Arc<FreeSpace>,
    counts: Arc<CorruptionCounts>,
    permits: Semaphore,
}

impl Repairer {
    pub(crate) fn new(
        ranges: RangeClient,
        salvage: SalvageReader,
        remote_reader: Arc<RemoteReader>,
        coordinator: Arc<CoordinatorChannel>,
        disk: Arc<DiskIo>,
        free_space: Arc<FreeSpace>,
        counts: Arc<CorruptionCounts>,
    ) -> Repairer {
        let (runtime, permits) = (ranges.runtime.clone(), Semaphore::new(MAX_CONCURRENT_REPAIRS));
        Repairer {
            runtime,
            ranges,
            salvage,
            remote_reader,
            coordinator,
            disk,
            free_space,
            counts,
            permits,
        }
    }

    pub(crate) async fn repair(self: Arc<Self>, replica: Arc<LocalReplica>) {
        let mut count = self.counts.for_replica();
        let mut pause = FIRST_PAUSE;
        loop {
            let (mut from, mut busy_time) = (Offset(0), Duration::ZERO);
            loop {
                let permit = self.permits.acquire().await;
                let began = self.runtime.now();
                let job = match replica.with(|replica| replica.poll_repair(from)) {
                    Poll::Ready(Some(job)) => job,
                    Poll::Ready(None) => break,
                    Poll::Pending => {
                        drop(permit);
                        self.runtime.sleep(FIRST_PAUSE).await;
                        continue;
                    }
                };
                from = job.next();
                // A shutdown waits for the outcome, so the job must outlive the halt.
                count = self
                    .runtime
                    .run_to_completion(self.clone().run_job(replica.clone(), job, count))
                    .await;
                busy_time += self.runtime.now().since(began);
            }
            if !replica.with(|replica| replica.handle_repair_round_ended()) {
                return;
            }
            // A repair that cannot be completed must not keep the disk busy.
            self.runtime.sleep(pause.max(busy_time)).await;
            pause = (pause * 2).min(LONGEST_PAUSE);
        }
    }

    async fn run_job(
        self: Arc<Self>,
        replica: Arc<LocalReplica>,
        job: RepairJob,
        mut count: ReplicaCount,
    ) -> ReplicaCount {
        let outcome = self.attempt(&replica, job, &mut count).await;
        let repaired = replica.with(|replica| replica.handle_repaired(outcome, self.runtime.now()));
        self.counts.repaired_ranges.add(repaired as u64);
        count.set(count_corrupt_ranges(&replica));
        count
    }

    async fn attempt(
        &self,
        replica: &Arc<LocalReplica>,
        job: RepairJob,
        count: &mut ReplicaCount,
    ) -> Result<RepairJob, LogError> {
        // Compaction waits for the repair, so the repair may use the space that records may not.
        let usable_bytes =
            self.free_space.measure().await.map_or(u64::MAX, |space| space.free_bytes);
        let mut job = self.take_step(job, move |job| job.start(usable_bytes)).await?;
        count.set(count_corrupt_ranges(replica));
        while let Some(range) = job.wanted_range() {
            let patch = self.find_patch(replica, range).await;
            job = self.take_step(job, move |job| job.apply(patch)).await?;
        }
        for lost in job.losses().to_vec() {
            if !self.coordinator.report_lost_records(replica.id(), lost.start, lost.end).await {
                // Consumers must not skip records whose loss no administrator would hear of.
                return self.take_step(job, |job| job.apply(RepairPatch::Undecided)).await;
            }
            let (partition, first, last) = (replica.id(), lost.start, lost.end + -1);
            tracing::error!(%partition, %first, %last, "no replica has a sound copy of these records");
        }
        Ok(job)
    }

    async fn find_patch(&self, replica: &Arc<LocalReplica>, range: RepairRange) -> RepairPatch {
        let (sources, purged_offset, has_salvage) = replica.with(|replica| {
            let log = replica.log();
            let purged_offset = log.map_or(Offset(0), Log::purged_offset);
            (replica.repair_sources(), purged_offset, log.is_some_and(Log::has_salvage))
        });
        let mut copies =
            self.ranges.read_from_any(replica.id(), sources, range, purged_offset).await;
        let is_found = |copies: &[(_, RangeCopy)]| {
            copies.iter().any(|(_, copy)| matches!(copy, RangeCopy::Intact { .. }))
        };
        let (local_broker, partition) = (self.ranges.metadata.broker_id(), replica.id());
        // This is the error of a source that may have the last copy.
        let mut unavailable = None;
        // A log lacks the segments that it was setting aside when a crash or a full disk interrupted it.
        if has_salvage && !is_found(&copies) {
            match self.salvage.read(replica, false, range).await {
                Ok(copy) => copies
                    .push((local_broker, copy.check_compacted(range, purged_offset, Offset(0)))),
                Err(error) => unavailable = Some(error.to_string()),
            }
        }
        if self.ranges.metadata.image().bucket().is_some() && !is_found(&copies) {
            match self.read_from_bucket(partition, range, purged_offset).await {
                Ok(copy) => copies.push((local_broker, copy)),
                Err(error) if error.is_final() => {}
                Err(error) => unavailable = Some(error.to_string()),
            }
        }
        match (replica.with(|replica| replica.decide_patch(range, &copies)), unavailable) {
            (RepairPatch::Lost { .. }, Some(error)) => {
                tracing::warn!(%partition, %error, "a repair waits for a salvaged segment or a bucket that may have the last copy");
                RepairPatch::Undecided
            }
            (patch, _) => patch,
        }
    }

    async fn read_from_bucket(
        &self,
        partition: PartitionId,
        range: RepairRange,
        purged_offset: Offset,
    ) -> Result<RangeCopy, TierError> {
        // The range may have been uploaded since a manifest was cached.
        self.remote_reader.forget_manifests(partition);
        let read = RemoteRead {
            log: RemoteLog {
                partition,
                leader_epoch: range.epoch,
                end_offset: range.end,
                generation: None,
            },
            offsets: range.start..range.end,
            max_bytes: MAX_REMOTE_COPY_BYTES,
            is_sequential: false,
        };
        let read = self.remote_reader.read(&read).await?;
        let copy = match read.batches.is_empty() {
            true => RangeCopy::Intact { batches: read.batches, end: read.end_offset },
            false => RangeCopy::from_batches(range, &read.batches),
        };
        Ok(copy.check_compacted(range, purged_offset, read.compaction.compacted_offset))
    }

    async fn take_step(
        &self,
        mut job: RepairJob,
        step: impl FnOnce(&mut RepairJob) -> Result<(), LogError> + Send + 'static,
    ) -> Result<RepairJob, LogError> {
        // A step runs as a read, because it may outlast the time after which a write counts as stuck.
        self.disk.read(ReadPriority::Normal, move || step(&mut job).map(|()| job)).await
    }
}

fn count_corrupt_ranges(replica: &Arc<LocalReplica>) -> u32 {
    let count = replica.with(|replica| replica.log().map_or(0, |log| log.corrupt_ranges().len()));
    u32::try_from(count).unwrap_or(u32::MAX)
}
