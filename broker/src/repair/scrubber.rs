//! Reading every log slowly, over and over, so that corruption is found while sound copies exist.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use millrace_disk::FileDisk;
use millrace_ids::{Offset, PartitionId};
use millrace_journal::{read_checksummed, write_checksummed};
use millrace_log::LogError;
use millrace_metadata::settings::ClusterSettings;
use millrace_rpc::proto;
use prost::Message;
use tokio::time::{Instant, sleep};

use crate::Error;
use crate::disk::{Reader, unblock};
use crate::hosted::Hosted;
use crate::node::Node;

/// Release 0.1 ignores this file, so every format level may have it.
const POSITION_FILE: &str = "scrubber";
const POSITION_VERSION: u32 = 1;
const SAVE_INTERVAL: Duration = Duration::from_secs(5);
const MAX_STEP_BYTES: u64 = 1 << 20;
/// A step counts as at least this much, since it also opens files and seeks.
const MIN_STEP_BYTES: u64 = 256 << 10;
/// A pass counts as at least this much, so that small logs are not read in a tight loop.
const MIN_PASS_BYTES: u64 = 256 << 20;
const MIN_PASS_PAUSE: Duration = Duration::from_secs(1);

/// Where the pass goes on. Partitions take their turns in the order of their ids.
#[derive(Clone, Copy, PartialEq, Message)]
struct Position {
    #[prost(message, optional, tag = "1")]
    partition: Option<proto::PartitionId>,
    #[prost(int64, tag = "2")]
    offset: i64,
}

struct Scrubber {
    node: Arc<Node>,
    saved: Position,
    saved_at: Instant,
    /// What this pass has counted as so far.
    spent_bytes: u64,
}

pub(crate) async fn run(node: Arc<Node>) {
    node.await_state(|state| node.member(state).is_some()).await;
    let path = position_path(&node);
    // Without a readable position the pass starts over, which loses nothing.
    let stored = unblock(move || read_checksummed(&FileDisk::new(1), &path, POSITION_VERSION))
        .await
        .ok()
        .flatten();
    let saved = stored.and_then(|bytes| Position::decode(&bytes[..]).ok()).unwrap_or_default();
    let mut scrubber = Scrubber { node, saved, saved_at: Instant::now(), spent_bytes: 0 };
    loop {
        sleep(MIN_PASS_PAUSE).await;
        scrubber.run_pass().await;
    }
}

impl Scrubber {
    async fn run_pass(&mut self) {
        let resumed = self.saved.partition.map(PartitionId::from);
        let mut ids: Vec<_> = self.node.replicas.read().keys().copied().collect();
        ids.sort_unstable();
        let resumed_offset = Offset(self.saved.offset);
        self.spent_bytes = 0;
        for id in ids.into_iter().filter(|&id| Some(id) >= resumed) {
            if let Some(hosted) = self.node.replica(id) {
                self.scrub(&hosted, if Some(id) == resumed { resumed_offset } else { Offset(0) })
                    .await;
            }
            tokio::task::consume_budget().await;
        }
        self.save(Position::default()).await;
        self.spend(MIN_PASS_BYTES.saturating_sub(self.spent_bytes)).await;
    }

    async fn scrub(&mut self, hosted: &Arc<Hosted>, mut from: Offset) {
        let node = self.node.clone();
        // A log may grow faster than it is scrubbed, and the others must have their turns.
        let end = hosted.with(&node, |replica| Some(replica.log()?.end_offset()));
        let Some(end) = end.filter(|&end| end > from) else { return };
        while from < end {
            let max_bytes = self.await_rate().await.clamp(MIN_STEP_BYTES, MAX_STEP_BYTES);
            let job =
                hosted.with(&node, |replica| Some(replica.log()?.plan_scrub(from, max_bytes)));
            let Some(job) = job else { return };
            let outcome = hosted.run_read(&node, Reader::Other, || job.run()).await;
            hosted.with(&node, |replica| replica.handle_scrubbed());
            let (next, size_bytes) = match outcome {
                Ok(scrubbed) => (scrubbed.next.unwrap_or(end), scrubbed.size_bytes),
                Err(LogError::Stale) => (from, 0),
                Err(error @ LogError::NewerFormat { .. }) => {
                    return node.fail(Error::NewerFormat(error.to_string()));
                }
                Err(_) => (end, 0),
            };
            from = next;
            node.repairs.scrubbed_bytes.add(size_bytes);
            self.spend(size_bytes.max(MIN_STEP_BYTES)).await;
            if self.saved_at.elapsed() >= SAVE_INTERVAL && self.spent_bytes > MAX_STEP_BYTES {
                self.save(Position { partition: Some(hosted.id().into()), offset: from.0 }).await;
            }
        }
    }

    /// Waits for as long as reading this much may take. A change of the rate applies within a second.
    async fn spend(&mut self, mut size_bytes: u64) {
        self.spent_bytes += size_bytes;
        while size_bytes > 0 {
            let rate = self.await_rate().await;
            let share_bytes = size_bytes.min(rate);
            sleep(Duration::from_secs_f64(share_bytes as f64 / rate as f64)).await;
            size_bytes -= share_bytes;
        }
    }

    /// Waits while the scrubber is turned off.
    async fn await_rate(&self) -> u64 {
        loop {
            match ClusterSettings::resolve(self.node.state().spec()).scrub_bytes_per_second {
                0 => sleep(MIN_PASS_PAUSE).await,
                rate => return rate,
            }
        }
    }

    async fn save(&mut self, position: Position) {
        self.saved_at = Instant::now();
        if std::mem::replace(&mut self.saved, position) == position {
            return;
        }
        let (path, bytes) = (position_path(&self.node), position.encode_to_vec());
        if let Err(error) =
            unblock(move || write_checksummed(&FileDisk::new(1), &path, POSITION_VERSION, &bytes))
                .await
        {
            tracing::debug!(%error, "after a restart the scrubber will repeat some of its work");
        }
    }
}

fn position_path(node: &Node) -> PathBuf {
    node.volume.path().join(POSITION_FILE)
}
