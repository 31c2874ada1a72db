//! Running one replica's repairs, in rounds over its corrupt segments, until none is left.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::time::Duration;

use millrace_ids::Offset;
use millrace_log::{LogError, RepairJob, RepairPatch};
use tokio::time::{Instant, sleep};

use super::read_range::ask_sources;
use crate::capacity::measure_volume;
use crate::control::report_lost_records;
use crate::disk::Reader;
use crate::hosted::Hosted;
use crate::node::Node;

const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

/// One replica's share of the broker's count of corrupt ranges.
struct Count {
    node: Arc<Node>,
    ranges: u32,
}

pub(crate) async fn repair_replica(node: Arc<Node>, hosted: Arc<Hosted>) {
    let mut count = Count { node: node.clone(), ranges: 0 };
    let mut pause = FIRST_PAUSE;
    loop {
        let (mut from, mut busy_time) = (Offset(0), Duration::ZERO);
        loop {
            let permit = node.repairs.permits.acquire().await;
            let began = Instant::now();
            let job = match hosted.with(&node, |replica| replica.poll_repair(from)) {
                Poll::Ready(Some(job)) => job,
                Poll::Ready(None) => break,
                Poll::Pending => {
                    drop(permit);
                    sleep(FIRST_PAUSE).await;
                    continue;
                }
            };
            from = job.next();
            // Not ended by the halt: a shutdown waits for the outcome.
            let Ok(counted) = node.runtime.spawn(run_job(hosted.clone(), job, count)).await else {
                return;
            };
            (count, busy_time) = (counted, busy_time + began.elapsed());
        }
        if !hosted.with(&node, |replica| replica.handle_repair_round_ended()) {
            return;
        }
        // A repair that cannot be completed must not keep the disk busy.
        sleep(pause.max(busy_time)).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

async fn run_job(hosted: Arc<Hosted>, job: RepairJob, mut count: Count) -> Count {
    let node = count.node.clone();
    let outcome = attempt(&node, &hosted, job, &mut count).await;
    let repaired = hosted.with(&node, |replica| replica.handle_repaired(outcome, node.clock.now()));
    node.repairs.repaired_ranges.add(repaired as u64);
    count.update(&hosted);
    count
}

async fn attempt(
    node: &Arc<Node>,
    hosted: &Arc<Hosted>,
    job: RepairJob,
    count: &mut Count,
) -> Result<RepairJob, LogError> {
    // Compaction waits for the repair, so this may use the space that records may not.
    let room_bytes = measure_volume(node).await.map_or(u64::MAX, |(_, free_bytes)| free_bytes);
    let mut job = take_step(node, job, move |job| job.start(room_bytes)).await?;
    count.update(hosted);
    while let Some(wanted) = job.wanted_range() {
        let sources = hosted.with(node, |replica| replica.repair_sources());
        let answers = ask_sources(node, hosted.id(), sources, wanted).await;
        let patch = hosted.with(node, |replica| replica.decide_patch(wanted, &answers));
        job = take_step(node, job, move |job| job.apply(patch)).await?;
    }
    for lost in job.losses().to_vec() {
        if !report_lost_records(node, hosted.id(), lost.start, lost.end).await {
            // Readers must not skip what no administrator would hear of.
            return take_step(node, job, |job| job.apply(RepairPatch::Undecided)).await;
        }
        let (partition, first, last) = (hosted.id(), lost.start, lost.end + -1);
        tracing::error!(%partition, %first, %last, "no replica has a sound copy of these records");
    }
    Ok(job)
}

async fn take_step(
    node: &Node,
    mut job: RepairJob,
    step: impl FnOnce(&mut RepairJob) -> Result<(), LogError> + Send + 'static,
) -> Result<RepairJob, LogError> {
    // Not as a write: a step may well outlast the time after which a disk counts as stuck.
    node.disk.read(Reader::Other, move || step(&mut job).map(|()| job)).await
}

impl Count {
    fn update(&mut self, hosted: &Arc<Hosted>) {
        let ranges = hosted.with(&self.node, |replica| Some(replica.log()?.corrupt_ranges().len()));
        self.set(u32::try_from(ranges.unwrap_or(0)).unwrap_or(u32::MAX));
    }

    fn set(&mut self, ranges: u32) {
        self.node.repairs.corrupt_ranges.fetch_add(ranges.wrapping_sub(self.ranges), Relaxed);
        self.ranges = ranges;
    }
}

impl Drop for Count {
    fn drop(&mut self) {
        self.set(0);
    }
}
