//! The sizes of the logs and the free disk space, as the live brokers last reported them.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_ids::{BrokerId, Moment, PartitionId};
use millrace_metadata::{ClusterState, Partition};

use crate::queries::is_live;

const IDLE_QUERY_INTERVAL: Duration = Duration::from_secs(30);
/// The interval while moves are planned or in progress, and while a broker's usage is out of date.
const BUSY_QUERY_INTERVAL: Duration = Duration::from_secs(2);

/// The usage of one broker's volume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DiskUsage {
    /// The bytes that moves may still put on the volume.
    pub available_bytes: u64,
    /// The size of each log that is not empty.
    pub logs: BTreeMap<PartitionId, u64>,
}

#[derive(Debug, Default)]
pub(super) struct DiskUsages {
    brokers: BTreeMap<BrokerId, BrokerUsage>,
    /// The responses to queries that were sent up to this time are out of date.
    invalidated: Option<Moment>,
}

#[derive(Debug, Default)]
struct BrokerUsage {
    last_query: Option<Moment>,
    is_query_in_flight: bool,
    /// When the last query ended, whether or not it succeeded.
    last_response: Option<Moment>,
    usage: Option<DiskUsage>,
}

impl DiskUsages {
    pub(super) fn track_live_brokers(&mut self, stored: &ClusterState) {
        self.brokers.retain(|&broker, _| is_live(stored, broker));
        for broker in stored.brokers().filter(|broker| is_live(stored, broker.id)) {
            self.brokers.entry(broker.id).or_default();
        }
    }

    /// Returns the brokers that must be queried now.
    pub(super) fn poll_queries(&mut self, now: Moment, is_busy: bool) -> Vec<BrokerId> {
        let mut due = Vec::new();
        for (&id, broker) in &mut self.brokers {
            let is_idle = !is_busy && broker.is_newer_than(self.invalidated);
            let interval = if is_idle { IDLE_QUERY_INTERVAL } else { BUSY_QUERY_INTERVAL };
            if !broker.is_query_in_flight
                && broker.last_response.is_none_or(|response| now.since(response) >= interval)
            {
                broker.last_query = Some(now);
                broker.is_query_in_flight = true;
                due.push(id);
            }
        }
        due
    }

    /// `usage` is `None` if the query failed. The previous usage is then kept.
    pub(super) fn handle_response(&mut self, now: Moment, id: BrokerId, usage: Option<DiskUsage>) {
        let Some(broker) = self.brokers.get_mut(&id) else { return };
        broker.is_query_in_flight = false;
        broker.last_response = Some(now);
        if usage.is_some() {
            broker.usage = usage;
        }
    }

    /// Returns whether a query to every live broker has ended, whether or not it succeeded.
    pub(super) fn have_all_responded(&self) -> bool {
        !self.brokers.is_empty()
            && self.brokers.values().all(|broker| broker.last_response.is_some())
    }

    pub(super) fn invalidate(&mut self, now: Moment) {
        self.invalidated = Some(now);
    }

    pub(super) fn are_current(&self) -> bool {
        let is_current = |broker: &BrokerUsage| {
            !broker.is_query_in_flight && broker.is_newer_than(self.invalidated)
        };
        self.have_all_responded() && self.brokers.values().all(is_current)
    }

    /// Returns the size of the partition's largest replica.
    pub(super) fn partition_size(&self, id: PartitionId, partition: &Partition) -> u64 {
        partition.brokers().map(|broker| self.replica_size(broker, id)).max().unwrap_or(0)
    }

    pub(super) fn bytes_to_copy(
        &self,
        id: PartitionId,
        partition: &Partition,
        broker: BrokerId,
    ) -> u64 {
        self.partition_size(id, partition).saturating_sub(self.replica_size(broker, id))
    }

    /// Returns the bytes that may be moving to the broker at once. A quarter of the free space is
    /// left for the records that are written meanwhile.
    pub(super) fn available_bytes(&self, broker: BrokerId) -> u64 {
        self.usage(broker).map_or(0, |usage| usage.available_bytes - usage.available_bytes / 4)
    }

    /// Returns whether the broker is known to have space for this many bytes.
    pub(super) fn has_space(&self, broker: BrokerId, size_bytes: u64) -> bool {
        self.is_known(broker) && size_bytes <= self.available_bytes(broker)
    }

    /// Returns whether the broker is known not to have space for this many bytes.
    pub(super) fn lacks_space(&self, broker: BrokerId, size_bytes: u64) -> bool {
        self.is_known(broker) && size_bytes > self.available_bytes(broker)
    }

    pub(super) fn is_known(&self, broker: BrokerId) -> bool {
        self.usage(broker).is_some()
    }

    fn replica_size(&self, broker: BrokerId, id: PartitionId) -> u64 {
        self.usage(broker).and_then(|usage| usage.logs.get(&id)).copied().unwrap_or(0)
    }

    fn usage(&self, broker: BrokerId) -> Option<&DiskUsage> {
        self.brokers.get(&broker)?.usage.as_ref()
    }
}

impl BrokerUsage {
    fn is_newer_than(&self, invalidated: Option<Moment>) -> bool {
        self.usage.is_some() && self.last_query > invalidated
    }
}
