//! Runs the replicas' compactions, one at a time, which bounds the memory that they take.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use millrace_log::{COMPACTION_KEY_BYTES, CompactionJob, Log, LogError, SpaceLimits};
use tokio::time::{sleep, timeout};

use crate::capacity::measure_volume;
use crate::disk::Reader;
use crate::hosted::Hosted;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_secs(2);
/// A pass reads the whole log before it finds that it cannot write.
const PAUSE_AFTER_WRITE_ERROR: Duration = Duration::from_secs(10);
const CHECKPOINT_TIMEOUT: Duration = Duration::from_secs(10);
const CHECKPOINT_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// A segment may take a sixteenth of the volume, or this much.
const MIN_SEGMENT_LIMIT_BYTES: u64 = 8 << 20;

pub(crate) async fn compact(node: Arc<Node>) {
    let max_keys = node.memory.compaction_bytes / COMPACTION_KEY_BYTES;
    let mut paused_until = HashMap::new();
    loop {
        sleep(INTERVAL).await;
        paused_until.retain(|_, until| *until > node.clock.now());
        for hosted in node.all_replicas() {
            tokio::task::consume_budget().await;
            if paused_until.contains_key(&hosted.id()) {
                continue;
            }
            let (space, earliest) = (space_limits(&node), node.clock.cluster_time().earliest);
            let planned = hosted.with(&node, |replica| {
                replica.handle_space_limits(space);
                replica.poll_compaction_with_limits(max_keys, space, earliest)
            });
            let Some(job) = planned else { continue };
            // Not ended by the halt: a shutdown waits for the outcome.
            let pass = node.runtime.spawn(run_pass(node.clone(), hosted.clone(), job));
            if pass.await.is_ok_and(|could_write| !could_write) {
                paused_until.insert(hosted.id(), node.clock.now() + PAUSE_AFTER_WRITE_ERROR);
            }
        }
    }
}

fn space_limits(node: &Node) -> SpaceLimits {
    match node.metrics.volume_bytes.load(Relaxed) {
        0 => SpaceLimits::NONE,
        total_bytes => SpaceLimits {
            max_segment_bytes: (total_bytes / 16).max(MIN_SEGMENT_LIMIT_BYTES),
            is_low: node.room.left_bytes() < total_bytes / 20,
        },
    }
}

/// Returns `false` if the pass ended because it could not write.
async fn run_pass(node: Arc<Node>, hosted: Arc<Hosted>, mut job: CompactionJob) -> bool {
    loop {
        // Compaction is what empties a full volume, so it may use the space that records may not.
        let room_bytes = measure_volume(&node).await.map_or(u64::MAX, |(_, free)| free / 2);
        // Not as a write: a step may well outlast the time after which a disk counts as stuck.
        let outcome = node.disk.read(Reader::Other, move || job.run(room_bytes)).await;
        let could_write = !matches!(outcome, Err(LogError::Write(_)));
        let (now, latest) = (node.clock.now(), node.clock.cluster_time().latest);
        match hosted.with(&node, |replica| replica.handle_compacted(outcome, now, latest)) {
            Some(next) => job = next,
            None => return could_write,
        }
        let saved = timeout(CHECKPOINT_TIMEOUT, await_checkpoint(&node, &hosted));
        node.halt.run_until_cancelled(saved).await;
    }
}

/// The next step may need the space that the last one frees, which takes a checkpoint.
async fn await_checkpoint(node: &Arc<Node>, hosted: &Arc<Hosted>) {
    while hosted.with(node, |replica| replica.log().is_some_and(Log::has_unsaved_rewrites)) {
        sleep(CHECKPOINT_POLL_INTERVAL).await;
    }
}
