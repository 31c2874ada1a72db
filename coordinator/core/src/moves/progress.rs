//! Describes how far the moves have come, and what holds them up.

use millrace_ids::{BrokerId, PartitionId};
use millrace_metadata::{ClusterState, Partition};

use super::disk_usage::DiskUsages;
use super::layout::PlannedMove;
use super::required;
use crate::description::MoveProgress;
use crate::queries::{is_live, members, partition_label, partitions};

/// Describes the moves in progress, whose new replicas lack `lag_bytes`, and the planned moves in
/// `queue`. Returns `None` if no move is in progress or needed.
pub(super) fn describe(
    state: &ClusterState,
    usages: &DiskUsages,
    queue: &[PlannedMove],
    lag_bytes: u64,
    is_stalled: bool,
) -> Option<MoveProgress> {
    let mut progress = MoveProgress { remaining_bytes: lag_bytes, ..MoveProgress::default() };
    for (_, id, partition) in partitions(state) {
        if partition.reassignment.is_none() {
            continue;
        }
        let target = partition.target_replicas();
        let is_catching_up = |broker: &BrokerId| partition.is_new_replica_catching_up(*broker);
        progress.moving += target.iter().copied().filter(is_catching_up).count().max(1);
        if progress.waiting_for.is_none() {
            let full = partition.brokers().filter(is_catching_up).find(|&broker| {
                usages.lacks_space(broker, usages.bytes_to_copy(id, partition, broker))
            });
            progress.waiting_for = obstacle(state, id, partition, &target, full);
        }
    }
    progress.remaining = progress.moving;
    for planned in queue {
        let Some(partition) = state.partition(planned.id) else { continue };
        let size_bytes = usages.partition_size(planned.id, partition);
        let added_count = planned.added_brokers(partition).count();
        progress.remaining += added_count.max(1);
        progress.remaining_bytes += size_bytes * added_count as u64;
        if progress.waiting_for.is_none() {
            let full = planned
                .added_brokers(partition)
                .find(|&broker| usages.lacks_space(broker, size_bytes));
            progress.waiting_for = obstacle(state, planned.id, partition, &planned.to, full);
        }
    }
    let planned_count = queue.iter().filter(|planned| planned.is_required).count();
    let unplanned_count = required::count(state).saturating_sub(planned_count);
    let registered = members(state).count();
    let declared = state.spec().broker_count as usize;
    if unplanned_count > 0 && registered < declared {
        progress.waiting_for =
            Some(format!("only {registered} of {declared} brokers have started"));
    }
    if is_stalled && progress.waiting_for.is_none() {
        progress.waiting_for =
            Some("copying does not gain on the writes: the throttle may be too low".to_owned());
    }
    progress.remaining += unplanned_count;
    (progress.remaining > 0).then_some(progress)
}

/// Describes what the move of one partition to `target` waits for. `full` is a target broker that
/// lacks the disk space for it.
fn obstacle(
    state: &ClusterState,
    id: PartitionId,
    partition: &Partition,
    target: &[BrokerId],
    full: Option<BrokerId>,
) -> Option<String> {
    let awaited = if partition.leader.is_none() {
        "a leader".to_owned()
    } else if let Some(full) = full {
        format!("free disk space on broker {full}")
    } else {
        let absent = target.iter().find(|&&broker| !is_live(state, broker))?;
        format!("broker {absent}, which is not live")
    };
    Some(format!("{} waits for {awaited}", partition_label(state.topic(id.topic)?, id)))
}
