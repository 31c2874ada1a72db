//! What brokers report with each health check.

use std::collections::BTreeMap;

use millrace_ids::{
    BrokerEpoch, BrokerId, LeaderEpoch, MetadataSequence, Offset, PartitionId, TopicId,
};
use millrace_metadata::object_storage::ObjectStorageReport;
use millrace_metadata::{BrokerRegistration, ClusterState, DiskCondition, DiskReport};

/// A partition's high watermark, as its leader reported it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HighWatermark {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub offset: Offset,
}

/// A broker's report about itself. It is never stored.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BrokerReport {
    /// The release that the broker runs.
    pub version: String,
    /// How far the broker's clock is ahead of the cluster's, if the broker reports its clock.
    pub clock_skew_ms: Option<i64>,
    /// The broker does not trust the agreed time yet, so its data expires late.
    pub doubts_agreed_time: bool,
    pub disk: DiskReport,
    /// The corrupt ranges in the broker's logs that are not repaired yet.
    pub corrupt_ranges: u32,
    /// The volume has no files of the topics that were deleted up to this sequence number.
    pub purged_sequence: MetadataSequence,
    /// The listeners on which the broker presents a certificate that has expired.
    pub expired_listeners: Vec<String>,
    /// `None` while the broker knows of no bucket.
    pub object_storage: Option<ObjectStorageReport>,
}

/// The latest report for each broker id, with the epoch of the process that sent it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BrokerReports(pub BTreeMap<BrokerId, (BrokerEpoch, BrokerReport)>);

impl BrokerReports {
    /// Returns the latest report of this process. A report of an earlier process does not count.
    pub fn get(&self, broker: &BrokerRegistration) -> Option<&BrokerReport> {
        let (epoch, report) = self.0.get(&broker.id)?;
        (*epoch == broker.epoch).then_some(report)
    }

    /// Whether some replica of a topic has reported that only the bucket has its oldest records.
    pub(crate) fn has_remote_history(&self, state: &ClusterState, topic: TopicId) -> bool {
        let mut reports =
            state.brokers().filter_map(|broker| self.get(broker)?.object_storage.as_ref());
        reports.any(|report| report.topics_with_remote_history.contains(&(topic.0 as u64)))
    }

    /// Returns the condition that the status and the metrics show. It is healthy until reported.
    pub(crate) fn disk_condition(&self, broker: &BrokerRegistration) -> DiskCondition {
        self.get(broker).map_or(DiskCondition::Healthy, |report| report.disk.condition())
    }
}
