//! The next deadline of every replica. One task serves them all, so an idle replica needs no task.

use std::collections::BTreeSet;

use indexmap::IndexMap;
use millrace_ids::{Moment, PartitionId};
use millrace_runtime::Runtime;
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Debug, Default)]
pub(crate) struct Timers {
    deadlines: Mutex<Deadlines>,
    earliest_changed: Notify,
}

/// Both collections hold the same deadlines.
#[derive(Debug, Default)]
struct Deadlines {
    in_order: BTreeSet<(Moment, PartitionId)>,
    by_partition: IndexMap<PartitionId, Moment>,
}

impl Timers {
    /// Replaces the partition's deadline.
    pub(super) fn set(&self, deadline: Moment, partition: PartitionId) {
        let mut deadlines = self.deadlines.lock();
        if let Some(replaced) = deadlines.by_partition.insert(partition, deadline) {
            deadlines.in_order.remove(&(replaced, partition));
        }
        deadlines.in_order.insert((deadline, partition));
        if deadlines.in_order.first() == Some(&(deadline, partition)) {
            self.earliest_changed.notify_one();
        }
    }

    /// Waits for a deadline to pass, removes it, and returns its partition.
    pub(crate) async fn next_expired(&self, runtime: &dyn Runtime) -> PartitionId {
        loop {
            let now = runtime.now();
            match self.peek_or_take(now) {
                Some((deadline, partition)) if deadline <= now => return partition,
                Some((deadline, _)) => {
                    _ = runtime.timeout_at(deadline, self.earliest_changed.notified()).await
                }
                None => self.earliest_changed.notified().await,
            }
        }
    }

    /// Returns the earliest deadline, and removes it if it has passed.
    fn peek_or_take(&self, now: Moment) -> Option<(Moment, PartitionId)> {
        let mut deadlines = self.deadlines.lock();
        let (deadline, partition) = *deadlines.in_order.first()?;
        if deadline <= now {
            deadlines.in_order.pop_first();
            deadlines.by_partition.swap_remove(&partition);
        }
        Some((deadline, partition))
    }
}
