//! Repairs a replica's corrupt ranges, in rounds over its segments, until none is left.

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use millrace_ids::Offset;
use millrace_log::{Log, LogError, RangeCopy, RepairJob, RepairPatch, RepairRange};
use millrace_runtime::Runtime;
use tokio::sync::Semaphore;

use super::range_client::RangeClient;
use super::salvage_reader::SalvageReader;
use crate::coordinator::CoordinatorChannel;
use crate::corruption_counts::{CorruptionCounts, ReplicaCount};
use crate::replica::LocalReplica;
use crate::storage::{DiskIo, FreeSpace, ReadPriority};

/// Each repair holds a few batches, and may write a copy of a segment.
const MAX_CONCURRENT_REPAIRS: usize = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub(crate) struct Repairer {
    runtime: Arc<dyn Runtime>,
    ranges: RangeClient,
    salvage: SalvageReader,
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
        coordinator: Arc<CoordinatorChannel>,
        disk: Arc<DiskIo>,
        free_space: Arc<FreeSpace>,
        counts: Arc<CorruptionCounts>,
    ) -> Repairer {
        let (runtime, permits) = (ranges.runtime.clone(), Semaphore::new(MAX_CONCURRENT_REPAIRS));
        Repairer { runtime, ranges, salvage, coordinator, disk, free_space, counts, permits }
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
        let is_found = copies.iter().any(|(_, copy)| matches!(copy, RangeCopy::Intact { .. }));
        // A log lacks the segments that it was setting aside when a crash or a full disk interrupted it.
        let mut salvage_error = None;
        if has_salvage && !is_found {
            match self.salvage.read(replica, false, range).await {
                Ok(copy) => {
                    let copy = copy.check_compacted(range, purged_offset, Offset(0));
                    copies.push((self.ranges.metadata.broker_id(), copy));
                }
                Err(error) => salvage_error = Some(error),
            }
        }
        match (replica.with(|replica| replica.decide_patch(range, &copies)), salvage_error) {
            (RepairPatch::Lost { .. }, Some(error)) => {
                let partition = replica.id();
                tracing::warn!(%partition, %error, "a repair waits for a salvaged segment that may have the last copy");
                RepairPatch::Undecided
            }
            (patch, _) => patch,
        }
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
