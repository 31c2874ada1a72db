//! Runs the replicas' compactions, one at a time, which bounds the memory that they take.

use std::sync::Arc;
use std::time::Duration;

use crate::disk::Reader;
use crate::hosted::Hosted;
use crate::node::Node;

const INTERVAL: Duration = Duration::from_secs(2);
/// Compaction is what empties a full volume of such topics, so it may use this much of the reserve.
const OVERDRAFT_BYTES: u64 = 16 << 20;

pub(crate) async fn compact(node: Arc<Node>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        for hosted in node.all_replicas() {
            let earliest = node.clock.cluster_time().earliest;
            let Some(job) = hosted.with(&node, |replica| replica.poll_compaction(earliest)) else {
                tokio::task::consume_budget().await;
                continue;
            };
            // Not ended by the halt: a shutdown waits for the outcome.
            _ = node.runtime.spawn(run_pass(node.clone(), hosted, job)).await;
        }
    }
}

async fn run_pass(node: Arc<Node>, hosted: Arc<Hosted>, first: millrace_log::CompactionJob) {
    let mut next = Some(first);
    while let Some(job) = next {
        let room_bytes = node.room.left_bytes() + OVERDRAFT_BYTES;
        // Not as a write: a step may well outlast the time after which a disk counts as stuck.
        let outcome = node.disk.read(Reader::Other, move || job.run(room_bytes)).await;
        next = hosted
            .with(&node, |it| it.handle_compacted(outcome, node.clock.now(), node.clock.wall()));
    }
}
