//! A set of partitions that have something to report to the coordinator.

use std::collections::BTreeSet;
use std::mem;

use millrace_ids::PartitionId;
use parking_lot::Mutex;
use tokio::sync::Notify;

#[derive(Debug, Default)]
pub(crate) struct PendingPartitions {
    partitions: Mutex<BTreeSet<PartitionId>>,
    inserted: Notify,
}

impl PendingPartitions {
    pub(crate) fn insert(&self, partition: PartitionId) {
        self.partitions.lock().insert(partition);
        self.inserted.notify_one();
    }

    /// Waits until the set is not empty, and takes all its partitions.
    pub(crate) async fn take(&self) -> BTreeSet<PartitionId> {
        loop {
            self.inserted.notified().await;
            let partitions = mem::take(&mut *self.partitions.lock());
            if !partitions.is_empty() {
                return partitions;
            }
        }
    }
}
