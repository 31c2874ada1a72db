//! Looks for a range in the segments that a replica has set aside.

use std::sync::Arc;

use millrace_log::{LogError, RangeCopy, RepairRange, SalvageSearch};

use crate::replica::LocalReplica;
use crate::storage::{DiskIo, ReadPriority, Volume};

#[derive(Debug)]
pub(crate) struct SalvageReader {
    volume: Arc<Volume>,
    disk: Arc<DiskIo>,
    search: Arc<SalvageSearch>,
}

impl SalvageReader {
    pub(crate) fn new(volume: Arc<Volume>, disk: Arc<DiskIo>) -> SalvageReader {
        SalvageReader { volume, disk, search: Arc::default() }
    }

    /// If the replica's log `has_failed`, this also searches the log's own segments.
    pub(super) async fn read(
        &self,
        replica: &LocalReplica,
        has_failed: bool,
        range: RepairRange,
    ) -> Result<RangeCopy, LogError> {
        let (disk, path) = (self.disk.disk(), self.volume.path_of(replica.directory()));
        let search = self.search.clone();
        let salvage = move || search.find(disk, path, has_failed, range);
        self.disk.read(ReadPriority::Normal, salvage).await
    }
}
