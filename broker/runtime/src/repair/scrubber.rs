//! Reads every log slowly, over and over, so that corruption is found while sound copies still exist.

use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Moment, Offset, PartitionId};
use millrace_log::LogError;
use millrace_metadata::settings::ClusterSettings;
use millrace_rpc::proto;
use prost::Message;

use crate::corruption_counts::CorruptionCounts;
use crate::error::Error;
use crate::metadata_cache::MetadataCache;
use crate::replica::{LocalReplica, Replicas};
use crate::storage::{ReadPriority, Volume};
use crate::supervisor::Supervisor;

/// Release 0.1 ignores this file, so it needs no format level.
const POSITION_FILE: &str = "scrubber";
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_STEP_BYTES: u64 = 1 << 20;
/// A step counts as at least this much, because it also opens files and seeks.
const MIN_STEP_BYTES: u64 = 256 << 10;
/// A pass counts as at least this much, so that small logs are not read in a tight loop.
const MIN_PASS_BYTES: u64 = 256 << 20;
const MIN_PASS_PAUSE: Duration = Duration::from_secs(1);

/// Where a pass continues after a restart. Partitions are scrubbed in the order of their ids.
#[derive(Clone, Copy, PartialEq, Message)]
struct Position {
    #[prost(message, optional, tag = "1")]
    partition: Option<proto::PartitionId>,
    #[prost(int64, tag = "2")]
    offset: i64,
}

#[derive(Debug)]
pub(crate) struct Scrubber {
    pub(crate) supervisor: Supervisor,
    pub(crate) metadata: Arc<MetadataCache>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) volume: Arc<Volume>,
    pub(crate) counts: Arc<CorruptionCounts>,
}

struct Progress {
    saved: Position,
    saved_at: Moment,
    /// What the current pass has been charged so far.
    charged_bytes: u64,
}

impl Scrubber {
    pub(crate) async fn run(self) {
        self.metadata.wait_until_registered().await;
        let (runtime, volume) = (self.supervisor.runtime(), self.volume.clone());
        // Without a readable position the pass starts over, which loses nothing.
        let saved =
            runtime.run_blocking(move || volume.read_file(POSITION_FILE)).await.ok().flatten();
        let mut progress = Progress {
            saved: saved.unwrap_or_default(),
            saved_at: runtime.now(),
            charged_bytes: 0,
        };
        loop {
            runtime.sleep(MIN_PASS_PAUSE).await;
            self.run_pass(&mut progress).await;
        }
    }

    async fn run_pass(&self, progress: &mut Progress) {
        let resumed = progress.saved.partition.map(PartitionId::from);
        let resumed_offset = Offset(progress.saved.offset);
        let mut partitions: Vec<_> =
            self.replicas.all().iter().map(|replica| replica.id()).collect();
        partitions.sort_unstable();
        progress.charged_bytes = 0;
        for partition in partitions.into_iter().filter(|&partition| Some(partition) >= resumed) {
            if let Some(replica) = self.replicas.get(partition) {
                let from = if Some(partition) == resumed { resumed_offset } else { Offset(0) };
                self.scrub(&replica, from, progress).await;
            }
            tokio::task::consume_budget().await;
        }
        self.save(Position::default(), progress).await;
        self.pace(MIN_PASS_BYTES.saturating_sub(progress.charged_bytes)).await;
    }

    async fn scrub(&self, replica: &Arc<LocalReplica>, mut from: Offset, progress: &mut Progress) {
        // The end is fixed now, because a log may grow faster than it is scrubbed and the others must have their turns.
        let Some(end) = replica.with(|replica| Some(replica.log()?.end_offset())) else { return };
        while from < end {
            let max_bytes = self.wait_for_rate().await.clamp(MIN_STEP_BYTES, MAX_STEP_BYTES);
            let Some(job) =
                replica.with(|replica| Some(replica.log()?.plan_scrub(from, max_bytes)))
            else {
                return;
            };
            let outcome = replica.run_read(ReadPriority::Normal, || job.run()).await;
            replica.with(|replica| replica.handle_scrubbed());
            let (next, size_bytes) = match outcome {
                Ok(scrubbed) => (scrubbed.next.unwrap_or(end), scrubbed.size_bytes),
                Err(LogError::Stale) => (from, 0),
                Err(error @ LogError::NewerFormat { .. }) => {
                    return self.supervisor.fail(Error::NewerFormat(error.to_string()));
                }
                Err(_) => (end, 0),
            };
            from = next;
            self.counts.scrubbed_bytes.add(size_bytes);
            let charged_bytes = size_bytes.max(MIN_STEP_BYTES);
            progress.charged_bytes += charged_bytes;
            self.pace(charged_bytes).await;
            let is_save_due =
                self.supervisor.runtime().now().since(progress.saved_at) >= SAVE_INTERVAL;
            if is_save_due && progress.charged_bytes > MAX_STEP_BYTES {
                self.save(
                    Position { partition: Some(replica.id().into()), offset: from.0 },
                    progress,
                )
                .await;
            }
        }
    }

    /// Waits for as long as reading this much may take. A change of the rate applies within a second.
    async fn pace(&self, mut size_bytes: u64) {
        while size_bytes > 0 {
            let rate = self.wait_for_rate().await;
            let step_bytes = size_bytes.min(rate);
            self.supervisor
                .runtime()
                .sleep(Duration::from_secs_f64(step_bytes as f64 / rate as f64))
                .await;
            size_bytes -= step_bytes;
        }
    }

    /// Returns the rate in bytes per second, and waits while the scrubber is turned off.
    async fn wait_for_rate(&self) -> u64 {
        loop {
            match ClusterSettings::resolve(self.metadata.image().spec()).scrub_bytes_per_second {
                0 => self.supervisor.runtime().sleep(MIN_PASS_PAUSE).await,
                rate => return rate,
            }
        }
    }

    async fn save(&self, position: Position, progress: &mut Progress) {
        let (runtime, volume) = (self.supervisor.runtime(), self.volume.clone());
        progress.saved_at = runtime.now();
        if std::mem::replace(&mut progress.saved, position) == position {
            return;
        }
        if let Err(error) =
            runtime.run_blocking(move || volume.write_file(POSITION_FILE, &position)).await
        {
            tracing::debug!(%error, "after a restart the scrubber will repeat some of its work");
        }
    }
}
