//! Moving leadership away from brokers whose disks are full, failing or slow.

use millrace_cluster::{Broker, DiskCondition, Moment};

use crate::BrokerReports;
use crate::draft::Draft;

#[derive(Debug, Default)]
pub(crate) struct Disks {}

impl Disks {
    /// Called before each round of decisions.
    pub(crate) fn make_due(&mut self, _now: Moment, _reports: &BrokerReports, _draft: &mut Draft) {}

    /// The condition that status and metrics show.
    pub(crate) fn condition(&self, reports: &BrokerReports, broker: &Broker) -> DiskCondition {
        reports.of(broker).map_or(DiskCondition::Healthy, |report| report.disk.condition())
    }
}
