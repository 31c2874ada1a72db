//! What brokers report of themselves with each health check. None of it is stored.

use std::collections::BTreeMap;

use millrace_ids::{BrokerEpoch, BrokerId, MetadataSequence};
use millrace_metadata::{BrokerRegistration, DiskReport};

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
}

/// The latest report under each broker id, with the process that made it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BrokerReports(pub BTreeMap<BrokerId, (BrokerEpoch, BrokerReport)>);

impl BrokerReports {
    /// The latest report of this very process.
    pub fn of(&self, broker: &BrokerRegistration) -> Option<&BrokerReport> {
        let (epoch, report) = self.0.get(&broker.id)?;
        (*epoch == broker.epoch).then_some(report)
    }
}
