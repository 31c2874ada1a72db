//! How far the moves are, and what holds them up.

use std::fmt;

use millrace_ids::{BrokerId, PartitionId};
use millrace_metadata::{ClusterState, Partition};

use super::{Moves, required};
use crate::draft::{is_live, label, partitions};
use crate::placement::members;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MoveProgress {
    /// Replicas whose move has begun.
    pub moving: usize,
    /// Those, and the ones that are planned.
    pub remaining: usize,
    pub remaining_bytes: u64,
    /// The first obstacle, if there is one.
    pub waiting_for: Option<String>,
}

impl Moves {
    /// `None` at rest.
    pub(crate) fn progress(&self, stored: &ClusterState) -> Option<MoveProgress> {
        let mut progress = MoveProgress::default();
        for (_, id, partition) in partitions(stored).filter(|(_, _, it)| it.reassignment.is_some())
        {
            progress.moving += partition
                .target_replicas()
                .iter()
                .filter(|&&it| partition.is_new_replica_catching_up(it))
                .count()
                .max(1);
            progress.note(stored, id, || {
                let mut filling =
                    partition.brokers().filter(|&it| partition.is_new_replica_catching_up(it));
                let full = filling.find(|&it| {
                    self.sizes.lacks_room(it, self.sizes.left_bytes(id, partition, it))
                });
                obstacle(stored, partition, &partition.target_replicas(), full)
            });
        }
        progress.remaining = progress.moving;
        progress.remaining_bytes = self.fills_left().map(|(_, left_bytes)| left_bytes).sum();
        for step in &self.queue {
            let Some(partition) = stored.partition(step.id) else { continue };
            let size_bytes = self.sizes.of(step.id, partition);
            let added = step.added(partition).count();
            progress.remaining += added.max(1);
            progress.remaining_bytes += size_bytes * added as u64;
            progress.note(stored, step.id, || {
                let full = step.added(partition).find(|&it| self.sizes.lacks_room(it, size_bytes));
                obstacle(stored, partition, &step.to, full)
            });
        }
        let planned = self.queue.iter().filter(|step| step.is_required).count();
        let unplanned = required::count(stored).saturating_sub(planned);
        let (registered, size) = (members(stored).count(), stored.spec().broker_count as usize);
        if unplanned > 0 && registered < size {
            progress.waiting_for =
                Some(format!("only {registered} of {size} brokers have started"));
        }
        if self.is_losing && progress.waiting_for.is_none() {
            progress.waiting_for =
                Some("copying does not gain on the writes: the throttle may be too low".to_owned());
        }
        progress.remaining += unplanned;
        (progress.remaining > 0).then_some(progress)
    }
}

impl MoveProgress {
    fn note(
        &mut self,
        state: &ClusterState,
        id: PartitionId,
        obstacle: impl FnOnce() -> Option<String>,
    ) {
        if self.waiting_for.is_none()
            && let Some((topic, what)) = state.topic(id.topic).zip(obstacle())
        {
            self.waiting_for = Some(format!("{} waits for {what}", label(topic, id)));
        }
    }
}

fn obstacle(
    state: &ClusterState,
    partition: &Partition,
    target: &[BrokerId],
    full: Option<BrokerId>,
) -> Option<String> {
    if partition.leader.is_none() {
        return Some("a leader".to_owned());
    } else if let Some(full) = full {
        return Some(format!("room on broker {full}"));
    }
    let absent = target.iter().find(|&&it| !is_live(state, it))?;
    Some(format!("broker {absent}, which is not live"))
}

impl fmt::Display for MoveProgress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let MoveProgress { moving, remaining, remaining_bytes, waiting_for } = self;
        write!(f, "moving {moving} of {remaining} replicas, ")?;
        let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
        match units.into_iter().find(|(shift, _)| remaining_bytes >> shift > 0) {
            Some((shift, unit)) => {
                write!(f, "{:.1} {unit} left", *remaining_bytes as f64 / (1u64 << shift) as f64)?
            }
            None => write!(f, "{remaining_bytes} B left")?,
        }
        waiting_for.iter().try_for_each(|what| write!(f, "; {what}"))
    }
}
