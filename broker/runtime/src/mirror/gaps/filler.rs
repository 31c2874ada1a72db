//! Starts a scan when a fetch has gaps, and applies the scan's plan to the following fetches.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use millrace_ids::{Offset, PartitionId};
use millrace_kafka_wire::batch::{BatchError, MirroredBatches};
use millrace_metadata::mirror::Kind;
use millrace_runtime::TaskScope;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::DropGuard;

use super::plan::{Plan, Progress, has_gaps};
use super::planner::{PlanError, Planner};
use super::readers::{CopyReader, SourceReader};
use crate::mirror::source::{FetchAssignment, SourceBroker};
use crate::mirror::source_states::{SourceState, SourceStates};
use crate::replica::LocalReplica;
use crate::storage::{DiskIo, ReadPriority};
use crate::tier::RemoteReader;

/// A scan reads whole partitions, so one that has failed is not repeated at once.
const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// All scans and plans of a broker together hold 1/32 of its memory limit, divided into this many permits.
const TOTAL_PERMITS: usize = 1024;
/// Only one scan runs at a time. The other permits are for the plans that are being applied.
const SCAN_PERMITS: usize = 768;

/// The memory that the scans and plans of all mirrors share. Clones are one budget.
#[derive(Clone)]
pub(in crate::mirror) struct ScanMemory {
    permits: Arc<Semaphore>,
    permit_bytes: usize,
}

/// Tracks the partitions of one mirror that are being scanned, or copied under a plan.
pub(in crate::mirror) struct GapFiller {
    tasks: TaskScope,
    disk: Arc<DiskIo>,
    remote_reader: Arc<RemoteReader>,
    memory: ScanMemory,
    source_states: Arc<SourceStates>,
    /// A state is valid for one assignment only, because each replica of the source compacts on its own.
    partitions: Mutex<BTreeMap<PartitionId, (FetchAssignment, State)>>,
}

enum State {
    Scanning { _cancellation: DropGuard },
    Planned { plan: Arc<Plan>, progress: Progress, _memory: Option<OwnedSemaphorePermit> },
}

/// The offsets of the two logs at the time of a fetch.
#[derive(Clone, Copy, Debug)]
pub(in crate::mirror) struct FetchOffsets {
    pub(in crate::mirror) source_start: Offset,
    pub(in crate::mirror) copy_end: Offset,
    pub(in crate::mirror) source_end: Offset,
}

impl ScanMemory {
    pub(in crate::mirror) fn new(memory_limit_bytes: usize) -> ScanMemory {
        ScanMemory {
            permits: Arc::new(Semaphore::new(TOTAL_PERMITS)),
            permit_bytes: memory_limit_bytes / 32 / TOTAL_PERMITS,
        }
    }
}

impl GapFiller {
    pub(in crate::mirror) fn new(
        tasks: TaskScope,
        disk: Arc<DiskIo>,
        remote_reader: Arc<RemoteReader>,
        memory: ScanMemory,
        source_states: Arc<SourceStates>,
    ) -> GapFiller {
        GapFiller {
            tasks,
            disk,
            remote_reader,
            memory,
            source_states,
            partitions: Mutex::default(),
        }
    }

    pub(in crate::mirror) fn is_scanning(&self, assignment: &FetchAssignment) -> bool {
        let partitions = self.partitions.lock();
        let entry = partitions.get(&assignment.id);
        matches!(entry, Some((scanned, State::Scanning { .. })) if scanned == assignment)
    }

    /// Drops the scans and plans of all other partitions.
    pub(in crate::mirror) fn retain(&self, led: &BTreeSet<PartitionId>) {
        self.partitions.lock().retain(|id, _| led.contains(id));
    }

    /// Returns what to append in place of `batches`, or `None` if a scan has to come first.
    pub(in crate::mirror) async fn fill(
        self: &Arc<Self>,
        source: &SourceBroker,
        assignment: &FetchAssignment,
        replica: &Arc<LocalReplica>,
        offsets: FetchOffsets,
        batches: MirroredBatches,
    ) -> Result<Option<(MirroredBatches, Option<Progress>)>, BatchError> {
        let FetchOffsets { source_start, copy_end, .. } = offsets;
        let current_plan = self.current_plan(assignment, copy_end.max(source_start));
        // A copy that ends before the source starts keeps no record that a gap could have deleted.
        if copy_end <= source_start || !has_gaps(copy_end, &batches) {
            return Ok(Some((batches, None)));
        }
        if let Some((plan, progress)) = current_plan {
            let apply = move || plan.apply(progress, copy_end, &batches);
            let (filled, progress) = self.disk.read(ReadPriority::Normal, apply).await?;
            return Ok(Some((filled, Some(progress))));
        }
        let warning = Kind::Remark.with_message(format!(
            "{} is being compared with the source, which has compacted records that were not copied yet",
            assignment.source.partition
        ));
        self.source_states.set(assignment.id, SourceState::Problem(warning));
        let scope = self.tasks.child();
        let state = State::Scanning { _cancellation: scope.cancel_on_drop() };
        self.partitions.lock().insert(assignment.id, (assignment.clone(), state));
        scope.spawn(self.clone().scan(
            source.clone(),
            assignment.clone(),
            replica.clone(),
            offsets,
        ));
        Ok(None)
    }

    /// Records that the batches that [`GapFiller::fill`] returned with `new_progress` are in the log.
    pub(in crate::mirror) fn handle_appended(
        &self,
        assignment: &FetchAssignment,
        new_progress: Option<Progress>,
    ) {
        if let Some(new_progress) = new_progress
            && let Some((planned, State::Planned { progress, .. })) =
                self.partitions.lock().get_mut(&assignment.id)
            && planned == assignment
        {
            *progress = new_progress;
        }
    }

    /// Returns the plan for the offsets from `position` on, if there is one. Any other plan is dropped.
    fn current_plan(
        &self,
        assignment: &FetchAssignment,
        position: Offset,
    ) -> Option<(Arc<Plan>, Progress)> {
        let mut partitions = self.partitions.lock();
        if let (planned, State::Planned { plan, progress, .. }) = partitions.get(&assignment.id)?
            && planned == assignment
            && position < plan.end
            && !progress.is_exhausted
        {
            return Some((plan.clone(), *progress));
        }
        partitions.remove(&assignment.id);
        None
    }

    async fn scan(
        self: Arc<Self>,
        source: SourceBroker,
        assignment: FetchAssignment,
        replica: Arc<LocalReplica>,
        offsets: FetchOffsets,
    ) {
        let acquire = self.memory.permits.clone().acquire_many_owned(SCAN_PERMITS as u32);
        let mut permits = acquire.await.expect("the semaphore is never closed");
        let outcome = self.make_plan(&source, &assignment, &replica, offsets).await;
        let plan_bytes = outcome.as_ref().map_or(0, |plan| plan.size_bytes);
        let plan_permits =
            permits.split(plan_bytes.div_ceil(self.memory.permit_bytes).min(SCAN_PERMITS));
        drop(permits);

        let (id, name) = (assignment.id, &assignment.source.partition);
        match outcome {
            Ok(plan) => {
                let count = plan.lost_tombstones.len();
                if count > 0 {
                    tracing::info!(partition = %id, count, "restoring tombstones that the source has removed");
                }
                let (plan, progress) = (Arc::new(plan), Progress::default());
                let state = State::Planned { plan, progress, _memory: plan_permits };
                self.end_scan(assignment, Some(state));
            }
            // The partition stays in the scanning state until the coordinator has stopped its topic.
            Err(PlanError::TooFewFreeOffsets) => {
                let reason = format!(
                    "the source has compacted away tombstones or transaction markers that {name} \
                     lacks here, and has left too few free offsets to restore them"
                );
                self.source_states.set(id, SourceState::Diverged(reason));
            }
            Err(PlanError::Unreadable(cause)) => {
                let message =
                    format!("{name} cannot be compared with the source: {}", cause.message);
                self.source_states
                    .set(id, SourceState::Problem(cause.kind().with_message(message)));
                source.metadata_refresh.notify_one();
                self.tasks.runtime().sleep(RETRY_PAUSE).await;
                self.end_scan(assignment, None);
            }
        }
    }

    async fn make_plan(
        &self,
        broker: &SourceBroker,
        assignment: &FetchAssignment,
        replica: &Arc<LocalReplica>,
        FetchOffsets { source_start, copy_end, source_end }: FetchOffsets,
    ) -> Result<Plan, PlanError> {
        let (runtime, disk) = (self.tasks.runtime(), &*self.disk);
        let source = SourceReader { runtime, disk, broker, target: &assignment.source };
        // Other topics have gaps only where the source has lost records, and those gaps deleted no key.
        if !source.is_compacted().await? {
            return Ok(Plan { end: source_end, ..Plan::default() });
        }
        let (leader_epoch, remote_reader) = (assignment.leader_epoch, &*self.remote_reader);
        let copy = CopyReader {
            runtime,
            disk,
            remote_reader,
            replica,
            leader_epoch,
            end_offset: copy_end,
        };
        let open = copy.open_transactions()?;
        let max_bytes = self.memory.permit_bytes * SCAN_PERMITS;
        Planner { source: &source, copy: &copy, source_start, copy_end, max_bytes }.plan(open).await
    }

    /// Ends the scan for `assignment`, unless the partition's assignment has changed in the meantime.
    fn end_scan(&self, assignment: FetchAssignment, next: Option<State>) {
        let mut partitions = self.partitions.lock();
        if partitions.get(&assignment.id).is_none_or(|(scanned, _)| *scanned != assignment) {
            return;
        }
        match next {
            Some(state) => partitions.insert(assignment.id, (assignment, state)),
            None => partitions.remove(&assignment.id),
        };
    }
}
