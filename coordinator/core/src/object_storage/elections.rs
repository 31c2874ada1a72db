//! What the bucket adds to an election by log comparison.

use millrace_ids::{LeaderEpoch, Offset};
use millrace_metadata::ClusterState;
use millrace_metadata::object_storage::RestorePoint;

use super::job::CommittedCatalog;
use super::monitor::BucketMonitor;
use crate::log_end::LogEnd;

#[derive(Clone, Copy, Debug)]
pub(crate) enum BucketRecords<'a> {
    /// The cluster has no bucket of its own.
    None,
    /// The catalog has not been read yet.
    Unknown,
    Listed {
        latest: &'a CommittedCatalog,
        /// The backup that the cluster was restored from, until it has one of its own.
        restored: Option<&'a CommittedCatalog>,
    },
}

impl BucketMonitor {
    pub(crate) fn records(&self) -> BucketRecords<'_> {
        match &self.findings.catalog {
            _ if !self.may_own_attached_bucket() => BucketRecords::None,
            Some(latest) => {
                BucketRecords::Listed { latest, restored: self.findings.restored_catalog.as_ref() }
            }
            None => BucketRecords::Unknown,
        }
    }
}

impl BucketRecords<'_> {
    /// Returns where the bucket's records end, if that is beyond `log`.
    pub(crate) fn point_beyond(self, state: &ClusterState, log: &LogEnd) -> Option<RestorePoint> {
        let BucketRecords::Listed { latest, restored } = self else { return None };
        let uploaded =
            latest.catalog.latest_records(log.partition).map(|point| latest.locate(point));
        // The restore gave up whatever the lost cluster had uploaded after its backup.
        let restored = restored.and_then(|restored| {
            Some(restored.locate(restored.catalog.backed_up_records(log.partition)?))
        });
        let points = restored.into_iter().chain(uploaded);
        let point = points.max_by_key(|point| (point.last_epoch, point.end_offset))?;
        let (last_epoch, end_offset) = (LeaderEpoch(point.last_epoch), Offset(point.end_offset));
        let log_epoch = log.last_epoch.filter(|_| !log.failed);
        // A log or a backup whose records have all expired has no epoch.
        let is_ahead = match log_epoch.filter(|_| point.last_epoch >= 0) {
            Some(log_epoch) => (last_epoch, end_offset) > (log_epoch, log.end_offset),
            None => end_offset > log.usable_end_offset(),
        };
        // An earlier election may have given these offsets to other records.
        let is_reused = state.resume_offset(log.partition, last_epoch, end_offset) < end_offset;
        // The epochs of two diverged histories cannot be compared.
        let is_forked = state.partition(log.partition)?.has_forked_history;
        (is_ahead && !is_reused && !is_forked).then_some(point)
    }
}
