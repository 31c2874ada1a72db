//! Acting on the verdicts of health checks.

use std::collections::BTreeMap;
use std::time::Duration;

use millrace_ids::{BrokerEpoch, BrokerId, Moment};
use millrace_metadata::{BrokerRegistration, BrokerStatus, Change};

use crate::BrokerHealth;
use crate::draft::Draft;

/// How long a standby gets to take over before half the brokers or more are fenced. It is also how
/// recently one must have been seen.
pub(crate) const STANDBY_WAIT_INTERVALS: u32 = 8;

#[derive(Debug)]
pub(super) struct Fencing {
    pub(super) verdicts: BTreeMap<BrokerId, (BrokerEpoch, BrokerHealth)>,
    pub(super) standby_seen: Option<Moment>,
    standby_wait: Duration,
    /// While so many brokers are in doubt that the fault may be our own: when waiting ends.
    wait_ends: Option<Moment>,
    /// Processes that had begun to shut down when they died. They never return.
    stopped: BTreeMap<BrokerId, BrokerEpoch>,
}

impl Fencing {
    pub(super) fn new(check_interval: Duration) -> Fencing {
        Fencing {
            verdicts: BTreeMap::new(),
            standby_seen: None,
            standby_wait: check_interval * STANDBY_WAIT_INTERVALS,
            wait_ends: None,
            stopped: BTreeMap::new(),
        }
    }

    pub(super) fn apply(&mut self, now: Moment, draft: &mut Draft) {
        let (mut dead, mut back, mut ended) = (Vec::new(), Vec::new(), Vec::new());
        let (mut live, mut in_doubt) = (0, 0);
        for broker in draft.brokers() {
            let verdict = self.verdicts.get(&broker.id).filter(|(epoch, _)| *epoch == broker.epoch);
            live += usize::from(broker.status == BrokerStatus::Live);
            match (broker.status, verdict.map(|&(_, verdict)| verdict)) {
                (BrokerStatus::Live, Some(BrokerHealth::Suspect)) => in_doubt += 1,
                (BrokerStatus::Live, Some(BrokerHealth::Unresponsive | BrokerHealth::Gone)) => {
                    dead.push(broker.id)
                }
                // One that is merely silent stays as it is: were it dead, an answer would make a
                // later coordinator bring it back.
                (BrokerStatus::Stopping, Some(BrokerHealth::Gone)) => {
                    self.stopped.insert(broker.id, broker.epoch);
                    ended.push(broker.id);
                }
                (BrokerStatus::Dead, Some(BrokerHealth::Alive))
                    if self.stopped.get(&broker.id) != Some(&broker.epoch)
                        && !draft.is_volume_lost(broker.volume) =>
                {
                    back.push(broker.id);
                }
                _ => {}
            }
        }
        if self.must_wait(now, !dead.is_empty() && (dead.len() + in_doubt) * 2 >= live) {
            dead.clear();
        }
        set_status(draft, &ended, BrokerStatus::Dead);
        set_status(draft, &back, BrokerStatus::Live);
        set_status(draft, &dead, BrokerStatus::Dead);
    }

    fn must_wait(&mut self, now: Moment, is_half_or_more: bool) -> bool {
        if !is_half_or_more {
            self.wait_ends = None;
            return false;
        }
        let has_standby = self.standby_seen.is_some_and(|at| now.since(at) < self.standby_wait);
        now < *self.wait_ends.get_or_insert(if has_standby { now + self.standby_wait } else { now })
    }
}

/// Brokers that go together leave their in-sync sets together, so that all stay eligible.
pub(super) fn set_status(draft: &mut Draft, brokers: &[BrokerId], status: BrokerStatus) {
    if brokers.is_empty() {
        return;
    }
    for &id in brokers {
        let broker = draft.broker(id).expect("only a registered broker has a status").clone();
        tracing::info!(broker = %id, epoch = %broker.epoch, ?status, "a broker's status changes");
        draft.change(Change::SetBroker(BrokerRegistration { status, ..broker }));
    }
    // One that is back has nothing to leave, but may be elected where it is eligible.
    let leaving = if status == BrokerStatus::Live { &[] } else { brokers };
    draft.edit_involving(brokers, |edit| leaving.iter().for_each(|&broker| edit.leave(broker)));
}
