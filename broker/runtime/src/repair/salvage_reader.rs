//! Looks for a range in the segments that a replica has set aside.

use std::sync::Arc;

use millrace_log::{Log, LogError, RangeCopy, RepairRange};

use crate::replica::LocalReplica;
use crate::storage::{DiskIo, ReadPriority, Volume};

#[derive(Debug)]
pub(crate) struct SalvageReader {
    pub(crate) volume: Arc<Volume>,
    pub(crate) disk: Arc<DiskIo>,
}

impl SalvageReader {
    /// If the replica's log `has_failed`, this also searches the log's own segments.
    pub(super) async fn read(
        &self,
        replica: &LocalReplica,
        has_failed: bool,
        range: RepairRange,
    ) -> Result<RangeCopy, LogError> {
        let (disk, path) = (self.disk.disk(), self.volume.path_of(replica.directory()));
        let salvage = move || Log::salvage_range(disk, path, has_failed, range);
        self.disk.read(ReadPriority::Normal, salvage).await
    }
}
