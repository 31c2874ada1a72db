//! What the live brokers last said of their volumes.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_ids::{BrokerId, Moment, PartitionId};
use millrace_metadata::{ClusterState, Partition};

use crate::draft::is_live;

const IDLE_INTERVAL: Duration = Duration::from_secs(30);
const BUSY_INTERVAL: Duration = Duration::from_secs(2);

/// One broker's volume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DiskUsage {
    /// What moves may still put on it.
    pub available_bytes: u64,
    /// The size of each log that is not empty.
    pub logs: BTreeMap<PartitionId, u64>,
}

#[derive(Debug, Default)]
pub(super) struct Sizes {
    gauges: BTreeMap<BrokerId, Gauge>,
    /// Answers to questions up to this moment are out of date.
    outdated: Option<Moment>,
}

#[derive(Debug, Default)]
struct Gauge {
    /// When the last question was put, and whether it is still open.
    asked: Option<Moment>,
    is_asked: bool,
    /// When it last answered, or failed to.
    heard: Option<Moment>,
    usage: Option<DiskUsage>,
}

impl Sizes {
    pub(super) fn review(&mut self, stored: &ClusterState) {
        self.gauges.retain(|&broker, _| is_live(stored, broker));
        for broker in stored.brokers().filter(|it| is_live(stored, it.id)) {
            self.gauges.entry(broker.id).or_default();
        }
    }

    pub(super) fn poll_due(&mut self, now: Moment, is_busy: bool) -> Vec<BrokerId> {
        let interval = if is_busy { BUSY_INTERVAL } else { IDLE_INTERVAL };
        let due = self.gauges.iter_mut().filter(|(_, it)| {
            !it.is_asked
                && it.heard.is_none_or(|heard| {
                    now.since(heard)
                        >= if it.asked > self.outdated && it.usage.is_some() {
                            interval
                        } else {
                            BUSY_INTERVAL
                        }
                })
        });
        due.map(|(&broker, gauge)| {
            (gauge.asked, gauge.is_asked) = (Some(now), true);
            broker
        })
        .collect()
    }

    pub(super) fn handle_disk_usage(
        &mut self,
        now: Moment,
        broker: BrokerId,
        usage: Option<DiskUsage>,
    ) {
        if let Some(gauge) = self.gauges.get_mut(&broker) {
            (gauge.is_asked, gauge.heard) = (false, Some(now));
            gauge.usage = usage.or(gauge.usage.take());
        }
    }

    pub(super) fn has_heard_all(&self) -> bool {
        !self.gauges.is_empty() && self.gauges.values().all(|it| it.heard.is_some())
    }

    pub(super) fn outdate(&mut self, now: Moment) {
        self.outdated = Some(now);
    }

    pub(super) fn are_current(&self) -> bool {
        self.has_heard_all()
            && self
                .gauges
                .values()
                .all(|it| !it.is_asked && it.asked > self.outdated && it.usage.is_some())
    }

    /// Of its largest replica.
    pub(super) fn of(&self, id: PartitionId, partition: &Partition) -> u64 {
        partition.brokers().map(|broker| self.on(broker, id)).max().unwrap_or(0)
    }

    pub(super) fn left_bytes(
        &self,
        id: PartitionId,
        partition: &Partition,
        broker: BrokerId,
    ) -> u64 {
        self.of(id, partition).saturating_sub(self.on(broker, id))
    }

    /// What may be under way at once. The rest is for the records that are written meanwhile.
    pub(super) fn room_bytes(&self, broker: BrokerId) -> u64 {
        self.usage(broker).map_or(0, |it| it.available_bytes - it.available_bytes / 4)
    }

    pub(super) fn has_room(&self, broker: BrokerId, size_bytes: u64) -> bool {
        self.knows(broker) && size_bytes <= self.room_bytes(broker)
    }

    pub(super) fn lacks_room(&self, broker: BrokerId, size_bytes: u64) -> bool {
        self.knows(broker) && !self.has_room(broker, size_bytes)
    }

    pub(super) fn knows(&self, broker: BrokerId) -> bool {
        self.usage(broker).is_some()
    }

    fn on(&self, broker: BrokerId, id: PartitionId) -> u64 {
        self.usage(broker).and_then(|it| it.logs.get(&id)).copied().unwrap_or(0)
    }

    fn usage(&self, broker: BrokerId) -> Option<&DiskUsage> {
        self.gauges.get(&broker)?.usage.as_ref()
    }
}
