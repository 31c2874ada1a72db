//! Fences and unfences brokers according to their health checks.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_ids::{BrokerEpoch, BrokerId, Moment};
use millrace_metadata::{BrokerRegistration, BrokerStatus, Change};

use crate::draft::Draft;
use crate::failure_detector::STANDBY_WAIT_INTERVALS;
use crate::health_checker::BrokerHealth;

#[derive(Debug)]
pub(crate) struct Fencing {
    /// The latest health of each broker, with the epoch of the process that it applies to.
    pub(crate) health: BTreeMap<BrokerId, (BrokerEpoch, BrokerHealth)>,
    pub(crate) last_standby_check: Option<Moment>,
    standby_wait: Duration,
    /// Set while so many brokers are failing their checks that this coordinator may be at fault.
    /// Until this time, no broker is fenced.
    standby_deadline: Option<Moment>,
    /// The processes that died after they had begun to shut down. They are never unfenced.
    stopped: BTreeMap<BrokerId, BrokerEpoch>,
}

impl Fencing {
    pub(crate) fn new(check_interval: Duration) -> Fencing {
        Fencing {
            health: BTreeMap::new(),
            last_standby_check: None,
            standby_wait: check_interval * STANDBY_WAIT_INTERVALS,
            standby_deadline: None,
            stopped: BTreeMap::new(),
        }
    }

    pub(crate) fn apply(&mut self, now: Moment, draft: &mut Draft) {
        let mut failed = Vec::new();
        let mut recovered = Vec::new();
        let mut shut_down = Vec::new();
        let mut live_count = 0;
        let mut suspect_count = 0;
        for broker in draft.brokers() {
            live_count += usize::from(broker.status == BrokerStatus::Live);
            let health = match self.health.get(&broker.id) {
                Some(&(epoch, health)) if epoch == broker.epoch => health,
                _ => continue,
            };
            match (broker.status, health) {
                (BrokerStatus::Live, BrokerHealth::Suspect) => suspect_count += 1,
                (BrokerStatus::Live, BrokerHealth::Unresponsive | BrokerHealth::Gone) => {
                    failed.push(broker.id);
                }
                // A stopping broker that is only unresponsive keeps its status. If it were dead, a
                // response would make a later coordinator unfence it.
                (BrokerStatus::Stopping, BrokerHealth::Gone) => {
                    self.stopped.insert(broker.id, broker.epoch);
                    shut_down.push(broker.id);
                }
                (BrokerStatus::Dead, BrokerHealth::Alive)
                    if self.stopped.get(&broker.id) != Some(&broker.epoch)
                        && !draft.is_volume_lost(broker.volume) =>
                {
                    recovered.push(broker.id);
                }
                _ => {}
            }
        }
        let is_half_failing =
            !failed.is_empty() && (failed.len() + suspect_count) * 2 >= live_count;
        if self.must_wait_for_standby(now, is_half_failing) {
            failed.clear();
        }
        set_broker_status(draft, &shut_down, BrokerStatus::Dead);
        set_broker_status(draft, &recovered, BrokerStatus::Live);
        set_broker_status(draft, &failed, BrokerStatus::Dead);
    }

    fn must_wait_for_standby(&mut self, now: Moment, is_half_failing: bool) -> bool {
        if !is_half_failing {
            self.standby_deadline = None;
            return false;
        }
        let has_standby =
            self.last_standby_check.is_some_and(|checked| now.since(checked) < self.standby_wait);
        let deadline = if has_standby { now + self.standby_wait } else { now };
        now < *self.standby_deadline.get_or_insert(deadline)
    }
}

/// Changes the status of registered brokers. Brokers that are fenced together leave each ISR in one
/// step, so that all of them enter the ELR.
pub(crate) fn set_broker_status(draft: &mut Draft, brokers: &[BrokerId], status: BrokerStatus) {
    if brokers.is_empty() {
        return;
    }
    for &id in brokers {
        let broker = draft.broker(id).expect("only a registered broker has a status").clone();
        tracing::info!(broker = %id, epoch = %broker.epoch, ?status, "a broker's status changes");
        draft.apply(Change::SetBroker(BrokerRegistration { status, ..broker }));
    }
    // An unfenced broker leaves no ISR. The empty edit elects it wherever it is in the ELR of a
    // partition without a leader.
    let leaving = if status == BrokerStatus::Live { &[] } else { brokers };
    draft.edit_partitions_relying_on(brokers, |edit| {
        for &broker in leaving {
            edit.remove_from_isr(broker);
        }
    });
}
