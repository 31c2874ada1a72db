//! Runs the replicas' compactions one at a time, which bounds the memory that they take.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use millrace_log::{COMPACTION_KEY_BYTES, CompactionJob, Log, LogError, SpaceLimits};

use crate::clock::BrokerClock;
use crate::replica::{LocalReplica, Replicas};
use crate::storage::{DiskIo, FreeSpace, ReadPriority};
use crate::supervisor::Supervisor;

const INTERVAL: Duration = Duration::from_secs(2);
/// A pass reads the whole log before it finds that it cannot write, so it is not repeated at once.
const PAUSE_AFTER_WRITE_ERROR: Duration = Duration::from_secs(10);
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(10);
const CHECKPOINT_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A segment may take a sixteenth of the volume, or this much if that is more.
const MIN_SEGMENT_LIMIT_BYTES: u64 = 8 << 20;

#[derive(Debug)]
pub(crate) struct Compactor {
    pub(crate) supervisor: Supervisor,
    pub(crate) clock: Arc<BrokerClock>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) disk: Arc<DiskIo>,
    pub(crate) free_space: Arc<FreeSpace>,
    /// The memory for one pass's table of keys.
    pub(crate) memory_bytes: usize,
}

impl Compactor {
    pub(crate) async fn run(self) {
        let this = Arc::new(self);
        let (runtime, max_keys) =
            (this.supervisor.runtime(), this.memory_bytes / COMPACTION_KEY_BYTES);
        let mut paused_until = BTreeMap::new();
        loop {
            runtime.sleep(INTERVAL).await;
            paused_until.retain(|_, until| *until > runtime.now());
            for replica in this.replicas.all() {
                tokio::task::consume_budget().await;
                let partition = replica.id();
                if paused_until.contains_key(&partition) {
                    continue;
                }
                let (limits, earliest) = (this.space_limits(), this.clock.cluster_time().earliest);
                let job = replica.with(|replica| {
                    replica.handle_space_limits(limits);
                    replica.poll_compaction_with_limits(max_keys, limits, earliest)
                });
                let Some(job) = job else { continue };
                // A shutdown waits for the outcome, so the pass must outlive the halt.
                let could_write =
                    runtime.run_to_completion(this.clone().run_pass(replica, job)).await;
                if !could_write {
                    paused_until.insert(partition, runtime.now() + PAUSE_AFTER_WRITE_ERROR);
                }
            }
        }
    }

    fn space_limits(&self) -> SpaceLimits {
        match self.free_space.total_bytes() {
            0 => SpaceLimits::NONE,
            total_bytes => SpaceLimits {
                max_segment_bytes: (total_bytes / 16).max(MIN_SEGMENT_LIMIT_BYTES),
                is_low: self.free_space.writable_bytes() < total_bytes / 20,
            },
        }
    }

    /// Returns `false` if the pass ended because it could not write.
    async fn run_pass(self: Arc<Self>, replica: Arc<LocalReplica>, mut job: CompactionJob) -> bool {
        loop {
            // Compaction is what empties a full volume, so it may use the space that records may not.
            let usable_bytes =
                self.free_space.measure().await.map_or(u64::MAX, |space| space.free_bytes / 2);
            // A step runs as a read, because it may outlast the time after which a write counts as stuck.
            let outcome = self.disk.read(ReadPriority::Normal, move || job.run(usable_bytes)).await;
            let could_write = !matches!(outcome, Err(LogError::Write(_)));
            let (now, timestamp) = (self.clock.now(), self.clock.timestamp());
            match replica.with(|replica| replica.handle_compacted(outcome, now, timestamp)) {
                Some(next) => job = next,
                None => return could_write,
            }
            let checkpoint = self
                .supervisor
                .runtime()
                .timeout(CHECKPOINT_TIMEOUT, self.wait_for_checkpoint(&replica));
            self.supervisor.halted().run_until_cancelled(checkpoint).await;
        }
    }

    /// The next step may need the space that the last one frees, and that takes a checkpoint.
    async fn wait_for_checkpoint(&self, replica: &Arc<LocalReplica>) {
        while replica.with(|replica| replica.log().is_some_and(Log::has_uncheckpointed_rewrites)) {
            self.supervisor.runtime().sleep(CHECKPOINT_POLL_INTERVAL).await;
        }
    }
}
