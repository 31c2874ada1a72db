//! The leader that last closed its replication stream to this broker, and what that means for Metadata.
//!
//! Clients ask for metadata as soon as their broker dies, before the coordinator has noticed.
//! librdkafka then loses up to a second to each of two responses that are both true: one that still names
//! the dead leader, and one that drops it from the list of brokers while it moves its partitions.

use std::time::Duration;

use millrace_ids::{BrokerEpoch, BrokerId, Moment};
use millrace_metadata::{BrokerRegistration, BrokerStatus};
use parking_lot::Mutex;

/// The coordinator detects a crashed process in about a third of this time.
const DETECTION_TIME: Duration = Duration::from_millis(300);
/// This is long enough for librdkafka to ask again.
const LISTED_FOR: Duration = Duration::from_millis(1500);

#[derive(Debug, Default)]
pub struct DisconnectedLeader(Mutex<Option<(BrokerId, BrokerEpoch, Moment)>>);

impl DisconnectedLeader {
    pub(super) fn record(&self, leader: BrokerId, epoch: BrokerEpoch, now: Moment) {
        *self.0.lock() = Some((leader, epoch, now));
    }

    /// Returns until when a Metadata response should wait for the coordinator to declare `broker` dead.
    pub fn wait_deadline(&self, broker: &BrokerRegistration, now: Moment) -> Option<Moment> {
        let deadline = self.disconnected_at(broker)? + DETECTION_TIME;
        (broker.status == BrokerStatus::Live && now < deadline).then_some(deadline)
    }

    /// Returns whether a Metadata response lists `broker`.
    pub fn is_listed(&self, broker: &BrokerRegistration, now: Moment) -> bool {
        broker.status != BrokerStatus::Dead
            || self.disconnected_at(broker).is_some_and(|at| now < at + LISTED_FOR)
    }

    fn disconnected_at(&self, broker: &BrokerRegistration) -> Option<Moment> {
        let (id, epoch, at) = (*self.0.lock())?;
        ((id, epoch) == (broker.id, broker.epoch)).then_some(at)
    }
}

#[cfg(test)]
mod tests {
    use millrace_ids::{Incarnation, VolumeId};

    use super::*;

    #[test]
    fn a_disconnected_leader_is_awaited_while_live_and_listed_a_little_longer() {
        let (leader, at) = (DisconnectedLeader::default(), |ms| Moment(Duration::from_millis(ms)));
        leader.record(BrokerId(1), BrokerEpoch(7), at(1000));
        let told = |epoch, status, ms| {
            let broker = BrokerRegistration {
                id: BrokerId(1),
                epoch: BrokerEpoch(epoch),
                incarnation: Incarnation(0),
                volume: VolumeId(0),
                listeners: Vec::new(),
                peer_address: ([127, 0, 0, 1], 0).into(),
                rack: None,
                status,
                max_format_level: Default::default(),
            };
            (leader.wait_deadline(&broker, at(ms)), leader.is_listed(&broker, at(ms)))
        };
        assert_eq!(told(7, BrokerStatus::Live, 1299), (Some(at(1300)), true));
        assert_eq!(told(7, BrokerStatus::Live, 1300), (None, true));
        assert_eq!(told(8, BrokerStatus::Live, 1100), (None, true));
        assert_eq!(told(7, BrokerStatus::Dead, 1100), (None, true));
        assert_eq!(told(7, BrokerStatus::Dead, 2500), (None, false));
        assert_eq!(told(8, BrokerStatus::Dead, 1100), (None, false));
    }
}
