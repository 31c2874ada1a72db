//! Passing the gaps that compaction has left in the source, without losing a deletion.
//!
//! A gap may have held the tombstone of a key that the copy has, or the marker of a transaction that
//! is open in the copy. So a leader does not append past a gap until it has compared the copy with
//! the source ([`planner`]). It then writes the missing tombstones and markers at the offsets of the
//! gaps ([`plan`]). Each one that was lost has left an offset free, so there is room for all.
//!
//! Nothing is stored. The gaps are filled from the first on, so a new leader that compares again
//! finds what is still missing, and enough gaps for it.

mod keys;
mod plan;
mod planner;
mod readers;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Offset, PartitionId};
use millrace_kafka_wire::batch::{BatchError, MirroredBatches};
use millrace_metadata::mirror::Kind;
use millrace_rpc::proto::inspect_mirror_response::partition::SourceState;
use parking_lot::Mutex;
use plan::{Plan, Progress};
use planner::{Failure, Planner};
use readers::{CopyReader, SourceReader};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::sleep;
use tokio_util::sync::DropGuard;

use super::lane::{Lane, Route};
use crate::disk::Reader;
use crate::hosted::Hosted;

/// A scan reads whole partitions, so one that has failed is not repeated at once.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// A broker's scans and plans together hold a 32nd of its memory limit, in this many shares.
const ALL_SHARES: usize = 1024;
/// One scan runs at a time. The rest is for the plans that are being carried out.
const SCAN_SHARES: usize = 768;

#[derive(Debug)]
pub(super) struct ScanMemory(Arc<Semaphore>);

/// The partitions of one mirror that are being compared, or copied under a plan.
#[derive(Debug, Default)]
pub(super) struct Scans(Mutex<HashMap<PartitionId, (Route, State)>>);

/// It holds for one route only: each replica of the source compacts for itself.
#[derive(Debug)]
enum State {
    Scanning { _cancellation: DropGuard },
    Planned { plan: Arc<Plan>, progress: Progress, _memory: Option<OwnedSemaphorePermit> },
}

/// Where the two logs stood at a fetch.
#[derive(Clone, Copy, Debug)]
pub(super) struct Extent {
    pub(super) source_start: Offset,
    pub(super) copy_end: Offset,
    pub(super) source_end: Offset,
}

impl Default for ScanMemory {
    fn default() -> Self {
        ScanMemory(Arc::new(Semaphore::new(ALL_SHARES)))
    }
}

impl Scans {
    pub(super) fn is_running(&self, route: &Route) -> bool {
        matches!(self.0.lock().get(&route.id), Some((of, State::Scanning { .. })) if of == route)
    }

    pub(super) fn retain(&self, led: &BTreeSet<PartitionId>) {
        self.0.lock().retain(|id, _| led.contains(id));
    }

    /// The batches that [`fill`] returned with this progress are in the log.
    pub(super) fn handle_appended(&self, route: &Route, made: Option<Progress>) {
        let Some(made) = made else { return };
        if let Some((of, State::Planned { progress, .. })) = self.0.lock().get_mut(&route.id)
            && of == route
        {
            *progress = made;
        }
    }

    /// The plan for what follows `position`, if there is one. Any other plan is dropped.
    fn plan(&self, route: &Route, position: Offset) -> Option<(Arc<Plan>, Progress)> {
        let mut all = self.0.lock();
        if let (of, State::Planned { plan, progress, .. }) = all.get(&route.id)?
            && of == route
            && position < plan.end
            && !progress.is_spent
        {
            return Some((plan.clone(), *progress));
        }
        all.remove(&route.id);
        None
    }

    /// Ends the scan on this route, unless the route has changed meanwhile.
    fn end_scan(&self, route: Route, next: Option<State>) {
        let mut all = self.0.lock();
        if all.get(&route.id).is_some_and(|(of, _)| *of == route) {
            all.remove(&route.id);
            all.extend(next.map(|state| (route.id, (route, state))));
        }
    }
}

/// Returns what to append in place of `batches`, or `None` if a scan has to come first.
pub(super) async fn fill(
    lane: &Lane,
    (route, hosted): (&Route, &Arc<Hosted>),
    extent: Extent,
    batches: MirroredBatches,
) -> Result<Option<(MirroredBatches, Option<Progress>)>, BatchError> {
    let Extent { source_start, copy_end, .. } = extent;
    let scans = &lane.running.scans;
    let planned = scans.plan(route, copy_end.max(source_start));
    // A copy that ends before the source starts keeps no record that a gap could have deleted.
    if copy_end <= source_start || !plan::has_gaps(copy_end, &batches) {
        return Ok(Some((batches, None)));
    }
    if let Some((plan, progress)) = planned {
        let apply = move || plan.apply(progress, copy_end, &batches);
        let (filled, progress) = lane.node.disk.read(Reader::Other, apply).await?;
        return Ok(Some((filled, Some(progress))));
    }
    let remark = format!(
        "{} is being compared with the source, which has compacted records that were not copied yet",
        route.source.partition
    );
    lane.running.note(route.id, SourceState::Problem(Kind::Remark.with_message(remark)));
    let cancelled = lane.running.outdated.child_token();
    let state = State::Scanning { _cancellation: cancelled.clone().drop_guard() };
    scans.0.lock().insert(route.id, (route.clone(), state));
    lane.node.spawn_until(&cancelled, scan(lane.clone(), route.clone(), hosted.clone(), extent));
    Ok(None)
}

async fn scan(lane: Lane, route: Route, hosted: Arc<Hosted>, extent: Extent) {
    let memory = lane.node.mirrors.scan_memory.0.clone();
    let mut shares =
        memory.acquire_many_owned(SCAN_SHARES as u32).await.expect("it is never closed");
    let share_bytes = lane.node.memory.limit_bytes / 32 / ALL_SHARES;
    let outcome = compare(&lane, &route, &hosted, extent, share_bytes * SCAN_SHARES).await;
    let used_bytes = outcome.as_ref().map_or(0, |plan| plan.size_bytes);
    let kept = shares.split(used_bytes.div_ceil(share_bytes).min(SCAN_SHARES));
    drop(shares);

    let (running, partition) = (&lane.running, &route.source.partition);
    match outcome {
        Ok(plan) => {
            if !plan.lost.is_empty() {
                let count = plan.lost.len();
                tracing::info!(partition = %route.id, count, "restoring tombstones that the source has removed");
            }
            let (plan, progress) = (Arc::new(plan), Progress::default());
            running.scans.end_scan(route, Some(State::Planned { plan, progress, _memory: kept }));
        }
        // The partition stays as it is, until the coordinator has stopped its topic.
        Err(Failure::NoRoom) => {
            let reason = format!(
                "the source has compacted away deletions or transaction markers that {partition} \
                 lacks here, and has left too few free offsets to restore them"
            );
            running.note(route.id, SourceState::Diverged(reason));
        }
        Err(Failure::Unreadable(problem)) => {
            let message =
                format!("{partition} cannot be compared with the source: {}", problem.message);
            running.note(route.id, SourceState::Problem(problem.kind().with_message(message)));
            lane.stale.notify_one();
            sleep(RETRY_PAUSE).await;
            running.scans.end_scan(route, None);
        }
    }
}

async fn compare(
    lane: &Lane,
    route: &Route,
    hosted: &Arc<Hosted>,
    Extent { source_start, copy_end, source_end }: Extent,
    max_bytes: usize,
) -> Result<Plan, Failure> {
    let source = SourceReader { lane, route };
    // Other topics have gaps where the source has lost records, and those deleted nothing.
    if !source.is_compacted().await? {
        return Ok(Plan { end: source_end, ..Plan::default() });
    }
    let copy = CopyReader { node: &lane.node, hosted, epoch: route.epoch, end: copy_end };
    let open = copy.open_transactions()?;
    Planner { source: &source, copy: &copy, source_start, copy_end, max_bytes }.plan(open).await
}
