//! The leader that last hung up on us, and what that means for Metadata.
//!
//! Clients ask for metadata the moment that their broker dies, before the coordinator has noticed.
//! librdkafka then loses up to a second to each of two answers that are true: one that still names the
//! dead leader, and one that drops it from the brokers while moving its partitions.

use std::time::Duration;

use millrace_ids::{BrokerEpoch, BrokerId, Moment};
use millrace_metadata::{BrokerRegistration, BrokerStatus};
use parking_lot::Mutex;

/// The coordinator finds a crashed process in about a third of this.
const VERDICT_WITHIN: Duration = Duration::from_millis(300);
/// Long enough for librdkafka to ask again.
const LISTED_FOR: Duration = Duration::from_millis(1500);

#[derive(Debug, Default)]
pub(crate) struct HangUp(Mutex<Option<(BrokerId, BrokerEpoch, Moment)>>);

impl HangUp {
    pub(crate) fn note(&self, leader: BrokerId, epoch: BrokerEpoch, now: Moment) {
        *self.0.lock() = Some((leader, epoch, now));
    }

    /// Until when an answer should wait for news of this broker.
    pub(crate) fn verdict_due(&self, broker: &BrokerRegistration, now: Moment) -> Option<Moment> {
        let due = self.of(broker.id, broker.epoch)? + VERDICT_WITHIN;
        (broker.status == BrokerStatus::Live && now < due).then_some(due)
    }

    pub(crate) fn is_listed(&self, broker: &BrokerRegistration, now: Moment) -> bool {
        broker.status != BrokerStatus::Dead
            || self.of(broker.id, broker.epoch).is_some_and(|at| now < at + LISTED_FOR)
    }

    fn of(&self, broker: BrokerId, epoch: BrokerEpoch) -> Option<Moment> {
        self.0.lock().filter(|last| (last.0, last.1) == (broker, epoch)).map(|(.., at)| at)
    }
}

#[cfg(test)]
mod tests {
    use millrace_ids::{Incarnation, VolumeId};

    use super::*;

    #[test]
    fn a_leader_that_hung_up_is_awaited_while_live_and_listed_a_little_longer() {
        let (hang_up, at) = (HangUp::default(), |ms| Moment(Duration::from_millis(ms)));
        hang_up.note(BrokerId(1), BrokerEpoch(7), at(1000));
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
            (hang_up.verdict_due(&broker, at(ms)), hang_up.is_listed(&broker, at(ms)))
        };
        assert_eq!(told(7, BrokerStatus::Live, 1299), (Some(at(1300)), true));
        assert_eq!(told(7, BrokerStatus::Live, 1300), (None, true));
        assert_eq!(told(8, BrokerStatus::Live, 1100), (None, true));
        assert_eq!(told(7, BrokerStatus::Dead, 1100), (None, true));
        assert_eq!(told(7, BrokerStatus::Dead, 2500), (None, false));
        assert_eq!(told(8, BrokerStatus::Dead, 1100), (None, false));
    }
}
