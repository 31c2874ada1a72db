//! The leaders' high watermarks, kept where health checks can read them without a replica's lock.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use indexmap::IndexMap;
use millrace_ids::{LeaderEpoch, Offset, PartitionId};
use millrace_rpc::proto::PartitionHighWatermark;
use parking_lot::Mutex;

/// One replica's high watermark.
#[derive(Debug)]
pub(super) struct HighWatermarkCell {
    partition: PartitionId,
    /// This is `None` unless the replica is the leader.
    value: Mutex<Option<(LeaderEpoch, Offset)>>,
    /// The cell is listed in [`HighWatermarks`], and need not be listed again for each batch.
    is_listed: AtomicBool,
}

/// Lists the high watermarks that have advanced since the last health check.
#[derive(Debug, Default)]
pub(crate) struct HighWatermarks(Mutex<IndexMap<PartitionId, Weak<HighWatermarkCell>>>);

impl HighWatermarkCell {
    pub(super) fn new(partition: PartitionId) -> Arc<HighWatermarkCell> {
        Arc::new(HighWatermarkCell {
            partition,
            value: Mutex::new(None),
            is_listed: AtomicBool::new(false),
        })
    }

    pub(super) fn is_set(&self) -> bool {
        self.value.lock().is_some()
    }

    pub(super) fn clear(&self) {
        *self.value.lock() = None;
    }

    /// Returns the value for a health check. The next advance lists the cell again.
    pub(super) fn report(&self) -> Option<PartitionHighWatermark> {
        self.is_listed.store(false, SeqCst);
        let (epoch, offset) = (*self.value.lock())?;
        let partition = Some(self.partition.into());
        Some(PartitionHighWatermark { partition, leader_epoch: epoch.0, offset: offset.0 })
    }
}

impl HighWatermarks {
    pub(super) fn advance(
        &self,
        cell: &Arc<HighWatermarkCell>,
        epoch: LeaderEpoch,
        offset: Offset,
    ) {
        *cell.value.lock() = Some((epoch, offset));
        if !cell.is_listed.swap(true, SeqCst) {
            self.0.lock().insert(cell.partition, Arc::downgrade(cell));
        }
    }

    /// Returns the high watermarks that have advanced since the last call.
    pub(crate) fn take_advanced(&self) -> Vec<PartitionHighWatermark> {
        let cells = mem::take(&mut *self.0.lock());
        cells.values().filter_map(|cell| cell.upgrade()?.report()).collect()
    }
}
